"""Compares three ways to choose each layer's format under a budget, at the same size and with the same rounding.

By position is the choice without a profile. The local estimate is what a profile from `record` gives. Gradients are
what `calibration="auto"` gives. docs/accuracy.md describes the method.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accuracy import FLAN_T5, SCORED_TOKENS, SMOLLM, download, print_header, print_row, scored_windows
from subjects import DDPM

import loadquant
from loadquant._torch import _profile_file
from loadquant._torch._calibration._command import write_profile

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OPTIONS: dict[str, Any] = {"target": "none"}


class Subject:
    """A model in BF16, which is scored in F32 with only its weights quantized."""

    def __init__(self, name: str, tokens: int) -> None:
        self.name = name
        if name == DDPM:
            self.model: Any = diffusers.UNet2DModel.from_pretrained(name, torch_dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
            self.inputs = self._denoising_steps()
        else:
            loader: Any = transformers.T5EncoderModel if name == FLAN_T5 else transformers.AutoModelForCausalLM
            self.model = loader.from_pretrained(name, dtype=torch.bfloat16)
            self.inputs = [(window[:, :tokens],) for window in scored_windows(Path(name))]
        self.values = sum(parameter.numel() for parameter in self.model.parameters())
        self._scored = copy.deepcopy(self.model).float()
        self._expected = self._outputs()

    def _denoising_steps(self) -> list[tuple[Any, ...]]:
        scheduler: Any = diffusers.DDIMScheduler.from_pretrained(DDPM)  # type: ignore[no-untyped-call]
        scheduler.set_timesteps(5)
        model, steps = copy.deepcopy(self.model).float(), []
        images = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(100))
        for step in scheduler.timesteps:
            steps.append((images, step))
            images = scheduler.step(model(images, step).sample, step, images).prev_sample
        return steps

    def _outputs(self) -> torch.Tensor:
        outputs = torch.cat([self._scored(*arguments)[0] for arguments in self.inputs])
        return outputs if self.name in (DDPM, FLAN_T5) else outputs.log_softmax(-1)

    def score(self, quantized: Any) -> float:
        """Returns the KL divergence, or the relative squared error of an output that is not logits."""
        torch.nn.Module.float(quantized)
        for key, parameter in self._scored.named_parameters():
            owner, _, name = key.rpartition(".")
            weight = getattr(quantized.get_submodule(owner), name)
            parameter.copy_(weight.weight if isinstance(weight, torch.nn.Module) else weight)
        outputs, expected = self._outputs(), self._expected
        if self.name in (DDPM, FLAN_T5):
            return float((outputs - expected).square().sum() / expected.square().sum())
        return float((expected.exp() * (expected - outputs)).sum(-1).mean())

    def write_profiles(self, folder: Path) -> tuple[Path, Path]:
        """Returns the profile of `calibration="auto"` without its sensitivities, and with them."""
        local, measured = (folder / f"{self.name.split('/')[1]}.{kind}.safetensors" for kind in ("local", "measured"))
        if not measured.exists():
            with tempfile.TemporaryDirectory() as encoder:
                if self.name == FLAN_T5:  # The repository has a decoder too.
                    self.model.save_pretrained(encoder)
                    transformers.AutoTokenizer.from_pretrained(download(FLAN_T5)).save_pretrained(encoder)
                contents = write_profile(encoder if self.name == FLAN_T5 else self.name, str(measured), None, None)
            local.write_bytes(_profile_file.serialize(dataclasses.replace(contents, sensitivity={})))
        return local, measured


def by_position(subject: Subject, budget: int, profile: Path) -> Any:
    """Chooses the formats without the profile, and then rounds with it."""
    keys = defaultdict(list)
    for layer in loadquant.quantize_model(copy.deepcopy(subject.model), budget=budget, **OPTIONS).layers:
        if layer["format"]:
            keys[layer["format"]].append(layer["name"])
    model = copy.deepcopy(subject.model)
    for format, included in keys.items():
        # A budget that cannot be met quantizes every included layer, of any kind.
        report = loadquant.quantize_model(
            model, format=format, include=included, budget="1%", profile=profile, **OPTIONS
        )
        assert report.converted == len(included), report
    return model


def by_profile(subject: Subject, budget: int, profile: Path) -> Any:
    model = copy.deepcopy(subject.model)
    loadquant.quantize_model(model, budget=budget, profile=profile, **OPTIONS)
    return model


@torch.no_grad()
def main() -> None:
    names = {"smollm": SMOLLM, "t5": FLAN_T5, "ddpm": DDPM, "granite": GRANITE}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(names), help=f"any of: {', '.join(names)}")
    parser.add_argument("--bits", nargs="*", type=float, default=[5, 5.75, 6.5], help="the mean bits of all parameters")
    parser.add_argument("--tokens", type=int, default=SCORED_TOKENS, help="the length of each of the four texts")
    parser.add_argument("--profiles", type=Path, help="a folder in which the profiles are kept for the next run")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_header("Model", "Bits", "By position", "Local estimate", "Gradients")
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.models:
            subject = Subject(names[name], arguments.tokens)
            local, measured = subject.write_profiles(arguments.profiles or Path(temporary))
            for bits in arguments.bits:
                budget = int(subject.values * bits / 8)
                base = subject.score(by_position(subject, budget, local))
                scores = [subject.score(by_profile(subject, budget, profile)) for profile in (local, measured)]
                cells = [f"{score:.3g} ({score / base:.2f})" for score in scores]
                print_row(subject.name.split("/")[1], f"{bits:g}", f"{base:.3g}", *cells)


if __name__ == "__main__":
    main()
