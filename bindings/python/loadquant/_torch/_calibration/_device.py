"""Where and how a model runs during calibration."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from .._machine import compute_device
from ._widening import SHORT_FLOATS, ProductsInFloat32

WEIGHTS_SHARE = 0.6  # The share of the free memory that weights may take. The rest is for activations.


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # psutil does not see a container's limit.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)


def memory_limits(device_map: object = None, max_memory: Any = None) -> dict[Any, int]:
    """Returns the bytes that weights may take on the CPU and on the GPUs of a load, as accelerate's `max_memory`."""
    devices = (
        {torch.device(it) for it in device_map.values()} if isinstance(device_map, Mapping) else {compute_device([])}
    )
    gpus = [device.index or 0 for device in devices if device.type == "cuda"]
    free: dict[Any, int] = {"cpu": free_bytes(torch.device("cpu"))}
    free |= {index: free_bytes(torch.device("cuda", index)) for index in gpus}
    if isinstance(device_map, str):
        from accelerate.utils import get_max_memory

        allowed = get_max_memory(max_memory and dict(max_memory))
        free = {device: min(size, free.get(device, size)) for device, size in allowed.items() if device != "disk"}
    # With coarse steps, small changes in the free memory do not change the result.
    return {
        device: int(2 ** (math.floor(4 * math.log2(1 + WEIGHTS_SHARE * size)) / 4)) for device, size in free.items()
    }


@contextmanager
def on_accelerator(
    models: Iterable[torch.nn.Module], share: float = WEIGHTS_SHARE, restores: bool = True
) -> Iterator[None]:
    """Moves models from the CPU to the GPU for a while, if there is one and they fit in `share` of its free memory."""
    models, device = list(models), compute_device([])
    parameters = {parameter for model in models for parameter in model.parameters()}
    is_on_cpu = all(it.is_cpu for it in parameters) and not any(hasattr(model, "_hf_hook") for model in models)
    moves = is_on_cpu and device.type != "cpu" and sum(it.nbytes for it in parameters) <= share * free_bytes(device)
    with ExitStack() as undo:
        for model in models if moves else ():
            if restores:
                undo.callback(model.to, "cpu")
            model.to(device)
        yield


@contextmanager
def evaluating(models: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Runs models without dropout or gradients, and with a fixed seed. The caller's random state is preserved."""
    models = list(models)
    parameters = [parameter for model in models for parameter in model.parameters()]
    with ExitStack() as undo:
        for module in (module for model in models for module in model.modules() if module.training):
            undo.callback(setattr, module, "training", True)
            module.training = False
        gpus = [parameter.device.index for parameter in parameters if parameter.is_cuda]
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            gpus = sorted({*gpus, torch.cuda.current_device()})  # An offloaded model runs there.
        undo.enter_context(torch.random.fork_rng(gpus))
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(0)
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        if any(parameter.is_cpu and parameter.dtype in SHORT_FLOATS for parameter in parameters):
            undo.enter_context(ProductsInFloat32())
        yield
