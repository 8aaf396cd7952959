"""The real ggml, llama.cpp and the gguf package, which judge our blocks and files; and `lq_encode` from Python."""

import ctypes
import math
import os
import re
import struct
import subprocess
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch

from loadquant import _ffi
from loadquant._reports import Answer, ask

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = Path(os.environ.get("GGML_PREFIX", ROOT / "target" / "ggml"), "lib", "libggml-base.so")
PROGRAMS = Path(os.environ.get("LLAMA_PREFIX", ROOT / "target" / "llama"), "bin")
Type = gguf.GGMLQuantizationType
WRITTEN = ["q8_0", "q6_k", "q5_k", "q4_k", "q4_0", "q5_1", "q5_0", "q4_1", "iq4_nl", "iq4_xs", "q3_k", "q2_k"]
DECODED = [*WRITTEN, "mxfp4", "nvfp4"]
POINTER, INT64 = ctypes.c_void_p, ctypes.c_int64


def require(path):
    from cpp import toolchain  # The benchmarks import this module without pytest.

    toolchain.require(path.exists(), f"{path}, which scripts/test installs")


@cache
def library():
    ggml = ctypes.CDLL(str(LIBRARY))
    ggml.ggml_quantize_chunk.argtypes = [ctypes.c_int, POINTER, POINTER, INT64, INT64, INT64, POINTER]
    ggml.ggml_bf16_to_fp32_row.argtypes = [POINTER, POINTER, INT64]
    return ggml


def empty_blocks(name, shape):
    return torch.zeros(gguf.quant_shape_to_byte_shape(tuple(shape), Type[name.upper()]), dtype=torch.uint8)


def address(tensor):
    return None if tensor is None else tensor.data_ptr()


def quantize(name, weight, importance=None, out=None):
    """ggml's own encoder, on F32."""
    out = empty_blocks(name, weight.shape) if out is None else out
    assert weight.dtype == torch.float32 and weight.is_contiguous()
    rows, width = weight.numel() // weight.shape[-1], weight.shape[-1]
    library().ggml_quantize_chunk(
        Type[name.upper()], address(weight), address(out), 0, rows, width, address(importance)
    )
    return out


def dequantize(name, blocks):
    values = torch.empty(gguf.quant_shape_from_byte_shape(tuple(blocks.shape), Type[name.upper()]))
    decode = getattr(library(), "dequantize_row_" + re.sub("_k$", "_K", name))
    decode(POINTER(blocks.data_ptr()), POINTER(values.data_ptr()), INT64(values.numel()))
    return values


def numpy_dequantize(name, blocks):
    """The gguf package's decoder, which needs no ggml."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(blocks.numpy(), Type[name.upper()]))


def random_blocks(name, shape, decode=numpy_dequantize):
    """Random bytes in the shape of these values' blocks, which all decode to finite numbers."""
    empty = empty_blocks(name, shape)
    noise = torch.randint(256, [2 * empty.numel()], generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    blocks = noise.reshape(-1, gguf.GGML_QUANT_SIZES[Type[name.upper()]][1])
    return blocks[decode(name, blocks).isfinite().all(1)].flatten()[: empty.numel()].reshape(empty.shape)


def encoding_of(format, weight, importance=None, dialect=None, threads=1, absmax=False):
    dtype = _ffi.DTYPES[{torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}[weight.dtype]]
    names = format.encode(), dialect and dialect.encode()
    return _ffi.Encoding(
        ctypes.sizeof(_ffi.Encoding), *names, *weight.shape, dtype, absmax, address(importance), threads
    )


def encode(format, weight, *arguments, **options):
    """The five parts that `lq_encode` gives, as bytes."""
    encoding, buffers = encoding_of(format, weight, *arguments, **options), (_ffi.Buffer * 5)()
    _ffi.call("lq_encode_sizes", encoding, buffers)
    parts = [torch.full([buffer.byte_len], 0xAB, dtype=torch.uint8) for buffer in buffers]
    for buffer, part in zip(buffers, parts):
        buffer.data = part.data_ptr()
    _ffi.call("lq_encode", encoding, weight.data_ptr(), buffers, len(buffers))
    return parts


def our_blocks(format, weight, *arguments, **options):
    return encode(format, weight, *arguments, **options)[0].reshape(len(weight), -1)


def squared_error(name, blocks, weight, importance=None):
    squares = (dequantize(name, blocks) - weight.float()).double().square()
    return float((squares if importance is None else squares * importance).sum())


def write_gguf(path, tensors, architecture="flux", describe=lambda writer: None):
    """Each tensor is one of torch, or a type's name and its blocks."""
    writer = gguf.GGUFWriter(path, architecture)
    describe(writer)
    for key, tensor in tensors.items():
        if not isinstance(tensor, tuple) and tensor.dtype == torch.bfloat16:
            tensor = "bf16", tensor.contiguous().view(torch.uint8)
        name, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(key, data.numpy(), raw_dtype=name and Type[name.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_gguf(path):
    """Each tensor's type and values, and the metadata, all by the gguf package."""
    reader, tensors = gguf.GGUFReader(path), {}
    for tensor in reader.tensors:
        is_integer = tensor.tensor_type.name in ("I8", "I16", "I32", "I64")
        values = tensor.data if is_integer else gguf.dequantize(tensor.data, tensor.tensor_type)
        shape = [int(size) for size in reversed(tensor.shape)]
        tensors[tensor.name] = tensor.tensor_type.name.lower(), torch.from_numpy(np.array(values)).reshape(shape)
    fields = {key: (field.types, field.contents()) for key, field in reader.fields.items() if "GGUF." not in key}
    return tensors, fields


def shapes_after_ggml(path, shapes):
    """The shapes that loadquant reads from a sparse file in which stable-diffusion.cpp has stored these."""
    header, offset = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), 0), 0
    for key, shape in shapes.items():
        sizes = [shape[0] * shape[1], *shape[2:]] if len(shape) == 5 else list(shape)
        while len(sizes) > 1 and sizes[0] == 1:
            del sizes[0]
        layout = f"<Q{len(key)}sI{len(sizes)}QIQ"
        header += struct.pack(layout, len(key), key.encode(), len(sizes), *reversed(sizes), Type.I8, offset)
        offset += -(-math.prod(sizes) // 32) * 32
    os.truncate(path, path.write_bytes(header) + 32 + offset)
    contents = ask(Answer, "lq_gguf_contents", bytes(path))
    return {tensor["name"]: tuple(tensor["shape"]) for tensor in contents["tensors"]}


def llama(program, *arguments):
    """What one of llama.cpp's programs prints."""
    command = [PROGRAMS / f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
