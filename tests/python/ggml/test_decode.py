"""`lq_decode`, for every format and dialect that needs no profile. The gguf package judges ggml's types."""

import pytest
import torch
from real_ggml import encode, encoding_of, numpy_dequantize, random_blocks
from tensors import random_weight, relative_error

import loadquant
from loadquant import _ffi

FORMATS = {row["name"]: row for row in loadquant.formats() if not row["needs_profile"]}


def decode(format, parts, shape, dtype=torch.float32, **options):
    values = torch.full(shape, torch.nan, dtype=dtype)
    buffers = (_ffi.Buffer * len(parts))(*(_ffi.Buffer(part.data_ptr(), part.nbytes) for part in parts))
    _ffi.call("lq_decode", encoding_of(format, values, **options), buffers, len(parts), values.data_ptr())
    return values


@pytest.mark.parametrize("format", FORMATS)
def test_decoding_inverts_encoding(format):
    weight = random_weight(128, 512)
    for dialect in FORMATS[format]["dialects"] or [None]:
        if dialect == "gpt-oss":  # It has only stacked experts.
            continue
        parts = encode(format, weight, dialect=dialect)
        values = decode(format, parts, weight.shape, dialect=dialect)
        assert relative_error(values, weight) <= 1.3 * FORMATS[format]["typical_error"] + 1e-3
        for dtype in [torch.bfloat16, torch.float16]:
            assert torch.equal(decode(format, parts, weight.shape, dtype, dialect=dialect), values.to(dtype))


@pytest.mark.parametrize("format", [name for name, row in FORMATS.items() if "ggml" in row["dialects"]])
def test_any_blocks_decode_as_in_ggml(format):
    blocks = random_blocks(format, (8, 512))
    assert torch.equal(decode(format, [blocks], (8, 512), dialect="ggml"), numpy_dequantize(format, blocks))


def test_threads_decode_the_same_values():
    weight = random_weight(300, 8192)
    parts = encode("mxfp8", weight)
    values = decode("mxfp8", parts, weight.shape, threads=3)
    assert torch.equal(values, decode("mxfp8", parts, weight.shape)) and relative_error(values, weight) < 0.03
