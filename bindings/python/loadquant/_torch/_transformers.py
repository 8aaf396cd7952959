"""Every use of transformers' private attributes. It does not import transformers, since any module may be given."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

# RWKV rescales these in place whenever it changes between training and inference.
_RESCALED_BY_RWKV = ("attention.output.weight", "feed_forward.value.weight")


def mark_loaded(tensor: torch.Tensor) -> None:
    """After loading, transformers fills each tensor that lacks this mark with noise."""
    vars(tensor)["_is_hf_initialized"] = True


def is_loaded(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_is_hf_initialized", False))


def float32_keys(model: Any) -> set[str]:
    """The weights that the model keeps in float32, whichever dtype it is loaded in."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(model.dtype)]
    return {key for key in model.state_dict() if any(re.search(pattern, key) for pattern in patterns)}


def given_state_dict(loader_variables: Mapping[str, Any]) -> Mapping[str, object]:
    """What `from_pretrained` was given in place of files."""
    return loader_variables["state_dict"] or {}


def rescaled_suffixes(model: torch.nn.Module) -> tuple[str, ...]:
    """How the keys end of the weights that the model changes in place when it runs."""
    return _RESCALED_BY_RWKV if any(hasattr(type(module), "_rescale_layers") for module in model.modules()) else ()


def set_quantization_config(model: Any, config: Mapping[str, Any]) -> None:
    model.config.quantization_config = config
    # Saving would join weights that the source file had as one, and quantized ones cannot be joined.
    model._weight_conversions = []
