"""The packages that running a module needs, and that nothing else does."""

from __future__ import annotations

from importlib import util

from .._errors import ErrorCode, LoadquantError

OLDEST = {"transformers": "5.4", "diffusers": "0.35"}


def require_torch_extra(what: str) -> None:
    missing = [name.replace("_", "-") for name in ("torch", "comfy_kitchen") if util.find_spec(name) is None]
    if missing:
        raise LoadquantError(f"{what} needs more packages: pip install {' '.join(missing)}", ErrorCode.UNSUPPORTED)


def upgrade_advice(name: str, version: str) -> str | None:
    """What to tell the user if this version of transformers or diffusers is too old."""
    from packaging.version import Version  # Both libraries require it.

    if Version(version).release >= Version(OLDEST[name]).release:
        return None
    return f"LoadquantConfig needs {name} {OLDEST[name]} or later, not {version}: pip install --upgrade {name}"


def require_version(name: str, version: str) -> None:
    if advice := upgrade_advice(name, version):
        raise LoadquantError(advice, ErrorCode.UNSUPPORTED)
