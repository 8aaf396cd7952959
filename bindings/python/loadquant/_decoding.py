"""Makes the quantized weights that `merge` names into plain ones, each when its turn comes.

The library's plan for going back to floats says which weights are quantized, and has a step that decodes each. The
caller's plan is made for the table as it would be after those steps, so that it treats the weights like any others.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from ctypes import c_void_p
from dataclasses import dataclass, field
from typing import Any

from ._errors import ErrorCode, LoadquantError, tensor_error
from ._merge import MergeFunction
from ._options import encode
from ._reports import Layer, Report, ask
from ._steps import ABSENT, Edit, Step, apply, check_readable, commit, converted_by, rehearse, steps_of
from ._table import planned
from ._tensors import holds_floats


@dataclass
class Decoder:
    state_dict: MutableMapping[str, Any]
    metadata: MutableMapping[str, str]
    merge: MutableMapping[str, MergeFunction]
    _waiting: dict[str, Step] = field(default_factory=dict)  # By the name of each output.
    _decoded_names: dict[str, str] = field(default_factory=dict)  # Decoding renames some, such as `weight_packed`.
    _others: set[str] = field(default_factory=set)  # The quantized weights that it does not decode.
    _first_edits: list[Edit] = field(default_factory=list)
    _leftovers: set[str] = field(default_factory=set)
    _has_config: bool = False
    # Each decoded weight's format and input scale. The scale holds again if the weight returns to that format.
    _input_scales: dict[str, tuple[str | None, Any]] = field(default_factory=dict)

    def prepare(self, options: dict[str, object], plans: ExitStack) -> tuple[Mapping[str, Any], Mapping[str, str]]:
        """The table and the metadata to plan for. It refuses what cannot be merged, and changes only `options`."""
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
        # A percentage is of the source's size, and not of the decoded table's.
        if share := re.fullmatch(r"(\d*\.?\d+) *%", str(options.get("budget")).strip()):
            options["budget"] = f"{int(report.bytes_before * float(share[1]) / 100)}b"
        self._others = quantized.difference(*(step.inputs for step in wanted))
        # An engine's layout is declared by the caller, or in the header, where the layers' own steps keep it true.
        declares = any(step.inputs and "loadquant.layouts" in step.metadata for step in steps)
        self._has_config = bool(options.get("source_config")) or declares

        table, metadata = dict(self.state_dict), dict(self.metadata)
        # Markers move from the header into tensors, or the header would be false for the decoded layers.
        header_steps = [step for step in steps if step.metadata and not step.inputs]
        for step, framework in zip(header_steps, rehearse(header_steps, table)):
            changes = step.changes(table, step.run([], framework))
            self._first_edits += [(self.state_dict, changes), (self.metadata, step.metadata)]
            apply(table, changes)
            apply(metadata, step.metadata)
        rehearse(wanted, table)
        for step in wanted:
            self._adopt(step)
            self._note_input_scale(layers[step.inputs[0]], table)
        flagged = (layers[step.inputs[0]] for step in wanted if layers[step.inputs[0]].get("source_is_full_precision"))
        options["full_precision"] = {
            layer["name"]: layer["source_format"] for layer in flagged if "source_format" in layer
        } or options.get("full_precision")
        apply(table, dict.fromkeys(self._leftovers, ABSENT))
        return self.foresee(table), metadata

    def foresee(self, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        """`state_dict` as it will be once the weights that still wait are decoded."""
        table = dict(state_dict)
        for step in {step.index: step for step in self._waiting.values()}.values():
            framework = check_readable(step.inputs[0], table[step.inputs[0]])
            apply(table, step.changes(table, [framework.zeros(output) for output in step.outputs]))
        return table

    def _check_plain(self, names: Sequence[str], layers: Mapping[str, Layer], steps: Sequence[Step]) -> None:
        """What the library does not decode may still be codes: those of a layer that it does not understand."""
        companions = {name for step in steps for name in step.removed}
        for name in names:
            if name in companions:
                raise tensor_error(name, "cannot merge it: it belongs to a quantized weight")
            if name in layers and layers[name]["code"] != "not-quantized":
                raise tensor_error(name, f"cannot merge it: {layers[name]['reason']}")
            if not holds_floats(self.state_dict[name]):
                raise tensor_error(name, "cannot merge it: it holds neither floats nor codes that loadquant can decode")

    def _adopt(self, step: Step) -> None:
        outputs = [output.name for output in step.outputs]
        self._waiting.update(dict.fromkeys(outputs, step))
        # Only banks share a step, and they keep their names.
        self._decoded_names.update({name: outputs[0] for name in step.inputs if name not in outputs})
        # The last step also removes the flag that all layers share, which has to outlast every one of them.
        module = outputs[0][: outputs[0].rfind(".") + 1]
        shared = {name for name in step.removed if not name.startswith(module) and name not in step.inputs}
        step.removed = [name for name in step.removed if name not in shared]
        if not self._others:
            self._leftovers |= shared

    def _note_input_scale(self, layer: Layer, table: Mapping[str, Any]) -> None:
        stem = layer["name"].removesuffix("weight")
        # Decoding folds `pre_quant_scale` into the weight. The input scale was measured behind those factors.
        if stem + "comfy_quant" in table and stem + "input_scale" in table and stem + "pre_quant_scale" not in table:
            self._input_scales[layer["name"]] = layer.get("source_format"), table[stem + "input_scale"]

    def check_config(self, plan: c_void_p) -> None:
        """An engine's config lists its plain layers, so a decoded layer among quantized ones needs a new config."""
        if self._has_config and self._others - converted_by(plan) and not ask(Report, "lq_plan_report", plan).config:
            raise LoadquantError(
                "merge decodes layers that a config calls quantized; pass dialect, and use the report's config",
                ErrorCode.INVALID_OPTIONS,
            )

    def decoded_name(self, name: str) -> str:
        return self._decoded_names.get(name, name)

    def begin(self) -> None:
        commit(*self._first_edits)

    def decode(self, *names: str) -> None:
        """Puts floats in the place of those of `names` that are still to be decoded."""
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
        """Removes what only the decoded layers needed, unless `steps` have written it anew. Restores input scales."""
        written = (output.name for step in steps for output in step.outputs)
        changes: dict[str, object] = dict.fromkeys(self._leftovers.difference(written), ABSENT)
        formats = {layer["name"]: layer["format"] for layer in report.layers} if self._input_scales else {}
        for name, (format, input_scale) in self._input_scales.items():
            stem = name.removesuffix("weight")
            is_marked = stem + "comfy_quant" in self.state_dict
            if is_marked and formats.get(name) == format and stem + "input_scale" not in self.state_dict:
                changes[stem + "input_scale"] = input_scale
        commit((self.state_dict, changes))


def _decoding_options(options: Mapping[str, object]) -> bytes:
    shared = {name: options.get(name) for name in ("source_config", "backend", "threads")}
    return encode({**shared, "format": options["format"] if options.get("format") in ("f16", "f32") else "bf16"})
