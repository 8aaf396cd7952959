"""Keeps ComfyUI's messages out of the log while it builds trial models that the user never sees."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quietly() -> Iterator[list[str]]:
    """Yields a list of the warnings and errors that this thread would have logged."""
    problems: list[str] = []
    root, thread = logging.getLogger(), threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno >= logging.WARNING:
            problems.append(record.getMessage())
        return record.thread != thread

    level = root.level
    root.setLevel(min(level, logging.WARNING))
    root.addFilter(is_shown)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*non-meta parameter")
            yield problems
    finally:
        root.removeFilter(is_shown)
        root.setLevel(level)


@contextmanager
def silenced(name: str) -> Iterator[None]:
    """Disables a named logger, which `quietly` does not affect."""
    logger = logging.getLogger(name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
