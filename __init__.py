"""Lets ComfyUI load the nodes in bindings/comfyui when this repository is cloned into `custom_nodes`."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

WEB_DIRECTORY = "bindings/comfyui/web"


def __getattr__(name: str) -> object:
    if name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"):
        return getattr(import_module(".bindings.comfyui", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _import_the_python_package() -> None:
    """In the folder above a clone, `import loadquant` finds this file, but the user wants the Python package."""
    clone = Path(os.path.abspath(__file__)).parent
    folders = [folder for folder in sys.path if Path(os.path.abspath(folder)) != clone.parent]
    spec = PathFinder.find_spec(__name__, [*folders, str(clone / "bindings" / "python")])
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = package = module_from_spec(spec)
        spec.loader.exec_module(package)


if __name__ == "loadquant":
    _import_the_python_package()
