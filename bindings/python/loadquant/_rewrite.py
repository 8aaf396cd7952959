"""Runs a plan's steps on a state dict: allocate, encode, commit, and drop the source before the next."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from ctypes import c_void_p
from dataclasses import dataclass
from typing import Any

from . import _ffi
from ._callbacks import ProgressCallback, ReduceAmaxCallback, Shield, TransformCallback, make_hooks
from ._errors import ErrorCode, LoadquantError, tensor_error
from ._reports import Report, ask
from ._table import Entries, view_of
from ._tensors import Framework, Output, framework_of

_ABSENT = object()  # The value of a key that is, or is to be, deleted.
_WRITTEN = object()  # Stands for an output in the rehearsal.


@dataclass
class Step:
    """A copy of an `lq_step`."""

    index: int
    inputs: list[str]
    outputs: list[Output]
    removed: list[str]
    renamed: dict[str, str]
    metadata: dict[str, object]

    @classmethod
    def read(cls, plan: c_void_p, index: int) -> Step:
        step = _ffi.library().lq_plan_step(plan, index)[0]
        return cls(
            index,
            [entry.name.decode() for entry in step.inputs[: step.input_count]],
            [
                Output(entry.name.decode(), tuple(entry.shape[: entry.ndim]), entry.dtype, entry.device, entry.ordinal)
                for entry in step.outputs[: step.output_count]
            ],
            [name.decode() for name in step.removed[: step.removed_count]],
            {pair.key.decode(): pair.value.decode() for pair in step.renamed[: step.renamed_count]},
            {
                pair.key.decode(): _ABSENT if pair.value is None else pair.value.decode()
                for pair in step.metadata[: step.metadata_count]
            },
        )

    def changes(self, state_dict: Mapping[str, Any], outputs: Sequence[object]) -> dict[str, object]:
        """The new value of each key that the step touches."""
        changes = dict.fromkeys([*self.removed, *self.renamed], _ABSENT)
        changes.update({new: state_dict[old] for old, new in self.renamed.items()})
        changes.update({output.name: tensor for output, tensor in zip(self.outputs, outputs)})
        return changes


@dataclass
class Rewrite:
    plan: c_void_p
    state_dict: MutableMapping[str, Any]
    metadata: MutableMapping[str, str] | None
    progress: ProgressCallback | None
    reduce_amax: ReduceAmaxCallback | None
    transform: TransformCallback | None

    def run(self) -> None:
        steps = [Step.read(self.plan, index) for index in range(_ffi.library().lq_plan_step_count(self.plan))]
        frameworks = _rehearse(steps, self.state_dict)
        weights: set[str] = set()
        if self.transform is not None:
            weights = {layer["name"] for layer in ask(Report, "lq_plan_report", self.plan).layers if layer["format"]}
        for step, framework in zip(steps, frameworks):
            self._run_step(step, framework, weights)
            weights.update(new for old, new in step.renamed.items() if old in weights)

    def _run_step(self, step: Step, framework: Framework, weights: set[str]) -> None:
        """Only this call's locals refer to the sources, so they are freed when it returns."""
        inputs = [self._input(name, name in weights) for name in step.inputs]
        outputs = [_allocate(framework, output) for output in step.outputs]
        sources = Entries(step.inputs, map(view_of, inputs))
        results = Entries([output.name for output in step.outputs], map(view_of, outputs))
        # An FP8 output that the framework holds as bytes is still FP8 to the library.
        for entry, output in zip(results.array, step.outputs):
            entry.dtype = output.dtype
        gpu = any(entry.device == _ffi.DEVICE_CUDA for entry in (*sources.array, *results.array))
        with Shield() as shield:
            hooks = make_hooks(shield, self.progress, self.reduce_amax, gpu)
            buffers = sources.array, sources.count, results.array, results.count
            _ffi.call("lq_run_step", _ffi.context(), self.plan, step.index, *buffers, hooks)
            if not shield.failed:
                self._commit(step, outputs)

    def _input(self, name: str, is_weight: bool) -> object:
        tensor = self.state_dict[name]
        if is_weight and self.transform is not None:
            tensor = self.transform(name, tensor)
            if view_of(tensor) is None:
                cause = f"transform must return a tensor of a known dtype, not this {type(tensor).__name__}"
                raise tensor_error(name, cause, ErrorCode.INVALID_ARGUMENT)
        framework = _check_readable(name, tensor)
        try:
            return framework.resolved(tensor)
        except (MemoryError, RuntimeError) as cause:
            raise tensor_error(name, f"cannot copy it: {cause}", ErrorCode.OUT_OF_MEMORY) from cause

    def _commit(self, step: Step, outputs: Sequence[object]) -> None:
        """Applies all of a step's changes, or none: a weight without its scale would load as garbage."""
        edits: list[tuple[MutableMapping[str, Any], dict[str, object]]]
        edits = [(self.state_dict, step.changes(self.state_dict, outputs))]
        if self.metadata is not None:
            edits.append((self.metadata, step.metadata))
        undo = [(mapping, {key: mapping.get(key, _ABSENT) for key in changes}) for mapping, changes in edits]
        try:
            for mapping, changes in edits:
                _apply(mapping, changes)
        except BaseException:
            for mapping, changes in undo:
                _apply(mapping, changes)
            raise


def _apply(mapping: MutableMapping[str, Any], changes: Mapping[str, object]) -> None:
    for key, value in changes.items():
        if value is _ABSENT:
            mapping.pop(key, None)
        elif mapping.get(key, _ABSENT) is not value:
            mapping[key] = value


def _rehearse(steps: Sequence[Step], state_dict: Mapping[str, Any]) -> list[Framework]:
    """Raises what can be foreseen before any step runs, and picks the framework of each step's outputs."""
    if not steps:
        return []
    frameworks = []
    values = dict(state_dict)
    # A step without inputs, such as one that attaches a tokenizer, follows the rest of the state dict.
    default = next(filter(None, map(framework_of, values.values())), None)
    for step in steps:
        readable = [_check_readable(name, values[name]) for name in step.inputs if values[name] is not _WRITTEN]
        framework = readable[0] if readable else default
        if framework is None:
            raise LoadquantError("the state dict holds no torch tensor or numpy array")
        for output in step.outputs:
            framework.output_dtype(output)
        changes = step.changes(values, [_WRITTEN] * len(step.outputs))
        for name in changes:
            if name in values and values[name] is not _WRITTEN and view_of(values[name]) is None:
                raise tensor_error(name, f"the result needs this key, but it holds a {type(values[name]).__name__}")
        _apply(values, changes)
        frameworks.append(framework)
    return frameworks


def _check_readable(name: str, tensor: object) -> Framework:
    framework = framework_of(tensor)
    if framework is None:
        raise tensor_error(name, f"it is a {type(tensor).__name__}, not a tensor", ErrorCode.INVALID_TENSOR)
    obstacle = framework.obstacle(tensor)
    if obstacle is not None:
        raise tensor_error(name, obstacle)
    return framework


def _allocate(framework: Framework, output: Output) -> object:
    try:
        return framework.empty(output)
    except (MemoryError, RuntimeError) as cause:
        raise tensor_error(output.name, f"cannot allocate it: {cause}", ErrorCode.OUT_OF_MEMORY) from cause
