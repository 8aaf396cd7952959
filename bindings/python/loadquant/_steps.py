"""Reads a plan's steps, checks them in a dry run, runs them, and commits their results."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from ctypes import c_void_p
from dataclasses import dataclass
from typing import Any

from . import _ffi
from ._callbacks import CallbackGuard, ProgressCallback, ReduceAmaxCallback, make_hooks
from ._errors import ErrorCode, LoadquantError, tensor_error
from ._reports import Report, ask
from ._table import Entries, view_of
from ._tensors import Framework, Output, framework_of

ABSENT = object()  # Marks a key that is missing or should be deleted.
_WRITTEN = object()  # Represents an output during a dry run.

# A mapping, and new values for some of its keys.
Edit = tuple[MutableMapping[str, Any], Mapping[str, object]]


@dataclass
class Step:
    """A copy of an `lq_step`. The step can only run while its plan is alive."""

    plan: c_void_p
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
            plan,
            index,
            [entry.name.decode() for entry in step.inputs[: step.input_count]],
            [
                Output(entry.name.decode(), tuple(entry.shape[: entry.ndim]), entry.dtype, entry.device, entry.ordinal)
                for entry in step.outputs[: step.output_count]
            ],
            [name.decode() for name in step.removed[: step.removed_count]],
            {pair.key.decode(): pair.value.decode() for pair in step.renamed[: step.renamed_count]},
            {
                pair.key.decode(): ABSENT if pair.value is None else pair.value.decode()
                for pair in step.metadata[: step.metadata_count]
            },
        )

    def changes(self, state_dict: Mapping[str, Any], outputs: Sequence[object]) -> dict[str, object]:
        """Returns the new value of each affected key. Unreadable values are kept, even if the recipe drops the key."""
        leaving = [name for name in (*self.removed, *self.renamed) if not _is_placeholder(state_dict, name)]
        changes = dict.fromkeys(leaving, ABSENT)
        changes.update({self.renamed[old]: state_dict[old] for old in leaving if old in self.renamed})
        changes.update({output.name: tensor for output, tensor in zip(self.outputs, outputs)})
        return changes

    def run(self, inputs: Sequence[object], framework: Framework) -> list[object]:
        return run_together([self], inputs, framework)[0]

    def batch_len(self) -> int:
        """Returns the number of steps, starting with this one, that can run as a batch."""
        return int(_ffi.library().lq_plan_batch_len(self.plan, self.index))


def run_together(
    steps: Sequence[Step],
    inputs: Sequence[object],
    framework: Framework,
    progress: ProgressCallback | None = None,
    reduce_amax: ReduceAmaxCallback | None = None,
    into: Mapping[str, object] | None = None,
) -> list[list[object]]:
    """Returns each step's outputs without committing them.

    `inputs` holds the inputs of all steps in order. Outputs named in `into` are written to those tensors.
    """
    names, planned = [name for step in steps for name in step.inputs], [out for step in steps for out in step.outputs]
    inputs = [_resolved(name, tensor) for name, tensor in zip(names, inputs)]
    outputs = [into[out.name] if into and out.name in into else _allocate(framework, out) for out in planned]
    sources = Entries(names, map(view_of, inputs))
    results = Entries([output.name for output in planned], map(view_of, outputs))
    # The library must see an FP8 output as FP8, even if the framework stores it as bytes.
    for entry, output in zip(results.array, planned):
        entry.dtype = output.dtype
    gpu = any(entry.device == _ffi.DEVICE_CUDA for entry in (*sources.array, *results.array))
    with CallbackGuard() as guard:
        hooks = make_hooks(guard, progress, reduce_amax, gpu)
        buffers = sources.array, sources.count, results.array, results.count
        _ffi.call("lq_run_steps", _ffi.context(), steps[0].plan, steps[0].index, len(steps), *buffers, hooks)
    unclaimed = iter(outputs)
    return [[next(unclaimed) for _ in step.outputs] for step in steps]


def steps_of(plan: c_void_p) -> list[Step]:
    return [Step.read(plan, index) for index in range(_ffi.library().lq_plan_step_count(plan))]


def converted_by(plan: c_void_p) -> set[str]:
    return {layer["name"] for layer in ask(Report, "lq_plan_report", plan).layers if layer["format"]}


def commit(*edits: Edit) -> None:
    """Applies all of the edits, or none: a weight without its scale would load as garbage."""
    undo = [(mapping, {key: mapping.get(key, ABSENT) for key in changes}) for mapping, changes in edits]
    with CallbackGuard():
        try:
            for mapping, changes in edits:
                apply(mapping, changes)
        except BaseException:
            for mapping, changes in undo:
                apply(mapping, changes)
            raise


def apply(mapping: MutableMapping[str, Any], changes: Mapping[str, object]) -> None:
    for key, value in changes.items():
        if value is ABSENT:
            mapping.pop(key, None)
        elif mapping.get(key, ABSENT) is not value:
            mapping[key] = value


def dry_run(steps: Sequence[Step], state_dict: Mapping[str, Any]) -> list[Framework]:
    """Does a dry run that raises predictable errors early. Returns the framework to use for each step's outputs."""
    if not steps:
        return []
    frameworks = []
    values = dict(state_dict)
    # A step without inputs, such as one that attaches a tokenizer, uses the framework of the other tensors.
    default = next(filter(None, map(framework_of, values.values())), None)
    for step in steps:
        readable = [check_readable(name, values[name]) for name in step.inputs if values[name] is not _WRITTEN]
        framework = readable[0] if readable else default
        if framework is None:
            raise LoadquantError("the state dict contains no torch tensors or numpy arrays")
        for output in step.outputs:
            framework.output_dtype(output)
        changes = step.changes(values, [_WRITTEN] * len(step.outputs))
        for name in changes:
            if _is_placeholder(values, name):
                raise tensor_error(
                    name,
                    f"the result needs this key, but it already holds a {type(values[name]).__name__}. "
                    "Remove or rename that entry",
                )
        apply(values, changes)
        frameworks.append(framework)
    return frameworks


def check_readable(name: str, tensor: object) -> Framework:
    framework = framework_of(tensor)
    if framework is None or framework.view(tensor) is None:
        raise tensor_error(
            name,
            f"cannot read this {type(tensor).__name__}. "
            "Pass a plain torch tensor or numpy array with a supported dtype",
            ErrorCode.INVALID_TENSOR,
        )
    reason = framework.unreadable_reason(tensor)
    if reason is not None:
        raise tensor_error(name, reason)
    return framework


def _is_placeholder(state_dict: Mapping[str, Any], name: str) -> bool:
    return name in state_dict and state_dict[name] is not _WRITTEN and view_of(state_dict[name]) is None


def _resolved(name: str, tensor: object) -> object:
    framework = check_readable(name, tensor)
    try:
        return framework.resolved(tensor)
    except (MemoryError, RuntimeError) as cause:
        raise tensor_error(name, f"cannot copy the tensor: {cause}", ErrorCode.OUT_OF_MEMORY) from cause


def _allocate(framework: Framework, output: Output) -> object:
    try:
        return framework.empty(output)
    except (MemoryError, RuntimeError) as cause:
        raise tensor_error(output.name, f"cannot allocate the tensor: {cause}", ErrorCode.OUT_OF_MEMORY) from cause
