"""The probe, the choice of a back end, and a driver that fails."""

import os

import numpy as np
import pytest
from isolation import isolated
from rig import (
    Driver,
    Table,
    assert_same,
    call,
    converted,
    count,
    cuda,
    current_context,
    layers,
    on_cpu,
    on_device,
    weight,
)

import loadquant
from loadquant import ErrorCode, LoadquantError

ALL = ["int8", "fp8", "mxfp8", "nvfp4"]
NATIVE = {70: [], 75: ALL[:1], 80: ALL[:1], 86: ALL[:1], 87: ALL[:1], 89: ALL[:2], 90: ALL[:2], 100: ALL}
NATIVE |= {103: ALL[1:], 110: ALL, 120: ALL, 121: ALL, 130: ALL}
SMALL = layers({"a": weight(32, 64)})
# One CPU thread searches scales slowly enough for a GPU to pay, once it is started.
SLOW_ON_CPU = {"format": "nvfp4", "scales": "search", "threads": 1}
# The quick runs fail one driver call in this many. It is odd, since odd and even calls fail with different errors.
SAMPLE_STRIDE = 19


@isolated
def test_probe_reports_each_sm_without_a_context():
    for sm, native in NATIVE.items():
        os.environ.update(STAND_IN_SM=f"86,{sm}", STAND_IN_MEMORY=str(sm << 30))
        probe = loadquant.probe()
        expected = {"ordinal": 1, "name": "Mock GPU 1", "sm": sm, "memory": sm << 30, "native": native}
        assert probe.gpus[1:] == [expected] and (probe.driver, probe.reason) == ("12.8", None), probe.to_dict()
    assert count("retains") == 0


@isolated
def test_an_unusable_driver_is_reported_by_the_probe():
    explanations = set()
    for error in ["100", "34", "803", "12345"]:  # The last is one that no driver has yet.
        os.environ["STAND_IN_INIT_ERROR"] = error
        probe = loadquant.probe()
        assert probe.gpus == [] and error in probe.reason, probe.to_dict()
        explanations.add(probe.reason.replace(error, ""))
        assert converted(SMALL, format="fp8", target="auto")[2].work["cpu_layers"] == 1
        with pytest.raises(LoadquantError, match=error) as caught:
            converted(SMALL, format="fp8", backend="cuda")
        assert caught.value.code == ErrorCode.CUDA
    assert len(explanations) == 4, "each known error has an explanation of its own"
    del os.environ["STAND_IN_INIT_ERROR"]
    calls, survived = calls_of(loadquant.probe), 0
    for nth in range(1, calls + 1):
        cuda().mock_fail(nth, 1, 999)
        probe = loadquant.probe()
        assert probe.driver is None and (probe.gpus or "999" in probe.reason), (nth, probe.to_dict())
        survived += bool(probe.gpus)
    assert survived == 1 < calls, "only the driver's version is optional"
    os.environ["STAND_IN_SM"] = "70"
    with pytest.raises(LoadquantError, match="sm_70") as caught:
        converted(SMALL, format="fp8", backend="cuda")
    assert caught.value.code == ErrorCode.CUDA and count("retains") == 0


def calls_of(action):
    before = cuda().mock_calls()
    action()
    return cuda().mock_calls() - before


@isolated
def test_the_driver_is_not_even_loaded_unless_it_is_needed():
    for backend in ["cpu", "auto"]:
        assert converted(SMALL, format="fp8", backend=backend)[2].work["cpu_layers"] == 1
    with open("/proc/self/maps") as maps:
        assert "libcuda" not in maps.read()


def started(table):
    """`auto` weighs a step against the cost of starting the GPU, unless that has been paid."""
    table.quantize(format="fp8", backend="cuda", include="a")


@isolated
def test_auto_uses_a_gpu_only_where_it_pays():
    state = SMALL | layers({"b": weight(32, 64), "c": weight(512, 512)})
    for options, on_gpu in [(SLOW_ON_CPU, 1), ({**SLOW_ON_CPU, "threads": 64}, 0), ({"format": "mxfp8"}, 0)]:
        with Table(state) as table:
            started(table)
            work = table.quantize(**options).work
            assert (work["gpu_layers"], work["cpu_layers"]) == (on_gpu, 2 - on_gpu), (options, work)
    assert converted(state, **SLOW_ON_CPU)[2].work["gpu_layers"] == 0


@isolated
def test_auto_starts_a_gpu_for_a_large_model():
    state = layers({f"l{index:04}": array for index, array in enumerate([weight(512, 1024)] * 2200)})
    with Table(state) as table, pytest.raises(LoadquantError) as caught:
        table.quantize(**SLOW_ON_CPU, progress=lambda now: int(now.bytes_done > 0))
    assert caught.value.code == ErrorCode.CANCELLED and count("retains") == 1


@isolated
def test_a_full_gpu_is_an_error_only_for_cuda():
    state = SMALL | layers({"b": weight(512, 512), "c": weight(512, 512, seed=1)})
    with Table(state) as table:
        started(table)
        expected = on_cpu(table.read(), table.metadata(), **SLOW_ON_CPU)
        os.environ["STAND_IN_MEMORY"] = "100000"
        with pytest.raises(LoadquantError) as caught:
            table.quantize(**SLOW_ON_CPU, backend="cuda")
        assert (caught.value.code, caught.value.tensor) == (ErrorCode.OUT_OF_MEMORY, "b.weight")
        report = table.quantize(**SLOW_ON_CPU)
        assert report.work["cpu_layers"] == 2 and report.work["gpu_failure"], report
        assert_same(table.read(), expected)


def layer_of(state, layer):
    return {name: array for name, array in state.items() if name.startswith(layer)}


@pytest.mark.parametrize(
    ("case", "stride"),
    [
        ("resident", SAMPLE_STRIDE),
        pytest.param("resident", 1, marks=pytest.mark.slow),
        pytest.param("host", 1, marks=pytest.mark.slow),
        pytest.param("to gpu", 1, marks=pytest.mark.sweep),
        pytest.param("resident quantized", 1, marks=pytest.mark.sweep),
    ],
)
@isolated
def test_each_call_can_fail(case, stride):
    os.environ["STAND_IN_SM"] = "120,120"
    state, metadata = layers({"a": weight(3, 64, dtype=np.float32), "b.stack": weight(4, 2, 32)}), None
    options = {"format": "nvfp4", "scales": "absmax", "backend": "cuda"}
    if case == "resident quantized":
        state, metadata, _ = converted(state, **options)
        options["format"] = "bf16"
    expected = on_cpu(state, metadata, **options)
    options["device"] = "cuda:0" if case == "to gpu" else None

    def attempt(tensors, nth, failures=1):
        """Returns the number of calls, those that free the table and its context included."""
        callers = current_context()
        with Table(tensors, metadata) as table:
            before = cuda().mock_calls()
            cuda().mock_fail(nth, failures, 2 if nth % 2 else 999)
            try:
                table.quantize(**options)
            except LoadquantError as error:
                assert error.code == (ErrorCode.OUT_OF_MEMORY if nth % 2 else ErrorCode.CUDA), (nth, error)
            calls = cuda().mock_calls() - before
            cuda().mock_fail(0, 0, 0)
            assert count("queued") == 0 and current_context() == callers, nth
            halfway = table.read()
            for layer in ["a.", "b."]:
                is_done = sorted(layer_of(halfway, layer)) == sorted(layer_of(expected, layer))
                assert_same(layer_of(halfway, layer), layer_of(expected if is_done else state, layer), nth)
            table.quantize(**options)
            assert_same(table.read(), expected, nth)
            before = cuda().mock_calls()
            cuda().mock_fail(nth - calls, failures, 999)
        calls += cuda().mock_calls() - before
        cuda().mock_fail(0, 0, 0)
        assert current_context() == callers, nth
        return calls

    with Driver() as driver, on_device(1):
        tensors = driver.upload_all(state, offset=2) if case.startswith("resident") else state
        with on_device(0):
            call("cuCtxSynchronize")
        live, calls = count("live"), attempt(tensors, 0)
        assert calls > 100
        for nth in range(1, calls + 1, stride):
            # Every third failure lasts, as it does once a kernel has faulted.
            attempt(tensors, nth, failures=1 if nth % 3 else calls)
            assert count("live") == live, f"a leak after failing call {nth}"


@pytest.mark.parametrize("stride", [SAMPLE_STRIDE, pytest.param(1, marks=pytest.mark.slow)])
@isolated
def test_auto_finishes_on_the_cpu_whichever_call_fails(stride):
    del os.environ["LOADQUANT_SCALAR"]
    state = SMALL | layers({"b.stack": weight(4, 64, 1024)})
    with Table(state) as table:
        started(table)
        expected = on_cpu(table.read(), table.metadata(), **SLOW_ON_CPU)
        calls = calls_of(lambda: table.quantize(**SLOW_ON_CPU))
    fallbacks, failing = 0, range(1, calls + 1, stride)
    for nth in failing:
        with Table(state) as table:
            started(table)
            cuda().mock_fail(nth, 1, 999)
            done = []
            report = table.quantize(**SLOW_ON_CPU, progress=lambda now, done=done: done.append(now.bytes_done) or 0)
            assert_same(table.read(), expected, nth)
            assert done == sorted(done) and done[-1] == state["b.stack.weight"].nbytes, (nth, done)
            # The first calls only ask which device is current, and whether it would pay.
            assert report.work["cpu_layers"] == bool(report.work["gpu_failure"]) or nth <= 2, (nth, report)
            fallbacks += report.work["cpu_layers"]
    # A call that frees needs no fallback.
    assert calls > 40 and fallbacks > len(failing) // 2, (fallbacks, calls)
