"""A file that caches the results of device tests, and records tests that crashed the process."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _ffi
from .._api import probe
from .._callbacks import STOP_SIGNALS, CallbackGuard
from .._files import draft_file

if TYPE_CHECKING:
    import torch

Result = TypeVar("Result")

# A driver can crash the process. A single crash is not conclusive, because a user or the OOM killer may have caused it.
MAX_ATTEMPTS = 2
CRASHED = "the process crashed during the last attempts to test it, and the test will be retried later"
MAX_WAIT_SECONDS = 60
# A result is rechecked after 5 minutes, an hour, a day, and then every week.
REVIEW_SECONDS = (300, 3600, 86_400, 604_800)


def results_path(folder: Path, kind: str, device: torch.device, dtype: torch.dtype, *more_facts: object) -> Path:
    """Returns a cache path that hashes everything the results depend on, including the JSON values `more_facts`."""
    from importlib import metadata  # A top-level import would double the time of `import loadquant`.

    import torch

    facts = {
        "device": device_name(device),
        "processor": [platform.processor(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()],
        "system": platform.platform(),
        "driver": probe().driver,
        "dtype": str(dtype),
        "versions": [torch.__version__, _ffi.library().lq_version().decode()],
        "comfy-kitchen": [package.version for package in metadata.distributions(name="comfy-kitchen")],
        "more": more_facts,
    }
    return folder / f"{kind}-{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]}.json"


def device_name(device: torch.device) -> str:
    """Returns the device's name without its index, so that identical GPUs share their results."""
    import torch

    get_name = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return str(get_name(device)) if get_name else f"the {device.type.upper()} device"


class Results:
    """Cached test results. Each entry is a result, or the number of attempts that crashed.

    A second file, with the suffix `.reviews`, records when each entry was last confirmed.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._reviews_path = path and path.with_suffix(".reviews")
        self.entries, self._reviews = _read(path), _read(self._reviews_path)

    def has_crashed_repeatedly(self, key: str) -> bool:
        """Returns whether the test has crashed repeatedly and is not yet due for a retry."""
        return self._attempts(key) >= MAX_ATTEMPTS and not self.is_due(key)

    def is_due(self, key: str) -> bool:
        with suppress(KeyError, TypeError, IndexError):
            review = self._reviews[key]
            return bool(abs(time.time() - review["time"]) >= REVIEW_SECONDS[review["stage"]])
        return self._attempts(key) > 0

    def baseline(self, key: str) -> float | None:
        """Returns the device's speed at the time of the test, in the caller's unit."""
        with suppress(KeyError, TypeError, ValueError):
            return float(self._reviews[key]["baseline"])
        return None

    def confirm(self, key: str) -> None:
        """Marks an entry as still valid, and lengthens the time until its next check."""
        self._record_review(key, self._reviews[key]["stage"] + 1, self.baseline(key))

    def run(self, key: str, test: Callable[[], Result], baseline: float | None = None) -> Result:
        """Records the attempt before the test, and the result after it."""
        attempts = self._attempts(key)
        self._record_review(key, max(0, attempts + 1 - MAX_ATTEMPTS), baseline)
        returned: list[Result] = []
        # An exception or a request to stop is not a crash, so it does not count as an attempt.
        with CallbackGuard(STOP_SIGNALS) as guard:
            self._set(key, attempts + 1)
            guard.run(lambda: returned.append(test()))
            if returned:
                self._record_review(key, 0, baseline)
            self._set(key, returned[0] if returned else attempts)
        return returned[0]

    def _attempts(self, key: str) -> int:
        entry = self.entries.get(key)
        return entry if isinstance(entry, int) else 0

    def _set(self, key: str, entry: object) -> None:
        self.entries[key] = entry
        _write(self._path, self.entries)

    def _record_review(self, key: str, stage: int, baseline: float | None) -> None:
        self._reviews[key] = {"time": time.time(), "stage": min(stage, len(REVIEW_SECONDS) - 1), "baseline": baseline}
        _write(self._reviews_path, self._reviews)


@contextmanager
def opened(path: str | os.PathLike[str] | None) -> Iterator[Results]:
    """Opens the results under a lock. Concurrent tests would skew the timings, and look like crashes to each other."""
    from filelock import FileLock  # torch requires it.

    file = None if path is None else Path(_ffi.expand_path(path, "path"))
    with ExitStack() as stack:
        if file is not None:
            # The folder may be read-only or lack locks, or the lock's holder may hang.
            with suppress(OSError, NotImplementedError):
                stack.enter_context(FileLock(file.with_suffix(".lock"), timeout=MAX_WAIT_SECONDS))
        yield Results(file)


def _read(path: Path | None) -> dict[str, Any]:
    if path is not None:
        with suppress(OSError, ValueError, TypeError):  # A damaged file is recreated.
            return dict(json.loads(path.read_bytes()))
    return {}


def _write(path: Path | None, entries: dict[str, Any]) -> None:
    if path is not None:
        with suppress(OSError):  # Without the file, the next process tests again.
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft_file(path.parent) as temporary:
                temporary.write_text(json.dumps(entries, indent=1))
                temporary.replace(path)
