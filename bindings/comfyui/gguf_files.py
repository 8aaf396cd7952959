"""A diffusion model from a GGUF file. It passes for BF16, and each weight is decoded in its turn."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import torch

from . import survey
from .library import loadquant
from .parts import Part

NOTE = "Note: it is decoded from a GGUF file, whose loss stays. A BF16 file gives a better result."


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def diffusion_part(path: Path) -> tuple[Part, list[str]]:
    """With what the report is to say of it."""
    tensors, metadata, shapes = loadquant.read_gguf(path)
    records = {key: metadata.pop(key) for key in list(metadata) if key.startswith("loadquant.")}
    decoders = {}
    for key, shape in shapes.items():
        # Only NVFP4 has a tensor scale, which decoding takes out.
        layer = {name: tensors[name] for name in (key, key.rpartition(".")[0] + ".scale") if name in tensors}
        record = {name: value for name, value in records.items() if name.endswith("." + key)}
        if not loadquant.plan(layer, metadata=record, format="f32").converted:
            kind = " or ".join(record.values())
            raise loadquant.LoadquantError(f"{path.name}: {key} is in {kind}, which loadquant cannot decode")
        decode = partial(_decoded, layer, record, key)
        # ComfyUI reads the values of some vectors.
        tensors[key] = decode() if len(shape) < 2 else torch.zeros((), dtype=torch.bfloat16).expand(shape)
        decoders[id(tensors[key])] = decode

    part = survey.diffusion_part(path, dict(tensors), metadata)
    if part.deferred and shapes:
        raise loadquant.LoadquantError(
            f"{path.name}: it is quantized under diffusers' names; use a file with ComfyUI's"
        )
    waiting = {key: decoders.get(id(tensor)) for key, tensor in part.tensors.items() if tensor.ndim >= 2}
    part.deferred.update({key: decode for key, decode in waiting.items() if decode is not None})
    return part, [NOTE] if shapes else []


def _decoded(layer: dict[str, torch.Tensor], record: dict[str, str], key: str) -> torch.Tensor:
    layer = dict(layer)
    loadquant.dequantize_state_dict(layer, "f32", metadata=dict(record), backend="cpu")
    return layer[key]
