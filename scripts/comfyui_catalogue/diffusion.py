"""Builds a specimen of each diffusion model that ComfyUI supports."""

from __future__ import annotations

import copy
import json
from dataclasses import dataclass
from typing import Any

import comfy.model_detection
import comfy.supported_models
import torch

from .diffusion_seeds import SEEDS, Seed
from .specimen import Specimen, StateDict, name_in, quietly, stored_tensors
from .trial import Watch


@dataclass(frozen=True, eq=False)
class DiffusionSpecimen(Specimen):
    kind = "diffusion"
    metadata: dict[str, str]
    # The tensors that a checkpoint stores for this model outside the model's prefix.
    beside: StateDict
    model: Any
    watch: Watch

    def identify(self, tensors: StateDict) -> str | None:
        config = _detected(tensors, {})
        return None if config is None else type(config).__name__

    def detect(self, tensors: StateDict) -> object:
        config = _detected(tensors, self.metadata)
        return None if config is None else {"class": type(config).__name__, **config.unet_config}

    def load(self, tensors: StateDict) -> dict[str, bool]:
        return self.watch.during(lambda: self.model.load_model_weights(dict(tensors)), tensors)

    def left_whole(self, keys: list[str]) -> list[str]:
        passed = self.model.model_config.process_unet_state_dict(dict(self.tensors))
        whole = {id(tensor) for tensor in passed.values()}
        return [key for key in keys if id(self.tensors[key]) in whole]


def names() -> set[str]:
    return {cls.__name__ for cls in comfy.supported_models.models}


def labels() -> list[str]:
    """Covers only the seeds that this version of ComfyUI supports."""
    return [label for label in SEEDS if name_in(label) in names()]


def specimens(full_depth: bool = False) -> list[DiffusionSpecimen]:
    classes = {cls.__name__: cls for cls in comfy.supported_models.models}
    unseeded = classes.keys() - map(name_in, SEEDS)
    if unseeded:
        raise LookupError(f"diffusion_seeds.py has no seed for {', '.join(sorted(unseeded))}")
    with quietly():
        return [_grow(label, classes[name_in(label)], SEEDS[label], full_depth) for label in labels()]


def _grow(label: str, cls: Any, seed: Seed, full_depth: bool) -> DiffusionSpecimen:
    """Rebuilds the model from the detected sizes until the two agree, so a seed only has to be detectable."""
    metadata = {"config": json.dumps({"transformer": seed.metadata})} if seed.metadata else {}
    depths = {key: depth if full_depth else min(depth, seed.shallow) for key, depth in seed.depths.items()}
    config = cls(seed.sizes | depths | seed.metadata | cls.unet_config)
    beside = seed.beside()
    for _ in range(4):
        try:
            model = _build(cls(copy.deepcopy(config.unet_config)), beside, seed.device)
            tensors = seed.publish(stored_tensors(model.diffusion_model))
            detected = _detected(tensors | beside, metadata)
        except Exception as cause:
            raise RuntimeError(f"the seed of {label} does not build") from cause
        if type(detected) is not cls:
            raise RuntimeError(f"the seed of {label} is detected as {type(detected).__name__}")
        if detected.unet_config == config.unet_config:
            return DiffusionSpecimen(label, tensors | beside, metadata, beside, model, Watch(model.diffusion_model))
        config = detected
    raise RuntimeError(f"{label} is never detected with the sizes that it was built from")


def _detected(tensors: StateDict, metadata: dict[str, str]) -> Any:
    config = comfy.model_detection.detect_unet_config(tensors, "", metadata=metadata)
    return config and comfy.model_detection.model_config_from_unet_config(config, tensors)


def _build(config: Any, beside: StateDict, device: torch.device | None) -> Any:
    """Builds the model as ComfyUI does for a file with a quantization marker."""
    config.quant_config = {"mixed_ops": True}
    config.set_inference_dtype(torch.bfloat16, torch.bfloat16)
    return config.get_model(dict(beside), "", device=device)
