"""Backend cuda gives the CPU's bytes, in every format, from every dtype, and wherever the tensors lie."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from device import Gpu, as_bytes
from models import RECIPE, Model, random_weight, require_equal, save
from rows import Mismatch, Row, attempt

import loadquant
from loadquant import ErrorCode, LoadquantError, _tensors

ENGINE_FORMATS = ["fp8-channel", "fp8-block", "mxfp8", "nvfp4", "mxfp4", "int8"]
GROUPED_FORMATS = ["w6a8", "w5a8", "w4a8", "w3a8"]
FORMATS = {
    "comfy": ["fp8", "fp8-e5m2", "mxfp8", "nvfp4", "int8", "int8-convrot", "int4-convrot", *GROUPED_FORMATS],
    "comfy-legacy": ["fp8"],
    "compressed-tensors": ENGINE_FORMATS,
    "modelopt": ENGINE_FORMATS,
    "ggml": ["nvfp4", "mxfp4"],
}
# These have no kernel to check.
CPU_FORMATS = {
    "compressed-tensors": ["w4a16"],
    "ggml": ["q8_0", "q6_k", "q5_k", "q5_1", "q5_0", "q4_k", "q4_1", "q4_0", "iq4_nl", "iq4_xs", "q3_k", "q2_k"],
}
SEARCHED = {"nvfp4", "mxfp4", "int4-convrot", *GROUPED_FORMATS}
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
# Each format takes those whose width suits it.
SHAPES = [(1, 1), (5, 7), (1, 32), (3, 48), (33, 96), (127, 64), (128, 128), (129, 256), (257, 2304), (2, 65792)]
FEW_SHAPES = [(5, 7), (33, 96), (3, 256), (2, 2304)]
# More bands than the staging ring has slots.
MANY_BANDS = (12400, 4096)


def awkward_model(is_small: bool) -> Model:
    tensors = {}
    for index, (name, dtype) in enumerate(DTYPES.items()):
        for rows, width in FEW_SHAPES if is_small else SHAPES:
            tensors[f"{name}_{rows}x{width}"] = random_weight(rows, width, dtype=dtype)
        if not is_small or index == 0:
            tensors[f"{name}_transposed"] = random_weight(256, 5, dtype=dtype).t()
            tensors[f"{name}_sliced"] = random_weight(3, 300, dtype=dtype)[:, 3:259]
            tensors[f"{name}_misaligned"] = random_weight(513, dtype=dtype)[1:].view(2, 256)
    # Rows from the subnormals to near F16's limit, where a GPU's arithmetic may part from a CPU's.
    exponents = torch.tensor([[-140.0], [-126.0], [-100.0], [-20.0], [0.0], [16.0]])
    tensors["magnitudes"] = random_weight(6, 256, dtype=torch.float32) * exponents.exp2()
    tensors["ties"] = (torch.arange(-256, 256).view(2, 256) / 8).bfloat16()
    tensors["zeros"] = torch.zeros(2, 256, dtype=torch.bfloat16)
    tensors["whole_blocks"] = random_weight(128, 128)
    tensors["experts.up"] = random_weight(2, 3, 256)
    if not is_small:
        tensors["many_bands"] = random_weight(*MANY_BANDS)
    return Model({f"{name}.weight": tensor for name, tensor in tensors.items()})


def conversions() -> Iterator[dict[str, str]]:
    for dialect, formats in FORMATS.items():
        for format in formats:
            for scales in ["absmax", "search"] if format in SEARCHED else ["absmax"]:
                yield {"dialect": dialect, "format": format, "scales": scales}


@contextmanager
def poisoned_outputs(gpu: Gpu) -> Iterator[None]:
    """torch hands out freed memory again, and an earlier right answer in it would hide a byte that is not written."""
    allocate = _tensors.Torch.empty

    def empty(framework: _tensors.Torch, output: _tensors.Output) -> Any:
        tensor = allocate(framework, output)
        if tensor.is_cuda:
            poison = torch.full([tensor.nbytes], 0xA5, dtype=torch.uint8)
            gpu.copy(tensor, poison)
            gpu.synchronize()
        else:
            as_bytes(tensor).fill_(0xA5)
        return tensor

    with mock.patch.object(_tensors.Torch, "empty", empty):
        yield


def compare(gpu: Gpu, source: Model, options: dict[str, Any], crosses: bool = False) -> str:
    """With `crosses`, the results also go to the other side of the bus from their sources."""
    expected, resident = source.convert("cpu", **options), source.uploaded(gpu)
    routes: list[tuple[str, Model, str | None, bool]]
    routes = [("host", source, None, False), ("resident", resident, None, True)]
    if crosses:
        routes += [("host to GPU", source, "cuda:0", True), ("GPU to host", resident, "cpu", False)]
    for route, model, device, ends_on_gpu in routes:
        try:
            require_equal(gpu, model.convert("cuda", device=device, **options), expected, ends_on_gpu)
        except Mismatch as fault:
            raise Mismatch(f"{route}: {fault}") from None
    return f"{expected.converted} layers"


def compare_decoding(gpu: Gpu, source: Model, options: dict[str, str], then: dict[str, Any]) -> str:
    return compare(gpu, source.convert("cpu", **options), then)


def refuses_non_finite(gpu: Gpu, format: str) -> None:
    for value in ["nan", "-inf"]:
        weight = random_weight(3, 256)
        weight[-1, -1] = float(value)
        host = Model({"bad.weight": weight})
        for model in [host, host.uploaded(gpu)]:
            try:
                model.convert("cuda", format=format)
            except LoadquantError as error:
                if (error.code, error.tensor) != (ErrorCode.NON_FINITE, "bad.weight"):
                    raise
            else:
                raise Mismatch(f"a weight with {value} was converted")


def compare_accuracy_check(gpu: Gpu) -> None:
    """One outlier sets the scale of a whole tensor, so `nvfp4` would round the rest of that layer to zero."""
    source = Model({f"{name}.weight": random_weight(64, 256) for name in ["before", "outlier", "after"]})
    source.tensors["outlier.weight"][-1, -1] = 1e7
    expected, resident = Model(dict(source.tensors)), source.uploaded(gpu)
    for model, backend in [(expected, "cpu"), (resident, "cuda")]:
        options: dict[str, Any] = {"recipe": RECIPE, "format": "nvfp4", "target": "sm_120", "backend": backend}
        report = loadquant.quantize_state_dict(model.tensors, **options)
        if "inaccurate" not in report["warning_codes"] or model.tensors["after.weight"].dtype != torch.uint8:
            raise Mismatch(f"backend {backend} was to refuse one layer, and to convert the others:\n{report}")
    require_equal(gpu, resident, expected, is_resident=True)


def compare_command() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, on_cpu, on_gpu = (Path(folder, f"{name}.safetensors") for name in ["source", "cpu", "cuda"])
        save(source, {"layer.weight": random_weight(33, 256)}, {})
        for output in [on_cpu, on_gpu]:
            options = ["--json", "--recipe", "all-linear", "--format", "nvfp4", "--backend", output.stem]
            command = [os.environ["LOADQUANT_COMMAND"], "convert", str(source), str(output), *options]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode or json.loads(done.stdout)["work"]["gpu_layers"] != (output == on_gpu):
                raise Mismatch(f"backend {output.stem}: {done.stdout}{done.stderr}")
        if on_cpu.read_bytes() != on_gpu.read_bytes():
            raise Mismatch("the files differ")


def tensor_rows(gpu: Gpu, is_small: bool, dialects: list[str]) -> Iterator[Row]:
    source = awkward_model(is_small)
    for options in conversions():
        if options["dialect"] not in dialects:
            continue
        name = " ".join(options.values())
        yield attempt(name, compare, gpu, source, options, options["dialect"] == "comfy")
        # ggml's blocks are decoded on the CPU alone.
        if options["scales"] == "absmax" and options["dialect"] != "ggml":
            for dtype in ["bf16", "f16"]:
                yield attempt(f"{name} to {dtype}", compare_decoding, gpu, source, options, {"format": dtype})
    again = {"format": "nvfp4", "requantize": True}
    yield attempt("int8-convrot to nvfp4", compare_decoding, gpu, source, {"format": "int8-convrot"}, again)


def run(gpu: Gpu) -> Iterator[Row]:
    with poisoned_outputs(gpu):
        yield from tensor_rows(gpu, not gpu.is_real, list(FORMATS))
    for format in FORMATS["comfy"]:
        yield attempt(f"{format} refuses NaN and infinity", refuses_non_finite, gpu, format)
    yield attempt("the accuracy check", compare_accuracy_check, gpu)
    yield attempt("the command", compare_command)


def run_small(gpu: Gpu) -> Iterator[Row]:
    """These two dialects have every format. Poison would blind compute-sanitizer's initcheck."""
    return tensor_rows(gpu, True, ["comfy", "compressed-tensors"] if gpu.is_real else ["comfy-legacy"])
