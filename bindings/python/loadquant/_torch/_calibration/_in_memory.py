"""Calibrates a model or a pipeline that is already loaded."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from .. import _diffusers
from .._loading import quantized_layers
from . import _cache, _language
from ._cache import Calibrated
from ._device import on_accelerator
from ._inputs import Inputs
from ._recording import expected_outputs, record
from ._source import key_of


def calibrate(subject: Any, parts: Mapping[str, torch.nn.Module], inputs: Inputs) -> dict[str, Calibrated]:
    """Returns the calibration of each of `parts`, which are `subject` itself or components of it."""
    inputs.check(subject)
    modules = _diffusers.models_of(subject) if _diffusers.is_pipeline(subject) else parts
    key = key_of([type(subject).__name__, modules, list(parts)], inputs)
    if (cached := _cache.load(key)) is not None:
        return cached
    name = getattr(getattr(subject, "config", None), "name_or_path", "")
    # The caller's function may pass tensors of its own, so the model must stay where it is.
    with on_accelerator(modules.values() if inputs.function is None else ()):
        recorded = record(subject, parts, inputs, partial(_language.load_tokenizer, name))
        # A model that is partly quantized already is not the original that the report compares with.
        expected = {
            name: [] if quantized_layers(parts[name]) else expected_outputs(subject, parts[name], it)
            for name, it in recorded.items()
        }
    return _cache.store(key, {name: it.profile for name, it in recorded.items()}, expected)
