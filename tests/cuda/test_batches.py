"""Layers that stay on a GPU run in batches, with one wait for each."""

import os

import numpy as np
import pytest
from isolation import isolated
from rig import Driver, Table, assert_same, converted, count, layers, on_cpu, take_log, weight

from loadquant import ErrorCode, LoadquantError

STATE = layers({f"l{index:02}": weight(64, 256, seed=index, scale=index + 1) for index in range(20)})


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "mxfp8", "int8-convrot", "w4a8"])
@isolated
def test_many_layers_take_one_wait_and_no_scale_is_uploaded(format):
    with Driver() as driver, Table(driver.upload_all(STATE)) as table:
        table.try_kernels(table.state, format=format)
        before = count("waits")
        report = table.quantize(format=format)
        assert count("waits") - before == 1
        # A grouped format has one set of tables, and each of its layers a codebook.
        assert len([work for work in take_log() if work.what == "upload"]) == (21 if format == "w4a8" else 0)
        assert_same(table.read(), on_cpu(STATE, format=format))
    assert report.work["gpu_layers"] == 20
    if format in ("fp8", "nvfp4"):
        assert report["error"] == converted(STATE, format=format, backend="cpu")[2]["error"]


@isolated
def test_fused_layers_share_a_scale_that_the_device_works_out():
    names = [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"]
    state = layers({name: weight(32, 64, scale=1 + index) for index, name in enumerate(names)})
    for dialect in ["compressed-tensors", "modelopt"]:
        options = {"recipe": "serving", "dialect": dialect, "format": "nvfp4"}
        with Driver() as driver, Table(driver.upload_all(state)) as table:
            table.try_kernels(table.state, **options)
            before = count("waits")
            table.quantize(**options)
            assert count("waits") - before == 1
            assert_same(table.read(), on_cpu(state, **options))


@isolated
def test_a_bad_layer_in_a_batch_is_named_and_nothing_is_lost():
    state = {name: array.copy() for name, array in STATE.items()}
    state["l07.weight"][3, 5] = np.nan
    for format in ["fp8", "mxfp8"]:
        with Driver() as driver, Table(driver.upload_all(state)) as table:
            with pytest.raises(LoadquantError) as caught:
                table.quantize(format=format)
            assert (caught.value.code, caught.value.tensor) == (ErrorCode.NON_FINITE, "l07.weight")
            assert_same(table.read(), state)


@isolated
def test_an_inaccurate_layer_in_a_batch_stays_in_floats():
    state = {name: array.copy() for name, array in STATE.items()}
    state["l07.weight"][3, 5] = 1e8
    with Driver() as driver, Table(driver.upload_all(state)) as table:
        assert table.quantize(format="fp8").work["gpu_layers"] == 19
        assert_same(table.read(), on_cpu(state, format="fp8", exclude="l07"))


@isolated
def test_a_gpu_too_full_for_a_batch_gets_one_layer_at_a_time():
    with Driver() as driver, Table({}) as holder:
        holder.try_kernels(driver.upload_all(STATE), format="fp8")
        # The table owns these, so each source is freed as its layer is committed.
        with Table(on_cpu(STATE, format="int8")) as table:
            own, table.context = table.context, holder.context
            table.quantize(format="bf16", device="cuda:0")
            expected = on_cpu(table.read(), format="fp8")
            os.environ["STAND_IN_MEMORY"] = str(count("device_bytes") + 40_000)
            table.quantize(format="fp8")
            table.context = own
            assert_same(table.read(), expected)
