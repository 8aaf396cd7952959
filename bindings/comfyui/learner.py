"""What this process is learning: it saves runs in the background, and describes the progress for the page.

It imports nothing from ComfyUI.
"""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from . import wording
from .learned import Store
from .library import loadquant
from .parts import Model
from .progress import RUNS, Progress
from .reporting import Card

# A run holds its sample in host memory until it is saved. Runs that come faster than that are not recorded.
MAX_UNSAVED = 2
COMPILED = "The last run was not recorded, because the model was compiled. Bypass TorchCompile for a few runs."
REPEATED = "The last run was not recorded, because its prompt has been recorded twice. Try another prompt."


@dataclass
class _Loaded:
    """A model that has been loaded since ComfyUI started."""

    model: Model
    unsaved: list[tuple[str, int]] = field(default_factory=list)  # Each run's prompt and tokens.
    skipped: tuple[str, str] | None = None  # A code and the reason why the last run was not recorded.
    failure: str | None = None  # It stops the recording until the model is loaded again.
    is_forgotten: bool = False  # The page says so until the model's next run.


class Learner:
    """ComfyUI's worker, its server and the thread that saves all call this."""

    def __init__(self, store: Callable[[], Store], on_change: Callable[[], None]) -> None:
        self._store, self._on_change = store, on_change
        self._loaded: dict[str, _Loaded] = {}
        self._used_by_node: dict[str | None, Sequence[Model]] = {}
        self._reloads: Counter[str | None] = Counter()
        self._lock = threading.RLock()
        self._saver = ThreadPoolExecutor(1, "loadquant-learning")

    def note_load(self, models: Sequence[Model], node: str | None) -> None:
        with self._lock:
            for model in models:
                loaded = self._loaded.setdefault(model.id, _Loaded(model))
                loaded.model, loaded.skipped, loaded.failure, loaded.is_forgotten = model, None, None, False
            self._used_by_node.pop(node, None)
            if calibrated := [model for model in models if model.profile_version is not None]:
                self._used_by_node[node] = calibrated

    def reloads(self, node: str | None) -> int:
        """Returns a number that changes when a profile that the node's models were loaded with has been forgotten.

        It does not change when learning finishes, because the same seed would then suddenly give another image.
        """
        with self._lock:
            used = self._used_by_node.get(node, ())
            if any(self._store().version(model.id) != model.profile_version for model in used):
                del self._used_by_node[node]
                self._reloads[node] += 1
            return self._reloads[node]

    def is_learning(self, model: Model) -> bool:
        with self._lock:
            return self._state(model).failure is None and not self._progress(model).is_finished

    def begin(self, model: Model, prompt: str, is_compiled: bool = False) -> int | None:
        """Returns the number of the run that is starting, or None if it is not to be recorded."""
        with self._lock:
            loaded, progress = self._state(model), self._progress(model)
            loaded.skipped, loaded.is_forgotten = None, False
            if is_compiled:
                loaded.skipped = "compiled", COMPILED
            elif progress.needs(prompt):
                return len(progress.prompts) if len(loaded.unsaved) < MAX_UNSAVED else None
            elif not model.is_text_encoder:  # An encoder sees the same negative prompt all the time.
                loaded.skipped = "repeated-prompt", REPEATED
        return None

    def end(self, model: Model, sampler: loadquant.integration.RunSampler, prompt: str, tokens: int = 0) -> None:
        """Saves a completed run in the background."""
        if sampler.failure is not None:
            self._fail(model, sampler.failure)
        elif (run := sampler.finish()) is not None:
            with self._lock:
                loaded = self._state(model)
                loaded.unsaved.append((prompt, tokens))
                self._saver.submit(self._save, loaded, run, prompt, tokens)

    @contextmanager
    def guarded(self, model: Model) -> Iterator[None]:
        """Turns an error into a warning in the tab, because learning must not fail a generation."""
        try:
            yield
        except Exception as cause:
            logging.debug("loadquant: learning failed", exc_info=True)
            self._fail(model, cause)

    def forget(self, id: str) -> None:
        """Deletes a profile, and any runs that are waiting to be added to it. Raises as `Store.forget` does."""
        with self._lock:
            if id in self._loaded:
                self._loaded[id] = _Loaded(self._loaded[id].model, is_forgotten=True)
        # The saver's thread finishes the run that it is writing, skips the others, and then deletes.
        self._saver.submit(self._store().forget, id).result()
        self._on_change()

    def wait(self) -> None:
        """Returns when every run so far has been saved."""
        self._saver.submit(lambda: None).result()

    def describe(self) -> list[dict[str, Any]]:
        """Returns a card for each model that has a profile or is about to get one."""
        stored = {model.id: (model, progress) for model, progress in self._store().all()}
        with self._lock:
            for id, loaded in self._loaded.items():
                stored[id] = loaded.model, stored[id][1] if id in stored else Progress(loaded.model.is_text_encoder)
            ordered = sorted(stored.values(), key=lambda it: (it[0].is_text_encoder, it[0].file))
            return [self._describe(model, progress) for model, progress in ordered]

    def _describe(self, model: Model, progress: Progress) -> dict[str, Any]:
        loaded, runs = self._loaded.get(model.id), len(progress.prompts)
        card = Card(model.title, model.file, bar=progress.share)
        if loaded and loaded.is_forgotten and runs == 0:
            card.code, card.headline = "forgotten", "Forgotten"
            card.explanation = "From the next run, the model is not calibrated, and learning starts again."
        elif not progress.is_finished:
            done = wording.count(runs, "prompt") if model.is_text_encoder else f"{runs} of {RUNS} runs"
            card.code, card.headline = "learning", f"Learning: {done}"
            card.explanation = f"Keep generating, with {'new' if model.is_text_encoder else 'varied'} prompts."
            if loaded and loaded.failure:
                card.explanation = "It continues when the model is next loaded."
                card.warn("learning-failed", f"Learning has stopped: {loaded.failure}")
            elif loaded and loaded.skipped:
                card.explanation = ""
                card.note(*loaded.skipped)
        elif model.profile_version is not None and model.profile_version == self._store().version(model.id):
            card.code, card.headline = "calibrated", "Learned, and in use"
        else:
            card.code, card.headline = "learned", "Learned"
            card.explanation = "The model will be calibrated the next time it loads."
        state = {"id": model.id, "runs": runs, "is_loaded": bool(loaded), "is_saving": bool(loaded and loaded.unsaved)}
        return {**vars(card), **state}

    def _state(self, model: Model) -> _Loaded:
        return self._loaded.setdefault(model.id, _Loaded(model))

    def _progress(self, model: Model) -> Progress:
        progress = self._store().progress(model)
        for prompt, tokens in self._state(model).unsaved:
            progress = progress.plus(prompt, tokens)
        return progress

    def _save(self, loaded: _Loaded, run: loadquant.integration.RecordedRun, prompt: str, tokens: int) -> None:
        model = loaded.model
        if self._loaded[model.id] is loaded:  # Otherwise it has been forgotten since.
            with self.guarded(model):
                self._store().add(model, run, prompt, tokens)
                if self._store().progress(model).is_finished:
                    logging.info("loadquant: Learned %s. It will be calibrated the next time it loads.", model.file)
        with self._lock:
            loaded.unsaved.remove((prompt, tokens))
        self._on_change()

    def _fail(self, model: Model, cause: object) -> None:
        text = wording.sentence(str(cause).partition("\n")[0] or type(cause).__name__)
        logging.warning("loadquant: Learning has stopped for %s: %s", model.file, text)
        with self._lock:
            self._state(model).failure = text
