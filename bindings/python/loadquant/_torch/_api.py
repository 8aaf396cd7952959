"""The public functions that need torch. They import it lazily, because `import loadquant` imports this file."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Union

from .._callbacks import ProgressCallback, check_callable
from .._options import Options, Path, Recipe
from .._reports import Report, Timing
from ._extra import require_torch_extra

if TYPE_CHECKING:
    import torch
    from diffusers.pipelines.pipeline_utils import DiffusionPipeline
    from typing_extensions import Unpack

    from ._recording import Profile
    from ._timing import MakeLayer

Calibration = Union[str, Iterable[Any], Callable[..., object], None]


def quantize_model(
    model: torch.nn.Module | DiffusionPipeline,
    *,
    recipe: Recipe | None = "auto",
    format: str | None = "auto",
    calibration: Calibration = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[Options],
) -> Report:
    """Quantizes the layers of a torch module in place, one at a time, and returns a report.

    The model is called as before. This requires torch and comfy-kitchen. To avoid loading the whole unquantized model
    first, use `LoadquantConfig`.

    Args:
        model: A torch module, or a diffusers pipeline. Each denoiser and text encoder of a pipeline is quantized, and
            gets its report in `loadquant_report`. The denoiser's is returned.
        recipe: Selects the layers. "auto" detects the model. Also accepts a name from `recipes()`, a path or a dict.
        format: A name from `formats()`. "auto" tests the candidates on this machine and chooses one.
        calibration: Runs the model first, which makes the result more accurate and measures its quality. It is "auto"
            for built-in inputs, a list of texts, prompts or batches, or a function that is given the model and runs it.
        progress: Called as `progress(bytes_done, bytes_total, name)` during the conversion.
        **options: See `Options`.

    Example:
        print(loadquant.quantize_model(model, budget="50%"))

    After any exception, the model still runs with some layers converted, and a second call converts the rest.
    """
    require_torch_extra("quantize_model")
    from ._in_place import quantize

    check_callable(progress=progress)
    return quantize(model, {"recipe": recipe, "format": format, **options}, calibration, progress)


def record(
    model: torch.nn.Module, *, add_to: Path | None = None, prefix: str = "", convolutions: bool = True
) -> Profile:
    """Returns a context manager that records calibration data, called a profile, while you run `model`.

    A profile holds statistics of each layer's inputs, and reduces the quantization error. Pass the returned
    object as the `profile` option, or call its `save(path)`. This requires torch, numpy and safetensors.

    Args:
        model: A torch module.
        add_to: The path of an existing profile to extend.
        prefix: Prepended to each key, so that one file can hold several models.
        convolutions: Set to false to save time and memory if convolutions will not be quantized.

    Example:
        with loadquant.record(model) as profile:
            model(sample_inputs)
        loadquant.quantize_model(model, format="w4a8", profile=profile)
    """
    from ._recording import Profile

    return Profile(model, add_to, prefix, convolutions)


def time_formats(
    formats: Iterable[str], make_layer: MakeLayer, device: torch.device, dtype: torch.dtype, path: Path | None = None
) -> dict[str, Timing]:
    """Checks and times a test layer in each format, and returns a `Timing` for each.

    This is for authors of engines, and requires torch. Pass the results without a `failure` as the `measured` option.

    Args:
        formats: The names of the formats to test.
        make_layer: `make_layer(state, side)` must load a square linear layer in the way that your engine does. `state`
            has `layer.weight` and `layer.bias`, either unquantized or in the comfy dialect.
        device, dtype: The device and dtype of the layer's inputs.
        path: A JSON file that caches the results between runs.
    """
    from . import _timing

    return _timing.time_formats(formats, make_layer, device, dtype, path)
