"""Reads a diffusion model from a GGUF file. The weights appear as BF16, and each is decoded when it is needed."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import torch

from . import survey
from .library import loadquant
from .parts import Part
from .reporting import Card

NOTE = "The GGUF file had already lost some quality, which cannot be restored. A BF16 file gives a better result."


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def diffusion_part(path: Path) -> tuple[Part, Card]:
    """Returns the model, and notes for its report."""
    tensors, metadata, shapes = loadquant.read_gguf(path)
    records = {key: metadata.pop(key) for key in list(metadata) if key.startswith("loadquant.")}
    decoders = {}
    for key, shape in shapes.items():
        # Only NVFP4 has a tensor scale, which decoding consumes.
        layer = {name: tensors[name] for name in (key, key.rpartition(".")[0] + ".scale") if name in tensors}
        record = {name: value for name, value in records.items() if name.endswith("." + key)}
        if not loadquant.plan(layer, metadata=record, format="f32").converted:
            kind = " or ".join(record.values())
            raise loadquant.LoadquantError(
                f"{path.name}: {key} is in {kind}, which loadquant cannot read. Use a Q8_0 or BF16 version of the model"
            )
        decode = partial(_decoded, layer, record, key)
        # ComfyUI reads the values of some vectors.
        tensors[key] = decode() if len(shape) < 2 else torch.zeros((), dtype=torch.bfloat16).expand(shape)
        decoders[id(tensors[key])] = decode

    part = survey.diffusion_part(path, dict(tensors), metadata)
    if part.deferred and shapes:
        raise loadquant.LoadquantError(
            f"{path.name}: this GGUF file was made for diffusers. Use one that was made for ComfyUI"
        )
    waiting = {key: decoders.get(id(tensor)) for key, tensor in part.tensors.items() if tensor.ndim >= 2}
    part.deferred.update({key: decode for key, decode in waiting.items() if decode is not None})
    notes = Card()
    if shapes:
        notes.note("from-gguf", NOTE)
    return part, notes


def _decoded(layer: dict[str, torch.Tensor], record: dict[str, str], key: str) -> torch.Tensor:
    layer = dict(layer)
    loadquant.dequantize_state_dict(layer, "f32", metadata=dict(record), backend="cpu")
    return layer[key]
