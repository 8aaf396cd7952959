"""Samples the weights by which a profile recognizes its model."""

from __future__ import annotations

import torch

from ._sites import Sites
from ._slots import is_conv1d

FINGERPRINT_LENGTH, MAX_FINGERPRINTS, COLUMNS_PER_FINGERPRINT = 32, 32, 256
FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2


def first_rows(model: torch.nn.Module, sites: Sites) -> dict[str, torch.Tensor]:
    """Returns the first row of each floating-point vector or matrix that is wide enough for a fingerprint."""
    # The library sees the weight of a Conv1D transposed.
    transposed = {id(module._parameters.get("weight")) for module in sites.widths if is_conv1d(module)}
    return {
        sites.key(name): tensor.detach()[: 1 if tensor.ndim == 2 else None].to("cpu", torch.float32, copy=True)
        for name, tensor in model.named_parameters()
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype in FLOATS and not tensor.is_meta
        if tensor.ndim in (1, 2) and tensor.shape[-1] >= FINGERPRINT_LENGTH and tensor.numel() > 0
        if id(tensor) not in transposed
    }


def choose_fingerprints(model: torch.nn.Module, sites: Sites, columns: int) -> dict[str, torch.Tensor]:
    """Samples weights that identify the model. Prefers vectors, which quantizers and most LoRAs leave unchanged."""
    starts = {key: row[..., :FINGERPRINT_LENGTH] for key, row in first_rows(model, sites).items()}
    # Skip nearly constant values: in a BF16 copy of the model, rounding would hide their differences.
    varied = {
        key: start
        for key, start in starts.items()
        if start.isfinite().all() and len(set(start.bfloat16().flatten().tolist())) >= 8
    }
    keys = [key for key, start in varied.items() if start.ndim == 1] or list(varied)
    count = min(MAX_FINGERPRINTS, max(1, columns // COLUMNS_PER_FINGERPRINT))
    return {key: varied[key].flatten().clone() for key in keys[:: max(1, len(keys) // count)][:count]}
