"""Turns the argument `calibration` into runs of a model or a pipeline."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_map, tree_map_only

from ..._errors import ErrorCode, LoadquantError
from .. import _diffusers
from . import _language
from ._calls import Call
from ._texts import PASSAGES, PROMPTS

MAX_ITEMS = 4096
HELD_BACK_SHARE, MAX_HELD_BACK = 8, 4
# Few steps still cover the whole range of noise levels, and a short video has the statistics of a long one.
PIPELINE_LIMITS = {"num_inference_steps": 8, "num_frames": 17}
IMAGES_WITHOUT_PROMPT = 4
HOW_TO_PASS = (
    "Pass calibration=[...] with a few typical batches, each a tensor or a dict of the model's arguments, or a "
    "function that runs the model"
)

Run = Callable[[], object]


@dataclass
class Runs:
    recorded: Sequence[Run]
    held_back: Sequence[Run] = field(default_factory=list)


class Inputs:
    """A validated `calibration` argument: a function, a list of items, or neither for "auto"."""

    advice = HOW_TO_PASS  # What an error suggests if the model needs other inputs.

    def __init__(self, value: object) -> None:
        self.function: Callable[..., object] | None = None
        self.items: list[Any] | None = None
        if isinstance(value, (torch.Tensor, numpy.ndarray, Mapping)):
            self.items = [value]
        elif isinstance(value, Iterable) and not isinstance(value, (str, bytes, torch.nn.Module)):
            self.items = list(islice(value, MAX_ITEMS + 1))
        elif callable(value) and not isinstance(value, torch.nn.Module):
            self.function = value
        elif not (value is True or (isinstance(value, str) and value.strip().lower() == "auto")):
            raise _invalid(
                f'calibration must be "auto", a list of texts, prompts or batches, or a function, not {value!r:.60}. '
                "For a saved profile, use profile="
            )
        if self.items is not None:
            _check_items(self.items)

    def __deepcopy__(self, _: object) -> Inputs:
        """transformers copies its configs, and a function may refer to anything."""
        return self

    def __repr__(self) -> str:
        return repr(self.function or "auto") if self.items is None else f"[{len(self.items)} items]"

    def check(self, subject: Any) -> None:
        """Raises if the model needs other inputs. It may still be on the meta device."""
        is_text = self.function is None and (self.items is None or isinstance(self.items[0], str))
        if not is_text or _diffusers.is_pipeline(subject) or _language.reads_text(subject):
            return
        what = 'calibration="auto" has no built-in inputs' if self.items is None else "texts cannot be the inputs"
        advice = ". For a part of a diffusers pipeline, you can instead calibrate the whole pipeline"
        raise _invalid(
            f"{what} for a {type(subject).__name__}. {self.advice}{advice if _diffusers.is_model(subject) else ''}"
        )

    def runs(self, subject: Any, tokenizer: _language.FindTokenizer, progress: _language.Progress) -> Runs:
        self.check(subject)
        if self.function is not None:
            takes_model = bool(inspect.signature(self.function).parameters)
            return Runs([partial(self.function, subject) if takes_model else self.function])
        if _diffusers.is_pipeline(subject):
            return self._pipeline_runs(subject)
        if self.items is None:
            calls = _language.built_in_calls(subject, tokenizer, progress)
        elif isinstance(self.items[0], str):
            calls = _language.text_calls(subject, tokenizer(), self.items)
        else:
            calls = [_batch_call(subject, item) for item in self.items]
        return _split([partial(call.run, subject) for call in calls])

    def _pipeline_runs(self, pipeline: Any) -> Runs:
        parameters = inspect.signature(pipeline.__call__).parameters
        if self.items is not None:
            if not all(isinstance(item, (str, Mapping)) for item in self.items):
                raise _invalid("each calibration input of a pipeline must be a prompt, or a dict of its arguments")
            items = [{"prompt": item} if isinstance(item, str) else item for item in self.items]
        elif "prompt" in parameters:
            items = [{"prompt": prompt} for prompt in PROMPTS]
        else:
            items = [{"batch_size": IMAGES_WITHOUT_PROMPT} if "batch_size" in parameters else {}] * len(PROMPTS)
        runs = _split([partial(_generate, pipeline, item, seed) for seed, item in enumerate(items)])
        if self.items is None:  # A few prompts have too few tokens for a text encoder.
            for encoder, tokenizer in _diffusers.text_encoders(pipeline):
                calls = _language.text_calls(encoder, tokenizer, PASSAGES) if _language.reads_text(encoder) else []
                runs.recorded = [*runs.recorded, *(partial(call.run, encoder) for call in calls)]
        return runs


def _invalid(message: str) -> LoadquantError:
    return LoadquantError(message, ErrorCode.INVALID_OPTIONS)


def _check_items(items: Sequence[object]) -> None:
    if not any(item.strip() if isinstance(item, str) else True for item in items):
        raise _invalid('calibration is empty. Pass at least one text or batch, or "auto"')
    if len(items) > MAX_ITEMS:
        raise _invalid(f"calibration has more than {MAX_ITEMS} items. A few dozen are enough, so pass a sample")
    for index, item in enumerate(items):
        if not isinstance(item, (str, torch.Tensor, numpy.ndarray, Mapping, tuple, list)):
            raise _invalid(f"calibration[{index}] is a {type(item).__name__}, not a text, a tensor, a tuple or a dict")
        message = item[0] if isinstance(item, list) and item else item
        if isinstance(message, Mapping) and "role" in message:
            raise _invalid(f"calibration[{index}] is a chat. Pass the text that apply_chat_template makes of it")
        if isinstance(item, str) != isinstance(items[0], str):
            raise _invalid(f"calibration mixes texts and batches, at item {index}. Pass only one kind")


def _batch_call(model: torch.nn.Module, batch: Any) -> Call:
    reads_text = _language.reads_text(model)

    def is_array(value: object) -> bool:
        return isinstance(value, numpy.ndarray) or (reads_text and _is_integers(value))

    if isinstance(batch, Mapping):
        call = Call((), dict(batch))
    else:
        call = Call(tuple(batch) if isinstance(batch, (tuple, list)) and not is_array(batch) else (batch,), {})
    call = tree_map(lambda it: torch.tensor(it, device="cpu") if is_array(it) else it, call, is_leaf=is_array)
    ids = call.kwargs.get("input_ids", next(iter(call.args), None))
    is_one_text = reads_text and isinstance(ids, torch.Tensor) and ids.ndim == 1
    batched: Call = tree_map_only(torch.Tensor, lambda tensor: tensor[None], call) if is_one_text else call
    return batched


def _is_integers(value: object) -> bool:
    """Returns whether `value` is a list of integers, or a list of such lists."""
    return isinstance(value, list) and bool(value) and (isinstance(value[0], int) or _is_integers(value[0]))


def _split(runs: Sequence[Run]) -> Runs:
    """Holds back the last runs, unless there is only one."""
    recorded = len(runs) - min(len(runs) - 1, MAX_HELD_BACK, max(1, len(runs) // HELD_BACK_SHARE))
    return Runs(runs[:recorded], runs[recorded:])


def _generate(pipeline: Any, arguments: Mapping[str, Any], seed: int) -> None:
    parameters = inspect.signature(pipeline.__call__).parameters
    defaults: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed)}
    for name, limit in PIPELINE_LIMITS.items():
        if name in parameters:
            defaults[name] = min(limit, parameters[name].default or limit)
    if getattr(pipeline, "vae", None) is not None:
        defaults["output_type"] = "latent"
    with _diffusers.without_progress_bar(pipeline):
        pipeline(**{**{name: value for name, value in defaults.items() if name in parameters}, **arguments})
