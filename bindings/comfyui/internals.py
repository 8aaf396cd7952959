"""Every use of ComfyUI's private API: what the nodes replace in its objects, and the internal names that they read.

Check this file first when a new release of ComfyUI breaks the nodes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import comfy.ops
import comfy.quant_ops
import torch
from comfy.patcher_extension import CallbacksMP
from comfy.quant_ops import QuantizedTensor

from .library import loadquant
from .parts import StateDict

KEY = "loadquant"


def kitchen() -> Any:
    """The comfy-kitchen that ComfyUI has imported, or None."""
    return getattr(comfy.quant_ops, "ck", None)


def reads_markers(module: torch.nn.Module | None) -> bool:
    """Whether ComfyUI would load this layer quantized. It makes such classes anew for each model."""
    return any(kind.__qualname__.startswith("mixed_precision_ops.") for kind in type(module).__mro__)


def with_all_weights(model: torch.nn.Module) -> torch.nn.Module:
    """Some of ComfyUI's layers have no weight until one is loaded, and its key maps list only those that exist."""
    for module in model.modules():
        # A quantizable linear layer does not even have the attribute.
        if getattr(module, "weight", None if isinstance(module, comfy.ops.CastWeightBiasOp) else True) is None:
            module.weight = torch.nn.Parameter(torch.empty(0, device="meta"))
    return model


def trace_load(clip: Any, state_dicts: list[StateDict]) -> StateDict:
    """The tensor that each weight of a text encoder would get from these files. Nothing is loaded."""
    received: StateDict = {}

    def record(module_name: str, tensors: StateDict, prefix: str, *_: object) -> None:
        own = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        received.update({f"{module_name}.{leaf}": tensor for leaf, tensor in own.items() if "." not in leaf})

    for name, module in clip.cond_stage_model.named_modules():
        module._load_from_state_dict = partial(record, name)
    for tensors in state_dicts:
        clip.load_sd(tensors)
    return received


def unfused() -> AbstractContextManager[object]:
    """ComfyUI folds an MLP's activation into an INT8 layer's kernel, and then never calls the layer itself."""

    def one_after_the_other(linear: Any, inputs: torch.Tensor, input_act: str) -> Any:
        return linear(comfy.ops.INPUT_ACT_EAGER[input_act](inputs))

    # An older ComfyUI has no such function, and nothing that calls it.
    return mock.patch.object(comfy.ops, "linear_input_act", one_after_the_other, create=True)


def load_behind(patcher: Any) -> object:
    """The `load` that `adopt` was given. For a model from another loader, it is something else."""
    _, arguments, *_ = patcher.cached_patcher_init or (None, ())
    return arguments[0] if arguments else None


def adopt(patcher: Any, reload: Callable[..., Any], load: object) -> None:
    """Has ComfyUI call `reload(load)` for a second copy of the model, and adapts the patcher and its future clones.

    ComfyUI's merge and LoRA nodes then see the weights of quantized layers, and not their codes and scales.
    """
    patcher.cached_patcher_init = (reload, (load,))
    layers = _quantized_layers(patcher.model)
    for kind in {type(layer) for layer in layers.values() if isinstance(layer, torch.nn.Embedding)}:
        _make_patchable(kind)
    if layers:
        _override_methods(patcher)
        patcher.add_callback_with_key(CallbacksMP.ON_CLONE, KEY, lambda _, clone: _override_methods(clone))
        patcher.add_callback_with_key(CallbacksMP.ON_REGISTER_ALL_HOOK_PATCHES, KEY, _refuse_weight_hooks)


def _quantized_layers(model: torch.nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(getattr(module, "weight", None), QuantizedTensor)}


def _override_methods(patcher: Any) -> None:
    # A strong reference would be a cycle, and would keep the model in memory after ComfyUI has dropped it.
    reference = weakref.ref(patcher)
    patcher.model_state_dict = partial(_model_state_dict, reference)
    patcher.add_patches = partial(_add_patches, reference)
    patcher.get_key_patches = partial(_get_key_patches, reference)


def _get_key_patches(reference: weakref.ref[Any], filter_prefix: str | None = None) -> Any:
    patcher: Any = reference()
    _refuse_smoothed(patcher, patcher.model_state_dict(filter_prefix))
    return type(patcher).get_key_patches(patcher, filter_prefix)


def _add_patches(
    reference: weakref.ref[Any], patches: dict[Any, Any], strength_patch: float = 1.0, strength_model: float = 1.0
) -> Any:
    patcher: Any = reference()
    _refuse_smoothed(patcher, {key if isinstance(key, str) else key[0] for key in patches})
    # A LoRA at -1 has these strengths too, but only a merge's patches are lists.
    if strength_patch == -strength_model != 0 and any(isinstance(patch, list) for patch in patches.values()):
        raise loadquant.LoadquantError(
            "The difference between two models is often smaller than a quantized model's rounding error. "
            "Subtract unquantized models.",
            loadquant.ErrorCode.UNSUPPORTED,
        )
    return type(patcher).add_patches(patcher, patches, strength_patch, strength_model)


def _model_state_dict(reference: weakref.ref[Any], *arguments: Any, **options: Any) -> StateDict:
    """Has one entry for each quantized weight: a tensor that is decoded when it is computed with."""
    patcher: Any = reference()
    state: StateDict = type(patcher).model_state_dict(patcher, *arguments, **options)
    for name, layer in _quantized_layers(patcher.model).items():
        if f"{name}.weight" in state and not hasattr(layer, "pre_quant_scale"):
            for key in layer.state_dict(prefix=f"{name}.").keys() - {f"{name}.bias"}:
                del state[key]
            state[f"{name}.weight"] = layer.weight
    return state


def _refuse_smoothed(patcher: Any, keys: Collection[str]) -> None:
    """A smoothed layer's weight is not on the scale of a LoRA's change, or of another model's weight."""
    for name, layer in _quantized_layers(patcher.model).items():
        if hasattr(layer, "pre_quant_scale") and f"{name}.weight" in keys:
            raise loadquant.LoadquantError(
                f"{name} has a pre_quant_scale, which ComfyUI's merge and LoRA nodes would ignore. "
                "Give LoRAs to the loader's loras input, or set its format to bf16.",
                loadquant.ErrorCode.UNSUPPORTED,
            )


def _refuse_weight_hooks(patcher: Any, *_: object) -> None:
    if any(patcher.hook_patches.values()):
        raise loadquant.LoadquantError(
            "ComfyUI's hook LoRAs cannot patch a quantized model. Use an ordinary LoRA node, or an unquantized model.",
            loadquant.ErrorCode.UNSUPPORTED,
        )


def _make_patchable(embedding: Any) -> None:
    """ComfyUI makes these classes anew for each model, so no other model changes."""
    if hasattr(embedding, "set_weight"):
        return
    # Without these, a patch is added to a temporary copy of the weight and is lost.
    linear = comfy.ops.mixed_precision_ops().Linear
    embedding.convert_weight, embedding.set_weight = linear.convert_weight, linear.set_weight
    look_up_codes = embedding.forward_comfy_cast_weights

    def look_up(self: Any, *arguments: Any, **options: Any) -> Any:
        # Under dynamic VRAM a patched weight may arrive as floats, which ComfyUI's lookup would take for codes.
        if getattr(self, "weight_lowvram_function", None) is None:
            return look_up_codes(self, *arguments, **options)
        return comfy.ops.manual_cast.Embedding.forward_comfy_cast_weights(self, *arguments, **options)

    embedding.forward_comfy_cast_weights = look_up
