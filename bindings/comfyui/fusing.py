"""Runs ComfyUI's renaming of a diffusers file without holding all of its fused copies at once."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

import torch

from .parts import Part, StateDict, ghost


def rename_lazily(part: Part, rename: Callable[[StateDict], StateDict]) -> None:
    """Gives `part` the names that `rename` makes. A weight that it computes is deferred.

    `rename` must combine only entries of one block, and give the result their dtype. It may change its argument.
    """
    sources = part.tensors
    ghosts = {key: ghost(tensor) for key, tensor in sources.items()}
    unread = dict(ghosts)
    with torch.inference_mode(False):
        renamed = rename(unread)
    overwritten = {key for key, tensor in ghosts.items() if tensor._version > 0}
    intact = {id(tensor): key for key, tensor in ghosts.items() if key not in overwritten}
    moved = {name: intact[id(tensor)] for name, tensor in renamed.items() if id(tensor) in intact}

    def compute(name: str, keys: list[str]) -> torch.Tensor:
        real = {key: sources[key].clone() if key in overwritten else sources[key] for key in keys}
        return rename({**ghosts, **real})[name]

    groups: dict[str, list[str]] = {}
    for key in sorted(sources.keys() - unread.keys() - set(moved.values())):
        groups.setdefault(re.sub(r"(\.\d+\.).*\.", r"\1", key, count=1), []).append(key)
    part.tensors = {name: sources[key] for name, key in moved.items()}
    for keys in groups.values():
        # A dtype that no file has shows which results come from this group.
        dyed = rename({**ghosts, **{key: ghosts[key].to(torch.complex128) for key in keys}})
        for name in (name for name, tensor in dyed.items() if tensor.dtype == torch.complex128):
            part.tensors[name] = torch.zeros((), dtype=renamed[name].dtype).expand(renamed[name].shape)
            part.deferred[name] = partial(compute, name, keys)
    sources = {key: sources[key] for keys in groups.values() for key in keys}
