"""What a loader shows: every part's verdict and warnings first, then a blank line, then the layer lists."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from .library import loadquant

MOST_EXAMPLES = 12


@dataclass
class Report:
    verdict: str = ""  # The first line. A report that only collects lines for another has none.
    summary: list[str] = field(default_factory=list)
    highlights: list[str] = field(default_factory=list)  # The lines of the summary that a toast shows.
    layers: list[str] = field(default_factory=list)
    has_warning: bool = False
    is_minor: bool = False  # Such parts as CLIP-L, which no setting changes, come last.

    @classmethod
    def of_conversion(cls, report: loadquant.Report) -> Report:
        """The library's text as it is. After its first line come the speed, if there is one, and the warnings."""
        text, _, layers = str(report).partition("\n\n")
        verdict, *summary = text.splitlines()
        first_lines = summary[: bool(report["speed"]) + len(report.warnings)]
        # If nothing is converted, the notes say why.
        highlights = first_lines if report.converted else summary
        return cls(verdict, summary, list(highlights), layers.splitlines(), bool(report.warnings))

    def highlight(self, line: str) -> None:
        self.summary.append(line)
        self.highlights.append(line)

    def warn(self, text: str, examples: Sequence[str] = ()) -> None:
        self.has_warning = True
        self.highlight(f"Warning: {text}")
        more = [f"... and {len(examples) - MOST_EXAMPLES} more"] if len(examples) > MOST_EXAMPLES else []
        self.summary += [f"      {example}" for example in (*examples[:MOST_EXAMPLES], *more)]

    def extend(self, other: Report) -> None:
        """Adds all but the other's layers."""
        if other.verdict:
            self.highlight(other.verdict)
        self.summary += other.summary
        self.highlights += other.highlights
        self.has_warning |= other.has_warning

    def __str__(self) -> str:
        return "\n".join([self.verdict, *self.summary, *([""] if self.layers else []), *self.layers])


def whole_report(parts: Sequence[Report]) -> Report:
    """Joins the parts' reports, so that no layer list stands before a verdict or a warning."""
    first, *others = ordered = sorted(parts, key=lambda part: part.is_minor)
    if others:
        first.layers = [line for part in ordered if part.layers for line in ("", part.verdict, *part.layers)][1:]
    for part in others:
        first.extend(part)
    return first
