"""Memory-maps the tensors of a GGUF file, at offsets that the library has validated."""

from __future__ import annotations

import math
import mmap
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _ffi
from .._options import Path
from .._reports import Answer, ask
from .._tensors import DTYPE_NAMES

if TYPE_CHECKING:
    import torch


class Gguf(NamedTuple):
    """The contents of a GGUF file, as returned by `read_gguf`."""

    tensors: dict[str, torch.Tensor]  # Quantized tensors are uint8, and their last dimension is in bytes.
    metadata: dict[str, str]  # The file's string metadata, and the type of each quantized tensor.
    decoded_shapes: dict[str, tuple[int, ...]]  # The shape of each quantized tensor after dequantization.


def read_gguf(path: Path) -> Gguf:
    """Memory-maps a GGUF file, or all the parts of a split model, as torch tensors. This requires torch.

    You can pass the result's `tensors` and `metadata` to `quantize_state_dict` or `dequantize_state_dict`.
    """
    path = _ffi.expand_path(path, "the input")
    contents = ask(Answer, "lq_gguf_parts", _ffi.c_path(path, "the input"))
    gguf = Gguf({}, contents["metadata"], {})
    for part in contents["parts"]:
        _add_tensors(gguf, part["path"], part["tensors"])
    return gguf


def _add_tensors(gguf: Gguf, path: str, tensors: list[dict[str, Any]]) -> None:
    import torch

    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for stored in tensors:
        dtype, count = getattr(torch, DTYPE_NAMES[_ffi.DTYPES[stored["dtype"]]]), math.prod(stored["shape"])
        if count == 0:
            flat = torch.empty(0, dtype=dtype, device="cpu")
        else:
            flat = torch.frombuffer(mapping, dtype=dtype, count=count, offset=stored["offset"])
        gguf.tensors[stored["name"]] = flat.reshape(stored["shape"])
        if stored["decoded_shape"] is not None:
            gguf.decoded_shapes[stored["name"]] = tuple(stored["decoded_shape"])
