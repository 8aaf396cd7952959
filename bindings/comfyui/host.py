"""The services that a conversion needs from the running ComfyUI. The tests replace them with a mock."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.float
import comfy.lora
import comfy.model_management
import comfy.utils
import comfy.weight_adapter
import torch

from . import measuring, sockets, status
from .learned import Store
from .library import loadquant
from .machine import Machine
from .parts import Factors, Patch, StateDict


class ComfyHost:
    def device(self, on_cpu: bool = False) -> torch.device:
        return torch.device("cpu" if on_cpu else comfy.model_management.get_torch_device())

    def machine(self, on_cpu: bool = False) -> Machine:
        return measuring.machine(self.device(on_cpu))

    def cache_folder(self) -> Path:
        return sockets.own_folder("loadquant_cache")

    def learned_profiles(self) -> Store:
        return status.learned_profiles()

    def name_of(self, path: Path) -> str:
        return sockets.name_of(path)

    def read(self, path: Path) -> tuple[StateDict, dict[str, str]]:
        """Reads a whole model, given its file, any of its shards or their index."""
        model = loadquant.model_files(path)
        tensors: StateDict = {}
        for file in model.files:
            read, metadata = read_file(file)
            tensors.update({key: _as_tensor(value) for key, value in read.items() if isinstance(key, str)})
        return tensors, dict(model.metadata or metadata or {})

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

    def factors(self, patch: Patch) -> Factors | None:
        """Returns the two matrices of an ordinary LoRA, or None for DoRA, LoKr and the other kinds."""
        if type(patch.change) is not comfy.weight_adapter.LoRAAdapter or patch.function is not None:
            return None
        up, down, alpha, *extras = patch.change.weights
        if any(extra is not None for extra in extras) or (up.ndim, down.ndim) != (2, 2) or len(down) == 0:
            return None
        return Factors(up, down, patch.strength * (1.0 if alpha is None else alpha / len(down)))

    def resizes(self, patch: Patch, weight: torch.Tensor, key: str) -> bool:
        return tuple(comfy.lora.calculate_shape(_as_comfy(patch), weight, key)) != tuple(weight.shape)

    def round_to(self, weight: torch.Tensor, dtype: torch.dtype, key: str) -> torch.Tensor:
        """Rounds to unscaled FP8 stochastically, as ComfyUI does, so that a small change survives on average."""
        rounded: torch.Tensor = comfy.float.stochastic_rounding(weight, dtype, seed=comfy.utils.string_to_seed(key))
        return rounded


def read_file(path: str) -> tuple[dict[Any, Any], dict[str, str] | None]:
    """Reads one file with ComfyUI's reader, whose errors name neither the file nor the cause."""
    try:
        tensors, metadata = comfy.utils.load_torch_file(path, safe_load=True, return_metadata=True)
        return tensors, metadata
    except Exception as cause:  # Each of ComfyUI's readers has its own errors.
        if isinstance(cause, PermissionError) or loadquant.integration.is_out_of_memory(cause):
            raise
        problem = f"{Path(path).name}: cannot read the file: {cause}"
        if path.lower().endswith((".safetensors", ".sft")):
            try:
                loadquant.plan(path, format="bf16")  # This reads only the header.
            except loadquant.LoadquantError as diagnosis:
                problem = str(diagnosis) if diagnosis.code == loadquant.ErrorCode.INVALID_FILE else problem
        raise loadquant.LoadquantError(problem, loadquant.ErrorCode.INVALID_FILE) from cause


def _as_tensor(value: object) -> torch.Tensor:
    """A pickle may contain other values, whose keys must be kept: a number may be a scale, and `v_pred` is a flag."""
    if isinstance(value, torch.Tensor):
        return value
    return torch.tensor(value) if isinstance(value, float) else torch.empty(0, dtype=torch.uint8)


def _as_comfy(patch: Patch) -> list[tuple[Any, ...]]:
    return [(patch.strength, patch.change, 1.0, patch.offset, patch.function)]
