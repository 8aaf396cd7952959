"""The public functions that need torch. `import loadquant` imports this file, so each imports the rest when called."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._callbacks import ProgressCallback, check_callable
from .._errors import LoadquantError
from .._options import Options, Path, Recipe
from .._reports import Report, Timing
from ._extra import require_torch_extra

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

    from ._recording import Profile
    from ._timing import MakeLayer


def quantize_model(
    model: torch.nn.Module,
    *,
    recipe: Recipe | None = "auto",
    format: str | None = "auto",
    progress: ProgressCallback | None = None,
    **options: Unpack[Options],
) -> Report:
    """Quantizes the linear layers of `model` in place, one at a time. This needs torch and comfy-kitchen.

    After any exception the model runs, with some layers converted, and a second call finishes the job.
    """
    require_torch_extra("quantize_model")
    import torch

    from ._model import Conversion

    if not isinstance(model, torch.nn.Module):
        raise LoadquantError(
            f"quantize_model takes a torch module, not {type(model).__name__}; of a pipeline, take one"
        )
    check_callable(progress=progress)
    return Conversion(model, {"recipe": recipe, "format": format, **options}, progress).finish()


def record(model: torch.nn.Module, *, add_to: Path | None = None, prefix: str = "") -> Profile:
    """Records the inputs of `model`'s linear layers inside a `with` block, for the `profile` option.

    What is saved includes the profile `add_to`. `prefix` goes before each key, so that one file can hold several
    models. This needs torch, numpy and safetensors.
    """
    from ._recording import Profile

    return Profile(model, add_to, prefix)


def time_formats(
    formats: Iterable[str], make_layer: MakeLayer, device: torch.device, dtype: torch.dtype, path: Path | None = None
) -> dict[str, Timing]:
    """Checks and times one layer in each format on `device`. Those without a `failure` make the option `measured`.

    `make_layer(state, side)` loads a square linear layer the way that the model's layers are loaded. `state` has
    `layer.weight` and `layer.bias`, plain or in the comfy dialect. The layer is called with inputs of `dtype`.

    The JSON file `path` keeps the timings, and a format that it has is not run again. This needs torch.
    """
    from . import _timing

    return _timing.time_formats(formats, make_layer, device, dtype, path)
