"""Draws the benchmark's rates as one SVG chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#999999"]


def draw(path: Path, rates: dict[str, dict[str, float]], clone: float, title: str) -> None:
    """`rates` holds GB/s by case, then by quantizer."""
    quantizers = list(dict.fromkeys(name for row in rates.values() for name in row))
    width = 0.85 / len(quantizers)
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for slot, name in enumerate(quantizers):
        offset = (slot - (len(quantizers) - 1) / 2) * width
        bars = {index + offset: row[name] for index, row in enumerate(rates.values()) if name in row}
        drawn = axes.bar(list(bars), list(bars.values()), width, label=name, color=COLOURS[slot % len(COLOURS)])
        axes.bar_label(drawn, fmt="%.2f", fontsize=7)
    axes.axhline(clone, color="black", linestyle="--", linewidth=1, label="Tensor.clone")
    axes.set_xticks(range(len(rates)), list(rates))
    axes.set(ylabel="GB/s of BF16 input", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(quantizers) + 1, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "loadquant"}):
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
