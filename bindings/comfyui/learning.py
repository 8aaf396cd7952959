"""Learn from my generations: records a sample of ordinary runs of the models that loadquant has quantized."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import comfy.model_management
import comfy.patcher_extension
import torch
from comfy.patcher_extension import WrappersMP

from . import progress, recording, status
from .internals import has_merge, is_compiled, is_merged, watching_fused_layers
from .library import loadquant
from .parts import Model

KEY = "loadquant_learning"

Result = TypeVar("Result")


def attach(models: Sequence[Model], patcher: Any = None, clip: Any = None) -> None:
    """Makes a loader's outputs, and their future clones, record while any of `models` is still learning."""
    status.LEARNER.note_load(models, status.node_key())
    for model in models:
        if patcher is not None and not model.is_text_encoder:
            patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, partial(_sample, model))
    if clip is not None and (encoders := [model for model in models if model.is_text_encoder]):
        _wrap_encoding(clip.cond_stage_model, encoders)


def detach(patcher: Any) -> None:
    patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)


@contextmanager
def _watching(sampler: loadquant.integration.RunSampler, tokens: int) -> Iterator[None]:
    with sampler.watching(tokens), watching_fused_layers(sampler):
        yield


def _yielding_memory(call: Callable[[], Result], samplers: Sequence[loadquant.integration.RunSampler]) -> Result:
    """Calls the model. If it runs out of memory that the recording may have taken, frees that and calls it again."""
    try:
        return call()
    except Exception as cause:
        if not loadquant.integration.is_out_of_memory(cause) or all(sampler.failure for sampler in samplers):
            raise
    for sampler in samplers:
        sampler.abandon("the model ran out of memory during a recorded run")
    comfy.model_management.soft_empty_cache()
    return call()


class _SamplingRun:
    """Records one call of the model in each of a few steps."""

    def __init__(self, guider: Any, noise: torch.Tensor, steps: int, number: int) -> None:
        self._model, self._turn = guider.model_patcher.model, number
        self._steps = progress.steps_to_record(steps, number)
        self._tokens = progress.TOKENS_PER_RUN // max(1, len(self._steps))
        self._step, self._calls, self._calls_per_step = 0, 0, 1
        spare, tokens = recording.spare_memory(guider, noise), progress.TOKENS_PER_RUN
        self.sampler = loadquant.integration.RunSampler(self._model.diffusion_model, tokens, spare, number * tokens)

    def after_step(self, callback: Callable[..., Any] | None, step: int, *arguments: Any, **options: Any) -> Any:
        self._step, self._calls, self._calls_per_step = step + 1, 0, max(1, self._calls)
        return callback and callback(step, *arguments, **options)

    def apply_model(self, executor: Any, *arguments: Any, **options: Any) -> Any:
        call = partial(executor, *arguments, **options)
        if executor.class_obj is not self._model:  # It is a copy on another GPU.
            return call()
        # A step may call the model for the positive and the negative prompt, or for each tile. They take turns.
        is_due = self._steps and self._step >= self._steps[0] and self._calls >= self._turn % self._calls_per_step
        self._calls += 1
        with ExitStack() as stack:
            if is_due:
                self._steps, self._turn = self._steps[1:], self._turn + 1
                stack.enter_context(_watching(self.sampler, self._tokens))
            return _yielding_memory(call, [self.sampler])


def _sample(
    model: Model,
    executor: Any,
    noise: torch.Tensor,
    latent_image: Any,
    sampler: Any,
    sigmas: torch.Tensor,
    denoise_mask: Any = None,
    callback: Callable[..., Any] | None = None,
    *arguments: Any,
    **options: Any,
) -> Any:
    learner, guider, run = status.LEARNER, executor.class_obj, None
    with learner.guarded(model):
        # A merge is another model, so its runs must not go into this one's profile.
        if learner.is_learning(model) and not has_merge(guider.model_patcher):
            prompt = progress.digest(guider.original_conds.get("positive", guider.original_conds))
            # Recording would need uncompiled steps, and those give a slightly different image.
            if (number := learner.begin(model, prompt, is_compiled(guider.model_patcher))) is not None:
                run = _SamplingRun(guider, noise, len(sigmas) - 1, number)
                callback = partial(run.after_step, callback)
                # ComfyUI has copied these options for this run.
                comfy.patcher_extension.add_wrapper_with_key(
                    WrappersMP.APPLY_MODEL, KEY, run.apply_model, guider.model_options, is_model_options=True
                )
    try:
        samples = executor(noise, latent_image, sampler, sigmas, denoise_mask, callback, *arguments, **options)
    except BaseException:
        if run is not None:
            run.sampler.abandon("the run failed or was cancelled")
        raise
    if run is not None:
        with learner.guarded(model):
            learner.end(model, run.sampler, prompt)
    return samples


def _wrap_encoding(encoders: torch.nn.Module, models: Sequence[Model]) -> None:
    """Gives the module a subclass. An object patch would make a reference cycle, and be wrong in a deep copy."""
    original: Any = type(encoders)

    def encode_token_weights(self: torch.nn.Module, tokens: object, *arguments: Any, **options: Any) -> Any:
        return _encode(models, self, tokens, lambda: original.encode_token_weights(self, tokens, *arguments, **options))

    encoders.__class__ = type(original.__name__, (original,), {"encode_token_weights": encode_token_weights})


def _encode(models: Sequence[Model], encoders: torch.nn.Module, tokens: object, encode: Callable[[], Result]) -> Result:
    learner, samplers = status.LEARNER, {}
    with ExitStack() as stack:
        for model in models:
            with learner.guarded(model):
                is_wanted = learner.is_learning(model) and not is_merged(encoders)
                if is_wanted and learner.begin(model, prompt := progress.digest(tokens)) is not None:
                    # The encoders share the spare memory.
                    spare = recording.spare_memory(share=1 / len(models))
                    module = encoders.get_submodule(model.module)
                    samplers[model] = loadquant.integration.RunSampler(module, progress.TOKENS_PER_PROMPT, spare)
                    stack.enter_context(_watching(samplers[model], progress.TOKENS_PER_PROMPT))
        try:
            result = _yielding_memory(encode, [*samplers.values()])
        except BaseException:
            for sampler in samplers.values():
                sampler.abandon("the run failed or was cancelled")
            raise
    for model, sampler in samplers.items():
        with learner.guarded(model):
            learner.end(model, sampler, prompt, progress.count_tokens(tokens))
    return result
