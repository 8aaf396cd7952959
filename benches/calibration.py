"""Measures what a profile gains on three real models, as each format's engine decodes the weights.

Prints the tables of docs/accuracy.md, which describes the method.
"""

from __future__ import annotations

import argparse
import copy
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accuracy import SMOLLM, download, kitchen, print_header, print_row, round_trip
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from subjects import RECORDED_TOKENS, Diffusion, Encoder, Language, Subject

import loadquant

MAIN_FORMATS = ["w4a8", "nvfp4"]
RECORDINGS = 3
SMOOTHED_FORMATS = ["int8", "int8-convrot", "w4a8", "nvfp4", "int4-convrot"]
SUBJECTS: dict[str, Callable[[], Subject]] = {"language": Language, "encoder": Encoder, "diffusion": Diffusion}


def rounded_by_kitchen(inputs: torch.Tensor, format: str) -> torch.Tensor:
    rounded: torch.Tensor = kitchen.decode(kitchen.encode("x", inputs.flatten(0, -2), format), "x")
    return rounded.view_as(inputs)


def rounded_to_nvfp4(inputs: torch.Tensor) -> torch.Tensor:
    """Gives the values of comfy-kitchen's encoder and decoder, which are too slow on a CPU for an image's inputs."""
    blocks = inputs.reshape(-1, 16).clone()
    tensor_scale = torch.maximum(blocks.max(), -blocks.min()) / (448 * 6)
    for part in torch.split(blocks, 4096):
        codes = (part.abs().amax(1, keepdim=True) / 6 / tensor_scale).clamp_(max=448).to(torch.float8_e4m3fn)
        scales = (codes.float() * tensor_scale).clamp_(min=1e-30)
        # E2M1 has steps of 0.5 up to 2, and from there on of half the value's power of two.
        exponents = part.div_(scales).clamp_(-6, 6).view(torch.int32) & 0x7F800000
        steps = exponents.view(torch.float32).clamp_(min=1).mul_(0.5)
        part.div_(steps).round_().mul_(steps).mul_(scales)
    return blocks.view_as(inputs)


@contextmanager
def converted(
    subject: Subject, format: str, profile: Path | None, rounds_inputs: bool = False, smooth: bool = False
) -> Iterator[None]:
    def forward(layer: torch.nn.Module, factors: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
        inputs = inputs if factors is None else inputs * factors
        if rounds_inputs:
            inputs = rounded_to_nvfp4(inputs) if format == "nvfp4" else rounded_by_kitchen(inputs, "int8-convrot")
        return torch.nn.Linear.forward(layer, inputs)  # type: ignore[arg-type]

    decoded = round_trip(subject.weights, format, profile=profile, smooth=smooth, **subject.options)
    names = [key.removesuffix(".weight") for key in decoded if key.endswith(".weight")]
    subject.load(decoded)
    layers = {name: subject.model.get_submodule(name) for name in names}
    for name, layer in layers.items():
        layer.forward = partial(forward, layer, decoded.get(f"{name}.pre_quant_scale"))
    yield
    for layer in layers.values():
        del layer.forward
    subject.load({})


def score(
    subject: Subject, format: str, profile: Path | None, rounds_inputs: bool = False, smooth: bool = False
) -> float:
    with converted(subject, format, profile, rounds_inputs, smooth):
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


def smoothing(profile: Path, subjects: list[str]) -> None:
    """NVFP4 with its inputs rounded to 4 bits, as a GPU that has the format multiplies it."""
    sample = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) ** 3
    assert torch.equal(rounded_to_nvfp4(sample), rounded_by_kitchen(sample, "nvfp4"))
    print_header("Model", "No profile", "With a profile", "And smoothing")
    for name in subjects:
        subject = SUBJECTS[name]()
        # A score varies with the way that the roundings happen to fall, so several recordings are tried.
        scores: dict[bool, list[str]] = {False: [], True: []}
        for subject.recording in range(RECORDINGS):
            subject.record(profile)
            for smooth, found in scores.items():
                found.append(f"{score(subject, 'nvfp4', profile, True, smooth):.3g}")
        print_row(subject.name, f"{score(subject, 'nvfp4', None, True):.3g}", *map(", ".join, scores.values()))


def modules(profile: Path, subjects: list[str]) -> None:
    """loadquant's own modules with comfy-kitchen's CPU kernels. These round the inputs, except in `nvfp4`."""
    print_header("Model", "Format", "With a profile", "And smoothing")
    for name in subjects:
        subject = SUBJECTS[name]()
        original, options = subject.model, {"profile": subject.record(profile), "target": "none", **subject.options}
        for format in SMOOTHED_FORMATS:
            scores = []
            for smooth in (False, True):
                subject.model = copy.deepcopy(original)
                loadquant.quantize_model(subject.model, format=format, smooth=smooth, **options)
                scores.append(f"{subject.score():.3g}")
            print_row(subject.name, f"`{format}`", *scores)


def svdquant(profile: Path, subjects: list[str]) -> None:
    """The formats that round both sides to 4 bits, in loadquant's own modules with comfy-kitchen's CPU kernels."""
    variants: dict[str, dict[str, Any]] = {
        "`int4-convrot`": {"format": "int4-convrot", "smooth": False},
        "`int4-convrot`, smoothed": {"format": "int4-convrot"},
        "`svdquant`": {"format": "svdquant"},
    }
    print_header("Model", "Format", "Bits per weight", "Score of each recording")
    for name in subjects:
        subject = SUBJECTS[name]()
        original = subject.model
        profiles = []
        for subject.recording in range(RECORDINGS):
            profiles.append(subject.record(profile.with_name(f"{subject.recording}.safetensors")))
        for label, options in variants.items():
            scores = []
            for used in profiles:
                subject.model = copy.deepcopy(original)
                loadquant.quantize_model(subject.model, profile=used, target="none", **options, **subject.options)
                scores.append(f"{subject.score():.3g}")
            layers = [layer for layer in subject.model.modules() if hasattr(layer, "packed")]
            bits = 8 * sum(it.packed.numel() for it in layers) / sum(it.in_features * it.out_features for it in layers)
            print_row(subject.name, label, f"{bits:.2f}", ", ".join(scores))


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
    all_tables: list[Callable[..., None]] = [language, encoder, recordings, smoothing, modules, svdquant, images]
    tables = {table.__name__: table for table in all_tables}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    parser.add_argument("--picture", type=Path, help="where to save the images")
    parser.add_argument(
        "--subjects",
        nargs="+",
        choices=list(SUBJECTS),
        default=list(SUBJECTS),
        help="for smoothing, modules and svdquant",
    )
    arguments = parser.parse_args()
    tables |= {
        name: partial(tables[name], subjects=arguments.subjects) for name in ("smoothing", "modules", "svdquant")
    }
    tables["images"] = partial(images, picture=arguments.picture)
    warnings.filterwarnings("ignore", message=".*tokens")  # One recording is too short on purpose.
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for name in arguments.tables:
            print(f"\n{name}")
            tables[name](Path(folder, "profile.safetensors"))


if __name__ == "__main__":
    main()
