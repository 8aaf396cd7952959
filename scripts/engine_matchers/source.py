"""Runs single definitions of a package that cannot be imported without a GPU."""

from __future__ import annotations

import ast
import dataclasses
import fnmatch
import re
import types
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock


@cache
def tree(path: Path) -> ast.Module:
    return ast.parse(path.read_text(encoding="utf-8"))


class Namespace(dict[str, Any]):
    """Holds the extracted definitions, and the standard names that they use."""

    def __init__(self) -> None:
        super().__init__(vars(dataclasses))
        self.update(__name__=__name__, re=re, fnmatch=fnmatch.fnmatch, MappingProxyType=types.MappingProxyType)
        self.update(logger=mock.Mock())

    def take(self, path: Path, *names: str) -> None:
        """Functions, classes and constants of a module; or methods of one of its classes, as `Class.method`."""
        for name in names:
            scope: Any = tree(path)
            for part in name.split("."):
                scope = next(node for node in scope.body if name_of(node) == part)
            if isinstance(scope, ast.FunctionDef):
                scope.decorator_list = []
            exec("from __future__ import annotations\n" + ast.unparse(scope), self)

    def take_functions(self, path: Path) -> None:
        self.take(path, *(node.name for node in tree(path).body if isinstance(node, ast.FunctionDef)))


def name_of(node: ast.AST) -> str | None:
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return node.name
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    return None


class Classes:
    """The classes of an engine's models, by name."""

    def __init__(self, files: Iterator[Path], names: Namespace) -> None:
        self.names = names
        self.files: dict[str, Path] = {}
        for path in sorted(files, key=lambda path: (len(path.parts), len(path.name))):
            for name in re.findall(r"^class (\w+)", path.read_text(encoding="utf-8"), re.MULTILINE):
                self.files.setdefault(name, path)

    def attribute(self, class_name: str, attribute: str) -> Any:
        """Returns the attribute's value in the class or its bases, or None."""
        if class_name not in self.files:
            return None
        found = next(node for node in tree(self.files[class_name]).body if name_of(node) == class_name)
        assert isinstance(found, ast.ClassDef)
        for node in found.body:
            if name_of(node) == attribute and isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
                return self.value(node.value, self.files[class_name])
        bases = [base.id for base in found.bases if isinstance(base, ast.Name) and base.id != class_name]
        return next(filter(None, (self.attribute(base, attribute) for base in bases)), None)

    def value(self, expression: ast.expr, path: Path) -> Any:
        """An expression may refer to another class's attributes, and to definitions in its own module."""
        known: dict[str, Any] = {}
        for node in ast.walk(expression):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in self.files:
                owner = known.setdefault(node.value.id, types.SimpleNamespace())
                setattr(owner, node.attr, self.attribute(node.value.id, node.attr))
            elif isinstance(node, ast.Name) and node.id not in self.files and node.id in map(name_of, tree(path).body):
                self.names.take(path, node.id)
        return eval(ast.unparse(expression), self.names | known)
