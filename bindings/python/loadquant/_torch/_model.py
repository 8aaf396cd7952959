"""Converts a torch module's linear layers by one plan, each as soon as it has its weight."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from ctypes import c_void_p
from functools import partial
from typing import Any

import torch

from .._api import plan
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
from ._shapes import plan_with_working_shapes

_EIGHT_BITS = ("mxfp8", "int8-convrot", "fp8", "int8")
_FOR_A_BUDGET = ("w6a8", "w5a8", "w4a8", "nvfp4", "int4-convrot")
_NOT_FOR_MODULES = {
    "dialect": "comfy-kitchen's kernels read the comfy dialect",
    "device": "each layer stays where it is, so move the model with .to",
    "requantize": "only float layers are converted",
}
_IN_A_BLOCK = re.compile(r".\.\d+\..+\.weight$")


def check_options(options: Mapping[str, Any]) -> None:
    """Raises what can be seen without a model."""
    for name, reason in _NOT_FOR_MODULES.items():
        if options.get(name) not in (None, False, "auto", "comfy"):
            raise LoadquantError(f"a module takes no option {name}: {reason}", ErrorCode.INVALID_OPTIONS)
    alone: dict[str, Any] = {
        **_for_kitchen(options),
        "recipe": "all-linear",
        "profile": None,
        "target": "sm_120",
        "budget": None,
    }
    plan({}, **alone)
    if str(options.get("format")).strip().lower() in ("bf16", "f16", "f32"):
        raise LoadquantError(f"{options['format']} is no quantized format; cast the model", ErrorCode.INVALID_OPTIONS)


def _for_kitchen(options: Mapping[str, Any]) -> dict[str, Any]:
    listed = options.get("loadable") or []
    listed = [listed] if isinstance(listed, str) else list(listed)
    return {**options, "dialect": "comfy", "loadable": ["comfy-kitchen", *listed]}


def _generates_text(model: torch.nn.Module) -> bool:
    """Whether it runs a token at a time. Every model of transformers can say."""
    return any(module.can_generate() for module in model.modules() if hasattr(type(module), "can_generate"))  # type: ignore[operator]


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
        skeleton = skeleton or Skeleton()
        check_options(options)
        self._tree, self._progress = ModuleTree(model, options.get("held") or {}, skeleton), progress
        self._options = {**_for_kitchen(options), "held": self._tree.held}
        # The careful recipe for an unknown model takes only what is in a numbered block.
        if options.get("recipe") in (None, "auto") and not any(map(_IN_A_BLOCK.search, self._tree.linears)):
            self._options["recipe"] = "all-linear"
        table = self._tree.table()
        self._test_machine(table, skeleton.devices)
        self._current_plan = ExitStack()
        self._plan = self._current_plan.enter_context(planned(table, None, encode(self._options)))
        table.clear()  # It would keep every source alive.
        report = ask(Report, "lq_plan_report", self._plan)
        self._steps = _steps_by_key(self._plan)
        for key, step in self._steps.items():
            if key not in self._tree.linears or step.renamed or not step.outputs[-1].name.endswith(".comfy_quant"):
                cause = "it drops, renames, casts or adds tensors, and a module's stay as they are; name another"
                raise LoadquantError(f"recipe {report.recipe}: {cause}", ErrorCode.INVALID_RECIPE)

    def _test_machine(self, table: Mapping[str, torch.Tensor], devices: Sequence[torch.device]) -> None:
        """Tells the plan what works on the device, unless the caller has described the machine."""
        if any(self._options.get(name) not in (None, "auto") for name in ("target", "native", "measured")):
            return
        weights = [linear.weight for linear in self._tree.linears.values() if linear.weight.is_floating_point()]
        if not weights:
            self._options["measured"] = {}
            return
        device = _machine.compute_device([*devices, *(weight.device for weight in weights)])
        dtype = max(weights, key=torch.numel).dtype
        self._time_formats(table, device, dtype)
        shapes = {key: linear.weight.shape for key, linear in self._tree.linears.items()}
        find_failing = partial(_machine.failing_shapes, device=device, dtype=dtype)
        plan_with_working_shapes(lambda: plan(table, **self._options), self._options, shapes, find_failing)

    def _time_formats(self, table: Mapping[str, torch.Tensor], device: torch.device, dtype: torch.dtype) -> None:
        """Lets `auto` choose by speed, and refuses a named format that does not work."""
        options = self._options
        # The plan has the format's name as the library spells it, and those that a recipe fixes.
        fixed = {layer["format"] for layer in plan(table, **{**options, "measured": {}}).layers if layer["format"]}
        is_free = options.get("format") in (None, "auto")
        candidates = [*_EIGHT_BITS, *(_FOR_A_BUDGET if options.get("budget") is not None else ())] if is_free else []
        generates = is_free and _generates_text(self._tree.model)
        timings = _machine.timings([*sorted(fixed), *candidates], device, dtype, generates)
        for format in fixed:
            if failure := timings[format].get("failure"):
                again = f"To test it again now, delete {_machine.timings_path(device, dtype, generates)}"
                raise LoadquantError(f"{format} does not work on {device}: {failure}. {again}", ErrorCode.UNSUPPORTED)
        options["measured"] = {format: timing for format, timing in timings.items() if "failure" not in timing}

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
