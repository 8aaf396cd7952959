"""Quantizes a model or a pipeline that is already loaded, with calibration if the caller asks for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from .._callbacks import ProgressCallback
from .._errors import LoadquantError
from .._reports import Report
from . import _diffusers
from ._loading import replace_inference_tensors, warn_not_calibrated
from ._model import Conversion, calibration_inputs, has_work

if TYPE_CHECKING:
    from ._calibration._cache import Calibrated


def quantize(
    subject: Any, options: Mapping[str, Any], calibration: object, progress: ProgressCallback | None
) -> Report:
    inputs, parts = calibration_inputs(calibration, options), _parts(subject)
    calibrated: dict[str, Calibrated] = {}
    if inputs is not None and (pending := {name: part for name, part in parts.items() if has_work(part, options)}):
        from ._calibration._in_memory import calibrate

        for part in pending.values():
            replace_inference_tensors(part)  # Sensitivity needs gradients.
        calibrated = calibrate(subject, pending, inputs)
        for name in pending.keys() - calibrated.keys():
            warn_not_calibrated(name, options)
            # A recipe may also name a format that needs a profile. This then raises before any part has changed.
            Conversion(parts[name], options).discard()
    reports = {name: _convert(part, options, calibrated.get(name), progress) for name, part in parts.items()}
    if _diffusers.is_pipeline(subject):
        for name, part in parts.items():
            part.loadquant_report = reports[name]  # type: ignore[assignment]
    return reports[min(reports, key=lambda name: name.startswith("text_encoder"))]


def _parts(subject: Any) -> dict[str, torch.nn.Module]:
    if isinstance(subject, torch.nn.Module):
        return {"model": subject}
    models = _diffusers.models_of(subject) if _diffusers.is_pipeline(subject) else {}
    if parts := {name: part for name, part in models.items() if _diffusers.is_selected(name)}:
        return parts
    raise LoadquantError(f"quantize_model expects a torch module or a diffusers pipeline, not {type(subject).__name__}")


def _convert(
    model: torch.nn.Module, options: Mapping[str, Any], calibrated: Calibrated | None, progress: ProgressCallback | None
) -> Report:
    if calibrated is None:
        return Conversion(model, options, progress).finish()
    from ._calibration._reporting import add_quality

    report = Conversion(model, {**options, "profile": calibrated.profile}, progress).finish()
    add_quality(report, model, calibrated, options)
    return report
