"""Calibrates a model or a pipeline that `from_pretrained` is about to load, on a separate load of the same files."""

from __future__ import annotations

import gc
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..._errors import ErrorCode, LoadquantError
from .. import _diffusers
from .._machine import compute_device
from .._model import has_work
from . import _cache, _language, _quality
from ._cache import Calibrated
from ._device import memory_limits, on_accelerator
from ._inputs import Inputs
from ._recording import Recorded, expected_outputs, record

MODEL = "model"  # The name of the only part of a model that is not a pipeline.
MIN_BUDGET = 100_000  # The library takes a smaller number for a mistake.
_MACHINE_OPTIONS = ("target", "native", "measured", "threads", "backend", "allow_inaccurate")
_MODEL_SUFFIXES = (".safetensors", ".bin", ".json")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "token", "revision", "subfolder", "proxies", "trust_remote_code")


@dataclass(frozen=True)
class Source:
    """A call of `from_pretrained` that can be repeated."""

    load: Callable[..., Any]
    name: object
    options: Mapping[str, Any]
    contents: object = None  # The files and settings that determine the model's output, for the cache's key.
    is_pipeline: bool = False

    def tokenizer(self) -> Any:
        given = {name: value for name, value in self.options.items() if name in _HUB_OPTIONS and value is not None}
        return _language.load_tokenizer(self.name, **given)


def pipeline_source(pipeline_class: Any, folder: Path, options: Mapping[str, Any]) -> Source:
    # A component has its own folder, except in the oldest pipelines.
    files = sorted(path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.suffix in _MODEL_SUFFIXES)
    # A component that the caller has passed is hashed by its values, or by its settings if it is not a model.
    given = {
        name: value
        if isinstance(value, torch.nn.Module) or not hasattr(value, "config")
        else _cache.settings_of(value.config)
        for name, value in options.items()
        if name not in _HUB_OPTIONS
    }
    contents = [pipeline_class.__name__, [path for path in files if path.is_file()], given]
    return Source(pipeline_class.from_pretrained, folder, options, contents, is_pipeline=True)


def key_of(contents: object, inputs: Inputs) -> str | None:
    """Returns the cache's key, or None if the result must not be cached."""
    with suppress(_cache.UnknownContents):
        return _cache.digest(inputs.function, inputs.items, contents)  # A function ends this before any file is read.
    return None


def calibrate(source: Source, inputs: Inputs, config: Any) -> dict[str, Calibrated]:
    """Returns the calibration of each part, from the cache if possible. `config` is the caller's `LoadquantConfig`."""
    key = key_of([source.contents, config.components_to_quantize and sorted(config.components_to_quantize)], inputs)
    if (cached := _cache.load(key)) is not None:
        return cached
    recorded, expected = record_source(source, inputs, config)
    return _cache.store(key if recorded else None, {name: it.profile for name, it in recorded.items()}, expected)


def record_source(
    source: Source, inputs: Inputs, config: Any, measures: bool = True
) -> tuple[dict[str, Recorded], dict[str, list[_quality.Expected]]]:
    """Records on a load that is quantized only as far as is needed to fit in the free memory."""
    device, limits = compute_device([]), memory_limits(*map(source.options.get, ("device_map", "max_memory")))
    subject, is_complete = _first_load(source, config, _first_budget(source, limits))
    modules = _diffusers.models_of(subject) if source.is_pipeline else {MODEL: subject}
    parts: dict[str, Any] = {name: module for name, module in modules.items() if hasattr(module, "loadquant_report")}
    if not parts:
        message = f"{source.name}: there is no unquantized model to calibrate. Use the original model"
        raise LoadquantError(message, ErrorCode.INVALID_OPTIONS)
    if measures and not any(it.loadquant_report.converted or has_work(it, config.options) for it in parts.values()):
        return {}, {}
    expected: dict[str, list[_quality.Expected]] = {name: [] for name in parts}
    originals = {}
    with ExitStack() as undo:
        # The caller's function may pass tensors of its own to a model, so that must stay where the caller loads it.
        if source.is_pipeline or inputs.function is None:
            # A pipeline may have parts that belong to the caller.
            undo.enter_context(on_accelerator(modules.values(), restores=source.is_pipeline))
        if source.is_pipeline and device.type != "cpu" and subject.device.type == "cpu":
            undo.callback(subject.remove_all_hooks)
            subject.enable_model_cpu_offload(device=device)
        recorded = record(subject, parts, inputs, source.tokenizer)
        for name in recorded if measures and is_complete else ():
            if parts[name].loadquant_report.converted:
                originals[name] = _original_loader(source, name, parts[name])
            else:
                expected[name] = expected_outputs(subject, parts[name], recorded[name])
    del subject, modules, parts
    _release_memory()
    for name, load in originals.items():
        expected[name] = _expected_when_offloaded(load, recorded[name], limits)
        _release_memory()
    return recorded, {name: expected[name] for name in recorded}


def _first_load(source: Source, config: Any, budget: int) -> tuple[Any, bool]:
    """Also returns whether the files have all the weights. Any others are random, and differ between two loads."""
    options = {name: config.options[name] for name in _MACHINE_OPTIONS if name in config.options}
    first_config = type(config)(budget=budget, components=config.components_to_quantize, **options)
    load = partial(source.load, source.name, **source.options, quantization_config=first_config)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The warnings of this load would be mistaken for those of the real one.
        if source.is_pipeline:
            return load(), True
        model, keys = load(output_loading_info=True)
    return model, not (keys["missing_keys"] or keys["mismatched_keys"])


def _first_budget(source: Source, limits: Mapping[Any, int]) -> int:
    on_gpus = sum(size for device, size in limits.items() if device != "cpu")
    if on_gpus and source.options.get("device_map") is not None:
        return on_gpus
    on_host = limits["cpu"] // (2 if source.is_pipeline else 1)  # A denoiser and a text encoder share it.
    return max(MIN_BUDGET, min(on_host, on_gpus or on_host))


def _original_loader(source: Source, name: str, module: Any) -> Callable[..., Any]:
    if not source.is_pipeline:
        return partial(source.load, source.name, **source.options)
    folder, options = _diffusers.component_source(source.name, name, module, source.options)
    return partial(type(module).from_pretrained, folder, **options)


def _expected_when_offloaded(
    load: Callable[..., Any], recorded: Recorded, limits: Mapping[Any, int]
) -> list[_quality.Expected]:
    """Runs the unquantized model, with the weights that do not fit read from the disk as they are needed."""
    # This needs accelerate, and a model that supports it. Without it only the report's measurement is lost.
    with tempfile.TemporaryDirectory(prefix="loadquant-") as folder, suppress(ImportError, ValueError, OSError):
        if recorded.held_back:
            model = load(device_map="auto", max_memory=dict(limits), offload_folder=folder)
            return expected_outputs(model, model, recorded)
    return []


def _release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.empty_cache()
