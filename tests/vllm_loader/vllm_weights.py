"""Decodes the parameters that vLLM has loaded, with vLLM's own functions for its codes."""

import torch
import vllm_loading  # noqa: F401
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import break_fp4_bytes
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32

# A linear layer's parameters have no prefix. Those of stacked experts have one for gate and up, and one for down.
PREFIXES = ["", "w13_", "w2_"]
TILE = 128


def levels_of(module, codes):
    if codes.dtype == torch.int32:
        kind = (getattr(module, "scheme", None) or module.quant_method).quant_type
        return unpack_quantized_values_into_int32(codes, kind, packed_dim=1).float() - kind.bias
    return break_fp4_bytes(codes, torch.float32) if codes.dtype == torch.uint8 else codes.float()


def only_value(scales):
    """vLLM loads a tensor scale for each part of a fused layer, but its kernels take one."""
    assert scales.unique().numel() == 1, f"fused layers have different scales: {scales}"
    return scales.flatten()[0]


def decode_matrix(module, parts):
    levels, scales = levels_of(module, parts.get("weight_packed", parts.get("weight"))), parts["weight_scale"]
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if scales.ndim < 2 and scales.numel() != len(levels):
        return levels * only_value(scales)
    scales = scales.reshape(len(scales), -1)
    scales = scales.repeat_interleave(levels.shape[1] // scales.shape[1], 1)
    if len(scales) < len(levels):
        scales = scales.repeat_interleave(TILE, 0)[: len(levels)]
    if "weight_global_scale" in parts:
        scales = scales / only_value(parts["weight_global_scale"])
    if "weight_scale_2" in parts:
        scales = scales * only_value(parts["weight_scale_2"])
    return levels * scales


def decoded_weights(model):
    """Returns the quantized weights in floats, under the names that vLLM gives to those of an unquantized model."""
    weights = {}
    for name, module in model.named_modules():
        own = {key: parameter.data for key, parameter in module.named_parameters(recurse=False)}
        for prefix in (prefix for prefix in PREFIXES if f"{prefix}weight_scale" in own):
            parts = {key.removeprefix(prefix): part for key, part in own.items() if key.startswith(f"{prefix}weight")}
            if prefix:
                experts = [dict(zip(parts, of_expert)) for of_expert in zip(*parts.values())]
                weights[f"{name}.{prefix}weight"] = torch.stack([decode_matrix(module, it) for it in experts])
            else:
                weights[f"{name}.weight"] = decode_matrix(module, parts)
    return weights
