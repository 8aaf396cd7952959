"""Reads the sizes that people type into ComfyUI's fields and environment variables."""

from __future__ import annotations

import re

NUMBER = r"\d*\.?\d+"


def budget(typed: str) -> str | None:
    """The library's spelling of a budget, or None if there is none.

    A bare number gets the only unit in which it is a plausible size: 12, 12000 and 12000000000 are all 12 GB.
    """
    text = _without_commas(typed)
    if text in ("", "0", "off", "none"):
        return None
    if not re.fullmatch(NUMBER, text):
        return text
    return text + ("gb" if float(text) < 1e3 else "mb" if float(text) < 1e6 else "b")


def gigabytes(typed: str) -> float:
    size = re.fullmatch(rf"({NUMBER}) *(?:([mgt])i?b?)?", _without_commas(typed))
    if size is None:
        raise ValueError(f"Invalid size {typed!r}. Use a number of gigabytes, such as 40.")
    return float(size[1]) * {"m": 1e-3, "t": 1e3}.get(size[2], 1)


def _without_commas(typed: str) -> str:
    """A comma before three digits separates thousands. Any other is a decimal mark."""
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", typed.strip().lower()).replace(",", ".")
