"""The running ComfyUI, as a conversion sees it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.float
import comfy.lora
import comfy.model_management
import comfy.quant_ops
import comfy.utils
import folder_paths
import torch

from .machine import Machine
from .parts import Patch, StateDict


class ComfyHost:
    def machine(self) -> Machine:
        management = comfy.model_management
        device = management.get_torch_device()
        is_nvidia = device.type == "cuda" and management.is_nvidia()
        families = {"fp8": "fp8", "fp8-e5m2": "fp8", "mxfp8": "mxfp8", "nvfp4": "nvfp4"}
        # An older ComfyUI lacks the question for a format that it does not know.
        asks = {format: getattr(management, f"supports_{family}_compute", None) for format, family in families.items()}
        kitchen = getattr(comfy.quant_ops, "ck", None)
        return Machine(
            capability=torch.cuda.get_device_capability(device) if is_nvidia else None,
            algorithms=set(comfy.quant_ops.QUANT_ALGOS) if kitchen else set(),
            emulated={format for format, ask in asks.items() if not (is_nvidia and ask and ask(device))},
            has_kernels=kitchen is not None and kitchen.registry.is_available("cuda"),
            torch_version=management.torch_version_numeric,
            cuda_version=int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None,
        )

    def cache_folder(self) -> Path:
        """A `loadquant_cache` entry in extra_model_paths.yaml moves it."""
        if "loadquant_cache" in folder_paths.folder_names_and_paths:
            return Path(folder_paths.get_folder_paths("loadquant_cache")[0])
        return Path(folder_paths.models_dir) / "loadquant_cache"

    def read(self, path: Path) -> tuple[StateDict, dict[str, str]]:
        tensors, metadata = comfy.utils.load_torch_file(str(path), safe_load=True, return_metadata=True)
        return {key: _as_tensor(value) for key, value in tensors.items() if isinstance(key, str)}, dict(metadata or {})

    def progress_bar(self) -> Callable[[int, int, str], None]:
        bar = comfy.utils.ProgressBar(1)

        def update(done: int, total: int, _name: str) -> None:
            self.check_interrupt()
            bar.update_absolute(done, max(total, 1))

        return update

    def check_interrupt(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()

    def apply(self, patch: Patch, weight: torch.Tensor, key: str) -> torch.Tensor:
        merged: torch.Tensor = comfy.lora.calculate_weight(_as_comfy(patch), weight, key, torch.float32)
        return merged

    def resizes(self, patch: Patch, weight: torch.Tensor, key: str) -> bool:
        return tuple(comfy.lora.calculate_shape(_as_comfy(patch), weight, key)) != tuple(weight.shape)

    def round_to(self, weight: torch.Tensor, dtype: torch.dtype, key: str) -> torch.Tensor:
        """Rounds to unscaled FP8 as ComfyUI does: at random, so that a small change survives on average."""
        rounded: torch.Tensor = comfy.float.stochastic_rounding(weight, dtype, seed=comfy.utils.string_to_seed(key))
        return rounded


def _as_tensor(value: object) -> torch.Tensor:
    """A pickle may hold other values. Their keys must stay: a number may be a scale, and `v_pred` is a flag."""
    if isinstance(value, torch.Tensor):
        return value
    return torch.tensor(value) if isinstance(value, float) else torch.empty(0, dtype=torch.uint8)


def _as_comfy(patch: Patch) -> list[tuple[Any, ...]]:
    return [(patch.strength, patch.change, 1.0, patch.offset, patch.function)]
