"""Wraps Python callbacks as `lq_hooks`. Exceptions cannot cross C code, so they are raised after the call."""

from __future__ import annotations

import ctypes
import signal
import threading
from array import array
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from . import _ffi
from ._errors import LoadquantError
from ._tensors import cuda_stream

ProgressCallback = Callable[[int, int, str], object]
ReduceAmaxCallback = Callable[[str, str, "memoryview[float]"], object]
TransformCallback = Callable[[str, Any], Any]

# Windows has no SIGHUP.
STOP_SIGNALS: list[int] = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def check_callable(**callbacks: object) -> None:
    for name, callback in callbacks.items():
        if callback is not None and not callable(callback):
            raise LoadquantError(f"{name} must be callable, not {type(callback).__name__}")


def _has_native_handler(number: int) -> bool:
    """`signal.getsignal` does not see a handler that C code has installed, such as faulthandler's."""
    return bool(ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(number))


class CallbackGuard:
    """Defers the effect of `signals`, and the first exception raised in `run`, until the `with` block ends.

    The program's own signal handlers still run, and only their exceptions are deferred. A signal without a handler
    stops the work, and ends the process after the block has cleaned up. Signals are only handled in the main thread.

    A `try` in each hook would not be enough: Python handles a pending signal as soon as it enters the hook, before the
    `try`, and ctypes then prints the exception and discards it.
    """

    def __init__(self, signals: Sequence[int] = (signal.SIGINT,)) -> None:
        self._signals = signals
        self._failure: BaseException | None = None
        self._handlers: dict[int, Any] = {}
        self._fatal_signal: int | None = None
        self._interruptible = False

    def __enter__(self) -> CallbackGuard:
        if threading.current_thread() is threading.main_thread():
            for number in self._signals:
                handler = signal.getsignal(number)
                if callable(handler) or (handler == signal.SIG_DFL and not _has_native_handler(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler)
        if self._fatal_signal is not None:
            signal.raise_signal(self._fatal_signal)
        if self._failure is not None:
            try:
                raise self._failure from self._failure.__cause__
            finally:
                self._failure = None  # The traceback refers to this object, and a cycle would keep tensors alive.

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        try:
            if self._handlers[number] == signal.SIG_DFL:
                self._fatal_signal = number
                raise SystemExit(128 + number)
            self._handlers[number](number, frame)
        except BaseException as failure:
            if self._interruptible:
                raise
            self._keep(failure)

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def _keep(self, failure: BaseException) -> None:
        if not self.failed:
            self._failure = failure

    def run(self, function: Callable[[], object]) -> int:
        """Runs the caller's code, which Ctrl-C may interrupt. Returns nonzero if the library must stop."""
        if not self.failed:
            try:
                self._interruptible = True
                function()
                self._interruptible = False
            except BaseException as failure:
                self._interruptible = False
                self._keep(failure)
        return int(self.failed)


def make_hooks(
    guard: CallbackGuard,
    progress: ProgressCallback | None,
    reduce_amax: ReduceAmaxCallback | None = None,
    gpu: bool = False,
) -> _ffi.Hooks:
    """Sets only the hooks that are needed, because each call to a hook has to wait for the GIL."""
    hooks = _ffi.Hooks(ctypes.sizeof(_ffi.Hooks))

    if progress is not None:

        def on_progress(_user: int, pointer: Any) -> int:
            now = pointer[0]
            return guard.run(lambda: progress(now.bytes_done, now.bytes_total, now.name.decode()))

        hooks.progress = _ffi.ProgressHook(on_progress)

    if reduce_amax is not None:

        def on_reduce_amax(_user: int, name: bytes, scope: int, amax: Any, count: int) -> int:
            def reduce() -> None:
                # Pass a copy, so that a view kept by the callback never points into the library's memory.
                values = array("f", ctypes.string_at(amax, 4 * count))
                view: Any = memoryview(values)
                reduce_amax(name.decode(), "rows" if scope == _ffi.AMAX_ROWS else "tensor", view)
                ctypes.memmove(amax, values.tobytes(), 4 * count)

            return guard.run(reduce)

        hooks.reduce_amax = _ffi.ReduceAmaxHook(on_reduce_amax)

    if gpu:

        def on_stream(_user: int, ordinal: int) -> int:
            streams: list[int] = []
            guard.run(lambda: streams.append(cuda_stream(ordinal)))
            return streams[0] if streams else 0

        hooks.stream = _ffi.StreamHook(on_stream)

    return hooks
