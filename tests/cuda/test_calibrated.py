"""Calibrated rounding gives the bytes of the scalar reference, wherever the tensors are."""

import os
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from isolation import isolated
from rig import BF16, Driver, Table, assert_same, converted, layers, on_cpu, take_log, weight
from safetensors.numpy import save_file
from sweeps import sampled
from test_kernel_bytes import check, extremes, scale_options

from loadquant import ErrorCode, LoadquantError

KERNELS = {"int8": "int8", "int8-convrot": "int8", "mxfp8": "mxfp8", "nvfp4": "nvfp4"}
KERNELS |= dict.fromkeys(["w3a8", "w4a8", "w5a8", "w6a8"], "grouped")
ONE_FOR_EACH_KERNEL = ["int8-convrot", "mxfp8", "nvfp4", "w4a8"]
OTHER_LAYOUTS = [("compressed-tensors", "nvfp4"), ("modelopt", "mxfp8"), ("ggml", "nvfp4")]


@contextmanager
def profile_of(state):
    """Only the first half of a layer's inputs are correlated, so that some blocks compensate and others do not."""
    entries = {}
    for key, array in state.items():
        experts, width = len(array) if array.ndim == 3 else 1, array.shape[-1]
        directions = weight(experts, width, 32, dtype=np.float32, scale=0.1)
        directions[:, width // 2 :] *= 0.1
        entries[f"directions/{key}"] = directions.reshape(-1, 32)
        entries[f"energy/{key}"] = np.exp(weight(experts * width, dtype=np.float32, scale=1))
        entries[f"amax/{key}"], entries[f"tokens/{key}"] = np.ones(1, np.float32), np.full(experts, 4096)
    with TemporaryDirectory() as folder:
        save_file(entries, path := os.path.join(folder, "profile.safetensors"), {"loadquant.profile": "1"})
        yield path


def kernels_used():
    return {work.what for work in take_log() if work.what.startswith("calibrated")}


@pytest.mark.parametrize("format", sampled(KERNELS, ONE_FOR_EACH_KERNEL))
@isolated
def test_each_kernel(format):
    # A thread block has 32 rows.
    state = layers({"a": weight(35, 512), "b": weight(3, 64, dtype=np.float32), "strided": weight(192, 2).T})
    with profile_of(state) as profile:
        for scales in scale_options(format):
            options = {"format": format, "scales": scales}
            check(state, at_least=3, profile=profile, **options)
            plain, calibrated = on_cpu(state, **options), on_cpu(state, profile=profile, **options)
            assert plain["a.weight"].tobytes() != calibrated["a.weight"].tobytes()
    assert kernels_used() == {f"calibrated_{KERNELS[format]}"}


@isolated
def test_the_profile_has_both_kinds_of_block():
    state = layers({"a": weight(1, 512)})
    # The bytes of the header, and of the records of a block that does not compensate and of one that does.
    header, short, long = 160, 2192, 5264
    mixtures = {header + count * short + (32 - count) * long for count in range(4, 29)}
    with profile_of(state) as profile:
        for format in ["nvfp4", "int8-convrot"]:
            with Table(state) as table:
                table.try_kernels(state, format=format, profile=profile, backend="cuda")
                table.quantize(format=format, profile=profile, backend="cuda")
            assert mixtures & {work.size for work in take_log() if work.what == "upload"}


@pytest.mark.parametrize(
    ("dialect", "format"),
    sampled([*(("comfy", format) for format in KERNELS), *OTHER_LAYOUTS], [("ggml", "nvfp4")]),
)
@isolated
def test_every_layout_and_edge_case_value(dialect, format):
    weights = {f"r{rows}c{width}": weight(rows, width) for rows, width in [(1, 16), (17, 48), (130, 64), (2, 2304)]}
    weights["half"] = weight(5, 320, dtype=np.float16)
    # A weight of 1e15 is an error, and a rotation multiplies by up to 16.
    weights |= {name: matrix[:8] for name, matrix in extremes(BF16).items() if name.startswith("wide")}
    weights["wide_huge"] = weight(8, 256, scale=1e12)
    with profile_of(layers(weights)) as profile:
        for scales in scale_options(format):
            check(layers(weights), at_least=9, dialect=dialect, format=format, scales=scales, profile=profile)


@isolated
def test_smoothed_layers_experts_and_quantized_sources():
    state = layers({"a": weight(9, 256), "b": weight(5, 64, dtype=np.float32)})
    with profile_of(state) as profile:
        smoothed = on_cpu(state, format="nvfp4", profile=profile, smooth=True)
        assert smoothed["a.pre_quant_scale"].min() < 1
        check(state, at_least=2, format="nvfp4", profile=profile, smooth=True)
        check(smoothed, at_least=2, format="int8-convrot", profile=profile, requantize=True)
    assert kernels_used() == {"calibrated_nvfp4", "calibrated_int8"}
    # More experts than are packed at once.
    stack = layers({"a.stack": weight(18, 32, 64)})
    with profile_of(stack) as profile:
        modules = {"a.stack.weight": {"kind": "experts"}}
        check(stack, format="int8-convrot", profile=profile, engine="pytorch", modules=modules)
    assert [work.what for work in take_log()].count("calibrated_int8") == 2 * (1 + 18)


@isolated
def test_the_cpu_encodes_and_decodes_svdquant_for_tensors_on_the_gpu():
    state = layers({"a": weight(130, 256)})
    with profile_of(state) as profile:
        expected = on_cpu(state, format="svdquant", profile=profile)
        assert "a.weight_proj_up" in expected
        with Driver() as driver:
            assert_same(converted(driver.upload_all(state), format="svdquant", profile=profile)[0], expected)
            assert_same(converted(driver.upload_all(expected), format="bf16")[0], on_cpu(expected, format="bf16"))
    assert kernels_used() == set()


@isolated
def test_amax_from_other_ranks():
    def raise_the_first(_user, _name, _scope, amax, _count):
        amax[0] *= 3
        return 0

    state = layers({"a": weight(5, 64)})
    with profile_of(state) as profile:
        for format in ["int8", "nvfp4"]:
            check(state, format=format, profile=profile, reduce_amax=raise_the_first)


@pytest.mark.sweep
@isolated
def test_several_bands():
    del os.environ["LOADQUANT_SCALAR"]
    state = layers({"a": weight(3100, 4096)})
    with profile_of(state) as profile:
        options = {"format": "nvfp4", "scales": "absmax", "profile": profile}
        assert_same(converted(state, backend="cuda", **options)[0], on_cpu(state, **options))
    assert [work.what for work in take_log()].count("calibrated_nvfp4") == 1 + 2


@pytest.mark.parametrize("format", sampled(ONE_FOR_EACH_KERNEL, ["w4a8"]))
@isolated
def test_a_weight_that_is_too_large_is_an_error(format):
    for value in [np.nan, np.inf, 1e17]:
        state = layers({"bad": weight(2, 64)})
        state["bad.weight"][1, 40] = value
        with profile_of(state) as profile, pytest.raises(LoadquantError) as caught:
            converted(state, format=format, profile=profile, backend="cuda", allow_inaccurate=True)
        assert (caught.value.code, caught.value.tensor) == (ErrorCode.NON_FINITE, "bad.weight")


@pytest.mark.parametrize(("kernel", "format"), [("calibrated_nvfp4", "nvfp4"), ("any_widen", "mxfp8")])
@isolated
def test_a_wrong_kernel_is_an_error_for_cuda_and_auto_takes_the_cpu(kernel, format):
    state = layers({"a": weight(4, 64)})
    os.environ["STAND_IN_WRONG"] = kernel
    with profile_of(state) as profile, Driver() as driver, Table(driver.upload_all(state)) as table:
        with pytest.raises(LoadquantError, match=f"calibrated_{format}") as caught:
            table.quantize(format=format, profile=profile, backend="cuda")
        assert caught.value.code == ErrorCode.CUDA
        assert table.quantize(format=format, profile=profile).work["cpu_layers"] == 1
        assert_same(table.read(), on_cpu(state, format=format, profile=profile))


@isolated
def test_the_cpu_rounds_the_other_formats_and_partial_blocks():
    for format, width in [("fp8", 64), ("int4-convrot", 64), ("int8", 24)]:
        calibrated = layers({"a": weight(9, width), "strided": weight(width, 4).T})
        state = calibrated | layers({"lacking": weight(4, width)})
        with profile_of(calibrated) as profile, Driver() as driver:
            expected = on_cpu(state, format=format, profile=profile)
            for tensors, device in [(driver.upload_all(state), None), (state, None), (state, "cuda:0")]:
                result, _, report = converted(tensors, format=format, profile=profile, backend="cuda", device=device)
                assert_same(result, expected, format)
                assert (report.work["cpu_layers"], report.work["gpu_layers"]) == (2, 1)


@isolated
def test_the_cpu_rounds_a_layer_if_the_gpu_has_no_room_for_scratch_memory():
    small, state = layers({"a": weight(2, 64)}), layers({"a": weight(2048, 64)})
    with profile_of(state) as profile, Driver() as driver, Table(driver.upload_all(state)) as table:
        options = {"format": "mxfp8", "profile": profile}
        table.try_kernels(small, backend="cuda", **options)
        os.environ["STAND_IN_MEMORY"] = str(2 * state["a.weight"].nbytes)
        work = table.quantize(**options).work
        assert work["cpu_layers"] == 1 and work["gpu_failure"] and set(table.devices().values()) == {0}
        assert_same(table.read(), on_cpu(state, **options))


@isolated
def test_auto_uses_a_gpu_only_for_many_rows_and_few_threads():
    for shape, threads, on_gpu in [((512, 512), 1, 1), ((512, 512), 16, 0), ((32, 8192), 1, 0)]:
        state = layers({"a": weight(*shape)})
        with profile_of(state) as profile, Table(state) as table:
            table.try_kernels(layers({"a": weight(2, 64)}), format="int8", backend="cuda")
            assert table.quantize(format="mxfp8", profile=profile, threads=threads).work["gpu_layers"] == on_gpu
