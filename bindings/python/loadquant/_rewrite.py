"""Applies a plan to a state dict. Each layer is merged, encoded and committed, and then its source is freed."""

from __future__ import annotations

from collections.abc import MutableMapping
from contextlib import ExitStack
from ctypes import c_void_p
from dataclasses import dataclass, field
from typing import Any

from ._callbacks import ProgressCallback, ReduceAmaxCallback, TransformCallback
from ._decoding import Decoder
from ._errors import ErrorCode, LoadquantError, tensor_error
from ._merge import MergeFunction, Scratch, merged, store
from ._options import encode
from ._reports import Report, ask
from ._steps import ABSENT, Step, commit, converted_by, dry_run, run_together, steps_of
from ._table import planned, revised, view_of
from ._tensors import Framework, holds_floats


@dataclass
class Rewrite:
    state_dict: MutableMapping[str, Any]
    metadata: MutableMapping[str, str]
    progress: ProgressCallback | None
    reduce_amax: ReduceAmaxCallback | None
    transform: TransformCallback | None
    merge: MutableMapping[str, MergeFunction]  # Each key is removed when its merged weight is committed.
    # The merged and transformed weights of uncommitted steps, kept so that no callback sees a weight twice.
    _prepared: dict[str, Any] = field(default_factory=dict)
    _scratch: Scratch = field(default_factory=Scratch)

    def run(self, options: dict[str, object]) -> Report:
        with ExitStack() as plans:
            decoder = Decoder(self.state_dict, self.metadata, self.merge)
            table, metadata = decoder.prepare(options, plans)
            current = plans.enter_context(ExitStack())
            plan = current.enter_context(planned(table, metadata, encode(options)))
            steps = steps_of(plan)
            frameworks = dry_run(steps, table)
            del table  # The table may be a copy, which would keep every source tensor alive.
            decoder.check_config(plan)

            decoder.begin()
            committed: list[Step] = []
            while not self._run_plan(plan, steps, frameworks, decoder, committed):
                with current.pop_all():
                    plan = current.enter_context(revised(plan))
                steps = steps_of(plan)
                frameworks = dry_run(steps, decoder.preview(self.state_dict))
            report = ask(Report, "lq_plan_report", plan)
            decoder.finish(committed, report)
            return report

    def _merge_unquantized(self, decoder: Decoder, encoded: set[str]) -> None:
        """Merges the weights that no step will encode. They go first, because a step may rename or cast them."""
        for name in self._prepared.keys() - encoded:
            weight = self._prepared.pop(name)
            if holds_floats(self.state_dict[name]):
                store(name, weight, self.state_dict, self.merge)
        for name in map(decoder.decoded_name, list(self.merge)):
            if name not in encoded:
                decoder.decode(name)
                weight = self.state_dict[name]
                # A float32 result is stored without a copy, so it cannot use the scratch buffer.
                scratch = None if weight.itemsize == 4 else self._scratch
                store(name, merged(name, weight, self.merge[name], scratch), self.state_dict, self.merge)

    def _run_plan(
        self, plan: c_void_p, steps: list[Step], frameworks: list[Framework], decoder: Decoder, committed: list[Step]
    ) -> bool:
        """Runs `steps` and appends each to `committed`. Returns False if a layer would be too inaccurate."""
        weights = converted_by(plan) if self.transform is not None or self.merge else set()
        self._merge_unquantized(decoder, weights.difference(*(step.renamed for step in steps)))
        # Merging works on one layer at a time, and retrying a batch would desynchronize tensor-parallel ranks.
        in_batches, done = not weights and self.reduce_amax is None, 0
        while done < len(steps):
            batch = steps[done : done + (steps[done].batch_len() if in_batches else 1)]
            for step in batch:
                decoder.decode(*step.inputs, *step.removed, *step.renamed)
            try:
                self._run_batch(batch, frameworks[done], weights)
            except LoadquantError as error:
                # Do not replan under tensor parallelism: the other ranks may not have seen this error.
                if error.code == ErrorCode.INACCURATE and self.reduce_amax is None:
                    return False
                if len(batch) == 1 or error.code != ErrorCode.OUT_OF_MEMORY:
                    raise
                in_batches = False
            else:
                done += len(batch)
                committed += batch
        return True

    def _run_batch(self, steps: list[Step], framework: Framework, weights: set[str]) -> None:
        """Only this call's locals refer to the sources, so they are freed when it returns."""
        names = [name for step in steps for name in step.inputs]
        inputs = [self._weight(name) if name in weights else self.state_dict[name] for name in names]
        for step, outputs in zip(steps, run_together(steps, inputs, framework, self.progress, self.reduce_amax)):
            commit(
                (self.state_dict, step.changes(self.state_dict, outputs)),
                (self.metadata, step.metadata),
                (self.merge, dict.fromkeys(step.inputs, ABSENT)),
            )
            for name in step.inputs:
                self._prepared.pop(name, None)
            weights.update(new for old, new in step.renamed.items() if old in weights)

    def _weight(self, name: str) -> object:
        if name in self._prepared:
            return self._prepared[name]
        tensor = self.state_dict[name]
        if name in self.merge:
            tensor = merged(name, tensor, self.merge[name], self._scratch)
        if self.transform is not None:
            tensor = self.transform(name, tensor)
            if view_of(tensor) is None:
                cause = f"transform must return a tensor with a supported dtype, but returned {type(tensor).__name__}"
                raise tensor_error(name, cause, ErrorCode.INVALID_ARGUMENT)
        self._prepared[name] = tensor
        return tensor
