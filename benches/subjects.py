"""Three real models for the benchmark of profiles. Each is recorded on some inputs, and scored on others."""

from __future__ import annotations

import pydoc_data.topics
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from accuracy import FLAN_T5, SCORED_TOKENS, SMOLLM, WINDOW, Reference, Weights, download, scored_windows
from diffusers import DDIMScheduler, UNet2DModel
from transformers import AutoTokenizer, T5EncoderModel

import loadquant

DDPM = "google/ddpm-cifar10-32"
RECORDED_TOPICS = ["compound", "formatstrings", "debugger", "execmodel"]
RECORDED_TOKENS = 1024
STEPS = 10


def recorded_windows(folder: Path, tokens: int, recording: int = 0) -> torch.Tensor:
    """Returns equal shares of four pages of Python's documentation. None of them is used for scoring.

    Each `recording` gets the next part of the pages.
    """
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    texts = [" ".join(pydoc_data.topics.topics[topic].split())[:10_000] for topic in RECORDED_TOPICS]
    share = tokens // len(texts)
    ids = [tokenizer(text, verbose=False).input_ids[recording * share :][:share] for text in texts]
    return torch.tensor(ids).reshape(-1, 1, min(share, WINDOW))


class Subject(ABC):
    """A model to measure. `weights` are its original weights, and `options` select its layers."""

    name: str
    model: Any
    weights: Weights
    options: dict[str, Any]
    recording = 0  # Each number gives other inputs to record.

    @abstractmethod
    def run_for_recording(self, tokens: int) -> None: ...

    @abstractmethod
    def score(self) -> float: ...

    def load(self, changed: Weights) -> None:
        # Not strict, because a file lacks the weights that are tied to others.
        self.model.load_state_dict(self.weights | changed, strict=False)

    def record(self, path: Path, tokens: int = RECORDED_TOKENS) -> Path:
        with loadquant.record(self.model) as profile:
            self.run_for_recording(tokens)
        profile.save(path)
        return path


class Language(Subject):
    """A language model, scored by the KL divergence of accuracy.py."""

    def __init__(self) -> None:
        self.reference = Reference()
        self.name, self.options = SMOLLM.partition("/")[2], {}
        self.model, self.weights = self.reference.model, self.reference.weights

    def run_for_recording(self, tokens: int) -> None:
        for window in recorded_windows(self.reference.folder, tokens, self.recording):
            self.model.model(window)

    def score(self) -> float:
        return self.reference.divergence(self.model)


class Encoder(Subject):
    """A text encoder, scored by the relative squared error of its output on the texts of accuracy.py."""

    def __init__(self) -> None:
        self.name, self.folder, self.options = FLAN_T5.partition("/")[2], download(FLAN_T5), {"recipe": "t5"}
        self.model = T5EncoderModel.from_pretrained(self.folder, dtype=torch.float32)
        self.weights = {key: tensor.clone() for key, tensor in self.model.state_dict().items()}
        self.windows = scored_windows(self.folder)[..., :SCORED_TOKENS]
        self.expected = self.outputs()

    def outputs(self) -> torch.Tensor:
        return torch.cat([self.model(window).last_hidden_state for window in self.windows])

    def run_for_recording(self, tokens: int) -> None:
        for window in recorded_windows(self.folder, tokens, self.recording):
            self.model(window)

    def score(self) -> float:
        return float((self.outputs() - self.expected).square().sum() / self.expected.square().sum())


class FlatConvolution(torch.nn.Module):
    """A convolution as a linear layer on patches, with columns in order of kernel position and channel."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.size, self.stride, self.padding = conv.kernel_size[0], conv.stride[0], conv.padding[0]
        self.flat = torch.nn.Linear(conv.weight[0].numel(), len(conv.weight))
        self.flat.load_state_dict({"weight": conv.weight.permute(0, 2, 3, 1).flatten(1), "bias": conv.bias})

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(images, [self.padding] * 4).permute(0, 2, 3, 1).contiguous()
        patches = padded.unfold(1, self.size, self.stride).unfold(2, self.size, self.stride)
        outputs: torch.Tensor = self.flat(patches.permute(0, 1, 2, 4, 5, 3).flatten(3))
        return outputs.permute(0, 3, 1, 2)


class Diffusion(Subject):
    """A diffusion model, recorded on two images and scored by the PSNR of eight others against the F32 model's."""

    def __init__(self) -> None:
        self.name, self.options = DDPM.partition("/")[2], {"recipe": "all-linear", "exclude": ["conv_in", "conv_out"]}
        self.model = UNet2DModel.from_pretrained(DDPM)  # type: ignore[no-untyped-call]
        self.scheduler: Any = DDIMScheduler.from_pretrained(DDPM)  # type: ignore[no-untyped-call]
        self.scheduler.set_timesteps(STEPS)
        for name, module in list(self.model.named_modules()):
            if isinstance(module, torch.nn.Conv2d):
                self.model.set_submodule(name, FlatConvolution(module))
        self.weights = {key: tensor.clone() for key, tensor in self.model.state_dict().items()}
        self.expected = self.latest = self.sample(8, seed=1)

    def sample(self, count: int, seed: int) -> torch.Tensor:
        images = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
        for step in self.scheduler.timesteps:
            images = self.scheduler.step(self.model(images, step).sample, step, images).prev_sample
        return (images / 2 + 0.5).clamp(0, 1)

    def run_for_recording(self, tokens: int) -> None:
        self.sample(2, seed=2 * self.recording)  # The scored images have an odd seed.

    def score(self) -> float:
        self.latest = self.sample(8, seed=1)
        return float(-10 * (self.latest - self.expected).square().mean().log10())
