"""All that the checks ask of a GPU, through PyTorch. stand_in_device.py replaces this layer, and nothing else."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's bytes. Every torch can copy and compare those, which is not so for its FP8 dtypes."""
    return tensor.view(-1).view(torch.uint8)


class Gpu:
    """GPU 0. Tensors are contiguous, and work is queued on the current stream."""

    is_real = True
    # Where torch runs a model.
    torch_device = "cuda:0"

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(f"torch {torch.__version__} finds no GPU")
        torch.cuda.set_device(0)
        self._side_stream: Any = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(tuple(shape), dtype=dtype, device="cuda:0")

    def pinned(self, length: int) -> torch.Tensor:
        return torch.empty(length, dtype=torch.uint8, pin_memory=True)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        as_bytes(target).copy_(as_bytes(source), non_blocking=target.is_cuda)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def on_side_stream(self) -> AbstractContextManager[object]:
        """Makes current a stream that the default stream does not wait for."""
        return torch.cuda.stream(self._side_stream)

    def stall(self) -> None:
        """Keeps the current stream busy for about half a second."""
        torch.cuda._sleep(1_000_000_000)  # type: ignore[no-untyped-call]

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def uses_malloc_async(self) -> bool:
        return torch.cuda.get_allocator_backend() == "cudaMallocAsync"

    def for_torch(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, where torch can compute on it."""
        return tensor

    # The stand-in shares what follows.

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._filled(self.empty(tensor.shape, tensor.dtype), tensor)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._filled(torch.empty(tensor.shape, dtype=tensor.dtype), tensor) if tensor.is_cuda else tensor

    def _filled(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        self.copy(target, source)
        self.synchronize()
        return target
