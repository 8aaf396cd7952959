"""The file that keeps the results of tests on a device, and remembers a test that the process did not survive."""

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
from .._callbacks import STOP_SIGNALS, Shield
from .._files import draft_file

if TYPE_CHECKING:
    import torch

Result = TypeVar("Result")

# A driver may end the process. One death could also be the work of a user or of the OOM killer.
MOST_ATTEMPTS = 2
CRASHED = "the process ended during each of the last attempts to test it; it will be tested again later"
LONGEST_WAIT_SECONDS = 60
# A result is due for review after these times: 5 minutes, an hour, a day, and then each week.
REVIEW_SECONDS = (300, 3600, 86_400, 604_800)


def results_path(folder: Path, kind: str, device: torch.device, dtype: torch.dtype, *more_facts: object) -> Path:
    """A file that is named after all that its results depend on. `more_facts` are the caller's own, as JSON values."""
    from importlib import metadata  # It would double the time of `import loadquant`.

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
    """The name has no index, so that equal cards share their results."""
    import torch

    get_name = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return str(get_name(device)) if get_name else f"the {device.type.upper()} device"


class Results:
    """Each entry is a test's result, or the number of attempts at it that never came back.

    A second file, with the suffix `.reviews`, says when each entry was last found to hold.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._reviews_path = path and path.with_suffix(".reviews")
        self.entries, self._reviews = _read(path), _read(self._reviews_path)

    def is_given_up(self, key: str) -> bool:
        """Whether the test has ended several processes. It gets another chance when it is due."""
        return self._attempts(key) >= MOST_ATTEMPTS and not self.is_due(key)

    def is_due(self, key: str) -> bool:
        with suppress(KeyError, TypeError, IndexError):
            review = self._reviews[key]
            return bool(abs(time.time() - review["time"]) >= REVIEW_SECONDS[review["stage"]])
        return self._attempts(key) > 0

    def baseline(self, key: str) -> float | None:
        """How fast the device was when the entry was made, in the caller's unit."""
        with suppress(KeyError, TypeError, ValueError):
            return float(self._reviews[key]["baseline"])
        return None

    def confirm(self, key: str) -> None:
        """Keeps an entry, for longer than before."""
        self._date(key, self._reviews[key]["stage"] + 1, self.baseline(key))

    def run(self, key: str, test: Callable[[], Result], baseline: float | None = None) -> Result:
        """Records the attempt before the test, and the result after it."""
        attempts = self._attempts(key)
        self._date(key, max(0, attempts + 1 - MOST_ATTEMPTS), baseline)
        returned: list[Result] = []
        # An exception or a request to stop is not a crash, so it does not count as an attempt.
        with Shield(STOP_SIGNALS) as shield:
            self._set(key, attempts + 1)
            shield.run(lambda: returned.append(test()))
            if returned:
                self._date(key, 0, baseline)
            self._set(key, returned[0] if returned else attempts)
        return returned[0]

    def _attempts(self, key: str) -> int:
        entry = self.entries.get(key)
        return entry if isinstance(entry, int) else 0

    def _set(self, key: str, entry: object) -> None:
        self.entries[key] = entry
        _write(self._path, self.entries)

    def _date(self, key: str, stage: int, baseline: float | None) -> None:
        self._reviews[key] = {"time": time.time(), "stage": min(stage, len(REVIEW_SECONDS) - 1), "baseline": baseline}
        _write(self._reviews_path, self._reviews)


@contextmanager
def opened(path: str | os.PathLike[str] | None) -> Iterator[Results]:
    """Processes take turns. Each would spoil the other's timings, and count its attempt as a crash."""
    from filelock import FileLock  # torch requires it.

    file = None if path is None else Path(_ffi.expand_path(path, "path"))
    with ExitStack() as stack:
        if file is not None:
            with suppress(OSError, NotImplementedError):  # No folder to write to, no locks there, or a hung process.
                stack.enter_context(FileLock(file.with_suffix(".lock"), timeout=LONGEST_WAIT_SECONDS))
        yield Results(file)


def _read(path: Path | None) -> dict[str, Any]:
    if path is not None:
        with suppress(OSError, ValueError, TypeError):  # A damaged file is made again.
            return dict(json.loads(path.read_bytes()))
    return {}


def _write(path: Path | None, entries: dict[str, Any]) -> None:
    if path is not None:
        with suppress(OSError):  # Without the file, the next process tests again.
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft_file(path.parent) as draft:
                draft.write_text(json.dumps(entries, indent=1))
                draft.replace(path)
