"""Runs a model or a pipeline on its calibration inputs, and records a profile of each of its parts."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from tqdm.auto import tqdm

from ..._errors import ErrorCode, LoadquantError
from .. import _diffusers
from .._profile_file import Contents
from .._recording import Profile
from . import _quality, _sensitivity
from ._calls import Call, CallSample, copy_call
from ._device import evaluating
from ._inputs import HELD_BACK_SHARE, MAX_HELD_BACK, Inputs, Run
from ._language import FindTokenizer

GRADIENT_CALLS = 8


@dataclass
class Recorded:
    profile: Contents
    held_back: list[Call]


def progress(items: Iterable[Any], step: str) -> Iterable[Any]:
    bar: Iterable[Any] = tqdm(items, desc=f"Calibrating: {step}")
    return bar


class _Part:
    """The recording of one module."""

    def __init__(self, module: torch.nn.Module, is_run_by_function: bool) -> None:
        self.module, self.profile = module, Profile(module, None, "", True)
        self.recorded, self.held_back = CallSample(GRADIENT_CALLS), CallSample(MAX_HELD_BACK)
        self.is_held_back, self._is_run_by_function, self._calls = False, is_run_by_function, 0

    def observe(self, undo: ExitStack) -> None:
        # Closures keep this object out of any copy of the model.
        before: Callable[..., None] = lambda _, args, kwargs: self._begin_call(copy_call(args, kwargs))  # noqa: E731
        undo.enter_context(self.module.register_forward_pre_hook(before, with_kwargs=True))
        undo.enter_context(self.module.register_forward_hook(lambda *_: self.profile._pause(self.is_held_back)))
        undo.enter_context(self.profile)

    def _begin_call(self, call: Call | None) -> None:
        is_held_back = self.is_held_back
        if call is not None:
            # The number of a function's calls is not known in advance, so some are held back along the way.
            is_held_back |= self._is_run_by_function and self._calls % HELD_BACK_SHARE == 1
            self._calls += 1
            (self.held_back if is_held_back else self.recorded).add(call)
        self.profile._pause(is_held_back)


def record(
    subject: Any, modules: Mapping[str, torch.nn.Module], inputs: Inputs, tokenizer: FindTokenizer
) -> dict[str, Recorded]:
    """Returns the recording of each of `modules`, which are `subject` or its parts. One that never ran is left out."""
    with evaluating(modules.values()):
        runs = inputs.runs(subject, tokenizer, progress)
        parts = {name: _Part(module, inputs.function is not None) for name, module in modules.items()}
        with ExitStack() as undo:
            for part in parts.values():
                part.observe(undo)
            for index, run in enumerate(progress([*runs.recorded, *runs.held_back], "recording inputs")):
                for part in parts.values():
                    part.is_held_back = index >= len(runs.recorded)
                    part.profile._pause(part.is_held_back)
                _run_input(run, subject, inputs)
        found = {name: _finish(subject, part) for name, part in parts.items() if part.profile._has_tokens()}
    if not found:
        cause = "its inputs had NaN or infinite values, or calibration did not run it"
        raise LoadquantError(
            f"nothing was recorded for this {type(subject).__name__}: {cause}", ErrorCode.INVALID_OPTIONS
        )
    return found


def _run_input(run: Run, subject: Any, inputs: Inputs) -> None:
    """Explains the failure of an input. An error in the caller's own function is passed on as it is."""
    try:
        run()
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as cause:
        if inputs.function is not None or isinstance(cause, (LoadquantError, torch.OutOfMemoryError)):
            raise
        source = "the built-in calibration inputs" if inputs.items is None else "a calibration input"
        message = f"this {type(subject).__name__} failed on {source}: {str(cause).rstrip('.')}. {inputs.advice}"
        raise LoadquantError(message, ErrorCode.INVALID_OPTIONS) from cause


def _finish(subject: Any, part: _Part) -> Recorded:
    _diffusers.offload_all(subject)
    profile = part.profile._contents()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A model may warn about being run with gradients.
        calls = progress(part.recorded.calls, "measuring sensitivity")
        profile.sensitivity = _sensitivity.measure(part.module, calls)
    return Recorded(profile, part.held_back.calls)


def expected_outputs(subject: Any, model: torch.nn.Module, recorded: Recorded) -> list[_quality.Expected]:
    """Returns the outputs of `model`, which is `subject` or a part of it, on the held-back calls.

    It returns none if the calls cannot be repeated on their own, or if their output cannot be compared.
    """
    _diffusers.offload_all(subject)
    with evaluating([model]), suppress(Exception):
        return _quality.summarize_outputs(model, progress(recorded.held_back, "running held-back inputs"))
    return []
