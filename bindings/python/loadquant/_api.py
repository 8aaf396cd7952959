"""The public functions that need no torch."""

from __future__ import annotations

import os
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, cast, overload

from . import _ffi
from ._callbacks import STOP_SIGNALS, ProgressCallback, ReduceAmaxCallback, Shield, TransformCallback, check_callable, make_hooks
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
    """Quantizes `sd` in place, a layer at a time, and updates the file's `metadata` to match.

    `progress(bytes_done, bytes_total, name)` is called as the work goes on. `reduce_amax(name, scope, values)`
    replaces float32 `values` by their maximum over tensor-parallel ranks; `scope` is "tensor" or "rows".
    `transform(name, tensor)` returns the weight to encode in place of `tensor`, for each weight that is converted.

    `merge` maps a weight's key to a function from that weight, in float32, to the new weight. Each is applied once,
    whether or not the weight is converted, and its entry is then removed from `merge`.

    An exception from a callback stops the work and is raised as it is. After any exception `sd` is loadable, with
    some layers converted, and a second call finishes the job.
    """
    if not isinstance(sd, MutableMapping):
        raise LoadquantError(f"the state dict must be a mutable mapping, not {type(sd).__name__}")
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
    """Decodes the quantized layers of `sd` in place, to "bf16", "f16" or "f32", or those dtypes of torch or numpy."""
    if "format" in options:
        raise LoadquantError("dequantize_state_dict takes dtype, not format", ErrorCode.INVALID_OPTIONS)
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if (format := float_format(name)) is None:
        raise LoadquantError(f"dtype must be a float format, such as bf16, not {name}", ErrorCode.INVALID_OPTIONS)
    return quantize_state_dict(sd, recipe=recipe, format=format, metadata=metadata, progress=progress, **options)


def plan(
    sd_or_path: Mapping[str, Any] | Path,
    *,
    recipe: Recipe | None = "auto",
    format: str | None = "auto",
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[Options],
) -> Report:
    """Reports what would be converted in a state dict, a safetensors or GGUF file, an index or a folder."""
    encoded = encode({"recipe": recipe, "format": format, **options})
    if isinstance(sd_or_path, Mapping):
        with planned(sd_or_path, metadata, encoded) as handle:
            return ask(Report, "lq_plan_report", handle)
    if not isinstance(sd_or_path, (str, bytes, os.PathLike)):
        raise LoadquantError(f"plan takes a state dict or a path, not {type(sd_or_path).__name__}")
    if metadata is not None:
        raise LoadquantError("metadata goes with a state dict; a file has its own")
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
    """Converts a file in bounded memory. The output appears whole or not at all."""
    check_callable(progress=progress)
    paths = _ffi.c_path(input, "the input"), _ffi.c_path(output, "the output")
    encoded = encode({"recipe": recipe, "format": format, "overwrite": overwrite, **options})
    with Shield(STOP_SIGNALS) as shield:
        return ask(Report, "lq_convert_file", _ffi.context(), *paths, encoded, _file_hooks(shield, progress))


def inspect(path: Path, against: Path | None = None, *, progress: ProgressCallback | None = None) -> Answer:
    """A file's census, `faults` and `warnings`. Given the file that it was made from, also each layer's error."""
    check_callable(progress=progress)
    paths = _ffi.c_path(path, "the input"), None if against is None else _ffi.c_path(against, "against")
    with Shield() as shield:
        return ask(Answer, "lq_inspect_file", *paths, _file_hooks(shield, progress))


def model_files(path: Path) -> Answer:
    """The `files` of a model, from any one shard, their index or their folder; and their `metadata` together.

    A file that stands alone may be of any kind, and its `metadata` is None. An unfinished download is refused.
    """
    return ask(Answer, "lq_model_files", _ffi.c_path(path, "the input"))


def _file_hooks(shield: Shield, progress: ProgressCallback | None) -> _ffi.Hooks:
    # A whole file is one call, and Python sees Ctrl-C only while a hook runs.
    return make_hooks(shield, (lambda *_: None) if progress is None else progress)


def probe() -> Answer:
    """The `gpus` and the `driver`. With no GPU, `reason` says why."""
    return ask(Answer, "lq_probe")


def formats() -> list[FormatInfo]:
    """The table of formats."""
    return cast("list[FormatInfo]", ask(Answer, "lq_formats").to_dict())


def float_format(name: object) -> str | None:
    """The unquantized format that has this name or alias, if there is one."""
    given = str(name).strip().lower()
    return next((it["name"] for it in formats() if it["is_float"] and given in (it["name"], *it["aliases"])), None)


@overload
def recipes(name: None = None) -> list[dict[str, str]]: ...
@overload
def recipes(name: str) -> dict[str, Any]: ...
def recipes(name: str | None = None) -> Any:
    """Each built-in recipe's name and description; or one recipe, to edit and pass as `recipe`."""
    return ask(Answer, "lq_recipes", None if name is None else _ffi.c_string(name, "the recipe's name")).to_dict()
