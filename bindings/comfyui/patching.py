"""Makes ComfyUI's merge and LoRA nodes see a quantized model's weights, and not their codes and scales."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import comfy.ops
import torch
from comfy.patcher_extension import CallbacksMP
from comfy.quant_ops import QuantizedTensor

from .library import loadquant
from .parts import StateDict

KEY = "loadquant"


def adapt(patcher: Any) -> None:
    """Adapts a patcher and its future clones, if its model has quantized layers."""
    layers = _quantized_layers(patcher.model).values()
    for kind in {type(layer) for layer in layers if isinstance(layer, torch.nn.Embedding)}:
        _make_patchable(kind)
    # A smoothed layer's weight is not on the scale of another model's. ComfyUI's merge nodes raise for it.
    if layers and not any(hasattr(layer, "pre_quant_scale") for layer in layers):
        _show_weights(patcher)
        patcher.add_callback_with_key(CallbacksMP.ON_CLONE, KEY, lambda _, clone: _show_weights(clone))
        patcher.add_callback_with_key(CallbacksMP.ON_REGISTER_ALL_HOOK_PATCHES, KEY, _refuse_weight_hooks)


def _quantized_layers(model: torch.nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(getattr(module, "weight", None), QuantizedTensor)}


def _show_weights(patcher: Any) -> None:
    # A strong reference would be a cycle, and would keep the model in memory after ComfyUI has dropped it.
    patcher.model_state_dict = partial(_model_state_dict, weakref.ref(patcher))


def _model_state_dict(reference: weakref.ref[Any], *arguments: Any, **options: Any) -> StateDict:
    """Has one entry for each quantized weight: a tensor that is decoded when it is computed with."""
    patcher: Any = reference()
    state: StateDict = type(patcher).model_state_dict(patcher, *arguments, **options)
    for name, layer in _quantized_layers(patcher.model).items():
        if f"{name}.weight" in state:
            for key in layer.state_dict(prefix=f"{name}.").keys() - {f"{name}.bias"}:
                del state[key]
            state[f"{name}.weight"] = layer.weight
    return state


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
