"""The Python package's modules import one another in one direction, also inside functions."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import loadquant

FOLDER = Path(loadquant.__file__).parent
FILES = {
    ".".join(path.relative_to(FOLDER.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in FOLDER.rglob("*.py")
}


def imports_of(module):
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{source}.{alias.name}" if f"{source}.{alias.name}" in FILES else source


def test_there_is_no_import_cycle():
    imports = {module: set(imports_of(module)) for module in FILES}
    assert "loadquant._torch._in_place" in imports["loadquant._torch._api"]  # That import is inside a function.
    TopologicalSorter(imports).prepare()
