"""A kernel whose output differs from the CPU's is detected before it is used on a model."""

import os

import numpy as np
import pytest
from isolation import isolated
from rig import Driver, Table, assert_same, converted, layers, on_cpu, take_log, weight

from loadquant import ErrorCode, LoadquantError

SOURCES = {
    "bf16": lambda: weight(40, 256),
    "f32": lambda: weight(40, 256, dtype=np.float32),
    "strided": lambda: weight(256, 40).T,
}


@pytest.mark.parametrize(
    ("kernel", "source", "format"),
    [
        ("bf16_mxfp8", "bf16", "mxfp8"),
        ("bf16_amax", "bf16", "fp8"),
        ("bf16_nvfp4_search", "bf16", "nvfp4"),
        ("bf16_int8_convrot", "bf16", "int8-convrot"),
        ("any_grouped", "f32", "w4a8"),
        ("any_floats", "quantized", "bf16"),
        ("gather", "strided", "int8"),
    ],
)
@isolated
def test_a_wrong_kernel_is_an_error_for_cuda_and_auto_takes_the_cpu(kernel, source, format):
    state = layers({name: SOURCES.get(source, SOURCES["bf16"])() for name in "ab"})
    state = on_cpu(state, format="int8") if source == "quantized" else state
    os.environ["STAND_IN_WRONG"] = kernel
    with Driver() as driver, Table(driver.upload_all(state)) as table:
        with pytest.raises(LoadquantError, match=rf"\b{kernel}\b") as caught:
            table.quantize(format=format, backend="cuda")
        assert caught.value.code == ErrorCode.CUDA
        report = table.quantize(format=format)
        assert_same(table.read(), on_cpu(state, format=format))
        assert set(table.devices().values()) == {0}
    assert report.work["cpu_layers"] == 2 and kernel in report.work["gpu_failure"] and kernel in str(report)


@isolated
def test_host_tensors_stay_on_the_cpu():
    state, options = layers({"a": weight(32, 64), "b": weight(512, 1024)}), {"format": "nvfp4", "threads": 1}
    os.environ["STAND_IN_WRONG"] = "bf16_nvfp4_search"
    with Table(state) as table:
        table.try_kernels(state, format="fp8", backend="cuda")
        report = table.quantize(**options)
        assert_same(table.read(), on_cpu(state, **options))
    assert report.work["cpu_layers"] == 2 and "bf16_nvfp4_search" in report.work["gpu_failure"]


@isolated
def test_a_kernel_is_tried_once():
    converted(layers({name: weight(32, 64) for name in "abc"}), format="mxfp8", backend="cuda")
    assert [work.what for work in take_log()].count("bf16_mxfp8") == 3 + 1
