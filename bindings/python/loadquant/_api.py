"""The public functions that do not need torch."""

from __future__ import annotations

import os
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, cast, overload

from . import _ffi
from ._callbacks import (
    STOP_SIGNALS,
    CallbackGuard,
    ProgressCallback,
    ReduceAmaxCallback,
    TransformCallback,
    check_callable,
    make_hooks,
)
from ._errors import ErrorCode, LoadquantError
from ._merge import MergeFunction, check_merge
from ._options import Options, Path, Recipe, encode
from ._reports import Answer, FormatInfo, Report, ask
from ._rewrite import Rewrite
from ._table import planned

if TYPE_CHECKING:
    from typing_extensions import Unpack


def quantize_state_dict(
    sd: MutableMapping[str, Any],
    *,
    recipe: Recipe | None = "auto",
    format: str | None = "auto",
    metadata: MutableMapping[str, str] | None = None,
    progress: ProgressCallback | None = None,
    reduce_amax: ReduceAmaxCallback | None = None,
    transform: TransformCallback | None = None,
    merge: MutableMapping[str, MergeFunction] | None = None,
    **options: Unpack[Options],
) -> Report:
    """Quantizes a state dict in place, one layer at a time, and returns a report.

    The result is for an engine that loads quantized weights: ComfyUI, unless `engine` names another. For a torch module
    that you can run directly, use `quantize_model`.

    Args:
        sd: A dict of torch tensors or numpy arrays.
        recipe: Selects the layers. "auto" detects the model. Also accepts a name from `recipes()`, a path or a dict.
        format: A name from `formats()`, such as "fp8". "auto" chooses one for the target GPU.
        metadata: The metadata of the file that `sd` came from. It is updated in place.
        progress: Called as `progress(bytes_done, bytes_total, name)` during the conversion.
        reduce_amax: For tensor parallelism. `reduce_amax(name, scope, values)` must replace the float32 `values` with
            their maximum over all ranks. `scope` is "tensor" or "rows".
        transform: `transform(name, tensor)` returns the weight to quantize instead of `tensor`. It is only called for
            weights that are converted.
        merge: Maps a weight's key to a function that receives the weight in float32 and returns a new one, for example
            with a LoRA added. Each function is applied once, whether or not the weight is converted, and is then
            removed from `merge`.
        **options: See `Options`.

    Raises `LoadquantError` on failure. An exception from a callback stops the conversion and propagates unchanged.
    After any exception, `sd` is still loadable with some layers converted, and a second call converts the rest.
    """
    if not isinstance(sd, MutableMapping):
        advice = ". For a torch module, use quantize_model" if hasattr(sd, "state_dict") else ""
        raise LoadquantError(f"the state dict must be a mutable mapping, not {type(sd).__name__}{advice}")
    if metadata is not None and not isinstance(metadata, MutableMapping):
        raise LoadquantError(f"metadata must be a mutable mapping, not {type(metadata).__name__}")
    check_callable(progress=progress, reduce_amax=reduce_amax, transform=transform)
    merge = {} if merge is None else merge
    check_merge(merge, sd)
    rewrite = Rewrite(sd, {} if metadata is None else metadata, progress, reduce_amax, transform, merge)
    return rewrite.run({"recipe": recipe, "format": format, **options})


def dequantize_state_dict(
    sd: MutableMapping[str, Any],
    dtype: object = "bf16",
    *,
    recipe: Recipe | None = "auto",
    metadata: MutableMapping[str, str] | None = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[Options],
) -> Report:
    """Converts the quantized layers of a state dict back to floating point, in place, and returns a report.

    `dtype` is "bf16", "f16" or "f32", or the equivalent torch or numpy dtype. This does not restore the precision that
    quantization lost. The other arguments are those of `quantize_state_dict`.
    """
    if "format" in options:
        raise LoadquantError("dequantize_state_dict has no format option. Use dtype", ErrorCode.INVALID_OPTIONS)
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if (format := float_format(name)) is None:
        raise LoadquantError(f"invalid dtype '{name}'. Use bf16, f16 or f32", ErrorCode.INVALID_OPTIONS)
    return quantize_state_dict(sd, recipe=recipe, format=format, metadata=metadata, progress=progress, **options)


def plan(
    sd_or_path: Mapping[str, Any] | Path,
    *,
    recipe: Recipe | None = "auto",
    format: str | None = "auto",
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[Options],
) -> Report:
    """Returns a report of what would be quantized, without changing anything.

    `sd_or_path` is a state dict, or the path of a safetensors file, a GGUF file, a shard index or a model folder.
    Unquantized weights may be meta tensors. The other arguments are those of `quantize_state_dict`.

    Example:
        print(loadquant.plan("model.safetensors", format="fp8").details())
    """
    encoded = encode({"recipe": recipe, "format": format, **options})
    if isinstance(sd_or_path, Mapping):
        with planned(sd_or_path, metadata, encoded) as handle:
            return ask(Report, "lq_plan_report", handle)
    if not isinstance(sd_or_path, (str, bytes, os.PathLike)):
        raise LoadquantError(f"plan expects a state dict or a path, not {type(sd_or_path).__name__}")
    if metadata is not None:
        raise LoadquantError("metadata cannot be used with a path, because a file has its own. Omit it")
    return ask(Report, "lq_plan_file", _ffi.context(), _ffi.c_path(sd_or_path, "the input"), encoded)


def convert(
    input: Path,
    output: Path,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    *,
    recipe: Recipe | None = "auto",
    format: str | None = "auto",
    **options: Unpack[Options],
) -> Report:
    """Writes a quantized copy of a model file, shard index or model folder, and returns a report.

    The model does not have to fit in memory. `output` is written atomically, and an existing one is only replaced if
    `overwrite` is true. Temporary files are removed after an error or Ctrl-C and, in the main thread, after SIGTERM or
    SIGHUP. The other arguments are those of `quantize_state_dict`.

    Example:
        print(loadquant.convert("model.safetensors", "model-fp8.safetensors", format="fp8"))
    """
    check_callable(progress=progress)
    paths = _ffi.c_path(input, "the input"), _ffi.c_path(output, "the output")
    encoded = encode({"recipe": recipe, "format": format, "overwrite": overwrite, **options})
    with CallbackGuard(STOP_SIGNALS) as guard:
        return ask(Report, "lq_convert_file", _ffi.context(), *paths, encoded, _file_hooks(guard, progress))


def inspect(path: Path, against: Path | None = None, *, progress: ProgressCallback | None = None) -> Answer:
    """Describes the contents of a model file and checks it for problems.

    Print the result, or read its `faults` and `warnings`. If `against` is the original that the file was quantized
    from, the result also has the error of each layer. `progress` is as in `quantize_state_dict`.
    """
    check_callable(progress=progress)
    paths = _ffi.c_path(path, "the input"), None if against is None else _ffi.c_path(against, "against")
    with CallbackGuard() as guard:
        return ask(Answer, "lq_inspect_file", *paths, _file_hooks(guard, progress))


def model_files(path: Path) -> Answer:
    """Finds all files of a model, given one of its shards, its index or its folder.

    The result has the paths in `files`, and their combined `metadata`. A file that is not a shard can be of any type,
    and its `metadata` is None. Raises `LoadquantError` if a download is incomplete.
    """
    return ask(Answer, "lq_model_files", _ffi.c_path(path, "the input"))


def _file_hooks(guard: CallbackGuard, progress: ProgressCallback | None) -> _ffi.Hooks:
    # Always set a hook: the whole file is one C call, and Python only handles signals while a hook runs.
    return make_hooks(guard, (lambda *_: None) if progress is None else progress)


def probe() -> Answer:
    """Detects NVIDIA GPUs. The result has `gpus` and `driver`, and a `reason` if no GPU was found."""
    return ask(Answer, "lq_probe")


def formats() -> list[FormatInfo]:
    """Returns a dict for each supported format, with its name, size and typical error. See `FormatInfo`."""
    return cast("list[FormatInfo]", ask(Answer, "lq_formats").to_dict())


def _format_named(name: object) -> FormatInfo | None:
    given = str(name).strip().lower().replace("_", "-")
    return next((it for it in formats() if given in (it["name"], *it["aliases"])), None)


def float_format(name: object) -> str | None:
    """Returns the name of the unquantized format with this name or alias, or None."""
    format = _format_named(name)
    return format["name"] if format and format["is_float"] else None


def needs_profile(name: object) -> bool:
    format = _format_named(name)
    return format is not None and format["needs_profile"]


@overload
def recipes(name: None = None) -> list[dict[str, str]]: ...
@overload
def recipes(name: str) -> dict[str, Any]: ...
def recipes(name: str | None = None) -> Any:
    """Returns the name and description of each built-in recipe, or the recipe called `name`.

    A recipe says which layers of a model family to quantize. You can edit the dict and pass it as `recipe`.
    """
    return ask(Answer, "lq_recipes", None if name is None else _ffi.c_string(name, "the recipe's name")).to_dict()
