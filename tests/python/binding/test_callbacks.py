"""The Python package's callbacks, Ctrl-C, and commits that are whole or undone."""

import os
import signal
import sys
import threading

import pytest
import torch
from refusals import refused
from safetensors.torch import save_file
from tensors import assert_same_state, random_weight
from three_layers import FIRST, LAST, OPTIONS, model, quantized

import loadquant
from loadquant import ErrorCode, _ffi


def test_progress_counts_up_to_the_total():
    calls = []
    quantized(model(), progress=lambda *arguments: calls.append(arguments))
    done, totals, names = zip(*calls)
    assert list(done) == sorted(done)
    assert set(totals) == {done[-1]} == {3 * 128 * 128 * 2}
    assert set(names) == set(model())


def test_transform_replaces_the_weight_in_another_dtype():
    merged = {name: weight.float() + 0.001 for name, weight in model().items()}
    state = quantized(model(), transform=lambda name, weight: weight.float() + 0.001)
    assert_same_state(state, quantized(merged))


@pytest.mark.parametrize("result", [None, torch.zeros(128, 64)])
def test_a_wrong_result_of_transform_is_refused(result):
    with refused(ErrorCode.INVALID_ARGUMENT, tensor=FIRST):
        quantized(model(), transform=lambda name, weight: result)


@pytest.mark.parametrize(("format", "scope", "count"), [("fp8", "tensor", 1), ("int8", "rows", 128)])
def test_reduce_amax_gives_a_shard_the_scales_of_the_whole(format, scope, count):
    whole = random_weight(128, 256)
    whole[:, 128:] *= 4
    amax = whole.float().abs().reshape(count, -1).amax(1)

    def reduce(*arguments):
        assert arguments[:2] == (FIRST, scope)
        torch.frombuffer(arguments[2], dtype=torch.float32).clamp_(min=amax)

    shard = quantized({FIRST: whole[:, :128]}, format=format, reduce_amax=reduce)
    expected = quantized({FIRST: whole}, format=format)
    assert_same_state(shard, expected | {FIRST: expected[FIRST][:, :128]})


@pytest.mark.parametrize("failure", [ZeroDivisionError(), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("hook", ["progress", "reduce_amax", "transform"])
def test_an_exception_in_a_callback_cancels_and_is_raised_as_it_is(hook, failure):
    def callback(*arguments):
        if any(isinstance(argument, str) and argument == LAST for argument in arguments):
            raise failure
        return arguments[1]

    state = model()
    with pytest.raises(type(failure)) as caught:
        quantized(state, format="fp8", **{hook: callback})
    assert caught.value is failure
    assert loadquant.quantize_state_dict(state, **OPTIONS | {"format": "fp8"}).converted == 1
    assert_same_state(state, quantized(model(), format="fp8"))


def interrupt():
    signal.raise_signal(signal.SIGINT)


def throw():
    raise KeyboardInterrupt


@pytest.fixture
def ctrl_c():
    """A process that was started in the background ignores SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize("stop", [interrupt, throw])
@pytest.mark.parametrize("write", range(4))
def test_an_interrupted_commit_is_whole_or_undone(ctrl_c, stop, write):
    class Fragile(dict):
        writes = 0

        def __setitem__(self, key, value):
            super().__setitem__(key, value)
            self.writes += 1
            if self.writes == write + 1:
                stop()

    state = Fragile(model())
    with pytest.raises(KeyboardInterrupt):
        quantized(state)
    converted = sum(weight.dtype == torch.float8_e4m3fn for weight in state.values())
    assert len(state) == 3 + 2 * converted
    assert_same_state(quantized(dict(state)), quantized(model()))


def test_ctrl_c_on_entering_a_hook_is_not_lost(ctrl_c, tmp_path):
    def on_call(frame, _event, _argument):
        if frame.f_code.co_name == "on_progress":
            interrupt()

    save_file(model(), tmp_path / "in.safetensors")
    tracer = sys.gettrace()
    sys.settrace(on_call)
    try:
        with pytest.raises(KeyboardInterrupt):
            loadquant.convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors", **OPTIONS)
    finally:
        sys.settrace(tracer)
    assert os.listdir(tmp_path) == ["in.safetensors"]


def test_the_gil_is_released_while_encoding(monkeypatch):
    weight, call = torch.ones(1024, 1024), _ffi.call
    encoding, overlapped, finished = [False], [], threading.Event()

    def spy(function, *arguments):
        encoding[0] = function == "lq_run_steps"
        call(function, *arguments)
        encoding[0] = False

    def watch():
        while not finished.wait(0.0001):
            overlapped.append(encoding[0])

    monkeypatch.setattr(_ffi, "call", spy)
    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(100)  # The watcher now runs only when this thread lets go.
    watcher.start()
    try:
        # A busy machine may not schedule the watcher during one short call.
        for _ in range(1000):
            quantized({FIRST: weight}, threads=1)
            if any(overlapped):
                break
    finally:
        finished.set()
        watcher.join()
        sys.setswitchinterval(interval)
    assert any(overlapped)
