"""Which runs and steps learning records, and when it has enough. It imports nothing from ComfyUI."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby

import torch

# One image has thousands of tokens, but they are all alike. So a diffusion model needs several runs and prompts, and
# only a few tokens of each. With at most 256, the recorder keeps the tokens themselves and multiplies nothing.
RUNS, RUNS_PER_PROMPT = 8, 2
STEPS_PER_RUN, TOKENS_PER_RUN = 4, 256
# A text encoder needs MIN_PROMPTS that have PROMPT_TOKENS in all, not counting padding. It stops at MAX_PROMPTS anyway.
MIN_PROMPTS, MAX_PROMPTS, PROMPT_TOKENS = 8, 24, 1024
TOKENS_PER_PROMPT = 1024
DIGEST_VALUES = 4096  # How many of a tensor's values identify it.


@dataclass(frozen=True)
class Progress:
    is_text_encoder: bool
    prompts: tuple[str, ...] = ()  # The digest of each recorded run's prompt.
    tokens: int = 0  # A text encoder's tokens without padding.

    @property
    def share(self) -> float:
        runs = len(self.prompts)
        if not self.is_text_encoder:
            return min(1, runs / RUNS)
        return min(1, max(min(runs / MIN_PROMPTS, self.tokens / PROMPT_TOKENS), runs / MAX_PROMPTS))

    @property
    def is_finished(self) -> bool:
        return self.share == 1

    def needs(self, prompt: str) -> bool:
        # A text encoder has no seed, so a repeated prompt adds nothing.
        return not self.is_finished and self.prompts.count(prompt) < (1 if self.is_text_encoder else RUNS_PER_PROMPT)

    def plus(self, prompt: str, tokens: int) -> Progress:
        return replace(self, prompts=(*self.prompts, prompt), tokens=self.tokens + tokens)


def steps_to_record(steps: int, run: int) -> list[int]:
    """Returns evenly spaced steps. Each run shifts them, so that together the runs cover the first and last step."""
    count, shift = min(STEPS_PER_RUN, steps), 0.999 * (3 * run % RUNS) / (RUNS - 1)
    return [int((number + shift) * steps / count) for number in range(count)]


def digest(prompt: object) -> str:
    """Identifies a tokenized or encoded prompt, with any images. Weights and other settings are left out."""
    hashed = hashlib.sha256()

    def add(value: object) -> None:
        if isinstance(value, torch.Tensor):
            flat = value.detach().reshape(-1)
            # An odd stride does not keep to the same few channels.
            hashed.update(flat[:: len(flat) // DIGEST_VALUES | 1].cpu().float().numpy().tobytes())
        elif isinstance(value, int):
            hashed.update(b"%d," % value)
        elif isinstance(value, (Mapping, list, tuple)):
            for item in value.values() if isinstance(value, Mapping) else value:
                add(item)

    add(prompt)
    return hashed.hexdigest()[:16]


def count_tokens(tokenized: object) -> int:
    """Returns the length of a prompt that ComfyUI has tokenized. A stretch of padding counts as one token."""
    if isinstance(tokenized, Mapping):  # It has the prompt once for each encoder.
        return max(map(count_tokens, tokenized.values()), default=0)
    sections = [it for it in tokenized if isinstance(it, list)] if isinstance(tokenized, list) else []
    tokens = (pair[0] for section in sections for pair in section if isinstance(pair, tuple))
    return sum(1 for _ in groupby(token for token in tokens if isinstance(token, int)))
