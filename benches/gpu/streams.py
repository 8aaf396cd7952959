"""Tensors that a side stream has yet to produce are converted after it has."""

from collections.abc import Iterator

import torch
from device import Gpu
from models import Model, random_weight, require_equal
from rows import Mismatch, Row, Skipped, attempt


def convert_late(gpu: Gpu, source: Model, format: str, calls_on_side_stream: bool) -> None:
    expected, ready = source.convert("cpu", format=format), source.uploaded(gpu)
    zeros = {name: torch.zeros(tensor.nbytes, dtype=torch.uint8) for name, tensor in source.tensors.items()}
    late = source.uploaded(gpu)
    for name, tensor in late.tensors.items():
        gpu.copy(tensor, zeros[name])
    # Loading a kernel or allocating may wait for the whole GPU, which would hide a fault. Get those over with.
    ready.convert("cuda", format=format)
    with gpu.on_side_stream():
        ready.convert("cuda", format=format)
    gpu.synchronize()

    with gpu.on_side_stream():
        gpu.stall()
        for name, tensor in late.tensors.items():
            gpu.copy(tensor, ready.tensors[name])
        if calls_on_side_stream:
            actual = late.convert("cuda", format=format)
    if not calls_on_side_stream:
        actual = late.convert("cuda", format=format)
    gpu.synchronize()
    require_equal(gpu, actual, expected, is_resident=True)


def control(gpu: Gpu, source: Model) -> str:
    """A call on the wrong stream must read too early. If it does not, the other rows prove nothing."""
    try:
        convert_late(gpu, source, "mxfp8", calls_on_side_stream=False)
    except Mismatch as fault:
        if "bytes differ" not in str(fault):
            raise
        return "the wrong stream gives wrong bytes"
    raise Skipped("even the wrong stream gave the right bytes, so the streams do not overlap here")


def run(gpu: Gpu) -> Iterator[Row]:
    shape = (1000, 2048) if gpu.is_real else (5, 256)
    source = Model({f"layer{index}.weight": random_weight(*shape) for index in range(2)})
    for format in ["mxfp8", "fp8", "nvfp4", "int8-convrot"]:
        yield attempt(format, convert_late, gpu, source, format, True)
    yield attempt("dequantize", convert_late, gpu, source.convert("cpu", format="nvfp4"), "bf16", True)
    yield attempt("control", control, gpu, source)
