"""Helpers for tests on the mock driver: its controls, and tables with tensors on a GPU."""

import ctypes
import functools
import json
from collections import namedtuple
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_longlong, c_size_t, c_void_p

import ml_dtypes
import numpy as np

from loadquant import _ffi
from loadquant._options import encode
from loadquant._reports import Report, ask
from loadquant._table import Entries, view_of
from loadquant._tensors import DTYPE_NAMES

BF16 = ml_dtypes.bfloat16
EVERY_LAYER = {"version": 1, "layers": [{"match": "*.stack.weight", "take": "experts"}, {"match": "*"}]}
# The rest is cast only if some layer is converted.
CAST_TO_F16 = {"version": 1, "format": "fp8", "layers": [{"match": "first"}], "cast_rest": "f16"}
Work = namedtuple("Work", "what size device stream")
OnGpu = namedtuple("OnGpu", "array address device")


def run_checked(test, arguments):
    test(**arguments)
    assert count("misuses") == Driver.expected_misuses, "the driver was misused"
    assert count("live") == count("queued") == 0, "something leaked"


@functools.cache
def cuda():
    library = ctypes.CDLL("libcuda.so.1")
    library.mock_count.restype = library.mock_calls.restype = c_longlong
    library.mock_fail.argtypes = c_longlong, c_longlong, ctypes.c_int
    library.mock_take_log.restype = c_char_p
    return library


def count(name):
    return cuda().mock_count(name.encode())


def take_log():
    lines = cuda().mock_take_log().decode().splitlines()
    return [Work(what, *map(int, numbers)) for what, *numbers in map(str.split, lines)]


def call(name, *arguments):
    status = getattr(cuda(), name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def made_by(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def current_context():
    return made_by("cuCtxGetCurrent").value


@contextmanager
def on_device(device):
    call("cuInit", 0)
    before = current_context()
    call("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", device))
    try:
        yield
    finally:
        call("cuCtxSetCurrent", c_void_p(before))
        call("cuDevicePrimaryCtxRelease_v2", device)


class Driver:
    """The caller's own use of the GPUs. What it makes is freed at the end of its `with` block."""

    expected_misuses = 0

    def __enter__(self):
        self.made = []
        return self

    def __exit__(self, *_):
        for device, free, handle in self.made:
            with on_device(device):
                call(free, handle)

    def make(self, device, create, argument, free):
        with on_device(device):
            self.made.append((device, free, made_by(create, argument)))
        return self.made[-1][2].value

    def stream(self, device=0):
        return self.make(device, "cuStreamCreate", 1, "cuStreamDestroy_v2")

    def allocate(self, size, device=0):
        return self.make(device, "cuMemAlloc_v2", c_size_t(size), "cuMemFree_v2")

    def upload(self, array, device=0, offset=0, stream=None):
        """Queues a copy of the memory under `array`, which may be a view, and does not wait for it."""
        base = array if array.base is None else array.base
        start = self.allocate(base.nbytes + offset, device) + offset
        with on_device(device):
            source, size = c_void_p(base.ctypes.data), c_size_t(base.nbytes)
            call("cuMemcpyHtoDAsync_v2", c_void_p(start), source, size, c_void_p(stream))
        return OnGpu(array, start + array.ctypes.data - base.ctypes.data, device)

    def upload_all(self, state, **where):
        return {name: self.upload(array, **where) for name, array in state.items()}


def view(tensor):
    if not isinstance(tensor, OnGpu):
        return view_of(tensor)
    return (tensor.address, *view_of(tensor.array)[1:5], _ffi.DEVICE_CUDA, tensor.device)


class Table:
    """An `lq_table` and a context of its own, freed at the end of a `with` block."""

    def __init__(self, state, metadata=None):
        self.state, self.handle, self.context = state, c_void_p(), c_void_p()
        entries = Entries(list(state), map(view, state.values()))
        _ffi.call("lq_context_new", self.context)
        _ffi.call("lq_table_new", entries.array, entries.count, self.handle)
        for key, value in (metadata or {}).items():
            _ffi.call("lq_table_set_metadata", self.handle, key, value)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # The context goes first, because a table may outlive it.
        _ffi.library().lq_context_free(self.context)
        _ffi.library().lq_table_free(self.handle)

    def quantize(self, streams=None, reduce_amax=None, progress=None, **options):
        hooks = _ffi.Hooks(ctypes.sizeof(_ffi.Hooks))
        if streams:
            hooks.stream = _ffi.StreamHook(lambda _, device: streams[device])
        if reduce_amax:
            hooks.reduce_amax = _ffi.ReduceAmaxHook(reduce_amax)
        if progress:
            hooks.progress = _ffi.ProgressHook(lambda _, now: progress(now[0]))
        options = encode({"recipe": EVERY_LAYER, "target": "sm_120", **options})
        return ask(Report, "lq_quantize", self.context, self.handle, options, hooks)

    def try_kernels(self, state, **options):
        """Runs the kernels' one-time self-tests now, so that they do not appear in the log later."""
        with Table(state) as other:
            own, other.context = other.context, self.context
            other.quantize(**options)
            other.context = own
        take_log()

    def entries(self):
        lq = _ffi.library()
        return [lq.lq_table_entry(self.handle, index)[0] for index in range(lq.lq_table_count(self.handle))]

    def devices(self):
        """The GPU, or None, of each weight and scale. Markers always go to the host."""
        entries = [entry for entry in self.entries() if not entry.name.endswith(b"comfy_quant")]
        return {entry.name.decode(): entry.ordinal if entry.device else None for entry in entries}

    def metadata(self):
        pairs = {}
        while (pair := _ffi.library().lq_table_metadata(self.handle, len(pairs))).key:
            pairs[pair.key] = pair.value
        return pairs

    def read(self):
        return {entry.name.decode(): read_entry(entry) for entry in self.entries()}


def read_entry(entry):
    array = np.empty(entry.shape[: entry.ndim], DTYPE_NAMES[entry.dtype])
    assert not entry.strides and entry.byte_len == array.nbytes, entry.name
    if entry.device == _ffi.DEVICE_CPU:
        ctypes.memmove(array.ctypes.data, entry.data, array.nbytes)
    else:
        with on_device(entry.ordinal):
            call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_void_p(entry.data), c_size_t(array.nbytes))
    return array


def converted(state, metadata=None, **options):
    """The tensors, metadata and report that `state` converts to."""
    with Table(state, metadata) as table:
        report = table.quantize(**options)
        return table.read(), table.metadata(), report


def on_cpu(state, metadata=None, **options):
    return converted(state, metadata, **{**options, "backend": "cpu"})[0]


def assert_same(actual, expected, where=""):
    assert sorted(actual) == sorted(expected), (where, sorted(actual), sorted(expected))
    wrong = {}
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), (where, name)
        differing = np.flatnonzero(actual[name].reshape(-1).view(np.uint8) != array.reshape(-1).view(np.uint8))
        if differing.size:
            wrong[name] = f"{differing.size} of {array.nbytes} bytes differ, first at {differing[0]}"
    assert not wrong, f"{where} {json.dumps(wrong, indent=1)}"


def weight(*shape, dtype=BF16, scale=0.02, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * np.float32(scale)).astype(dtype)


def layers(weights):
    return {f"{name}.weight": array for name, array in weights.items()}
