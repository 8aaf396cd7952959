"""The text that a loader shows: every part's verdict and warnings first, then a blank line, then the layer lists."""

from __future__ import annotations

from collections.abc import Sequence

from .parts import Part

LEFT = "Left as it is"


def part_report(part: Part, report: str, own_lines: Sequence[str]) -> list[str]:
    """The library's report as it is, with the nodes' `own_lines` between its summary and its layer lists."""
    summary, _, layers = report.partition("\n\n")
    lines = [*f"{part.title}: {part.path.name}. {summary}".splitlines(), *own_lines]
    return [*lines, "", *layers.splitlines()] if layers else lines


def whole_report(parts: Sequence[list[str]], shared_lines: Sequence[str]) -> list[str]:
    """Joins the parts' reports, so that no layer list stands before a verdict or a warning."""
    summaries: list[str] = []
    layer_lists: list[str] = []
    # Such parts as CLIP-L come last. One that is quantized already may be why the settings did nothing.
    for lines in sorted(parts, key=lambda lines: LEFT in lines[0] and "requantize" not in lines[0]):
        blank = lines.index("") if "" in lines else len(lines)
        summaries += lines[:blank]
        if layers := lines[blank + 1 :]:
            layer_lists += ["", *(lines[:1] if len(parts) > 1 else []), *layers]
    return [*summaries, *shared_lines, *layer_lists]


def excerpt(items: Sequence[str], most: int = 12) -> list[str]:
    more = [f"... and {len(items) - most} more"] if len(items) > most else []
    return [f"      {item}" for item in (*items[:most], *more)]
