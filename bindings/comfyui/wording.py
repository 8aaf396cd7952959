"""Describes formats, sizes, speeds and the library's reports in words for people who do not know quantization."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .library import FORMATS, loadquant
from .reporting import Card, Tone
from .sizes import describe_budget

NOT_QUANTIZED = "Not quantized"
ALREADY_QUANTIZED = "Already quantized"
HOW_TO_REQUANTIZE = "To convert it anyway, use a loadquant loader and turn on requantize."
HOW_TO_IMPROVE = "To improve it, choose a larger format, or calibrate it with Learn from my generations."
QUALITIES: dict[str, tuple[str, Tone]] = {
    "near-lossless": ("near-lossless", "good"),
    "high": ("high quality", "good"),
    "medium": ("medium quality", "neutral"),
    "reduced": ("reduced quality", "bad"),
    "low": ("low quality", "bad"),
}
NO_FORMAT = "No format would make it faster on this machine."
# A speed below this share of the original's gets a warning with this code.
MUCH_SLOWER_SPEED = 0.5
MUCH_SLOWER = "much-slower"
# These replace library warnings whose advice is meant for programmers.
WARNINGS = {
    "too-few-tokens": "The profile is too short. Generate a few more images with Record Profile to improve it.",
    "over-budget": "The model is still larger than your memory budget. It will run, but may be slow if it does not fit "
    "in VRAM.",
}
# Our loaders make a quantized embedding patchable, and turn smoothing on without being asked.
IRRELEVANT_NOTES = ("embedding-ignores-lora", "not-smoothed")


def format_label(name: str) -> str:
    """Returns a format's label in a menu, such as "50% size, high quality (fp8)"."""
    format = FORMATS[name]
    if format["is_float"]:
        return f"Full size, not quantized ({name})"
    need = ", needs a profile" if format["needs_profile"] else ""
    return f"{format['size']:.0%} size, {QUALITIES[format['quality']][0]}{need} ({name})"


def how_to_choose_format(from_switch: bool) -> str:
    if from_switch:
        return "To save memory anyway, choose a format in the loadquant tab."
    return "To save memory anyway, set format on the loader node. The tab's settings do not apply to that node."


def size(total_bytes: int) -> str:
    unit, factor = ("GB", 1e9) if total_bytes >= 1e9 else ("MB", 1e6) if total_bytes >= 1e6 else ("kB", 1e3)
    return f"{total_bytes / factor:.1f} {unit}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def sentence(error: object) -> str:
    """An error message as a sentence. Its first letter is not changed, because it may start with a file name."""
    return f"{str(error).strip().rstrip('.') or type(error).__name__}."


def speed(speedup: float, is_faster: bool) -> tuple[str, Tone]:
    """Describes a speed relative to the original's. The caller decides how large a gain must be to count."""
    if is_faster:
        return f"about {_factor(speedup)} faster", "good"
    return (f"about {_factor(1 / speedup)} slower", "bad") if 0 < speedup < 0.9 else ("about as fast", "neutral")


def _factor(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio < 10 else f"{ratio:.0f}x"


def unchanged_card(code: str, explanation: str, model_bytes: int) -> Card:
    headline = ALREADY_QUANTIZED if code == "already-quantized" else NOT_QUANTIZED
    card = Card(code=code, headline=headline, explanation=explanation)
    card.add_fact("Size", size(model_bytes))
    return card


def conversion_card(report: loadquant.Report, is_text_encoder: bool, options: Mapping[str, Any]) -> Card:
    """Describes the library's report. Only its values and codes are examined, never its text."""
    card = _converted_card(report, is_text_encoder) if report.converted else _unconverted_card(report, options)
    if card.code == "quantized" and not is_text_encoder and (report["speedup"] or 1) < MUCH_SLOWER_SPEED:
        card.warn(MUCH_SLOWER, f"This format is much slower on this machine. {_speed_advice(report)}")
    add_warnings(card, report)
    summary = report["summary"]
    labels = {"quality": "Quality", "calibration": "Calibrated", "unquantized": "Not quantized"}
    card.details += [f"{label}: {summary[key]}" for key, label in labels.items() if summary[key]]
    card.details += [text for code, text in zip(report.note_codes, report.notes) if code not in IRRELEVANT_NOTES]
    if failure := report["work"]["gpu_failure"]:
        card.details.append(f"The GPU failed during the conversion, so the CPU finished it: {failure}")
    card.layers = report.details().removeprefix(str(report)).strip()
    return card


def describe_as_learned(card: Card) -> None:
    """Adapts the card of a model that was calibrated with a learned profile."""
    card.note("learned-profile", "It was calibrated with what was learned from your generations.")
    # Learning has stopped, so the user cannot follow this warning's advice.
    card.messages = [message for message in card.messages if message["code"] != "too-few-tokens"]


def _speed_advice(report: loadquant.Report) -> str:
    if faster := report["faster_format"]:
        return f"Choose {faster} as the format instead. It is about the same size, and at least twice as fast here."
    return "Use it only if you need the memory. Otherwise choose Automatic, with no memory budget."


def add_warnings(card: Card, report: loadquant.Report) -> None:
    for code, text in zip(report.warning_codes, report.warnings):
        card.warn(code, WARNINGS.get(code, text), [text] if code in WARNINGS else [])


def _listed(names: Iterable[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last


def _existing_layouts(report: loadquant.Report) -> str:
    return _listed(kept["layout"] for kept in report.kept_quantized)


def _unconverted_card(report: loadquant.Report, options: Mapping[str, Any]) -> Card:
    if report.kept_quantized:
        can_change = any(layer["code"] == "already-quantized" for layer in report.layers)
        explanation = f"The file is in {_existing_layouts(report)}. {HOW_TO_REQUANTIZE if can_change else ''}".rstrip()
        return unchanged_card("already-quantized", explanation, report.bytes_after)
    if "within-budget" in report.note_codes:
        explanation = f"The model already fits your {describe_budget(options['budget'])} budget."
        if options["format"] != "auto":
            explanation += f" Clear the budget to always use {options['format']}."
        return unchanged_card("within-budget", explanation, report.bytes_after)
    if "no-format" in report.note_codes:
        return unchanged_card("no-format", NO_FORMAT, report.bytes_after)
    return unchanged_card("nothing-to-convert", report["summary"]["result"], report.bytes_after)


def _converted_card(report: loadquant.Report, is_text_encoder: bool) -> Card:
    formats = _listed(sorted(layer["format"] for layer in report.layers if layer["format"]))
    share, quality = report.bytes_after / report.bytes_before, report["expected_quality"]
    sizes = f"{size(report.bytes_before)} -> {size(report.bytes_after)} ({share:.0%})"
    if quality is None:
        card = Card(code="dequantized", headline=f"Converted to {formats}")
        card.add_fact("Size", sizes)
        return card

    card = Card(code="quantized", headline=f"Quantized to {formats}", bar=min(share, 1))
    card.add_fact("Size", sizes)
    is_faster = report["speed"] == "faster"
    if is_text_encoder:
        card.add_fact("Speed", "no faster", hint="Quantizing a text encoder only saves memory.")
    elif report["speedup"] is None:
        card.add_fact("Speed", "faster" if is_faster else "no faster", "good" if is_faster else "neutral")
    else:
        hint = "Timed on one test layer." + ("" if is_faster else " This format only saves memory here.")
        card.add_fact("Speed", *speed(report["speedup"], is_faster), hint)
    tone = QUALITIES[quality][1]
    advice = f" {HOW_TO_IMPROVE}" if tone == "bad" and not report.profile else ""
    is_requantized = any(layer["format"] and "source_format" in layer for layer in report.layers)
    basis = "Compared with the file, which was already quantized." if is_requantized else "Estimated from the format."
    card.add_fact("Quality", quality, tone, basis + advice)
    if report.profile:
        calibrated, total = report.profile["guided"], report.profile["guided"] + report.profile["lacking"]
        card.add_fact("Calibrated", f"{'all' if calibrated == total else f'{calibrated} of'} {count(total, 'layer')}")
    if report.kept_quantized:
        layers = count(sum(kept["layers"] for kept in report.kept_quantized), "layer")
        card.note("partly-quantized", f"The file already had {layers} in {_existing_layouts(report)}, which were kept.")
    return card
