"""Internal helpers that the ComfyUI nodes use. They are not public, and may change in any release."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ._api import needs_profile
from ._errors import is_out_of_memory
from ._files import draft_file
from ._reports import ENOUGH_TOKENS
from ._torch._results import device_name, results_path
from ._torch._shapes import plan_with_working_shapes

if TYPE_CHECKING:
    import torch

    from ._torch import _svdquant as svdquant
    from ._torch._recording import Profile
    from ._torch._sampling import Activation, RecordedRun, RunSampler

__all__ = [
    "ENOUGH_TOKENS",
    "RecordedRun",
    "RunSampler",
    "device_name",
    "draft_file",
    "fused_call",
    "is_out_of_memory",
    "lazy_weight",
    "limit_device_memory",
    "needs_profile",
    "plan_with_working_shapes",
    "results_path",
    "svdquant",
]


def __getattr__(name: str) -> object:
    """Imports the names that need torch when they are first used."""
    if name == "svdquant":
        from ._torch import _svdquant

        return _svdquant
    if name in ("RecordedRun", "RunSampler"):
        from ._torch import _sampling

        return getattr(_sampling, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def lazy_weight(key: str, like: torch.Tensor, decode: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Returns a read-only tensor with the shape, dtype and device of `like`. Each use of it calls `decode`."""
    import torch

    from ._torch._read_only import ReadOnlyWeight

    on_meta = torch.empty(like.shape, dtype=like.dtype, device="meta")
    weight: torch.Tensor = ReadOnlyWeight(key, on_meta, like.device, decode)
    return weight


def limit_device_memory(profile: Profile, spare_memory: Callable[[torch.device], int]) -> None:
    """Makes a recording keep at most `spare_memory(device)` bytes on a device, and the rest on the host."""
    profile._sums.spare_memory = spare_memory


@contextmanager
def fused_call(
    recorder: Profile | RunSampler, layer: torch.nn.Module, inputs: torch.Tensor, activation: Activation
) -> Iterator[None]:
    """Records `layer(activation(inputs))` exactly once, even if the block's kernel bypasses the layer's hooks."""
    if layer not in recorder._sites.widths:  # It may be running on another GPU's thread, which must not pause ours.
        yield
        return
    recorder._observe(layer, inputs, activation)
    recorder._pause(True)
    try:
        yield
    finally:
        recorder._pause(False)
