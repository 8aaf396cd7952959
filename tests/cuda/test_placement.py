"""Tests tensor placement: on a GPU, on a caller's stream, or on the host and staged through the ring."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from isolation import isolated
from rig import (
    BF16,
    CAST_TO_F16,
    Driver,
    OnGpu,
    Table,
    assert_same,
    converted,
    count,
    current_context,
    layers,
    on_cpu,
    on_device,
    take_log,
    weight,
)

from loadquant import ErrorCode, LoadquantError

FORMATS = ["fp8", "mxfp8", "nvfp4", "int8-convrot"]


@isolated
def test_resident_tensors_stay_on_their_gpu_and_stream():
    os.environ["STAND_IN_SM"] = "89,120,75"
    state = layers({"a": weight(130, 256), "b": weight(256, 192, dtype=np.float32).T})
    for format in FORMATS:
        with Driver() as driver, on_device(2):
            streams, callers = [driver.stream(0), driver.stream(1)], current_context()
            # The uploads are still queued, so work on any other stream would read garbage.
            tensors = {name: driver.upload(state[name], gpu, stream=streams[gpu]) for gpu, name in enumerate(state)}
            seen = set()
            with Table(tensors) as table:
                others = {name: driver.upload(state[name], gpu) for gpu, name in enumerate(state)}
                table.try_kernels(others, format=format)
                table.quantize(
                    format=format, streams=streams, progress=lambda _, seen=seen: seen.add(current_context()) or 0
                )
                log = take_log()
                assert count("queued") == 0
                assert {(work.device, work.stream) for work in log} == set(enumerate(streams)), log
                # Only tensor scales, amax values and four rows of each layer, to measure the error, cross the bus.
                sizes = [work.size for work in log if work.what in ("upload", "download")]
                rows = [tensor[0].nbytes for tensor in state.values() for _ in range(4)]
                assert [size for size in sizes if size >= 100] == rows, log
                assert all(gpu == "ab".index(name[0]) for name, gpu in table.devices().items()), table.devices()
                assert_same(table.read(), on_cpu(state, format=format), format)
            assert seen == {current_context()} == {callers}


@pytest.mark.parametrize("format", ["fp8", "int8"])
@isolated
def test_every_inaccurate_layer_on_a_gpu_is_found(format):
    state = layers({f"layer{index}": weight(32, 256, dtype=np.float32) for index in range(4)})
    state["layer2.weight"] = np.asfortranarray(state["layer2.weight"])
    for name in ["layer1.weight", "layer2.weight"]:
        state[name][:, 0] = 1e6
    with Driver() as driver:
        tensors = driver.upload_all(state)
        with Table(tensors) as table:
            report = table.quantize(format=format)
    assert [layer["code"] for layer in report.layers] == ["selected", "inaccurate", "inaccurate", "selected"]
    assert report.work["gpu_layers"] == 2


@isolated
def test_strided_and_unaligned_tensors():
    views = {
        "plain": weight(33, 64),
        "transposed": weight(64, 40).T,
        "columns": weight(20, 200, dtype=np.float32)[:, 3:131],
        "stepped": weight(40, 128, dtype=np.float16)[::2, ::2],
        "reversed": weight(9, 64)[::-1, ::-1],
        "repeated": np.broadcast_to(weight(1, 64), (5, 64)),
        "permuted.stack": weight(64, 3, 5).transpose(1, 2, 0),
    }
    state = layers(views)
    for format in FORMATS[:3]:
        for offset in [0, 1, 2, 8]:
            with Driver() as driver:
                actual, _, report = converted(driver.upload_all(state, offset=offset), format=format)
                assert report.work["gpu_layers"] == len(state), str(report)
                assert_same(actual, on_cpu(state, format=format), (format, offset))
        assert_same(converted(state, format=format, backend="cuda")[0], on_cpu(state, format=format), format)


@isolated
def test_results_go_to_the_device_that_is_asked_for():
    os.environ["STAND_IN_SM"] = "120,120"
    state = layers({"a": weight(130, 256), "b.stack": weight(5, 3, 64)})
    for format in FORMATS[:3]:
        with Driver() as driver:
            for tensors, device, gpu in [
                (state, "cuda:0", 0),
                (state, "cuda:1", 1),
                (driver.upload_all(state), "cpu", None),
            ]:
                with Table(tensors) as table:
                    table.try_kernels(tensors, format=format, device=device)
                    table.quantize(format=format, device=device)
                    downloaded = max(work.size for work in take_log() if work.what == "download")
                    assert (downloaded > 4) == (gpu is None), (device, downloaded)
                    assert set(table.devices().values()) == {gpu}
                    assert_same(table.read(), on_cpu(state, format=format), (format, device))
    assert current_context() is None


def large_weight(rows):
    """The period of 509 rows makes every band differ."""
    return np.resize(weight(509, 4096), (rows, 4096))


@isolated
def test_host_tensors_go_round_a_bounded_ring():
    # The scalar reference would take too long here.
    del os.environ["LOADQUANT_SCALAR"]
    state = layers({"large": large_weight(4 * 512 + 33)})
    with Table(state) as table:
        table.try_kernels(layers({"a": weight(8, 64)}), format="nvfp4", scales="absmax", backend="cuda")
        table.quantize(format="nvfp4", scales="absmax", backend="cuda")
        assert count("device_bytes") == count("pinned_bytes") == 0, "the ring outlasts the call"
        assert_same(table.read(), on_cpu(state, format="nvfp4", scales="absmax"))
    peaks = {kind: count(f"peak_{kind}") for kind in ["device_bytes", "pinned_bytes", "queued"]}
    log = take_log()
    kernels = [work for work in log if work.what == "bf16_nvfp4"]
    assert len(kernels) == 5 and len({work.stream for work in kernels} - {0}) == 3, kernels
    assert sum(work.size for work in log if work.what == "upload") == state["large.weight"].nbytes
    # Three slots for bands of 4 MiB, all of them busy at once.
    assert max(peaks["device_bytes"], peaks["pinned_bytes"]) <= 24 << 20, peaks
    assert peaks["queued"] >= 3 * len(log) // 5 - 1, peaks


@isolated
def test_a_resident_tensor_needs_no_staging():
    del os.environ["LOADQUANT_SCALAR"]
    # More warps than a grid has, so that some take a second row.
    state = layers({"tall": weight(33000, 32), "wide": weight(33000, 32, dtype=np.float32)})
    with Driver() as driver, Table(driver.upload_all(state)) as table:
        table.try_kernels(table.state, format="mxfp8")
        before = count("device_bytes")
        table.quantize(format="mxfp8")
        actual = table.read()
        assert count("peak_device_bytes") - before - sum(array.nbytes for array in actual.values()) < 4096
        assert_same(actual, on_cpu(state, format="mxfp8"))


@isolated
def test_threads_share_a_context():
    state = layers({f"l{index}.stack": weight(4, 8, 64, seed=index) for index in range(6)})
    with Table({}) as shared:

        def convert(format):
            with Table(state) as table:
                own, table.context = table.context, shared.context
                table.quantize(format=format, backend="cuda")
                table.context = own
                assert_same(table.read(), on_cpu(state, format=format), format)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(convert, FORMATS[:3] * 2))


@isolated
def test_non_finite_values_are_caught():
    formats = [("comfy", format) for format in [*FORMATS, "int8", "int4-convrot", "w4a8"]]
    formats += [("compressed-tensors", "fp8-block"), ("ggml", "mxfp4")]
    for dialect, format in formats:
        for dtype, value, at in [(BF16, np.nan, -1), (np.float16, -np.inf, 0), (np.float32, np.inf, 9001)]:
            bad = weight(128, 128, dtype=dtype)
            bad.flat[at] = value
            with Driver() as driver:
                for tensor in [bad, driver.upload(bad)]:
                    with Table({"bad.weight": tensor}) as table:
                        with pytest.raises(LoadquantError) as caught:
                            table.quantize(dialect=dialect, format=format, backend="cuda")
                        assert (caught.value.code, caught.value.tensor) == (ErrorCode.NON_FINITE, "bad.weight")
                        assert_same(table.read(), {"bad.weight": bad})


@isolated
def test_a_cast_that_overflows_is_caught():
    state = layers({"first": weight(2, 8), "a": np.full((2, 8), 65520, np.float32)})
    with pytest.raises(LoadquantError) as caught:
        converted(state, recipe=CAST_TO_F16, backend="cuda")
    assert (caught.value.code, caught.value.tensor) == (ErrorCode.NON_FINITE, "a.weight")


@isolated
def test_a_cancel_leaves_no_work_queued():
    state = layers({"a.stack": weight(8, 32, 64)})
    with Table(state) as table:
        with pytest.raises(LoadquantError) as caught:
            table.quantize(format="mxfp8", backend="cuda", progress=lambda now: int(now.bytes_done > 0))
        assert caught.value.code == ErrorCode.CANCELLED and count("queued") == 0
        assert_same(table.read(), state)


@isolated
def test_wrong_placement_is_refused():
    os.environ["STAND_IN_SM"] = "120,120"
    array = weight(32, 64)
    with Driver() as driver:
        resident = driver.upload(array)
        for tensor, options, code, gpu in [
            (OnGpu(array, array.ctypes.data, 0), {}, ErrorCode.INVALID_ARGUMENT, "0"),
            (resident._replace(device=1), {}, ErrorCode.INVALID_ARGUMENT, "1"),
            (resident._replace(device=5), {}, ErrorCode.CUDA, "5"),
            (resident, {"backend": "cpu"}, ErrorCode.UNSUPPORTED, "0"),
            (resident, {"device": "cuda:1"}, ErrorCode.UNSUPPORTED, "1"),
        ]:
            with pytest.raises(LoadquantError, match=gpu) as caught:
                converted({"a.weight": tensor}, format="fp8", **options)
            assert (caught.value.code, caught.value.tensor) == (code, "a.weight"), caught.value
        converted({"a.weight": resident}, format="fp8")


@pytest.mark.parametrize("format", ["q8_0", "q4_k"])
@isolated
def test_ggmls_own_types_go_by_way_of_the_host(format):
    state = layers({"a": weight(40, 256), "b": weight(8, 512)})
    with Driver() as driver, Table(driver.upload_all(state)) as table:
        report = table.quantize(format=format, backend="cuda")
        assert_same(table.read(), on_cpu(state, format=format))
        assert report.work["cpu_layers"] == 2 and "cpu-only" in report["note_codes"]
        table.quantize(format="fp8", requantize=True)
        table.quantize(format="f32")
        with Table(state) as on_host:
            for options in [{"format": format}, {"format": "fp8", "requantize": True}, {"format": "f32"}]:
                on_host.quantize(backend="cpu", **options)
            assert_same(table.read(), on_host.read())
