"""Times each format and tries each shape in ComfyUI's own layers, once for each device and version of the software."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import comfy.model_management as management
import comfy.ops
import comfy.quant_ops
import comfyui_version
import folder_paths
import torch

from . import status
from .internals import applies_smoothing, kitchen
from .kernels import CudaKernels
from .library import FORMATS, loadquant
from .logs import quietly, silenced
from .machine import Machine, Shapes
from .parts import MARKER, StateDict
from .reporting import Card

WORKING_BYTES = 1 << 30


def formats() -> list[str]:
    """Returns the quantized formats that this ComfyUI loads."""
    return [name for name, format in FORMATS.items() if kitchen() and format["marker"] in comfy.quant_ops.QUANT_ALGOS]


def machine(device: torch.device) -> Machine:
    dtype = management.unet_manual_cast(None, device, [torch.bfloat16, torch.float16, torch.float32])
    try:
        timings, is_timed = timings_on(device, dtype), True
    except Exception as cause:  # A named format needs no timings, and the next load tries again.
        logging.debug("loadquant: the timing failed", exc_info=True)
        failure = f"it could not be tested this time: {_first_line(cause)}"
        timings, is_timed = {format: {"failure": failure} for format in formats()}, False
    return Machine(
        name=_name(device),
        dtype=dtype,
        timings=timings,
        weight_memory=max(1, int(management.maximum_vram_for_weights(device))),
        is_nvidia=device.type == "cuda" and management.is_nvidia(),
        has_kernels="cuda" in _backends(),
        is_timed=is_timed,
        applies_smoothing=applies_smoothing(),
        try_shapes=partial(_try_shapes, device, dtype),
    )


@cache
def timings_on(device: torch.device, dtype: torch.dtype) -> dict[str, loadquant.Timing]:
    path = record_path(device, dtype)
    if not path.exists():
        management.free_memory(WORKING_BYTES, device)
    names, step = formats(), ""

    def each_format() -> Iterator[str]:
        nonlocal step
        for number, format in enumerate(names, 1):
            management.throw_exception_if_processing_interrupted()
            step = f"Testing formats on this machine, once: {number} of {len(names)} ({format})"
            yield format

    # A format with a stored result needs no layer, so only real tests are announced.
    def make_layer(state: StateDict, width: int) -> Any:
        announce(step)
        return _layer(device, dtype, state, width)

    # The package would log each test too, but without the count.
    with status.activity(toast=True) as announce, quietly(), silenced("loadquant.timing"):
        return loadquant.time_formats(each_format(), make_layer, device, dtype, path)


def _name(device: torch.device) -> str:
    return "the CPU" if device.type == "cpu" else loadquant.integration.device_name(device)


def _try_shapes(device: torch.device, dtype: torch.dtype, shapes: Shapes, is_text_encoder: bool, notes: Card) -> Shapes:
    # ComfyUI decodes a text encoder's weights and multiplies them in F32, so other kernels run for it.
    dtype = torch.float32 if is_text_encoder else dtype
    kernels = None if is_text_encoder else _cuda_kernels(device)
    failing = {
        format: {(rows, width) for rows, width in listed if kernels is not None and kernels.fails(format, rows, width)}
        for format, listed in shapes.items()
    }
    path = record_path(device, dtype, "encoder-shapes" if is_text_encoder else "shapes")

    def make_layer(state: StateDict, width: int) -> Any:
        announce("Checking that this model's layers run on this machine, once")
        management.free_memory(WORKING_BYTES, device)
        return _layer(device, dtype, state, width, is_text_encoder)

    unknown = {format: listed - failing[format] for format, listed in shapes.items()}
    try:
        with status.activity() as announce, quietly():
            for format, found in loadquant.try_shapes(unknown, make_layer, device, dtype, path).items():
                failing[format].update((rows, width) for rows, width in found)
    except Exception as cause:  # The device may be full. The next load tries again.
        logging.debug("loadquant: the test of the shapes failed", exc_info=True)
        notes.warn(
            "shapes-not-tested",
            f"loadquant could not check that every layer runs on {_name(device)}: {_first_line(cause).rstrip('.')}. "
            "If sampling fails, try another format.",
        )
    return failing


def _cuda_kernels(device: torch.device) -> CudaKernels | None:
    if device.type != "cuda" or "cuda" not in _backends():
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return CudaKernels(metadata.version("comfy-kitchen"), f"sm_{major}{minor}")


def _first_line(cause: Exception) -> str:
    return str(cause).strip().partition("\n")[0] or type(cause).__name__


def record_path(device: torch.device, dtype: torch.dtype, kind: str = "timings") -> Path:
    # Flags such as --fast and --supports-fp8-compute change which kernels run.
    flags = sorted(map(str, management.args.fast)), management.args.supports_fp8_compute
    folder = Path(folder_paths.get_system_user_directory("loadquant"))
    return loadquant.integration.results_path(
        folder, kind, device, dtype, comfyui_version.__version__, _backends(), flags
    )


def _layer(
    device: torch.device, dtype: torch.dtype, state: StateDict, width: int, is_text_encoder: bool = False
) -> Any:
    """Builds a linear layer the way ComfyUI builds a model's, from quantized or unquantized tensors."""
    is_marked = "layer" + MARKER in state
    if is_text_encoder:
        operations = comfy.ops.mixed_precision_ops({"mixed_ops": True}, dtype, full_precision_mm=True)
    else:
        operations = _operations(device, dtype, is_marked)
    layer = operations.Linear(width, len(state["layer.bias"]), device=device, dtype=dtype)
    torch.nn.ModuleDict({"layer": layer}).load_state_dict(state, strict=False)
    # Under dynamic VRAM a plain layer adopts the file's tensors as they are, and is cast on each call.
    return layer if is_marked else layer.to(device, dtype)


def _operations(device: torch.device, dtype: torch.dtype, is_marked: bool) -> Any:
    config = SimpleNamespace(quant_config={"mixed_ops": True} if is_marked else None)
    if device.type != "cpu":
        return comfy.ops.pick_operations(dtype, dtype, load_device=device, model_config=config)
    # On a machine with an NVIDIA card, ComfyUI's `pick_operations` raises an error when asked about the CPU.
    # On the CPU, only the integer formats have quantized matmuls.
    decoded = {name for name, algorithm in comfy.quant_ops.QUANT_ALGOS.items() if algorithm["storage_t"] != torch.int8}
    if is_marked:
        return comfy.ops.mixed_precision_ops(config.quant_config, dtype, disabled=decoded)
    return comfy.ops.disable_weight_init


def _backends() -> list[str]:
    registry = kitchen() and kitchen().registry
    return sorted(filter(registry.is_available, registry.list_backends())) if registry else []
