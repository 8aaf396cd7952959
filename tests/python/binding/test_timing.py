"""`time_formats`, on layers that decode their weight, or misbehave on purpose."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import loadquant
from loadquant import _timing

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(_timing, "SIDES", (256,))
    monkeypatch.setattr(_timing, "SECONDS_EACH", 0)


def decoding(state, side):
    loadquant.dequantize_state_dict(state)
    weight, bias = state["layer.weight"].float(), state["layer.bias"].float()
    return lambda inputs: torch.nn.functional.linear(inputs, weight, bias)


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
    assert [round(timing["error"], 2) for timing in timings.values()] == pytest.approx([0.03, 0.01, 0.08], abs=0.011)
    assert all(timing["speed"] > 0 for timing in timings.values())
    loadquant.plan({}, measured=timings)


def test_a_format_that_raises_is_named_and_the_others_go_on():
    timings = run(raising(NotImplementedError("no such kernel\nand a long trace")))
    assert timings["fp8"] == {"failure": "it raises NotImplementedError: no such kernel"} and "speed" in timings["int8"]


@pytest.mark.parametrize(
    "fault",
    [
        lambda state: state["layer.weight_scale"].mul_(1.25),
        lambda state: state.update({"layer.bias": torch.zeros(256)}),
        lambda state: state.update({"layer.bias": torch.full((256,), torch.nan)}),
    ],
    ids=["scale", "no bias", "NaN"],
)
def test_a_format_that_is_wrong_is_found(fault):
    timings = run(with_fp8(fault))
    assert "its output is wrong" in timings["fp8"]["failure"] and "speed" in timings["int8"]


def test_block_scales_in_the_wrong_order_are_found():
    def shuffle(state):
        scales = state["layer.weight_scale"]
        state["layer.weight_scale"] = scales.view(torch.uint8).flip(0).view(scales.dtype)

    assert "wrong" in run(with_fp8(shuffle), formats=["mxfp8"])["mxfp8"]["failure"]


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
    assert run(decoding, path) == json.loads(path.read_text())


@pytest.mark.parametrize(
    "error",
    [
        *(kind() for kind in (KeyboardInterrupt, MemoryError, torch.cuda.OutOfMemoryError)),
        *map(RuntimeError, ["MPS backend out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"]),
    ],
)
def test_a_cancel_or_a_lack_of_memory_is_held_against_no_format(tmp_path, error):
    for _ in range(3):
        with pytest.raises(type(error)):
            run(raising(error), tmp_path / "timings.json")
    assert "speed" in run(decoding, tmp_path / "timings.json")["fp8"]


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


def test_a_format_that_ends_the_process_is_given_up(tmp_path):
    code = """if True:
        import os, sys, torch, loadquant
        layer = lambda state, side: os._exit(9) if "layer.comfy_quant" in state else lambda inputs: inputs
        print(loadquant.time_formats(["fp8"], layer, torch.device("cpu"), torch.float32, sys.argv[1]))"""
    (path := tmp_path / "timings.json").write_text('{"fp8": 1}')
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == 9
    assert "the process ended" in run(decoding, path)["fp8"]["failure"]


def test_callers_that_start_together_take_turns_and_share_one_test(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: run(decoding, tmp_path / "timings.json"), range(4))
    assert "speed" in first["fp8"] and others == [first] * 3


def test_a_far_slower_format_is_timed_once(monkeypatch):
    calls = []

    def seconds(layer, inputs, count):
        calls.append(layer.is_quantized)
        return 100.0 if layer.is_quantized else 1.0

    def make_layer(state, side):
        is_quantized, layer = "layer.comfy_quant" in state, decoding(state, side)
        layer.is_quantized = is_quantized
        return layer

    monkeypatch.setattr(_timing, "_seconds", seconds)
    monkeypatch.setattr(_timing, "SECONDS_EACH", 0)
    assert run(make_layer, formats=["int8"])["int8"]["speed"] == 0.01 and sum(calls) == 1
