"""A tensor of more than 2^31 elements, whose last value is a sentinel that a 32-bit index would miss."""

from collections.abc import Iterator

import torch
from device import Gpu
from models import Model, random_weight, require_equal
from rows import Mismatch, Row, attempt

NAME = "large.weight"
SENTINEL = 96.0


def large_weight(rows: int, width: int) -> torch.Tensor:
    # Random numbers would take long. A prime period keeps a wrapped index from landing on an equal row.
    period = random_weight(min(rows, 1009), width)
    weight = torch.empty(rows, width, dtype=torch.bfloat16)
    for band in torch.split(weight, len(period)):
        band.copy_(period[: len(band)])
    weight[-1, -1] = SENTINEL
    return weight


def check(gpu: Gpu, source: Model, format: str) -> str:
    options = {"format": format, "scales": "absmax"}
    expected = source.convert("cpu", **options)
    require_equal(gpu, source.convert("cuda", **options), expected, is_resident=False)
    resident = source.uploaded(gpu).convert("cuda", **options)
    require_equal(gpu, resident, expected, is_resident=True)

    decoded = resident.convert("cuda", format="bf16")
    require_equal(gpu, decoded, expected.convert("cpu", format="bf16"), is_resident=True)
    rows, width = source.tensors[NAME].shape
    found = float(gpu.download(decoded.tensors[NAME][rows - 1])[-1])
    if not abs(found - SENTINEL) < 0.05 * SENTINEL:
        raise Mismatch(f"the sentinel {SENTINEL} came back as {found}")
    return f"{rows * width:,} elements"


def run(gpu: Gpu) -> Iterator[Row]:
    rows, width = (2**31 // 8192 + 160, 8192) if gpu.is_real else (160, 256)
    needed = 4 * rows * width  # BF16 values, their codes, and room for torch's allocator
    if gpu.free_bytes() < needed:
        yield Row("all", "skipped", f"it needs {needed / 2**30:.1f} GiB of free GPU memory")
        return
    source = Model({NAME: large_weight(rows, width)})
    for format in ["mxfp8", "fp8", "nvfp4", "int8-convrot"]:
        yield attempt(format, check, gpu, source, format)
