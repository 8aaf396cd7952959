"""Checks for the optional packages that are needed to run a quantized torch module."""

from __future__ import annotations

from importlib import util

from .._errors import ErrorCode, LoadquantError

OLDEST = {"transformers": "5.4", "diffusers": "0.35"}


def require_torch_extra(what: str) -> None:
    require_packages(what, "torch", "comfy_kitchen")


def require_packages(what: str, *names: str) -> None:
    missing = [name.replace("_", "-") for name in names if util.find_spec(name) is None]
    if missing:
        raise LoadquantError(
            f"{what} requires packages that are not installed. Run: pip install {' '.join(missing)}",
            ErrorCode.UNSUPPORTED,
        )


def upgrade_advice(name: str, version: str) -> str | None:
    """Returns an error message if this version of transformers or diffusers is too old, and otherwise None."""
    from packaging.version import Version  # Both libraries require it.

    if Version(version).release >= Version(OLDEST[name]).release:
        return None
    return (
        f"LoadquantConfig requires {name} {OLDEST[name]} or later, but {version} is installed. "
        f"Run: pip install --upgrade {name}"
    )


def require_version(name: str, version: str) -> None:
    if advice := upgrade_advice(name, version):
        raise LoadquantError(advice, ErrorCode.UNSUPPORTED)
