"""Makes a clone of this repository in ComfyUI's `custom_nodes` the loadquant nodes. They are in bindings/comfyui."""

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


def _give_way_to_the_package() -> None:
    """`import loadquant` in the folder above a clone finds this file first, but means the Python package."""
    clone = Path(os.path.abspath(__file__)).parent
    folders = [folder for folder in sys.path if Path(os.path.abspath(folder)) != clone.parent]
    spec = PathFinder.find_spec(__name__, [*folders, str(clone / "bindings" / "python")])
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = package = module_from_spec(spec)
        spec.loader.exec_module(package)


if __name__ == "loadquant":
    _give_way_to_the_package()
