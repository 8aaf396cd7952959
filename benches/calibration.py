"""Measures what a profile gains on three real models, as each format's engine decodes the weights.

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
from accuracy import SMOLLM, download, kitchen, print_header, print_row, round_trip
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from subjects import RECORDED_TOKENS, Diffusion, Encoder, Language, Subject

import loadquant

MAIN_FORMATS = ["w4a8", "nvfp4"]
# The format to which each format's kernel rounds a layer's input.
ACTIVATIONS = {"nvfp4": "nvfp4", "w4a8": "int8-convrot", "int8-convrot": "int8-convrot"}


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


def print_input_range(subject: Subject, profile: Path) -> None:
    """Prints how far new inputs exceed the recorded ones. The margin of an input scale must cover this."""
    with loadquant.record(subject.model) as recording:
        subject.score()
    recording.save(scored := profile.with_name("scored"))
    recorded = load_file(profile)
    reached = load_file(scored)
    ratios = [float(reached[name] / amax) for name, amax in recorded.items() if name.startswith("amax/")]
    print(f"\nThe scored inputs of {subject.name} reach at most {max(ratios):.2f} times a layer's recorded amax.")


def gains(subject: Subject, profile: Path, formats: list[str], rounds_inputs: bool = False) -> None:
    print_header("Format", "No profile", "With a profile")
    for format in formats:
        print_row(f"`{format}`", *(f"{score(subject, format, used, rounds_inputs):.3g}" for used in (None, profile)))


def language(profile: Path) -> None:
    subject = Language()
    gains(subject, subject.record(profile), ["int8-convrot", "mxfp8", "w6a8", *MAIN_FORMATS, "w3a8"])
    print_input_range(subject, profile)
    print("\nWith each layer's input rounded as the format's kernel rounds it:")
    gains(subject, profile, MAIN_FORMATS, rounds_inputs=True)


def encoder(profile: Path) -> None:
    subject = Encoder()
    gains(subject, subject.record(profile), MAIN_FORMATS)
    print_input_range(subject, profile)


def recordings(profile: Path) -> None:
    subject = Language()

    def row(label: str, tokens: int = RECORDED_TOKENS) -> None:
        subject.record(profile, tokens)
        print_row(label, f"{score(subject, 'w4a8', profile):.3g}")

    print_header("Recorded on", "KL in `w4a8`")
    row("Only 128 tokens", 128)
    with converted(subject, "int8-convrot", None, rounds_inputs=True):
        row("The model in `int8-convrot`")
    subject.load(load_file(download(SMOLLM.removesuffix("-Instruct")) / "model.safetensors"))
    row("The base model, before its fine-tuning")


def images(profile: Path, picture: Path | None = None) -> None:
    subject = Diffusion()
    subject.record(profile)
    rows = {"F32": subject.expected}
    print_header("Format", "No profile", "With a profile")
    for format in MAIN_FORMATS:
        scores = []
        for label, used in [(format, None), (f"{format}, with profile", profile)]:
            scores.append(f"{score(subject, format, used):.1f} dB")
            rows[f"{label}\n{scores[-1]}"] = subject.latest
        print_row(f"`{format}`", *scores)
    print_input_range(subject, profile)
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
    tables = {table.__name__: table for table in (language, encoder, recordings, images)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    parser.add_argument("--picture", type=Path, help="where to save the images")
    arguments = parser.parse_args()
    tables["images"] = partial(images, picture=arguments.picture)
    warnings.filterwarnings("ignore", message=".*tokens")  # One recording is too short on purpose.
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for name in arguments.tables:
            print(f"\n{name}")
            tables[name](Path(folder, "profile.safetensors"))


if __name__ == "__main__":
    main()
