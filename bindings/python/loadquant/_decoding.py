"""Dequantizes the already quantized weights that `merge` names, each just before it is needed.

A dequantization plan from the library identifies these weights and has a step to decode each. The caller's plan is then
made for the state dict as it would be after those steps, so it treats them like any other weight.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from ctypes import c_void_p
from dataclasses import dataclass, field
from typing import Any

from ._errors import ErrorCode, LoadquantError, tensor_error
from ._merge import MergeFunction
from ._options import encode
from ._reports import Layer, Report, ask
from ._steps import ABSENT, Edit, Step, apply, check_readable, commit, converted_by, dry_run, steps_of
from ._table import planned, view_of
from ._tensors import holds_floats


@dataclass
class Decoder:
    state_dict: MutableMapping[str, Any]
    metadata: MutableMapping[str, str]
    merge: MutableMapping[str, MergeFunction]
    _waiting: dict[str, Step] = field(default_factory=dict)  # Keyed by output name.
    _decoded_names: dict[str, str] = field(default_factory=dict)  # Decoding renames keys such as `weight_packed`.
    _others: set[str] = field(default_factory=set)  # The quantized weights that are not decoded.
    _first_edits: list[Edit] = field(default_factory=list)
    _leftovers: set[str] = field(default_factory=set)
    _has_config: bool = False
    # The format and input scale of each decoded weight. The scale is restored if the weight returns to that format.
    _input_scales: dict[str, tuple[str | None, Any]] = field(default_factory=dict)

    def prepare(self, options: dict[str, object], plans: ExitStack) -> tuple[Mapping[str, Any], Mapping[str, str]]:
        """Returns the tensors and metadata to plan with, or raises if it cannot merge. Modifies only `options`."""
        if not self.merge:
            return self.state_dict, self.metadata
        plan = plans.enter_context(planned(self.state_dict, self.metadata, _decoding_options(options)))
        report = ask(Report, "lq_plan_report", plan)
        layers = {layer["name"]: layer for layer in report.layers}
        quantized = {name for name, layer in layers.items() if layer["format"]}
        steps = steps_of(plan)
        self._check_plain([name for name in self.merge if name not in quantized], layers, steps)
        wanted = [step for step in steps if any(name in self.merge for name in step.inputs)]
        if not wanted:
            return self.state_dict, self.metadata
        self._others = quantized.difference(*(step.inputs for step in wanted))
        # An engine's layout is declared by the caller or in the header, which each layer's step keeps up to date.
        declares = any(step.inputs and "loadquant.layouts" in step.metadata for step in steps)
        self._has_config = bool(options.get("source_config")) or declares

        table, metadata = dict(self.state_dict), dict(self.metadata)
        # Move the markers from the header into tensors. Otherwise the header would be wrong for decoded layers.
        header_steps = [step for step in steps if step.metadata and not step.inputs]
        for step, framework in zip(header_steps, dry_run(header_steps, table)):
            changes = step.changes(table, step.run([], framework))
            self._first_edits += [(self.state_dict, changes), (self.metadata, step.metadata)]
            apply(table, changes)
            apply(metadata, step.metadata)
        dry_run(wanted, table)
        for step in wanted:
            self._adopt(step)
            self._note_input_scale(layers[step.inputs[0]], table)
        flagged = (layers[step.inputs[0]] for step in wanted if layers[step.inputs[0]].get("source_is_full_precision"))
        options["full_precision"] = {
            layer["name"]: layer["source_format"] for layer in flagged if "source_format" in layer
        } or options.get("full_precision")
        apply(table, dict.fromkeys(self._leftovers, ABSENT))
        decoded = self.preview(table)
        options["decoded_bytes"] = max(0, _size(decoded) - _size(self.state_dict))
        return decoded, metadata

    def preview(self, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns `state_dict` as it will be after the pending weights are decoded."""
        table = dict(state_dict)
        for step in {step.index: step for step in self._waiting.values()}.values():
            framework = check_readable(step.inputs[0], table[step.inputs[0]])
            apply(table, step.changes(table, [framework.zeros(output) for output in step.outputs]))
        return table

    def _check_plain(self, names: Sequence[str], layers: Mapping[str, Layer], steps: Sequence[Step]) -> None:
        """Checks that these weights are unquantized. They could be in a layout that the library cannot decode."""
        companions = {name for step in steps for name in step.removed}
        for name in names:
            if name in companions:
                raise tensor_error(
                    name, "cannot merge into a part of a quantized layer. Use the key of the layer's weight"
                )
            if name in layers and layers[name]["code"] != "not-quantized":
                raise tensor_error(name, f"cannot merge into this weight: {layers[name]['reason']}")
            if not holds_floats(self.state_dict[name]):
                raise tensor_error(
                    name, "cannot merge into a tensor that is neither floating point nor in a known quantized format"
                )

    def _adopt(self, step: Step) -> None:
        outputs = [output.name for output in step.outputs]
        self._waiting.update(dict.fromkeys(outputs, step))
        # Only stacked experts share a step, and they keep their names.
        self._decoded_names.update({name: outputs[0] for name in step.inputs if name not in outputs})
        # The last step also removes the flag that all layers share. Keep that flag until no layer needs it.
        module = outputs[0][: outputs[0].rfind(".") + 1]
        shared = {name for name in step.removed if not name.startswith(module) and name not in step.inputs}
        step.removed = [name for name in step.removed if name not in shared]
        if not self._others:
            self._leftovers |= shared

    def _note_input_scale(self, layer: Layer, table: Mapping[str, Any]) -> None:
        stem = layer["name"].removesuffix("weight")
        # Decoding folds `pre_quant_scale` into the weight, which invalidates an input scale measured after it.
        if stem + "comfy_quant" in table and stem + "input_scale" in table and stem + "pre_quant_scale" not in table:
            self._input_scales[layer["name"]] = layer.get("source_format"), table[stem + "input_scale"]

    def check_config(self, plan: c_void_p) -> None:
        """Raises if the engine's config would be stale: it has to list each decoded layer as unquantized."""
        if self._has_config and self._others - converted_by(plan) and not ask(Report, "lq_plan_report", plan).config:
            raise LoadquantError(
                "merging would dequantize layers that the model's config lists as quantized. "
                "Pass dialect, and replace the config with report.config",
                ErrorCode.INVALID_OPTIONS,
            )

    def decoded_name(self, name: str) -> str:
        return self._decoded_names.get(name, name)

    def begin(self) -> None:
        commit(*self._first_edits)

    def decode(self, *names: str) -> None:
        """Dequantizes each of `names` that is still pending."""
        for step in filter(None, map(self._waiting.get, names)):
            inputs = [self.state_dict[name] for name in step.inputs]
            outputs = step.run(inputs, check_readable(step.inputs[0], inputs[0]))
            functions = {name: self.merge[name] for name in step.inputs if name in self.merge}
            renamed = {self.decoded_name(name): function for name, function in functions.items()}
            commit(
                (self.state_dict, step.changes(self.state_dict, outputs)),
                (self.merge, {**dict.fromkeys(functions, ABSENT), **renamed}),
            )
            for output in step.outputs:
                del self._waiting[output.name]

    def finish(self, steps: Sequence[Step], report: Report) -> None:
        """Removes tensors that only the decoded layers needed, unless `steps` rewrote them. Restores input scales."""
        written = (output.name for step in steps for output in step.outputs)
        changes: dict[str, object] = dict.fromkeys(self._leftovers.difference(written), ABSENT)
        formats = {layer["name"]: layer["format"] for layer in report.layers} if self._input_scales else {}
        for name, (format, input_scale) in self._input_scales.items():
            stem = name.removesuffix("weight")
            is_marked = stem + "comfy_quant" in self.state_dict
            # The old scale was measured on inputs that were not smoothed.
            is_scaled = any(stem + leaf in self.state_dict for leaf in ("input_scale", "pre_quant_scale"))
            if is_marked and formats.get(name) == format and not is_scaled:
                changes[stem + "input_scale"] = input_scale
        commit((self.state_dict, changes))


def _size(table: Mapping[str, Any]) -> int:
    return sum(math.prod(value.shape) * value.itemsize for value in table.values() if view_of(value) is not None)


def _decoding_options(options: Mapping[str, object]) -> bytes:
    shared = {name: options.get(name) for name in ("source_config", "backend", "threads")}
    return encode({**shared, "format": options["format"] if options.get("format") in ("f16", "f32") else "bf16"})
