"""Teaches ComfyUI to load and run SVDQuant layers, for which only comfy-kitchen has support.

Only a layer with that format's marker is affected, and ComfyUI would otherwise raise an error on it. This relies on
ComfyUI's private function `_load_quantized_module`.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.ops
import comfy.quant_ops
import torch
from comfy.quant_ops import QuantizedTensor

from .internals import kitchen
from .library import FORMATS, loadquant
from .parts import StateDict

LAYOUT = "LoadquantSVDQuantLayout"
ATEN = torch.ops.aten


def install() -> None:
    """Does nothing if ComfyUI has the format already, or if it or its comfy-kitchen is too old."""
    marker = FORMATS.get("svdquant", {}).get("marker")
    tensors = getattr(kitchen(), "tensor", None)
    base = getattr(tensors, "TensorCoreSVDQuantW4A4Layout", None)
    load = getattr(comfy.ops, "_load_quantized_module", None)
    if not (marker and tensors and base and load) or marker in comfy.quant_ops.QUANT_ALGOS:
        return
    layout = type(LAYOUT, (_Layout, base), {})
    tensors.register_layout_class(LAYOUT, layout)
    handlers: dict[Any, Callable[..., Any]]
    handlers = {ATEN.linear: _linear, ATEN.t: _transpose, ATEN.mm: _mm, ATEN.addmm: _addmm}
    for operator, handler in handlers.items():
        tensors.register_layout_op(operator.default, layout)(partial(_dispatch, operator.default, handler))
    algorithm = {"storage_t": torch.int8, "parameters": set(), "comfy_tensor_layout": LAYOUT, "quantize_input": False}
    comfy.quant_ops.QUANT_ALGOS[marker] = algorithm
    comfy.ops._load_quantized_module = partial(_load, load, marker, base.Params)


def _load(
    load: Callable[..., None],
    format: str,
    params: Any,
    module: Any,
    super_load: Any,
    state: StateDict,
    prefix: str,
    *rest: Any,
    **options: Any,
) -> None:
    """Assembles an SVDQuant weight, and lets ComfyUI load the rest of its layer."""
    stored = state.get(prefix + "comfy_quant")
    marker = {} if stored is None else json.loads(stored.numpy().tobytes())
    if marker.get("format") != format:
        return load(module, super_load, state, prefix, *rest, **options)
    parts: dict[str, Any] = {"codes": state.get(prefix + "weight")}
    parts |= {name: state.pop(f"{prefix}weight_{name}", None) for name in loadquant.integration.svdquant.FIELDS}
    _check(prefix, marker, module._orig_shape, parts)
    # ComfyUI would dequantize the real weight when it moves it to the device, so it gets an empty one.
    state[prefix + "weight"] = torch.empty(0)
    del state[prefix + "comfy_quant"]
    load(module, super_load, state, prefix, *rest, **options)
    placed = {name: part.to(device=module.factory_kwargs["device"]) for name, part in parts.items()}
    codes = placed.pop("codes")
    settings = params(**placed, orig_dtype=module.factory_kwargs["dtype"], orig_shape=module._orig_shape)
    module.weight = torch.nn.Parameter(QuantizedTensor(codes, LAYOUT, settings), requires_grad=False)
    module.quant_format, module.layout_type = format, LAYOUT
    module._full_precision_mm_config = bool(marker.get("full_precision_matrix_mult"))
    module._full_precision_mm = module._full_precision_mm or module._full_precision_mm_config


def _check(prefix: str, marker: dict[str, Any], shape: tuple[int, ...], parts: dict[str, Any]) -> None:
    """The GPU kernel trusts the shapes, and other tools write variants of the format that need other arithmetic."""
    rows, width, rank = shape[0], shape[-1], getattr(parts["proj_up"], "shape", ())[-1:]
    expected = [(rows, width // 2), (width // 64, rows), (width,), (width, *rank), (rows, *rank)]
    fits = [getattr(part, "shape", None) for part in parts.values()] == expected and parts["codes"].dtype == torch.int8
    if not fits or len(shape) != 2 or marker.get("act_unsigned"):
        raise loadquant.LoadquantError(
            f"{prefix}weight: this SVDQuant layer is incomplete, or is another tool's variant of the format. "
            "Convert the unquantized model with loadquant",
            loadquant.ErrorCode.UNSUPPORTED,
        )


def _parts(codes: torch.Tensor, params: Any) -> dict[str, torch.Tensor]:
    return {"codes": codes, **{name: getattr(params, name) for name in loadquant.integration.svdquant.FIELDS}}


class _Layout:
    """Overrides comfy-kitchen's layout, which cannot encode a weight that a LoRA has changed."""

    @classmethod
    def dequantize(cls, codes: torch.Tensor, params: Any) -> Any:
        return loadquant.integration.svdquant.dequantize(_parts(codes, params), params.orig_dtype)

    @classmethod
    def requantize_kwargs(cls, weight: Any) -> dict[str, Any]:
        return {"like": weight}

    @classmethod
    def quantize(cls, weight: torch.Tensor, like: Any, stochastic_rounding: int | None = None, **_: object) -> Any:
        if weight.shape != like.shape:
            raise loadquant.LoadquantError(
                "this LoRA changes the size of an SVDQuant layer. Connect LoRA (loadquant) to the loader instead",
                loadquant.ErrorCode.UNSUPPORTED,
            )
        old = _parts(like._qdata, like._params)
        parts = loadquant.integration.svdquant.round_again(weight, old, stochastic_rounding)
        return parts.pop("codes"), replace(like._params, **parts, orig_dtype=weight.dtype)


def _dispatch(operator: Any, handler: Callable[..., Any], _: object, arguments: Any, options: dict[str, Any]) -> Any:
    """Uses `handler` if it accepts the call, and otherwise dequantizes the arguments."""
    result = None if options else handler(*arguments)
    return operator(*kitchen().tensor.dequantize_args(arguments), **options) if result is None else result


def _multiply(inputs: Any, weight: Any, bias: torch.Tensor | None, is_transposed: bool) -> Any:
    is_ours = getattr(weight, "_layout_cls", None) == LAYOUT and weight._params.transposed == is_transposed
    if not is_ours or isinstance(inputs, QuantizedTensor) or not inputs.numel() or getattr(bias, "ndim", 1) != 1:
        return None
    return loadquant.integration.svdquant.multiply(inputs, _parts(weight._qdata, weight._params), bias)


def _linear(inputs: Any, weight: Any, bias: torch.Tensor | None = None) -> Any:
    return _multiply(inputs, weight, bias, is_transposed=False)


def _mm(inputs: Any, weight: Any) -> Any:
    return _multiply(inputs, weight, None, is_transposed=True)


def _addmm(bias: torch.Tensor, inputs: Any, weight: Any) -> Any:
    return _multiply(inputs, weight, bias, is_transposed=True)


def _transpose(weight: Any) -> Any:
    old = weight._params
    params = replace(old, orig_shape=old.orig_shape[::-1], transposed=not old.transposed)
    return QuantizedTensor(weight._qdata, LAYOUT, params)
