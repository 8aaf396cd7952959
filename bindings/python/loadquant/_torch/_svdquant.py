"""The arithmetic of an SVDQuant layer, for our own modules and for the ComfyUI nodes.

The weight is `residual / smooth_factor + proj_up @ proj_down.T`. The residual has two INT4 codes in each byte, and its
`scale` has a row for each group of 64 columns.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

import comfy_kitchen
import torch

# The tensors besides the codes, under the names of comfy-kitchen's `Params`. A state dict puts `weight_` before each.
FIELDS = ("scale", "smooth_factor", "proj_down", "proj_up")
_GROUP, _LOWEST, _HIGHEST = 64, -8, 7

# comfy-kitchen would keep a set of GPU buffers for every shape and token count, and never free them. A set that was
# made in inference mode also cannot be written outside it. torch's allocator reuses the memory anyway.
os.environ.setdefault("COMFY_KITCHEN_SVDQUANT_REUSE_WORKSPACE", "0")

Parts = Mapping[str, torch.Tensor]  # The fields, and `codes`.


def multiply(inputs: torch.Tensor, parts: Parts, bias: torch.Tensor | None) -> torch.Tensor:
    # The GPU kernel needs one 16-bit type throughout, and smoothed values may be outside the range of F16.
    dtype = torch.float32 if inputs.is_cpu and inputs.dtype != torch.bfloat16 else torch.bfloat16
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype).contiguous()
    scale, smooth_factor, proj_down, proj_up = (parts[name].to(dtype) for name in FIELDS)
    padding = {"pad_size": 1} if inputs.is_cpu else {}
    codes, scales, projected = comfy_kitchen.quantize_svdquant_w4a4(rows, smooth_factor, proj_down, **padding)
    output: torch.Tensor = comfy_kitchen.scaled_mm_svdquant_w4a4(
        codes, parts["codes"], scales, scale, projected, proj_up, None if bias is None else bias.to(dtype)
    )
    return output[: len(rows)].to(inputs.dtype).reshape(*inputs.shape[:-1], len(proj_up))


def dequantize(parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    """comfy-kitchen's own method multiplies an identity matrix by the layer, which is far slower."""
    codes = parts["codes"]
    # Shifting a signed byte to the right extends its sign.
    levels = torch.stack([codes << 4 >> 4, codes >> 4], dim=-1).view(len(codes), -1, _GROUP)
    residual = levels.float().mul_(parts["scale"].T[..., None]).flatten(1)
    return residual.div_(parts["smooth_factor"]).add_(_branch(parts)).to(dtype)


def round_again(weight: torch.Tensor, parts: Parts, seed: int | None) -> dict[str, torch.Tensor]:
    """Encodes a weight that differs a little from the one in `parts`, and keeps that one's branch.

    A group also keeps its scale unless it has outgrown it, so that unchanged values keep their calibrated codes. With
    a seed the rounding is stochastic, which preserves, on average, a change that is smaller than one step.
    """
    parts = {name: part.to(weight.device) for name, part in parts.items()}
    groups = (weight.float() - _branch(parts)).mul_(parts["smooth_factor"]).view(len(weight), -1, _GROUP)
    low, high = groups.aminmax(dim=-1)
    old = parts["scale"].T
    fits = (low >= (_LOWEST - 0.5) * old) & (high <= (_HIGHEST + 0.5) * old)
    scale = torch.where(fits, old, torch.maximum(low / _LOWEST, high / _HIGHEST).to(old.dtype))
    groups.div_(scale.float().clamp(min=1e-30)[..., None])
    if seed:
        generator = torch.Generator(weight.device).manual_seed(seed)
        groups.add_(torch.rand(groups.shape, generator=generator, device=weight.device)).sub_(0.5)
    levels = groups.round_().clamp_(_LOWEST, _HIGHEST).to(torch.int8).flatten(1)
    return {**parts, "codes": levels[:, ::2] & 0xF | levels[:, 1::2] << 4, "scale": scale.T.contiguous()}


def _branch(parts: Parts) -> torch.Tensor:
    with torch.autocast(parts["proj_up"].device.type, enabled=False):
        return parts["proj_up"].float() @ parts["proj_down"].float().T
