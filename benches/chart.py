"""Draws the benchmarks' results as SVG charts."""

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
    save(figure, path)


def draw_divergence(path: Path, points: dict[str, list[tuple[float, float]]]) -> None:
    """`points` holds each quantizer's sizes in MB and KL divergences. loadquant's are joined, as it meets any size."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, markers = figure.subplots(), iter("s^vDP")
    for slot, (name, own) in enumerate(points.items()):
        sizes, divergences = zip(*sorted(own))
        if name.startswith("loadquant"):
            axes.plot(sizes, divergences, "o-" if "calibrated" in name else "o--", color=COLOURS[0], label=name)
        else:
            axes.plot(sizes, divergences, next(markers), color=[*COLOURS[1:], "black"][slot % len(COLOURS)], label=name)
    axes.set(xlabel="Memory in MB (269 in BF16)", ylabel="KL divergence (lower is better)", yscale="log")
    axes.set_title("SmolLM2-135M-Instruct")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "loadquant"}):
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
