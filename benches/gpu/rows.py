"""What a check reports: a row for each thing that it tried."""

import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

# "failed" is a wrong result, "missed" a speed below its target, and "measured" a figure that is not judged.
Status = Literal["passed", "failed", "missed", "skipped", "measured"]


@dataclass
class Row:
    name: str
    status: Status
    detail: str = ""
    figures: dict[str, float] = field(default_factory=dict)


class Mismatch(Exception):
    """A wrong result."""


class Skipped(Exception):
    """Why this machine cannot show something."""


def attempt(name: str, check: Callable[..., object], *arguments: object) -> Row:
    """Runs `check`, which may return a detail. Whatever it raises ends only this row."""
    try:
        return Row(name, "passed", str(check(*arguments) or ""))
    except Skipped as reason:
        return Row(name, "skipped", str(reason))
    except Mismatch as fault:
        return Row(name, "failed", str(fault))
    except Exception:
        return Row(name, "failed", traceback.format_exc())


def overall(statuses: Iterable[Status]) -> Status:
    seen = set(statuses)
    worst_first: list[Status] = ["failed", "missed", "skipped", "passed", "measured"]
    return next((status for status in worst_first if status in seen), "failed")
