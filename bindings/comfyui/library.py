"""Finds a loadquant package whose library works: the archive's own, the clone's, or else the installed one."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

__all__ = ["FORMATS", "PROBLEM", "loadquant", "require"]

FOLDER = Path(__file__).resolve().parent
CLONE = FOLDER.parents[1] if FOLDER.match("bindings/comfyui") else None


def _candidates() -> Iterator[Path]:
    """Yields the `__init__.py` of each package, in order of preference."""
    yield FOLDER / "loadquant" / "__init__.py"
    if CLONE is not None:
        yield CLONE / "bindings" / "python" / "loadquant" / "__init__.py"
    installed = find_spec("loadquant")
    if installed is not None and installed.origin is not None:
        yield Path(installed.origin)


def _load(file: Path, private_name: str) -> ModuleType:
    """Imports the package as `loadquant` if that name resolves to it, and otherwise under a private name."""
    known = find_spec("loadquant")
    if known is not None and known.origin is not None and Path(known.origin).resolve() == file.resolve():
        return import_module("loadquant")
    spec = spec_from_file_location(private_name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[private_name] = package = module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def _find() -> tuple[ModuleType | None, str | None]:
    causes = []
    for number, file in enumerate(filter(Path.is_file, dict.fromkeys(_candidates()))):
        try:
            package = _load(file, f"{__package__}.loadquant{number or ''}")
            # A library from before an update still loads, so this checks for the newest features that the nodes use.
            _ = package.integration.fused_call, package.formats()[0]["needs_profile"]
            package.plan({}, target="none", engine="comfyui").details()
            if find_spec("loadquant") is None:
                sys.modules["loadquant"] = package
            return package, None
        except Exception as cause:  # An older package may raise anything.
            causes.append(str(cause.__cause__ or cause))
    return None, _what_to_get(causes[0] if causes else "the loadquant package is not in its folder")


def _what_to_get(cause: str) -> str:
    (version,) = re.findall(r'^version = "(.*)"', (FOLDER / "pyproject.toml").read_text(), flags=re.MULTILINE)
    unzip = f"unzip comfyui-loadquant-{version}.zip, from the project's release page, into custom_nodes"
    if CLONE is None:
        build = f'run "{sys.executable}" -m pip install . in a clone of the project'
    else:
        build = f'run "{sys.executable}" "{CLONE / "install.py"}"'
    return (
        f"The loadquant library is missing or out of date. On Windows or Linux, {unzip} in place of these nodes' "
        f"folder. Or install Rust with rustup, and {build}. Then restart ComfyUI. (Cause: {cause})"
    )


def require() -> None:
    if PROBLEM is not None:
        raise RuntimeError(PROBLEM)


class _Missing:
    """Lets the nodes load without the package, so that workflows open and ComfyUI can say what to install."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(PROBLEM)


_package, PROBLEM = _find()
# The library's table of formats, by name.
FORMATS: dict[str, Any] = {format["name"]: format for format in _package.formats()} if _package else {}
if TYPE_CHECKING:
    import loadquant
else:
    loadquant = _package or _Missing()
