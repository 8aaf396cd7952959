"""Rejects checkpoints that are already quantized. `from_pretrained` would drop the scales and load wrong weights."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterable, Mapping

import torch
from safetensors import safe_open  # Both libraries require it.

from .._errors import ErrorCode, tensor_error

_SCALE = re.compile(r"scale|quant|^weight_|^SCB$")
# The safetensors dtypes that unquantized weights can have.
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class StoredTensors:
    """The names and kinds of a checkpoint's tensors. A weight and its scale may come in different shards."""

    def __init__(self) -> None:
        self._tensors: dict[str, tuple[torch.dtype, int]] = {}
        self._own_names: set[str] = set()

    def expect(self, model: torch.nn.Module) -> None:
        """Records the model's own tensor names, so that a scale which the model loads is not reported as dropped."""
        self._own_names = {key.rpartition(".")[2] for key in model.state_dict()}

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def check_state_dict(self, state: Mapping[str, object]) -> None:
        self._add(state)
        self._check()

    def check_files(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        """Reads only their headers."""
        for path in map(str, paths):
            if path.endswith(".safetensors"):
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (The file is not a dict.)
                        stored = file.get_slice(key)
                        self._tensors[key] = _kind(stored.get_dtype()), len(stored.get_shape())
            elif zipfile.is_zipfile(path):  # torch's older format predates these layouts.
                self._add(torch.load(path, map_location="meta", weights_only=True, mmap=True))
        self._check()

    def _add(self, state: Mapping[str, object]) -> None:
        self._tensors |= {key: (it.dtype, it.ndim) for key, it in state.items() if isinstance(it, torch.Tensor)}

    def _check(self) -> None:
        scales: dict[str, list[str]] = {}
        for key in self._tensors:
            layer, _, name = key.rpartition(".")
            if _SCALE.search(name) and name not in self._own_names:
                scales.setdefault(layer, []).append(name)
        has_integer_weights = any(name.startswith("weight_") for name in self._own_names)
        for key, (dtype, dimensions) in sorted(self._tensors.items()):
            if dimensions < 2 or (dtype.is_floating_point and dtype.itemsize > 1):
                continue
            layer, _, name = key.rpartition(".")
            # Stacked experts have their scales under their own name. FP8 with no scale is a plain cast, and loads.
            is_scaled = any("weight" in name or it.startswith(f"{name}_") for it in scales.get(layer, ()) if it != name)
            if is_scaled or (name == "weight" and not dtype.is_floating_point and not has_integer_weights):
                cause = (
                    "the checkpoint is already quantized, in a layout that from_pretrained cannot read. Load the "
                    "original model, or dequantize this one first: loadquant convert IN OUT --format bf16"
                )
                raise tensor_error(key, cause, ErrorCode.UNSUPPORTED)


def _kind(name: str) -> torch.dtype:
    return _FLOATS.get(name) or (torch.float8_e4m3fn if name.startswith("F") else torch.int8)
