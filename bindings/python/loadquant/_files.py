"""Temporary files for atomic writes."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def draft_file(folder: Path) -> Iterator[Path]:
    """Yields a temporary path to write to and then rename. Any file left at that path is deleted afterwards."""
    temporary = folder / f"{uuid.uuid4().hex}.partial"
    try:
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()
