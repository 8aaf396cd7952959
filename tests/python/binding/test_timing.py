"""`time_formats` and `try_shapes`, on layers that decode their weight, or misbehave on purpose."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import loadquant
from loadquant._torch import _results, _timing

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(_timing, "SIDES", (256,))
    monkeypatch.setattr(_timing, "SECONDS_EACH", 0)
    monkeypatch.setattr(_timing, "BATCH_SECONDS", 0.001)


def decoding(state, side):
    loadquant.dequantize_state_dict(state)
    weight, bias = state["layer.weight"].float(), state["layer.bias"].float()
    return lambda inputs: torch.nn.functional.linear(inputs, weight, bias)


def labelled(state, side):
    is_quantized, layer = "layer.comfy_quant" in state, decoding(state, side)
    layer.is_quantized = is_quantized
    return layer


def wait(monkeypatch, seconds):
    later = time.time() + seconds + 1
    monkeypatch.setattr(time, "time", lambda: later)


def with_fp8(fault):
    """FP8 goes through `fault(state)` first."""

    def make_layer(state, side):
        if state["layer.weight"].dtype == torch.float8_e4m3fn:
            fault(state)
        return decoding(state, side)

    return make_layer


def raising(error):
    def fault(_):
        raise error

    return with_fp8(fault)


def run(make_layer, path=None, formats=("fp8", "int8")):
    return loadquant.time_formats(formats, make_layer, CPU, torch.float32, path)


def test_a_format_that_works_has_a_speed_and_its_own_error():
    timings = run(decoding, formats=["fp8", "int8", "nvfp4"])
    assert [timing["error"] for timing in timings.values()] == pytest.approx([0.024, 0.0065, 0.075], rel=0.1)
    assert all(timing["speed"] > 0 for timing in timings.values())
    loadquant.plan({}, measured=timings)


def test_a_format_that_raises_is_named_and_the_others_go_on():
    timings = run(raising(NotImplementedError("no such kernel\nat frame 4711")))
    failure = timings["fp8"]["failure"]
    assert "NotImplementedError" in failure and "no such kernel" in failure and "4711" not in failure
    assert "speed" in timings["int8"]


def reverse_scales(state):
    scales = state["layer.weight_scale"]
    state["layer.weight_scale"] = scales.view(torch.uint8).flip(0).view(scales.dtype)


@pytest.mark.parametrize(
    ("format", "fault"),
    [
        ("fp8", lambda state: state["layer.weight_scale"].mul_(1.25)),
        ("fp8", lambda state: state.update({"layer.bias": torch.zeros(256)})),
        ("fp8", lambda state: state.update({"layer.bias": torch.full((256,), torch.nan)})),
        ("mxfp8", reverse_scales),
    ],
    ids=["scale", "no bias", "NaN", "order of scales"],
)
def test_a_format_that_is_wrong_is_found(format, fault):
    layers = []

    def make_layer(state, side):
        layers.append(with_fp8(fault)(state, side))
        return layers[-1]

    timings = run(make_layer, formats=[format, "int8"])
    assert list(timings[format]) == ["failure"] and "speed" in timings["int8"]
    # The plain layer and both formats loaded, so the failure was no exception.
    assert len(layers) == 3


def test_a_recorded_format_is_not_run_again(tmp_path):
    path = tmp_path / "new" / "timings.json"
    first = run(raising(RuntimeError("no")), path)
    assert run(None, path) == first
    assert run(decoding, path, ["fp8", "int8", "mxfp8"]).items() >= first.items()


@pytest.mark.parametrize(
    "text", ["", "{", "[1]", "7", '{"fp8": {"speed": "fast"}}', '{"fp8": {"speed": NaN, "error": 0}}']
)
def test_a_damaged_record_is_made_again(tmp_path, text):
    (path := tmp_path / "timings.json").write_text(text)
    timings = run(decoding, path, ["fp8"])
    assert timings == json.loads(path.read_text()) and timings["fp8"]["error"] > 0


@pytest.mark.parametrize(
    "error",
    [
        *(kind() for kind in (KeyboardInterrupt, MemoryError, torch.cuda.OutOfMemoryError)),
        *map(RuntimeError, ["MPS backend out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"]),
    ],
)
def test_a_cancel_or_a_lack_of_memory_is_held_against_no_format(tmp_path, error):
    for _ in range(_results.MAX_ATTEMPTS):
        with pytest.raises(type(error)):
            run(raising(error), tmp_path / "timings.json")
    assert "speed" in run(decoding, tmp_path / "timings.json", ["fp8"])["fp8"]


def test_a_format_that_breaks_the_device_takes_no_other_with_it(tmp_path):
    broken = []

    def make_layer(state, side):
        is_fp8, layer = state["layer.weight"].dtype == torch.float8_e4m3fn, decoding(state, side)

        def call(inputs):
            broken.extend([True] * is_fp8)
            if broken:
                raise RuntimeError("illegal instruction")
            return layer(inputs)

        return call

    with pytest.raises(RuntimeError, match="illegal"):
        run(make_layer, tmp_path / "timings.json")
    after_a_restart = run(decoding, tmp_path / "timings.json")
    assert "illegal" in after_a_restart["fp8"]["failure"] and "speed" in after_a_restart["int8"]


def test_a_format_that_ends_the_process_is_given_up_for_a_while(tmp_path, monkeypatch):
    path, records = tmp_path / "timings.json", []
    for _ in range(_results.MAX_ATTEMPTS):
        # A process that dies in the layer leaves the record as it is at that moment.
        timings = run(with_fp8(lambda _: records.append(path.read_text())), path, ["fp8"])
        assert "speed" in timings["fp8"]
        path.write_text(records[-1])
    timings = run(decoding, path)
    assert list(timings["fp8"]) == ["failure"] and "speed" in timings["int8"]
    wait(monkeypatch, _results.REVIEW_SECONDS[0])
    assert "speed" in run(decoding, path)["fp8"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The child of the fork uses no thread.
@pytest.mark.parametrize(("number", "is_blamed"), [(signal.SIGTERM, False), (signal.SIGKILL, True)])
def test_a_process_that_is_asked_to_end_blames_no_format(tmp_path, number, is_blamed):
    path = tmp_path / "timings.json"
    for _ in range(_results.MAX_ATTEMPTS):
        if (child := os.fork()) == 0:
            try:
                _results.Results(path).run("fp8", lambda: signal.raise_signal(number))
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -number
    assert ("failure" in run(decoding, path, ["fp8"])["fp8"]) == is_blamed
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_timings_from_a_busy_device_are_taken_again(tmp_path, monkeypatch):
    def speed(plain, quantized):
        monkeypatch.setattr(_timing, "_seconds", lambda layer, *_: quantized if layer.is_quantized else plain)
        return run(labelled, tmp_path / "timings.json", ["fp8"])["fp8"]["speed"]

    assert speed(4.0, 5.0) == speed(1.0, 0.5) == 0.8
    wait(monkeypatch, _results.REVIEW_SECONDS[0])
    assert speed(4.0, 2.0) == 0.8  # It is as busy as before.
    wait(monkeypatch, _results.REVIEW_SECONDS[0])
    assert speed(1.0, 0.5) == 0.8  # The next review comes later than the first.
    wait(monkeypatch, _results.REVIEW_SECONDS[1])
    assert speed(1.0, 0.5) == 2


def test_callers_that_start_together_take_turns_and_share_one_test(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: run(decoding, tmp_path / "timings.json"), range(4))
    assert "speed" in first["fp8"] and others == [first] * 3


def test_a_far_slower_format_is_timed_once(monkeypatch):
    calls = []

    def seconds(layer, inputs, count):
        calls.append(layer.is_quantized)
        return 100.0 if layer.is_quantized else 1.0

    monkeypatch.setattr(_timing, "_seconds", seconds)
    assert run(labelled, formats=["int8"])["int8"]["speed"] == 0.01 and sum(calls) == 1


def test_a_shape_that_raises_or_is_wrong_is_found_and_no_shape_runs_twice(tmp_path):
    tried = []

    def faults(state):
        tried.append(shape := tuple(state["layer.weight"].shape))
        if shape == (64, 320):
            raise RuntimeError("the width is no multiple of 256")
        if shape == (600, 256):
            state["layer.weight"].view(torch.uint8)[512:] = 0

    def failing(shapes):
        return loadquant.try_shapes(shapes, with_fp8(faults), CPU, torch.float32, tmp_path / "shapes.json")

    shapes = [(600, 256), (320, 64), (64, 320), (64, 320), (1, 256)]
    expected = {"fp8": [[64, 320], [600, 256]]}
    assert failing({"fp8": shapes, "int8": shapes, "w4a8": shapes}) == expected and len(tried) == 4
    assert failing({"fp8": [*shapes, (32, 32)]}) == expected and tried[4:] == [(32, 32)]


def test_a_lack_of_memory_is_held_against_no_shape(tmp_path):
    arguments = CPU, torch.float32, tmp_path / "shapes.json"
    with pytest.raises(MemoryError):
        loadquant.try_shapes({"fp8": [(64, 64)]}, raising(MemoryError()), *arguments)
    assert loadquant.try_shapes({"fp8": [(64, 64)]}, decoding, *arguments) == {}
