"""The calibration inputs of transformers models that read text."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._errors import ErrorCode, LoadquantError
from ._calls import Call
from ._texts import PASSAGES

# A language model continues this many tokens of each built-in passage, until the text has the second length.
PROMPT_TOKENS, SAMPLED_TOKENS = 8, 96
TOP_TOKENS = 50  # Each token is sampled from this many. Among all of them, a small model drifts into nonsense.
TEXTS_PER_CALL = 2
MAX_WINDOW = 512  # A longer text is cut into several inputs.

FindTokenizer = Callable[[], Any]
Progress = Callable[[Iterable[Any], str], Iterable[Any]]


class NoTokenizer(LoadquantError):
    """The model's source has no tokenizer."""


def load_tokenizer(name: object, **options: Any) -> Any:
    from transformers import AutoTokenizer

    # A pipeline's text encoder has its tokenizer in a neighboring folder.
    own = Path(str(name), options.get("subfolder") or "")
    if own.name.startswith("text_encoder") and not (own / "tokenizer_config.json").exists():
        neighbor = own.name.replace("text_encoder", "tokenizer")
        name, options = own.parent.as_posix(), {**options, "subfolder": neighbor}
    advice = "Tokenize some texts yourself, and pass the batches as calibration=[...]"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    except (OSError, ValueError, TypeError, KeyError, ImportError) as cause:
        message = f"calibration needs the model's tokenizer, but none could be loaded from {name!r}. {advice}"
        raise NoTokenizer(message, ErrorCode.INVALID_OPTIONS) from cause
    # Without its files, transformers may create a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise NoTokenizer(f"calibration needs a tokenizer, but {name!r} has none. {advice}", ErrorCode.INVALID_OPTIONS)
    return tokenizer


def reads_text(model: Any) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def generates_text(model: Any) -> bool:
    return hasattr(model, "can_generate") and bool(model.can_generate())


def _has_decoder(model: Any) -> bool:
    """Returns whether the model has both an encoder and a decoder."""
    return "decoder_input_ids" in inspect.signature(model.forward).parameters


def built_in_calls(model: Any, find_tokenizer: FindTokenizer, progress: Progress) -> list[Call]:
    if not generates_text(model):
        return text_calls(model, find_tokenizer(), PASSAGES)
    try:
        texts = find_tokenizer()(list(PASSAGES)).input_ids
    except NoTokenizer:
        # The model finds its own way from one random token to plausible text.
        vocabulary = model.get_input_embeddings().num_embeddings
        texts = torch.randint(vocabulary, (len(PASSAGES), 1), device="cpu").tolist()
    length = min(map(len, texts))
    if not _has_decoder(model):
        length = min(length, PROMPT_TOKENS)
    prompts = torch.tensor([text[:length] for text in texts], device="cpu")
    sampled = _sample(model, prompts, progress)
    if not _has_decoder(model):
        return [_call(model, ids) for ids in torch.split(sampled, TEXTS_PER_CALL)]
    # The encoder reads whole passages too.
    pairs = [
        _call(model, *pair) for pair in zip(torch.split(prompts, TEXTS_PER_CALL), torch.split(sampled, TEXTS_PER_CALL))
    ]
    return [*(_call(model, torch.tensor([text], device="cpu")) for text in texts if len(text) > length), *pairs]


def text_calls(model: Any, tokenizer: Any, texts: Sequence[str]) -> list[Call]:
    window = _longest_input(model, min(MAX_WINDOW, tokenizer.model_max_length))
    encoded = (tokenizer(text, return_tensors="pt", verbose=False).input_ids for text in texts if text.strip())
    return [_call(model, part) for ids in encoded for part in ids.split(window, dim=1)]


def _longest_input(model: Any, limit: int) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(limit, positions) if isinstance(positions, int) and positions > 0 else limit


def _call(model: Any, ids: torch.Tensor, decoder_ids: torch.Tensor | None = None) -> Call:
    arguments: dict[str, Any] = {"input_ids": ids.clone()}
    if _has_decoder(model):
        arguments["decoder_input_ids"] = (ids if decoder_ids is None else decoder_ids).clone()
    return Call((), arguments)


def _sample(model: Any, prompts: torch.Tensor, progress: Progress) -> torch.Tensor:
    """Samples varied text, whatever the model's generation config prefers."""
    count = _longest_input(model, SAMPLED_TOKENS) - (1 if _has_decoder(model) else prompts.shape[1])
    steps: Iterator[Any] = iter(progress(range(count), "sampling text"))

    def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Leaves one token for `generate` to pick. Its own sampling draws a random number for the whole vocabulary."""
        next(steps, None)
        likely, tokens = scores.topk(min(TOP_TOKENS, scores.shape[1]))
        chosen = tokens.gather(1, torch.multinomial(likely.softmax(1), 1))
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0)

    sampled: torch.Tensor = model.generate(
        prompts.to(model.device),
        attention_mask=torch.ones_like(prompts, device=model.device),
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        temperature=1.0,
        top_k=None,
        top_p=1.0,
        repetition_penalty=1.0,
        min_new_tokens=count,
        max_new_tokens=count,
        max_length=None,
        stop_strings=None,
        pad_token_id=0,
        use_cache=True,
        return_dict_in_generate=False,
        logits_processor=[choose],
    )
    next(steps, None)  # This closes the progress bar.
    return sampled.cpu()
