"""The quantizers that loadquant is compared with.

A peer is a function of a format. It returns a function that converts one BF16 matrix, or raises Unavailable.
To add one, list it in PEERS.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

Encoder = Callable[[torch.Tensor], object]


class Unavailable(Exception):
    """Why a peer cannot be measured in a format."""


def pick(encoders: dict[str, Encoder], format: str) -> Encoder:
    if format not in encoders:
        raise Unavailable("has no such format")
    return encoders[format]


def comfy_kitchen(format: str) -> Encoder:
    """Its layouts, called on BF16 as ComfyUI calls them."""
    from comfy_kitchen import tensor

    int8 = functools.partial(tensor.TensorWiseINT8Layout.quantize, per_channel=True)
    encoders: dict[str, Encoder] = {
        "mxfp8": tensor.TensorCoreMXFP8Layout.quantize,
        "fp8": tensor.TensorCoreFP8Layout.quantize,
        "nvfp4": tensor.TensorCoreNVFP4Layout.quantize,
        "int8": int8,
        "int8-convrot": functools.partial(int8, convrot=True),
        **{f"w{bits}a8": functools.partial(tensor.AsymW4A8Int8Layout.quantize, bits=bits) for bits in (6, 5, 4, 3)},
    }
    return pick(encoders, format)


def torch_fp8(weight: torch.Tensor) -> object:
    scale = weight.abs().amax().float() / 448
    return (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def torch_int8(weight: torch.Tensor) -> object:
    scale = (weight.abs().amax(1, keepdim=True).float() / 127).clamp(min=1e-30)
    return (weight.float() / scale).round().to(torch.int8), scale


def torch_int8_convrot(weight: torch.Tensor) -> object:
    base = (1 - 2 * torch.eye(4).flip(0)) / 2
    rotation = torch.kron(torch.kron(base, base), torch.kron(base, base))
    return torch_int8((weight.float().view(-1, 256) @ rotation).view(weight.shape))


def torch_mxfp8(weight: torch.Tensor) -> object:
    blocks = weight.float().view(-1, 32)
    exponents = (blocks.abs().amax(1, keepdim=True) / 448).log2().ceil().clamp(-127, 127)
    return (blocks / exponents.exp2()).to(torch.float8_e4m3fn), (exponents + 127).to(torch.uint8)


def torch_nvfp4(weight: torch.Tensor) -> object:
    blocks = weight.float().view(-1, 16)
    amax = blocks.abs().amax(1, keepdim=True)
    global_scale = amax.amax() / 2688
    scales = (amax / 6 / global_scale).clamp(max=448).to(torch.float8_e4m3fn)
    size = (blocks / (global_scale * scales.float())).abs()
    # E2M1 steps by 0.5 up to 2, by 1 up to 4, and by 2 up to 6.
    codes = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4)).round().clamp(max=7)
    nibbles = (codes + 8 * (blocks < 0)).to(torch.uint8)
    return nibbles[:, ::2] << 4 | nibbles[:, 1::2], scales, global_scale


def compiled_torch(format: str) -> Encoder:
    """Plain torch under torch.compile. The scales are not swizzled, and compiling is not timed."""
    encoders: dict[str, Encoder] = {
        "mxfp8": torch_mxfp8,
        "fp8": torch_fp8,
        "nvfp4": torch_nvfp4,
        "int8": torch_int8,
        "int8-convrot": torch_int8_convrot,
    }
    return torch.compile(pick(encoders, format), dynamic=False)


def ggml(format: str) -> Encoder:
    """ggml_quantize_chunk on every thread, in its nearest type: Q8_0 for int8, and NVFP4 with no global scale."""
    path = os.environ.get("GGML_LIBRARY")
    if not path:
        raise Unavailable("set GGML_LIBRARY to the path of libggml-base.so")
    ggml_type = {"int8": 8, "nvfp4": 40}.get(format)
    if ggml_type is None:
        raise Unavailable("has no such format")
    library = ctypes.CDLL(path)
    pointer, int64 = ctypes.c_void_p, ctypes.c_int64
    library.ggml_row_size.argtypes = [ctypes.c_int, int64]
    library.ggml_row_size.restype = ctypes.c_size_t
    library.ggml_bf16_to_fp32_row.argtypes = [pointer, pointer, int64]
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, int64, int64, int64, pointer]

    def encode_rows(source: torch.Tensor, output: torch.Tensor) -> None:
        # ggml reads only F32, so widen a few rows at a time, which stay in the cache.
        wide = torch.empty(16, source.shape[1])
        for rows, codes in zip(torch.split(source, len(wide)), torch.split(output, len(wide)), strict=True):
            library.ggml_bf16_to_fp32_row(rows.data_ptr(), wide.data_ptr(), rows.numel())
            library.ggml_quantize_chunk(ggml_type, wide.data_ptr(), codes.data_ptr(), 0, *rows.shape, None)

    def encode(weight: torch.Tensor) -> object:
        output = torch.empty(len(weight), library.ggml_row_size(ggml_type, weight.shape[1]), dtype=torch.uint8)
        threads = torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(encode_rows, weight.chunk(threads), output.chunk(threads)))
        return output

    return encode


PEERS: dict[str, Callable[[str], Encoder]] = {
    "comfy-kitchen": comfy_kitchen,
    "torch.compile": compiled_torch,
    "ggml": ggml,
}
