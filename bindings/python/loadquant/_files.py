"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def draft_file(folder: Path) -> Iterator[Path]:
    """An unused name to write to and then rename. Whatever still has that name at the end is deleted."""
    draft = folder / f"{uuid.uuid4().hex}.partial"
    try:
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()
