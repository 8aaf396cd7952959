"""Quantizes a torch module's layers according to one plan, each as soon as its weight is available."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from ctypes import c_void_p
from typing import TYPE_CHECKING, Any

import torch

from .._api import float_format, plan
from .._callbacks import ProgressCallback
from .._errors import ErrorCode, LoadquantError, tensor_error
from .._ffi import DEVICE_CUDA
from .._options import encode
from .._reports import Report, ask
from .._steps import Step, check_readable, run_together, steps_of
from .._table import planned, revised
from .._tensors import framework_of
from . import _layout, _machine, _saved, _transformers
from ._extra import require_packages
from ._layers import quantize_slot
from ._module_tree import LoadHints, ModuleTree
from ._ties import Ties

if TYPE_CHECKING:
    from ._calibration._inputs import Inputs

# Options that are fixed for a torch module: the only allowed value besides "auto", and advice for the error message.
_FIXED_OPTIONS = {
    "engine": ("pytorch", "For another engine, use convert or quantize_state_dict"),
    "dialect": ("comfy", "Omit it, because the kernels only read the comfy dialect"),
    "device": (None, "Move the model with .to() instead"),
    "requantize": (False, "Load the unquantized model and quantize that instead"),
}


def check_options(options: Mapping[str, Any]) -> None:
    """Validates the options as far as is possible without a model."""
    for name, (allowed, reason) in _FIXED_OPTIONS.items():
        if options.get(name) not in (None, "auto", allowed):
            raise LoadquantError(
                f"{name}={options[name]!r} is not supported for a torch module. {reason}", ErrorCode.INVALID_OPTIONS
            )
    if float_format(options.get("format")):
        raise LoadquantError(
            f"{options['format']} is not a quantized format. Use model.to(dtype) instead", ErrorCode.INVALID_OPTIONS
        )
    # The library checks the options when it plans. A recipe and a profile can only be checked against a model.
    without_model: dict[str, Any] = {**options, "engine": "pytorch", "recipe": None, "profile": None}
    if options.get("recipe") not in (None, "auto"):
        without_model["rank"] = None  # The recipe may name the format that the rank is for.
    plan({}, **without_model)


def calibration_inputs(calibration: object, options: Mapping[str, Any]) -> Inputs | None:
    """Validates the argument `calibration`. The packages that calibration needs are only imported if it is set."""
    if calibration is None or calibration is False:
        return None
    if options.get("profile") is not None:
        raise LoadquantError("pass either calibration or profile, not both", ErrorCode.INVALID_OPTIONS)
    require_packages("calibration", "numpy", "psutil", "safetensors", "tqdm")
    from ._calibration._inputs import Inputs

    return Inputs(calibration)


def _steps_by_key(handle: c_void_p) -> dict[str, Step]:
    return {step.inputs[0] if step.inputs else "": step for step in steps_of(handle)}


def _marker_index(step: Step) -> int | None:
    return next((index for index, it in enumerate(step.outputs) if it.name.endswith(".comfy_quant")), None)


class Conversion:
    """The quantization of one module. The module may be on the meta device, and receive its weights one by one."""

    def __init__(
        self,
        model: torch.nn.Module,
        options: Mapping[str, Any],
        progress: ProgressCallback | None = None,
        hints: LoadHints | None = None,
    ) -> None:
        check_options(options)
        self._tree, self._progress = ModuleTree(model, options.get("held") or {}, hints or LoadHints()), progress
        options = {**options, "engine": "pytorch", "checked": True, "held": self._tree.held}
        options["modules"] = self._tree.modules()
        self._ties = Ties(model)
        self._converted: set[str] = set()
        self._options = _machine.with_test_results(options, self._tree)
        self._current_plan = ExitStack()
        self._plan = self._current_plan.enter_context(planned(self._tree.table(), None, encode(self._options)))
        report = ask(Report, "lq_plan_report", self._plan)
        self._steps = _steps_by_key(self._plan)
        for key, step in self._steps.items():
            if key not in self._tree.slots or step.renamed or _marker_index(step) is None:
                cause = (
                    "this recipe removes, renames, casts or adds tensors, which a torch module does not allow. "
                    "Use another recipe, such as all-linear"
                )
                raise LoadquantError(f"recipe {report.recipe}: {cause}", ErrorCode.INVALID_RECIPE)

    def has_work(self) -> bool:
        return bool(self._steps)

    def is_pending(self, name: str) -> bool:
        """Returns whether the weight with this key in the state dict is still to be quantized."""
        return self._tree.keys.get(name) in self._steps

    def converted_with(self, name: str) -> list[str]:
        """If the weight `name` has been quantized, returns the keys of all the weights that share its data."""
        key = self._tree.keys.get(name)
        return [name, key, *self._tree.tied[key]] if key is not None and key in self._converted else []

    def bytes_per_value(self, name: str) -> float:
        """Returns the quantized size per weight value, so that a device map can use the model's real size."""
        key = self._tree.keys[name]
        return sum(part.nbytes for part in self._parts(key).values()) / self._tree.slots[key].weight.numel()

    def _parts(self, key: str) -> dict[str, torch.Tensor]:
        """Returns meta tensors with the shapes and dtypes of the quantized layer's parts."""
        framework = framework_of(self._tree.slots[key].weight)
        assert framework is not None
        return {
            output.name: torch.empty(output.shape, dtype=framework.output_dtype(output), device="meta")
            for output in self._steps[key].outputs
            if _layout.is_part(output.name)
        }

    @torch.inference_mode(False)  # This keeps the model trainable, and lets it load another state dict.
    def convert(self, name: str, weight: torch.Tensor, device: object = None) -> None:
        """Quantizes one layer, and puts it on `device` or else on the device of `weight`.

        The layer is left unquantized if every format would be too inaccurate.
        """
        key = self._tree.keys[name]
        while key in self._steps:
            try:
                return self._encode(key, weight, device)
            except LoadquantError as error:
                if error.code != ErrorCode.INACCURATE:
                    raise
            with self._current_plan.pop_all():
                self._plan = self._current_plan.enter_context(revised(self._plan))
            self._steps = _steps_by_key(self._plan)
        slot = self._tree.tied[key].get(name, self._tree.slots[key])
        if weight is not slot.weight:
            values = weight.detach().to(weight.device if device is None else device, slot.weight.dtype)  # type: ignore[call-overload]
            setattr(slot.module, slot.name, torch.nn.Parameter(values, slot.weight.requires_grad))
            _transformers.mark_loaded(slot.weight)

    def _encode(self, key: str, weight: torch.Tensor, device: object) -> None:
        step, slot = self._steps[key], self._tree.slots[key]
        if weight.shape != slot.weight.shape:
            cause = f"the weight has shape {list(weight.shape)}, but the model expects {list(slot.weight.shape)}"
            raise tensor_error(key, cause, ErrorCode.INVALID_TENSOR)
        planned_for = f"cuda:{step.outputs[0].ordinal}" if step.outputs[0].device == DEVICE_CUDA else "cpu"
        source = weight.detach().to(planned_for, slot.weight.dtype)
        framework = check_readable(key, source)
        parts = self._parts(key)
        packed, views = _layout.allocate(parts, planned_for)
        outputs: Any = run_together([step], [slot.as_matrix(source)], framework, self._progress, into=views)[0]
        marker = outputs[_marker_index(step)]
        layout = _layout.describe(parts, marker, slot.shape, **slot.layout_fields())
        layer = quantize_slot(slot, key, layout, packed.to(weight.device if device is None else device))  # type: ignore[call-overload]
        for name, other in self._tree.tied[key].items():
            quantize_slot(other, name, layout, layer.packed)
        self._ties.update(layer)
        self._converted.add(key)
        del self._steps[key]

    def finish(self) -> Report:
        """Quantizes the remaining layers from their current weights, and returns the report."""
        with self._current_plan:
            for key in self._steps:
                if self._tree.slots[key].weight.is_meta:
                    raise tensor_error(
                        key, "a meta tensor has no data. Quantize the model after loading it and before offloading it"
                    )
            try:
                while self._steps:  # A revised plan may have other layers.
                    key = next(iter(self._steps))
                    slot = self._tree.slots[key]
                    self.convert(key if slot.name == "weight" else key.removesuffix(".weight"), slot.weight)
            finally:
                _saved.store_config(self._tree.model)
            return ask(Report, "lq_plan_report", self._plan)

    def discard(self) -> None:
        self._current_plan.close()

    def check_profile(self) -> None:
        """Checks that the profile matches the model. This was impossible while the model was on the meta device."""
        if self._options.get("profile") is not None:
            shapes = {key: torch.empty(slot.shape, device="meta") for key, slot in self._tree.slots.items()}
            loaded = {key: tensor for key, tensor in self._tree.table().items() if not key.endswith(".packed")}
            plan({**loaded, **shapes}, **self._options)


def has_work(model: torch.nn.Module, options: Mapping[str, Any]) -> bool:
    """Returns whether any layer would be quantized once the model is calibrated. It raises for an invalid option."""
    conversion = Conversion(model, {**options, "profile_pending": True})
    conversion.discard()
    return conversion.has_work()
