"""ComfyUI nodes that quantize a model while it loads."""

from importlib import import_module

WEB_DIRECTORY = "web"


def __getattr__(name: str) -> object:
    """Imports the nodes when ComfyUI asks for them, so that the other modules can be used without ComfyUI."""
    if name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"):
        return getattr(import_module(".registration", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
