"""Maps a GGUF file's tensors, whose places the library has read and checked."""

from __future__ import annotations

import math
import mmap
from typing import TYPE_CHECKING, NamedTuple

from .. import _ffi
from .._options import Path
from .._reports import Answer, ask
from .._tensors import DTYPE_NAMES

if TYPE_CHECKING:
    import torch


class Gguf(NamedTuple):
    tensors: dict[str, torch.Tensor]  # Blocks are uint8, with a row's bytes as their last size.
    metadata: dict[str, str]  # The file's texts, and the type of each tensor of blocks.
    decoded_shapes: dict[str, tuple[int, ...]]  # For each tensor of blocks, the shape of its values.


def read_gguf(path: Path) -> Gguf:
    """Maps a GGUF file. Its `tensors` and `metadata` can go to `quantize_state_dict` or `dequantize_state_dict`.

    This needs torch.
    """
    import torch

    path = _ffi.expand_path(path, "the input")
    contents = ask(Answer, "lq_gguf_contents", _ffi.c_path(path, "the input"))
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    gguf = Gguf({}, contents["metadata"], {})
    for stored in contents["tensors"]:
        dtype, count = getattr(torch, DTYPE_NAMES[_ffi.DTYPES[stored["dtype"]]]), math.prod(stored["shape"])
        if count == 0:
            flat = torch.empty(0, dtype=dtype, device="cpu")
        else:
            flat = torch.frombuffer(mapping, dtype=dtype, count=count, offset=stored["offset"])
        gguf.tensors[stored["name"]] = flat.reshape(stored["shape"])
        if stored["decoded_shape"] is not None:
            gguf.decoded_shapes[stored["name"]] = tuple(stored["decoded_shape"])
    return gguf
