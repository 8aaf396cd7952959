"""The device layer for the stand-in driver, which torch cannot use. It calls the driver API through ctypes."""

import ctypes
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import torch
from device import Gpu

from loadquant import _tensors

NON_BLOCKING = 1


class DeviceTensor(torch.Tensor):
    """A tensor whose address is the driver's. Views of it work; reading its values on the host crashes."""

    is_cuda = True
    is_cpu = False

    def get_device(self) -> int:
        return 0


class TorchWithGpu:
    """torch as the Python package sees it. The real one stays as it is, for torch.compile's sake."""

    def __init__(self, gpu: "StandIn") -> None:
        self._gpu = gpu
        self.cuda = SimpleNamespace(
            is_available=lambda: True,
            current_stream=lambda _ordinal: SimpleNamespace(cuda_stream=gpu.stream.value or 0),
        )

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: str) -> torch.Tensor:
        return self._gpu.empty(shape, dtype) if device == "cuda:0" else torch.empty(shape, dtype=dtype, device=device)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


class StandIn(Gpu):
    is_real = False
    torch_device = "cpu"

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        device, context = c_int(), c_void_p()
        self.stream, self._side_stream = c_void_p(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuStreamCreate", byref(self._side_stream), NON_BLOCKING)
        vars(_tensors)["sys"] = SimpleNamespace(modules={"torch": TorchWithGpu(self)})

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {status}")

    def _bytes_at(self, address: c_uint64, length: int, free: str) -> torch.Tensor:
        memory = (ctypes.c_char * length).from_address(address.value)
        weakref.finalize(memory, self._call, free, address)
        return torch.frombuffer(memory, dtype=torch.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        address, length = c_uint64(), math.prod(shape) * dtype.itemsize
        self._call("cuMemAlloc_v2", byref(address), c_size_t(length))
        return self._bytes_at(address, length, "cuMemFree_v2").view(dtype).view(tuple(shape)).as_subclass(DeviceTensor)

    def pinned(self, length: int) -> torch.Tensor:
        address = c_uint64()
        self._call("cuMemHostAlloc", byref(address), c_size_t(length), 0)
        return self._bytes_at(address, length, "cuMemFreeHost")

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.nbytes != source.nbytes or not (target.is_contiguous() and source.is_contiguous()):
            raise ValueError("a copy needs contiguous tensors of one size")
        function = f"cuMemcpy{'D' if source.is_cuda else 'H'}to{'D' if target.is_cuda else 'H'}Async_v2"
        addresses = c_uint64(target.data_ptr()), c_uint64(source.data_ptr())
        self._call(function, *addresses, c_size_t(source.nbytes), self.stream)

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        previous, self.stream = self.stream, self._side_stream
        try:
            yield
        finally:
            self.stream = previous

    def stall(self) -> None:
        """The stand-in's work stays queued until it is waited for, so every stream is late."""

    def free_bytes(self) -> int:
        return 1 << 30

    def uses_malloc_async(self) -> bool:
        """The stand-in has one allocator, so this only lets the rest run."""
        return True

    def for_torch(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.download(tensor)
