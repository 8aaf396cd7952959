"""Every use of ComfyUI's private API: what the nodes replace in its objects, and the internal names that they read.

Check this file, `smoothing` and `svdquant` first when a new release of ComfyUI breaks the nodes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import comfy.model_management
import comfy.ops
import comfy.quant_ops
import torch
from comfy.patcher_extension import CallbacksMP
from comfy.quant_ops import QuantizedTensor

from . import status
from .library import FORMATS, loadquant
from .parts import StateDict
from .reporting import Card, Report
from .smoothing import FACTORS, Factors, OnRealWeight

KEY = "loadquant"
LOW_BIT_MARKERS = {format["marker"] for format in FORMATS.values() if format["marker"] and format["bits"] < 8}


def kitchen() -> Any:
    """Returns the comfy-kitchen module that ComfyUI has imported, or None."""
    return getattr(comfy.quant_ops, "ck", None)


def applies_smoothing() -> bool:
    """Whether this ComfyUI loads and applies the smoothing factors of an NVFP4 layer."""
    return FACTORS in comfy.quant_ops.QUANT_ALGOS.get("nvfp4", {}).get("parameters", ())


def reads_markers(module: torch.nn.Module | None) -> bool:
    """Whether ComfyUI would load this layer quantized. ComfyUI defines these classes again for each model."""
    return any(kind.__qualname__.startswith("mixed_precision_ops.") for kind in type(module).__mro__)


def with_all_weights(model: torch.nn.Module) -> torch.nn.Module:
    """Adds placeholder weights to layers that have none yet, because ComfyUI's LoRA key maps would omit them."""
    for module in model.modules():
        # A quantizable linear layer does not even have the attribute.
        if getattr(module, "weight", None if isinstance(module, comfy.ops.CastWeightBiasOp) else True) is None:
            module.weight = torch.nn.Parameter(torch.empty(0, device="meta"))
    return model


def trace_load(clip: Any, state_dicts: list[StateDict]) -> StateDict:
    """Returns the tensor that each weight of a text encoder would get from these files. Nothing is loaded."""
    received: StateDict = {}

    def record(module_name: str, tensors: StateDict, prefix: str, *_: object) -> None:
        own = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        received.update({f"{module_name}.{leaf}": tensor for leaf, tensor in own.items() if "." not in leaf})

    for name, module in clip.cond_stage_model.named_modules():
        module._load_from_state_dict = partial(record, name)
    for tensors in state_dicts:
        clip.load_sd(tensors)
    return received


def watching_fused_layers(recorder: Any) -> AbstractContextManager[object]:
    """Shows a recorder the layers whose hooks ComfyUI bypasses, by fusing an MLP's activation into an INT8 kernel."""
    # An older ComfyUI has no such function, and nothing that calls it.
    fused: Any = getattr(comfy.ops, "linear_input_act", None)

    def watched(linear: Any, inputs: torch.Tensor, input_act: str, *arguments: Any, **options: Any) -> Any:
        with loadquant.integration.fused_call(
            recorder, linear, inputs, lambda x: comfy.ops.INPUT_ACT_EAGER[input_act](x)
        ):
            return fused(linear, inputs, input_act, *arguments, **options)

    return mock.patch.object(comfy.ops, "linear_input_act", watched, create=True)


def is_compiled(patcher: Any) -> bool:
    """Whether TorchCompile, or another pack's node that patches in compiled modules, applies to this model."""
    modules = *patcher.object_patches.values(), *patcher.model.modules()
    is_patched = any(hasattr(it, "_orig_mod") or getattr(it, "_compiled_call_impl", None) for it in modules)
    return is_patched or "torch_compile_kwargs" in patcher.model_options


def is_merged(model: torch.nn.Module) -> bool:
    """Whether `model` is loaded with another model's weights merged into it."""
    patchers = (loaded.model for loaded in comfy.model_management.current_loaded_models)
    return any(has_merge(patcher) for patcher in patchers if patcher is not None and patcher.model is model)


def has_merge(patcher: Any) -> bool:
    """Only a merge has lists as its patches."""
    return any(isinstance(patch[1], list) for patches in patcher.patches.values() for patch in patches)


def original_load(patcher: Any) -> object:
    """Returns the `load` that was passed to `adopt`. For a model from another loader, returns some other value."""
    _, arguments, *_ = patcher.cached_patcher_init or (None, ())
    return arguments[0] if arguments else None


def adopt(patcher: Any, reload: Callable[..., Any], load: object) -> None:
    """Makes ComfyUI call `reload(load)` for a second copy of the model, and adapts the patcher and its future clones.

    ComfyUI's merge and LoRA nodes then see the weights of quantized layers, and not their codes and scales.
    """
    patcher.cached_patcher_init = (reload, (load,))
    layers = _quantized_layers(patcher.model)
    for kind in {type(layer) for layer in layers.values() if isinstance(layer, torch.nn.Embedding)}:
        _make_patchable(kind)
    if layers:
        stored = {f"{name}.weight": getattr(layer, FACTORS, None) for name, layer in layers.items()}
        smoothed = {key: Factors(factors) for key, factors in stored.items() if factors is not None}
        markers = {f"{name}.weight": getattr(layer, "quant_format", None) for name, layer in layers.items()}
        low_bit = {key for key, marker in markers.items() if marker in LOW_BIT_MARKERS}
        # A load for a file smooths nothing, so its factors are the source file's own.
        may_save = hasattr(load, "settings") and load.settings.is_for_file
        override = partial(_override_methods, smoothed, low_bit, may_save)
        override(patcher)
        patcher.add_callback_with_key(CallbacksMP.ON_CLONE, KEY, lambda _, clone: override(clone))
        patcher.add_callback_with_key(CallbacksMP.ON_REGISTER_ALL_HOOK_PATCHES, KEY, _refuse_weight_hooks)


def _quantized_layers(model: torch.nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(getattr(module, "weight", None), QuantizedTensor)}


def _override_methods(smoothed: dict[str, Factors], low_bit: set[str], may_save: bool, patcher: Any) -> None:
    methods = _PatcherMethods(weakref.ref(patcher), smoothed, low_bit)
    patcher.model_state_dict = methods.model_state_dict
    patcher.add_patches = methods.add_patches
    patcher.get_key_patches = methods.get_key_patches
    patcher.add_weight_wrapper = methods.add_weight_wrapper
    patcher.unpatch_model = methods.unpatch_model
    if smoothed and not may_save:
        patcher.model_state_dict_for_saving = _refuse_saving


@dataclass
class _PatcherMethods:
    """The replacements for the methods of one ModelPatcher."""

    # A strong reference would be a cycle, and would keep the model in memory after ComfyUI has dropped it.
    reference: weakref.ref[Any]
    smoothed: dict[str, Factors]  # By the weight's key.
    low_bit: set[str]  # The keys of the weights with fewer than 8 bits.
    has_warned: bool = False  # A merge node calls `add_patches` once for each weight.

    def get_key_patches(self, filter_prefix: str | None = None) -> Any:
        patcher: Any = self.reference()
        found = type(patcher).get_key_patches(patcher, filter_prefix)
        for key in found.keys() & self.smoothed.keys():
            weight, *patches = found[key]
            self.smoothed[key].end_with_real_weight(patches)
            found[key] = [weight, *patches]
        return found

    def add_patches(self, patches: dict[Any, Any], strength_patch: float = 1.0, strength_model: float = 1.0) -> Any:
        patcher: Any = self.reference()
        keys = {key if isinstance(key, str) else key[0] for key in patches}
        # A LoRA at strength -1 passes the same strengths, but only a merge passes lists as patches.
        is_merge = any(isinstance(patch, list) for patch in patches.values())
        if is_merge and strength_patch == -strength_model != 0:
            raise loadquant.LoadquantError(
                "quantized models cannot be subtracted, because their rounding error is often larger than their "
                "difference. Use unquantized models",
                loadquant.ErrorCode.UNSUPPORTED,
            )
        if not self.has_warned and not keys.isdisjoint(self.low_bit):
            self.has_warned = True
            status.publisher(toast=True)(_second_rounding_report(is_merge))
        smoothed = keys & self.smoothed.keys()
        for key in smoothed:
            self.smoothed[key].end_with_real_weight(patcher.patches.setdefault(key, []))
        try:
            return type(patcher).add_patches(patcher, patches, strength_patch, strength_model)
        finally:
            for key in smoothed:
                self.smoothed[key].end_with_stored_weight(patcher.patches[key])

    def add_weight_wrapper(self, name: str, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        patcher: Any = self.reference()
        wrapper = OnRealWeight(function, self.smoothed[name]) if name in self.smoothed else function
        type(patcher).add_weight_wrapper(patcher, name, wrapper)

    def unpatch_model(self, *arguments: Any, **options: Any) -> Any:
        """Unload Models calls this outside inference mode, which would make later LoRAs fail on quantized weights."""
        patcher: Any = self.reference()
        with torch.inference_mode():
            return type(patcher).unpatch_model(patcher, *arguments, **options)

    def model_state_dict(self, *arguments: Any, **options: Any) -> StateDict:
        """Returns a single tensor for each quantized weight, which decodes itself when it is used."""
        patcher: Any = self.reference()
        state: StateDict = type(patcher).model_state_dict(patcher, *arguments, **options)
        for name, layer in _quantized_layers(patcher.model).items():
            if (key := f"{name}.weight") in state:
                for part in layer.state_dict(prefix=f"{name}.").keys() - {f"{name}.bias"}:
                    del state[part]
                state[key] = _real_weight(key, layer.weight, self.smoothed.get(key))
        return state


def _real_weight(key: str, weight: Any, factors: Factors | None) -> Any:
    if factors is None:
        return weight
    return loadquant.integration.lazy_weight(key, weight, lambda: factors.real_weight(weight.dequantize()))


def _refuse_saving(*_: object, **__: object) -> NoReturn:
    raise loadquant.LoadquantError(
        "this model has smoothed layers, on which a LoRA would go wrong once ComfyUI's own loader has loaded the file. "
        "Save it with loadquant's node instead",
        loadquant.ErrorCode.UNSUPPORTED,
    )


def _second_rounding_report(is_merge: bool) -> Report:
    """ComfyUI rounds a patched weight again, in several places that offer no hook, so all we can do is warn."""
    card = Card("Model merge" if is_merge else "LoRA", code="patched-after-quantizing", headline="Lowers the quality")
    remedy = "merge unquantized models" if is_merge else "connect LoRA (loadquant) to a loadquant loader instead"
    card.warn(
        "rounded-twice",
        "This is applied after quantizing, so ComfyUI rounds the model's low-bit layers a second time. To avoid that "
        f"loss, {remedy}, or choose an 8-bit format.",
    )
    return Report([card])


def _refuse_weight_hooks(patcher: Any, *_: object) -> None:
    if any(patcher.hook_patches.values()):
        raise loadquant.LoadquantError(
            "hook LoRAs do not work with a quantized model. Use an ordinary LoRA node, or an unquantized model",
            loadquant.ErrorCode.UNSUPPORTED,
        )


def _make_patchable(embedding: Any) -> None:
    """Lets LoRAs patch a quantized embedding. Each model has its own class, so no other model is affected."""
    if hasattr(embedding, "set_weight"):
        return
    # Without these, a patch is added to a temporary copy of the weight and is lost.
    linear = comfy.ops.mixed_precision_ops().Linear
    embedding.convert_weight, embedding.set_weight = linear.convert_weight, linear.set_weight
    look_up_codes = embedding.forward_comfy_cast_weights

    def look_up(self: Any, *arguments: Any, **options: Any) -> Any:
        # Under dynamic VRAM a patched weight may arrive as floats, which ComfyUI's lookup would treat as codes.
        if getattr(self, "weight_lowvram_function", None) is None:
            return look_up_codes(self, *arguments, **options)
        return comfy.ops.manual_cast.Embedding.forward_comfy_cast_weights(self, *arguments, **options)

    embedding.forward_comfy_cast_weights = look_up
