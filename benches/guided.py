"""What a profile gains on three real models, as each format's consumer decodes the weights.

Prints the tables of docs/accuracy.md, which describes the method.
"""

from __future__ import annotations

import argparse
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from accuracy import COMFY, SMOLLM, Weights, download, kitchen, print_header, print_row, round_trip
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from subjects import Diffusion, Encoder, Language, Subject

import loadquant

MAIN_FORMATS = ["nvfp4", "w4a8", "int4-convrot", "int8-convrot"]
# The arithmetic with which each format's kernel rounds a layer's input.
ACTIVATIONS = {"nvfp4": "nvfp4", "w4a8": "int8-convrot", "int4-convrot": "int4-convrot", "int8-convrot": "int8-convrot"}
LORA_RANK = 32


@contextmanager
def converted(subject: Subject, format: str, profile: Path | None, rounds_inputs: bool = False) -> Iterator[None]:
    def forward(layer: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        rounded = kitchen.decode(kitchen.encode("x", inputs.flatten(0, -2), ACTIVATIONS[format]), "x")
        return torch.nn.Linear.forward(layer, rounded.view_as(inputs))  # type: ignore[arg-type]

    decoded = round_trip(subject.weights, format, profile=profile, **subject.options)
    subject.load(decoded)
    layers = [subject.model.get_submodule(key.removesuffix(".weight")) for key in decoded if rounds_inputs]
    for layer in layers:
        layer.forward = partial(forward, layer)
    yield
    for layer in layers:
        del layer.forward
    subject.load({})


def score(subject: Subject, format: str, profile: Path | None, rounds_inputs: bool = False) -> float:
    with converted(subject, format, profile, rounds_inputs):
        return subject.score()


def print_reach(subject: Subject, profile: Path) -> None:
    """FP8's margin must cover this."""
    with loadquant.record(subject.model) as recording:
        subject.score()
    recording.save(scored := profile.with_name("scored"))
    recorded = load_file(profile)
    reached = load_file(scored)
    ratios = [float(reached[name] / amax) for name, amax in recorded.items() if name.startswith("amax/")]
    print(f"\nThe scored inputs of {subject.name} reach at most {max(ratios):.2f} times a layer's recorded amax.")


def gains(subject: Subject, profile: Path, formats: list[str], rounds_inputs: bool = False) -> None:
    print_header("format", "unguided", "guided", "ratio")
    for format in formats:
        plain, guided = (score(subject, format, used, rounds_inputs) for used in (None, profile))
        print_row(format, f"{plain:.3g}", f"{guided:.3g}", f"{guided / plain:.2f}")


def language(profile: Path) -> None:
    subject = Language()
    gains(subject, subject.record(profile), [*COMFY, "mxfp4", "fp8-channel", "fp8-block"])
    print_reach(subject, profile)


def encoder(profile: Path) -> None:
    subject = Encoder()
    gains(subject, subject.record(profile), MAIN_FORMATS)
    print_reach(subject, profile)


def activations(profile: Path) -> None:
    subject = Language()
    gains(subject, subject.record(profile), MAIN_FORMATS, rounds_inputs=True)


def without_a_lora(tuned: Weights, base: Weights) -> Weights:
    """The model that becomes `tuned` once a LoRA is merged: the one that is extracted from the fine-tune."""
    result = {}
    for key in (key for key in tuned if key.endswith("_proj.weight")):
        left, sizes, right = torch.linalg.svd(tuned[key].float() - base[key].float(), full_matrices=False)
        result[key] = tuned[key] - left[:, :LORA_RANK] * sizes[:LORA_RANK] @ right[:LORA_RANK]
    return result


def recordings(profile: Path) -> None:
    subject, formats = Language(), MAIN_FORMATS[:2]
    base = load_file(download(SMOLLM.removesuffix("-Instruct")) / "model.safetensors")

    def row(label: str) -> None:
        print_row(label, *(f"{score(subject, format, profile):.3g}" for format in formats))

    print_header("recorded on", *formats)
    for tokens in (128, 1024):
        subject.record(profile, tokens)
        row(f"{tokens:,} tokens")
    with converted(subject, "int8-convrot", None, rounds_inputs=True):
        subject.record(profile)
    row("the model in int8-convrot")
    for label, weights in [
        ("the model before a LoRA", without_a_lora(subject.weights, base)),
        ("the base model", base),
    ]:
        subject.load(weights)
        subject.record(profile)
        row(label)


def images(profile: Path, picture: Path | None = None) -> None:
    subject = Diffusion()
    subject.record(profile)
    rows = {"F32": subject.expected}
    print_header("format", "unguided", "guided", "gain")
    for format in [*MAIN_FORMATS, "mxfp8"]:
        scores = []
        for label, used in [(format, None), (f"{format}, guided", profile)]:
            scores.append(score(subject, format, used))
            rows |= {f"{label}\n{scores[-1]:.1f} dB": subject.latest} if format in MAIN_FORMATS[:3] else {}
        print_row(format, *(f"{value:.1f}" for value in (*scores, scores[1] - scores[0])))
    print_reach(subject, profile)
    if picture is not None:
        draw(rows).save(picture, optimize=True)


def draw(rows: dict[str, torch.Tensor], side: int = 64, margin: int = 130) -> Image.Image:
    picture = Image.new("RGB", (margin + 8 * side, len(rows) * (side + 2)), "white")
    for number, (label, batch) in enumerate(rows.items()):
        strip = Image.fromarray((torch.cat(list(batch), dim=2).permute(1, 2, 0) * 255).round().byte().numpy())
        picture.paste(strip.resize((8 * side, side), Image.Resampling.NEAREST), (margin, number * (side + 2)))
        ImageDraw.Draw(picture).text((4, number * (side + 2) + 16), label, "black", font_size=12)
    return picture


def main() -> None:
    tables = {table.__name__: table for table in (language, encoder, images, activations, recordings)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    parser.add_argument("--picture", type=Path, help="where to save the images")
    arguments = parser.parse_args()
    tables["images"] = partial(images, picture=arguments.picture)
    warnings.filterwarnings("ignore", message=".*too few tokens")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for name in arguments.tables:
            print(f"\n{name}")
            tables[name](Path(folder, "profile.safetensors"))


if __name__ == "__main__":
    main()
