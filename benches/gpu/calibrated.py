"""With a profile too, backend cuda gives the CPU's bytes."""

from collections.abc import Iterator
from typing import Any

from device import Gpu
from models import Model, profile_of, random_weight
from parity import GROUPED_FORMATS, SEARCHED, awkward_model, compare, poisoned_outputs
from rows import Mismatch, Row, attempt

ONE_FOR_EACH_KERNEL = ["int8-convrot", "mxfp8", "nvfp4", "w4a8"]
CONVERSIONS = [
    *(("comfy", format) for format in ["int8", "int8-convrot", "mxfp8", "nvfp4", *GROUPED_FORMATS]),
    ("compressed-tensors", "nvfp4"),
    ("modelopt", "mxfp8"),
    ("ggml", "nvfp4"),
]


def awkward_layers(is_small: bool) -> Model:
    """The kernels need whole blocks of 16, and only PyTorch's modules calibrate stacked experts."""
    tensors = awkward_model(is_small).tensors
    return Model({name: tensor for name, tensor in tensors.items() if tensor.ndim == 2 and tensor.shape[1] % 16 == 0})


def compare_smoothed(gpu: Gpu, source: Model, options: dict[str, Any]) -> str:
    tensors = source.convert("cpu", **options).tensors
    if not any(factors.min() < 1 for name, factors in tensors.items() if name.endswith("pre_quant_scale")):
        raise Mismatch("no layer was smoothed")
    return compare(gpu, source, options)


def module_rows(gpu: Gpu, formats: list[str]) -> Iterator[Row]:
    """The layers as `quantize_model` passes them."""
    shapes = {"linear": (40, 256), "experts.up": (18 if gpu.is_real else 2, 32, 256)}
    source = Model({f"{name}.weight": random_weight(*shape) for name, shape in shapes.items()})
    with profile_of(source) as profile:
        for format in formats:
            options = {"engine": "pytorch", "modules": {"experts.up.weight": {"kind": "experts"}}}
            options |= {"format": format, "profile": str(profile)}
            if format == "mxfp8":  # It gains nothing from smoothing.
                yield attempt(f"{format} with experts", compare, gpu, source, options)
            else:
                yield attempt(f"{format} with experts and smoothing", compare_smoothed, gpu, source, options)


def run(gpu: Gpu) -> Iterator[Row]:
    source = awkward_layers(is_small=not gpu.is_real)
    with profile_of(source) as profile, poisoned_outputs(gpu):
        for dialect, format in CONVERSIONS:
            for scales in ["absmax", "search"] if format in SEARCHED and gpu.is_real else ["search"]:
                options = {"dialect": dialect, "format": format, "scales": scales, "profile": profile}
                yield attempt(f"{dialect} {format} {scales}", compare, gpu, source, options, format == "nvfp4")
        yield from module_rows(gpu, ONE_FOR_EACH_KERNEL)


def run_small(gpu: Gpu) -> Iterator[Row]:
    return module_rows(gpu, ONE_FOR_EACH_KERNEL if gpu.is_real else ONE_FOR_EACH_KERNEL[:1])
