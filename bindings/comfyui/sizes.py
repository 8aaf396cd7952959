"""Parses the sizes that people type into ComfyUI's fields and environment variables."""

from __future__ import annotations

import re

NUMBER = r"\d*\.?\d+"
# Commas separate thousands only where a decimal mark makes no sense: in 1,500,000, in 1,500.5 and in 12,000MB.
THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(,\d{3}(?![\d,])|\.| *[kmb])")


def budget(typed: str) -> str | None:
    """Returns a budget in the library's syntax, or None for no budget.

    A bare number gets the only unit in which it is a plausible size: 12 and 12288 are both 12 GiB, as cards are sold.
    """
    text = _without_commas(typed)
    if text in ("", "0", "off", "none"):
        return None
    if not re.fullmatch(NUMBER, text):
        return text
    return text + ("gib" if float(text) < 1e3 else "mib" if float(text) < 1e6 else "b")


def gigabytes(typed: str) -> float:
    size = re.fullmatch(rf"({NUMBER}) *(?:([mgt])i?b?)?", _without_commas(typed))
    if size is None:
        raise ValueError(f"invalid cache size {typed!r}. Use a number of gigabytes, such as 40")
    return float(size[1]) * {"m": 1e-3, "t": 1e3}.get(size[2], 1)


def _without_commas(typed: str) -> str:
    text = typed.strip().lower()
    return text.replace(",", "" if THOUSANDS.match(text) else ".")
