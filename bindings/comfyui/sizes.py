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


def describe_budget(budget: str) -> str:
    """Returns a budget in the library's syntax as a person would write it, such as "12 GiB"."""
    size = re.fullmatch(rf"({NUMBER}) *([kmgt]?i?b?)", budget)
    if size is None:
        return budget
    if size[2] == "b" and float(size[1]) >= 1e8:
        return f"{float(size[1]) / 1e9:.1f} GB"
    return f"{size[1]} {size[2].upper().replace('I', 'i')}"


def gigabytes(typed: str) -> float | None:
    """Returns None if the text is not a size."""
    size = re.fullmatch(rf"({NUMBER}) *(?:([mgt])i?b?)?", _without_commas(typed))
    return None if size is None else float(size[1]) * {"m": 1e-3, "t": 1e3}.get(size[2], 1)


def _without_commas(typed: str) -> str:
    text = typed.strip().lower()
    return text.replace(",", "" if THOUSANDS.match(text) else ".")
