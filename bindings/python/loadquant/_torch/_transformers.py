"""All uses of transformers' private attributes. transformers is not imported, because a model may not need it."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

# RWKV rescales these in place whenever it changes between training and inference.
_RESCALED_BY_RWKV = ("attention.output.weight", "feed_forward.value.weight")
_EXPERTS_IMPLEMENTATION = "loadquant"


def mark_loaded(tensor: torch.Tensor) -> None:
    """Marks a tensor as loaded. transformers randomly initializes every tensor without this mark."""
    vars(tensor)["_is_hf_initialized"] = True


def is_loaded(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_is_hf_initialized", False))


def float32_keys(model: Any) -> set[str]:
    """Returns the keys of the weights that the model keeps in float32, regardless of the requested dtype."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(model.dtype)]
    return {key for key in model.state_dict() if any(re.search(pattern, key) for pattern in patterns)}


def given_state_dict(loader_variables: Mapping[str, Any]) -> Mapping[str, object]:
    """Returns the state dict that was passed to `from_pretrained` instead of files."""
    return loader_variables["state_dict"] or {}


def model_arguments(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments that repeat a `from_pretrained`, given that method's local variables."""
    config = copy.deepcopy(variables["config"])
    del config.quantization_config
    names = (
        "dtype",
        "variant",
        "use_safetensors",
        "weights_only",
        "key_mapping",
        "ignore_mismatched_sizes",
        "trust_remote_code",
        "device_map",
        "max_memory",
    )
    arguments = {
        **variables["download_kwargs"],
        **variables["model_kwargs"],
        **{name: variables[name] for name in names},
    }
    return {**arguments, "config": config, "force_download": False}


def rescaled_suffixes(model: torch.nn.Module) -> tuple[str, ...]:
    """Returns the key suffixes of the weights that the model modifies in place at run time."""
    return _RESCALED_BY_RWKV if any(hasattr(type(module), "_rescale_layers") for module in model.modules()) else ()


def register_experts(forward: Callable[..., torch.Tensor]) -> None:
    """Adds an implementation to transformers' interface for experts, if any model has imported that."""
    if (moe := sys.modules.get("transformers.integrations.moe")) is not None:
        moe.ALL_EXPERTS_FUNCTIONS.register(_EXPERTS_IMPLEMENTATION, forward)


def use_own_experts(module: Any, forward: Callable[..., torch.Tensor]) -> None:
    """Makes one module use `forward`. It gets its own config, so unquantized experts keep their implementation."""
    register_experts(forward)
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = _EXPERTS_IMPLEMENTATION


def set_quantization_config(model: Any, config: Mapping[str, Any]) -> None:
    model.config.quantization_config = config
    # Saving would concatenate weights that were fused in the source file, which is impossible once they are quantized.
    model._weight_conversions = []
