"""Layers with made-up inputs, and profiles that are written as docs/profiles.md says, without the recorder."""

from functools import cache

import torch
from safetensors.torch import save_file
from tensors import random_weight, relative_error

LIMITED = {"loadquant.profile.limited": "1"}


@cache
def inputs_for(width, tokens=2048, seed=0):
    """A few strong directions over noise, in columns of unequal size. The seed changes only the draw.

    Callers share the result, so they must not change it.
    """
    mixing = random_weight(12, width, dtype=torch.float32, scale=1, seed=100)
    sizes = random_weight(width, dtype=torch.float32, scale=0.5, seed=101).exp()
    draws = random_weight(tokens, 12 + width, dtype=torch.float32, scale=1, seed=200 + seed)
    return (draws[:, :12] @ mixing + draws[:, 12:]) * sizes


def uneven_inputs(width, seed=0):
    """One column in each block of 16 is far larger than the others. Their profile needs the metadata `LIMITED`."""
    return inputs_for(width, seed=seed) * torch.tensor([30.0] + [1.0] * 15).repeat(width // 16)


def entry_of(inputs):
    energy = inputs.square().mean(0)
    normalised = inputs / energy.sqrt()
    values, vectors = torch.linalg.eigh(normalised.T @ normalised / len(inputs))
    directions = vectors[:, -32:] * values[-32:].clamp(min=0).sqrt()
    return {"energy": energy, "directions": directions, "amax": inputs.abs().max(), "tokens": torch.tensor(len(inputs))}


@cache
def usual_entry(width):
    return entry_of(inputs_for(width))


def write_entries(path, entries, changes=(), metadata=()):
    """`changes` replaces tensors by name, or removes them with None."""
    tensors = {f"{kind}/{key}": part for key, entry in entries.items() for kind, part in entry.items()} | dict(changes)
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(tensors, path, {"loadquant.profile": "1"} | dict(metadata))
    return path


def write_profile(path, inputs_by_key, **more):
    return write_entries(path, {key: entry_of(inputs) for key, inputs in inputs_by_key.items()}, **more)


def profile_for(path, state, **more):
    matrices = {key: weight for key, weight in state.items() if weight.ndim == 2}
    return write_entries(path, {key: usual_entry(weight.shape[1]) for key, weight in matrices.items()}, **more)


def output_error(decoded, weight):
    """On other inputs than the profile's."""
    inputs = inputs_for(weight.shape[1], seed=1)
    return relative_error(inputs @ decoded.float().T, inputs @ weight.float().T)
