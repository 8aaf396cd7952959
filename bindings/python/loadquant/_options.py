"""Converts keyword arguments to the library's JSON options. The library validates their names and values."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Collection, Mapping
from typing import Any, SupportsIndex, TypedDict, Union

from ._errors import ErrorCode, LoadquantError
from ._ffi import expand_path

Path = Union[str, "os.PathLike[str]"]
Recipe = Union[Path, Mapping[str, Any]]

# `recipe` may also be a name or JSON, but neither starts with `~`.
_PATH_OPTIONS = ("recipe", "profile", "folder")


class Options(TypedDict, total=False):
    """The keyword arguments that the quantizing functions share. All are optional, and None selects the default.

    Common options:
        engine: The program that will load the result: "comfyui", "pytorch", "transformers", "vllm", "sglang",
            "llama.cpp", "stable-diffusion.cpp" or "comfyui-gguf".
        budget: Quantize only as much as is needed to fit in this size: "12GiB", "40%", "gpu", or a number of bytes.
        target: The GPU that will run the model: "auto" (detect it), "none", or an architecture such as "sm_120".
        profile: Calibration data from `record`, or the path of a saved profile or of a llama.cpp imatrix.
        include, exclude: Glob patterns that narrow the layers selected by the recipe.
        keep_first, keep_last: The number of blocks to leave unquantized at each end of the model.
        requantize: Also convert layers that are already quantized.
        allow_inaccurate: Warn and continue if a layer would be too inaccurate, or if a download looks incomplete.

    Less common options:
        dialect: How quantized tensors are named and packed. `engine` implies it.
        scales: "search" (the default, with lower error below 8 bits) or "absmax".
        quantize_activations: Have the engine round the activations of "nvfp4" to 4 bits. Requires a profile.
        smooth: Whether a profile also smooths the layers. The default is on for torch modules, and off for ComfyUI,
            whose own LoRA nodes give a wrong result on a smoothed layer.
        rank: The rank of the 16-bit branch of "svdquant", from 1 to 256. The default is 32.
        backend: Where to quantize: "auto", "cpu" or "cuda". The result is the same.
        device: Where to put the results, such as "cuda:0". The default is the device of each source tensor.
        threads: The number of CPU threads. The default is all cores.
        source_config: The `quantization_config` of a state dict that is already quantized.
        model_type: The `model_type` in config.json, so that the report can list the engines that load the result.
        folder: The location of files that a recipe attaches, such as a tokenizer.

    Options for authors of engines and loaders (see loadquant.h for details):
        native: The formats that the target has kernels for.
        measured, failing_shapes: The results of `time_formats` and `try_shapes`.
        loadable: The formats that your loader supports.
        weight_only: True if your engine dequantizes the weights for each matrix multiplication.
        full_precision: Maps a weight's key to a format in which that layer's activations are not quantized.
        decoded_bytes: The bytes that you have added by dequantizing layers before the call.
        held: Maps the key of each weight that must not be quantized to the reason.
        modules: Describes the layers of a torch module. `quantize_model` and `LoadquantConfig` set it.
        profile_pending: True to plan a format that needs a profile before you have recorded one.
        checked: True if you have already excluded every layer that your loader cannot load quantized.
    """

    engine: str | None
    target: str | None
    dialect: str | None
    scales: str | None
    profile: Path | None
    quantize_activations: bool | None
    smooth: bool | None
    rank: int | None
    backend: str | None
    device: object
    requantize: bool | None
    allow_inaccurate: bool | None
    budget: float | str | None
    include: str | Collection[str] | None
    exclude: str | Collection[str] | None
    keep_first: int | None
    keep_last: int | None
    native: Collection[str] | None
    measured: Mapping[str, Mapping[str, object]] | None
    failing_shapes: Mapping[str, Collection[Collection[int]]] | None
    loadable: str | Collection[str] | None
    full_precision: Mapping[str, str] | None
    decoded_bytes: int | None
    weight_only: bool | None
    profile_pending: bool | None
    checked: bool | None
    held: Mapping[str, str] | None
    modules: Mapping[str, Mapping[str, object]] | None
    threads: int | None
    source_config: Mapping[str, Any] | None
    model_type: str | None
    folder: Path | None


def encode(options: Mapping[str, object]) -> bytes:
    members = []
    for key, value in options.items():
        if value is None:
            continue
        try:
            if key in _PATH_OPTIONS and isinstance(value, (str, os.PathLike)):
                value = expand_path(value, key)
            elif key == "source_config":
                # Some model configs contain Infinity, which is not valid JSON and is not needed here.
                value = json.loads(json.dumps(value, default=_as_json), parse_constant=lambda _: None)
            members.append(f"{json.dumps(key)}:{json.dumps(value, default=_as_json, allow_nan=False)}")
        except (TypeError, ValueError, RecursionError) as cause:
            raise LoadquantError(f"invalid option {key}: {cause}", ErrorCode.INVALID_OPTIONS) from None
    return ("{" + ",".join(members) + "}").encode()


def _as_json(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Collection) and not isinstance(value, (bytes, bytearray)):
        return list(value)
    if isinstance(value, SupportsIndex):
        return operator.index(value)
    if (type(value).__module__, type(value).__name__) == ("torch", "device"):
        return str(value)
    raise TypeError(f"values of type {type(value).__name__} are not supported")
