"""Writes the profile of a transformers model or a diffusers pipeline, for `python -m loadquant calibrate`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..._errors import ErrorCode, LoadquantError
from .. import _profile_file, _profile_saving
from .._config import LoadquantConfig
from .._extra import require_packages
from ._source import MODEL, Source, record_source


def write_profile(model: str, output: str, texts: list[str] | None, dtype: str | None) -> _profile_file.Contents:
    path = _profile_saving.resolve(output)
    _profile_saving.check_writable(path)
    config = LoadquantConfig(calibration="auto" if texts is None else texts)
    assert config.calibration is not None
    config.calibration.advice = "Record its profile in Python instead, with loadquant.record"
    name = str(Path(model).expanduser()) if model.startswith("~") else model
    try:
        source = _source_of(name, getattr(torch, dtype) if dtype else None)
        recorded, _ = record_source(source, config.calibration, config, measures=False)
    except (OSError, SafetensorError) as cause:
        what = (
            "cannot load the model" if Path(name).is_dir() else "there is no such folder, and it cannot be downloaded"
        )
        raise LoadquantError(f"{model}: {what}: {cause}", ErrorCode.IO) from cause
    merged = _profile_file.Contents()
    for part, own in ((part, it.profile) for part, it in recorded.items()):
        prefix = "" if part == MODEL else f"{part}."
        merged.entries |= {prefix + key: value for key, value in own.entries.items()}
        merged.fingerprints |= {prefix + key: value for key, value in own.fingerprints.items()}
        merged.sensitivity |= {prefix + key: value for key, value in own.sensitivity.items()}
    _profile_saving.write(path, _profile_file.serialize(merged))
    return merged


def _source_of(name: str, dtype: torch.dtype | None) -> Source:
    if Path(name).is_file():
        cause = "a single file does not say how to run the model. Pass its folder, or its name on Hugging Face"
        raise LoadquantError(f"{name}: {cause}", ErrorCode.INVALID_ARGUMENT)
    if _is_pipeline(name):
        require_packages("Calibrating a pipeline", "diffusers")
        from diffusers.pipelines.pipeline_utils import DiffusionPipeline

        folder = name if Path(name).is_dir() else DiffusionPipeline.download(name)
        options = {"torch_dtype": dtype or _stored_dtype(Path(folder))}
        return Source(DiffusionPipeline.from_pretrained, folder, options, is_pipeline=True)
    require_packages("Calibrating a model", "transformers")
    import transformers

    try:
        config: Any = transformers.AutoConfig.from_pretrained(name)
    except ValueError as cause:
        message = f"{name}: this is neither a model that transformers knows, nor a whole diffusers pipeline"
        raise LoadquantError(message, ErrorCode.INVALID_FILE) from cause
    model_class: Any = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    return Source(model_class.from_pretrained, name, {"dtype": dtype or "auto"})


def _stored_dtype(folder: Path) -> torch.dtype:
    """Returns BF16 if a pipeline's largest tensors have 16 bits. diffusers would widen every weight to F32."""
    files = [path for pattern in ("*.safetensors", "*/*.safetensors") for path in folder.glob(pattern)]
    if not files:
        return torch.float32
    with safe_open(max(files, key=lambda path: path.stat().st_size), "pt") as file:
        largest = max(map(file.get_slice, file.keys()), key=lambda tensor: math.prod(tensor.get_shape()))
        return torch.float32 if largest.get_dtype() == "F32" else torch.bfloat16


def _is_pipeline(name: str) -> bool:
    from huggingface_hub import hf_hub_download

    if Path(name).is_dir():
        return Path(name, "model_index.json").is_file()
    try:
        return bool(hf_hub_download(name, "model_index.json"))
    except Exception:  # The loader reports a wrong name or a failed connection.
        return False
