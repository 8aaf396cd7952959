"""Finds the loadquant package: the copy that a release bundles in this folder, or else the installed one."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["loadquant"]


def _find() -> ModuleType:
    bundled = Path(__file__).parent / "loadquant"
    if (bundled / "__init__.py").is_file():
        package = import_module(".loadquant", __package__)
        sys.modules.setdefault("loadquant", package)  # For cache.py, which also works outside this folder.
        return package
    installed = find_spec("loadquant")
    # Any folder of that name on the path, such as a clone of the repository, is found too, but has no origin.
    if installed is None or installed.origin is None:
        raise ImportError(
            f"the loadquant nodes need the loadquant package, which is neither in {bundled} nor installed. "
            "Use the release archive of the nodes, or install the package with the pip of ComfyUI's Python."
        )
    return import_module("loadquant")


if TYPE_CHECKING:
    import loadquant
else:
    loadquant = _find()
