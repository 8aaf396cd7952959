"""Converts a torch module's linear layers by one plan, each as soon as it has its weight."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from ctypes import c_void_p
from typing import Any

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
from ._linear import QuantizedLinear
from ._module_tree import ModuleTree, Skeleton

# The options that a module leaves no choice in: the one value that each may have besides "auto", and why.
_FIXED_OPTIONS = {
    "engine": ("pytorch", "a module runs in PyTorch; for another engine, use convert or quantize_state_dict"),
    "dialect": ("comfy", "comfy-kitchen's kernels read the comfy dialect"),
    "device": (None, "each layer stays where it is, so move the model with .to"),
    "requantize": (False, "only float layers are converted"),
}


def check_options(options: Mapping[str, Any]) -> None:
    """Raises what can be seen without a model."""
    for name, (allowed, reason) in _FIXED_OPTIONS.items():
        if options.get(name) not in (None, "auto", allowed):
            raise LoadquantError(f"a module cannot have {name}={options[name]!r}: {reason}", ErrorCode.INVALID_OPTIONS)
    if float_format(options.get("format")):
        raise LoadquantError(f"{options['format']} is no quantized format; cast the model", ErrorCode.INVALID_OPTIONS)
    # The library checks the options when it plans. A recipe and a profile can only be checked against a model.
    without_model: dict[str, Any] = {**options, "engine": "pytorch", "recipe": None, "profile": None}
    plan({}, **without_model)


def _steps_by_key(handle: c_void_p) -> dict[str, Step]:
    return {step.inputs[0] if step.inputs else "": step for step in steps_of(handle)}


class Conversion:
    """The module may be a skeleton on the meta device, whose weights come one by one."""

    def __init__(
        self,
        model: torch.nn.Module,
        options: Mapping[str, Any],
        progress: ProgressCallback | None = None,
        skeleton: Skeleton | None = None,
    ) -> None:
        check_options(options)
        self._tree, self._progress = ModuleTree(model, options.get("held") or {}, skeleton or Skeleton()), progress
        options = {**options, "engine": "pytorch", "checked": True, "held": self._tree.held}
        self._options = _machine.with_test_results(options, self._tree)
        self._current_plan = ExitStack()
        self._plan = self._current_plan.enter_context(planned(self._tree.table(), None, encode(self._options)))
        report = ask(Report, "lq_plan_report", self._plan)
        self._steps = _steps_by_key(self._plan)
        for key, step in self._steps.items():
            if key not in self._tree.linears or step.renamed or not step.outputs[-1].name.endswith(".comfy_quant"):
                cause = "it drops, renames, casts or adds tensors, and a module's stay as they are; name another"
                raise LoadquantError(f"recipe {report.recipe}: {cause}", ErrorCode.INVALID_RECIPE)

    def awaits(self, key: str) -> bool:
        return key in self._steps

    def bytes_per_value(self, key: str) -> float:
        """It lets a device map see the model's size."""
        weight = self._tree.linears[key].weight
        return sum(part.nbytes for part in self._parts(key).values()) / weight.numel()

    def _parts(self, key: str) -> dict[str, torch.Tensor]:
        """Meta tensors like those that the layer will have."""
        framework = framework_of(self._tree.linears[key].weight)
        assert framework is not None
        return {
            output.name: torch.empty(output.shape, dtype=framework.output_dtype(output), device="meta")
            for output in self._steps[key].outputs
            if _layout.is_part(output.name)
        }

    @torch.inference_mode(False)  # As after a float load, the model can be trained or given another state dict.
    def convert(self, key: str, weight: torch.Tensor, device: object = None) -> None:
        """The layer ends on `device`, or else where `weight` lies. It stays in floats if every format would ruin it."""
        while key in self._steps:
            try:
                return self._encode(key, weight, device)
            except LoadquantError as error:
                if error.code != ErrorCode.INACCURATE:
                    raise
            with self._current_plan.pop_all():
                self._plan = self._current_plan.enter_context(revised(self._plan))
            self._steps = _steps_by_key(self._plan)
        linear = self._tree.linears[key]
        if weight is not linear.weight:
            values = weight.detach().to(weight.device if device is None else device, linear.weight.dtype)  # type: ignore[call-overload]
            linear.weight = torch.nn.Parameter(values, linear.weight.requires_grad)
            _transformers.mark_loaded(linear.weight)

    def _encode(self, key: str, weight: torch.Tensor, device: object) -> None:
        step, linear = self._steps[key], self._tree.linears[key]
        if weight.shape != linear.weight.shape:
            cause = f"it has the shape {list(weight.shape)}, and its layer {list(linear.weight.shape)}"
            raise tensor_error(key, cause, ErrorCode.INVALID_TENSOR)
        planned_for = f"cuda:{step.outputs[0].ordinal}" if step.outputs[0].device == DEVICE_CUDA else "cpu"
        source = weight.detach().to(planned_for, linear.weight.dtype)
        framework = check_readable(key, source)
        parts = self._parts(key)
        packed, views = _layout.allocate(parts, planned_for)
        marker: Any = run_together([step], [source], framework, self._progress, into=views)[0][-1]
        layout = _layout.describe(parts, marker, tuple(weight.shape))
        QuantizedLinear.become(linear, key, layout, packed.to(weight.device if device is None else device))  # type: ignore[call-overload]
        del self._steps[key]

    def finish(self) -> Report:
        """Converts the layers that are left, from the weights that they have."""
        with self._current_plan:
            for key in self._steps:
                if self._tree.linears[key].weight.is_meta:
                    raise tensor_error(
                        key, "it is a meta tensor, which has no data; quantize a model before offloading it"
                    )
            try:
                while self._steps:  # A revised plan may have other layers.
                    key = next(iter(self._steps))
                    self.convert(key, self._tree.linears[key].weight)
            finally:
                _saved.declare(self._tree.model)
            return ask(Report, "lq_plan_report", self._plan)

    def check_profile(self) -> None:
        """A skeleton had no values by which to tell whether the profile is of this model."""
        if self._options.get("profile") is not None:
            shapes = {
                key: torch.empty(linear.weight.shape, device="meta") for key, linear in self._tree.linears.items()
            }
            loaded = {key: tensor for key, tensor in self._tree.table().items() if not key.endswith(".packed")}
            plan({**loaded, **shapes}, **self._options)
