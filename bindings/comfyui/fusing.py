"""Applies ComfyUI's renaming to a diffusers file without keeping all the fused weights in memory at once."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

import torch

from .parts import Part, StateDict, meta_copy


def rename_lazily(part: Part, rename: Callable[[StateDict], StateDict]) -> None:
    """Renames the tensors of `part`. Weights that `rename` would compute are deferred until they are needed.

    `rename` may only combine tensors of the same block, and must keep their dtype. It may modify its argument.
    """
    sources = part.tensors
    meta_tensors = {key: meta_copy(tensor) for key, tensor in sources.items()}
    unread = dict(meta_tensors)
    with torch.inference_mode(False):
        renamed = rename(unread)
    overwritten = {key for key, tensor in meta_tensors.items() if tensor._version > 0}
    intact = {id(tensor): key for key, tensor in meta_tensors.items() if key not in overwritten}
    moved = {name: intact[id(tensor)] for name, tensor in renamed.items() if id(tensor) in intact}

    def compute(name: str, keys: list[str]) -> torch.Tensor:
        real = {key: sources[key].clone() if key in overwritten else sources[key] for key in keys}
        return rename({**meta_tensors, **real})[name]

    groups: dict[str, list[str]] = {}
    for key in sorted(sources.keys() - unread.keys() - set(moved.values())):
        groups.setdefault(re.sub(r"(\.\d+\.).*\.", r"\1", key, count=1), []).append(key)
    part.tensors = {name: sources[key] for name, key in moved.items()}
    for keys in groups.values():
        # This finds the renamed tensors that are computed from this group. The group is cast to complex128, which no
        # model file uses, so every result that has that dtype must have come from the group.
        tagged = rename({**meta_tensors, **{key: meta_tensors[key].to(torch.complex128) for key in keys}})
        for name in (name for name, tensor in tagged.items() if tensor.dtype == torch.complex128):
            part.tensors[name] = torch.zeros((), dtype=renamed[name].dtype).expand(renamed[name].shape)
            part.deferred[name] = partial(compute, name, keys)
    sources = {key: sources[key] for keys in groups.values() for key in keys}
