"""Adds the measured quality to the report of a calibrated conversion."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ..._options import encode
from ..._reports import Report
from . import _cache, _quality
from ._device import evaluating, on_accelerator

MEMORY_SHARE = 0.9  # A forward pass needs much less room than calibration does.


def add_quality(
    report: Report, model: torch.nn.Module, calibrated: _cache.Calibrated, options: Mapping[str, object]
) -> None:
    if not (report.converted and calibrated.expected):
        return
    result = _cache.digest(encode({**options, "profile": None}).decode(), [it["format"] for it in report.layers])
    quality = calibrated.quality(result)
    if quality is None:
        try:
            with on_accelerator([model], MEMORY_SHARE), evaluating([model]):
                quality = _quality.measure(model, calibrated.expected)
        except torch.OutOfMemoryError:
            return  # The model is ready, and its report keeps the estimate.
        calibrated.store_quality(result, quality)
    report._set_quality(quality, _quality.describe(quality))
