"""Tensors that a side stream has yet to produce are converted after it has."""

from collections.abc import Iterator

import torch
from device import Gpu
from models import Model, random_weight, require_equal, staging_kept
from rows import Mismatch, Row, Skipped, attempt


def convert_late(gpu: Gpu, source: Model, format: str, calls_on_side_stream: bool) -> None:
    # Reading a marker on the GPU waits for all streams, which would hide a fault.
    markers = {name: tensor for name, tensor in source.tensors.items() if name.endswith("comfy_quant")}
    expected, ready, late = source.convert("cpu", format=format), source.uploaded(gpu), source.uploaded(gpu)
    ready.tensors |= markers
    late.tensors |= markers
    names = [name for name in late.tensors if name.endswith(".weight")]
    for name in names:
        gpu.copy(late.tensors[name], torch.zeros(late.tensors[name].nbytes, dtype=torch.uint8))
    # Loading a kernel or allocating may wait for the whole GPU, which would hide a fault. Get those over with.
    ready.convert("cuda", format=format)
    with gpu.on_side_stream():
        ready.convert("cuda", format=format)
    gpu.synchronize()

    with gpu.on_side_stream():
        gpu.stall()
        for name in names:
            gpu.copy(late.tensors[name], ready.tensors[name])
        if calls_on_side_stream:
            actual = late.convert("cuda", format=format)
    if not calls_on_side_stream:
        actual = late.convert("cuda", format=format)
    gpu.synchronize()
    require_equal(gpu, actual, expected, is_resident=True)


def check(gpu: Gpu, source: Model, format: str) -> str:
    """The same call on the wrong stream must read too early. If it does not, the right one proves nothing."""
    convert_late(gpu, source, format, calls_on_side_stream=True)
    try:
        convert_late(gpu, source, format, calls_on_side_stream=False)
    except Mismatch as fault:
        if "bytes differ" not in str(fault):
            raise
        return "and the wrong stream gives wrong bytes"
    raise Skipped("even the wrong stream gave the right bytes, so the streams do not overlap here")


def run(gpu: Gpu) -> Iterator[Row]:
    shape = (1000, 2048) if gpu.is_real else (5, 256)
    source = Model({f"layer{index}.weight": random_weight(*shape) for index in range(2)})
    # A plan's staging memory goes with it, and freeing or allocating may wait for all streams. This keeps it.
    with staging_kept(gpu):
        for format in ["mxfp8", "fp8", "nvfp4", "int8-convrot"]:
            yield attempt(format, check, gpu, source, format)
        yield attempt("dequantize", check, gpu, source.convert("cpu", format="int8"), "bf16")
