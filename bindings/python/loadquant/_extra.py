"""The packages that running a module needs, and that nothing else does."""

from __future__ import annotations

from importlib import util

from ._errors import ErrorCode, LoadquantError


def require_torch_extra(what: str) -> None:
    missing = [name.replace("_", "-") for name in ("torch", "comfy_kitchen") if util.find_spec(name) is None]
    if missing:
        raise LoadquantError(f"{what} needs more packages: pip install {' '.join(missing)}", ErrorCode.UNSUPPORTED)
