"""The error that a report measures, and the inaccurate layers that allow_inaccurate lets through."""

import re
from itertools import product
from statistics import median

import kitchen
import pytest
import torch
from safetensors.torch import load_file
from sweeps import sampled
from tensors import ANY_MATRIX, message_for, quantized, random_weight, relative_error
from two_paths import save

import loadquant
from loadquant import ErrorCode

ALL = {"recipe": ANY_MATRIX, "allow_inaccurate": True}


def with_outlier(value=1e5, place=(3, 200), rows=256):
    weight = random_weight(rows, 256)
    weight[place] = value
    return weight


def assert_sample_is_near_the_whole_error(weights, format, tolerance):
    state = dict(weights)
    report = loadquant.quantize_state_dict(state, format=format, **ALL)
    errors = {
        name: relative_error(kitchen.decode(state, name.removesuffix(".weight")), weight)
        for name, weight in weights.items()
    }
    assert report.error["typical"] == pytest.approx(median(errors.values()), rel=tolerance)
    assert report.error["typical"] <= report.error["worst"] < (1 + 3 * tolerance) * max(errors.values())
    assert report.error["worst_layer"] in errors


@pytest.mark.parametrize("format", kitchen.ALL_FORMATS)
def test_the_sample_is_near_the_whole_error(format):
    weights = {f"layer{seed}.weight": random_weight(64, 256, seed=seed) for seed in range(3)}
    assert_sample_is_near_the_whole_error(weights, format, 0.15)


@pytest.mark.integration
@pytest.mark.parametrize("format", sampled(kitchen.ALL_FORMATS, ["int8"]))
def test_the_sample_is_near_the_whole_error_on_real_weights(format, real_weights):
    assert_sample_is_near_the_whole_error(real_weights, format, 0.3)


def test_a_plan_and_a_decoding_have_no_error():
    assert loadquant.plan({"layer.weight": random_weight(64, 64)}, format="fp8", **ALL).error is None
    assert loadquant.dequantize_state_dict(quantized(random_weight(64, 64), "fp8")).error is None


def test_the_printed_report_has_the_summary_and_the_warnings_before_the_layers():
    state = {"blocks.0.fc.weight": with_outlier(), "blocks.1.fc.weight": random_weight(256, 256)}
    report = loadquant.quantize_state_dict(state, format="nvfp4", target="sm_120", **ALL)
    assert report.warning_codes == ["outlier", "unknown-model"]
    in_order = ["sm_120", f"{report.error['typical']:.1%}", *report.warnings, report.recipe, "blocks.{0-1}.fc.weight"]
    assert re.search(".*".join(map(re.escape, in_order)), report.details(), re.DOTALL), report.details()


@pytest.mark.parametrize("place", [(0, 0), (3, 200), (255, 255)])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_an_outlier_is_a_warning_and_a_fault(format, place, tmp_path):
    state = {"good.weight": random_weight(256, 256), "bad.weight": with_outlier(place=place)}
    source, output = save(state, tmp_path / "in.safetensors"), tmp_path / "out.safetensors"
    in_memory = loadquant.quantize_state_dict(state, format=format, **ALL)
    for report in [in_memory, loadquant.convert(source, output, format=format, **ALL)]:
        assert "bad.weight" in message_for(report, "outlier") and report.error["worst_layer"] == "bad.weight"
    for against in [None, source]:
        found = loadquant.inspect(output, against)
        assert [(fault["name"], fault["code"]) for fault in found.faults] == [("bad.weight", "outlier")]
    assert found.errors[0]["error"] > 0.3


@pytest.mark.parametrize("row", [0, 5, 500])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_whole_row_of_outliers_is_a_warning(format, row):
    state = {"layer.weight": random_weight(1024, 1024)}
    state["layer.weight"][row] *= 1e6
    assert "outlier" in loadquant.quantize_state_dict(state, format=format, **ALL).warning_codes


@pytest.mark.parametrize("format", ["mxfp8", "int8", "int8-convrot"])
def test_an_outlier_in_one_row_does_not_make_a_layer_inaccurate(format):
    state = {"layer.weight": with_outlier(place=(0, 0))}
    assert "outlier" not in loadquant.quantize_state_dict(state, format=format, **ALL).warning_codes


@pytest.mark.integration
@pytest.mark.parametrize(
    ("folder", "format"),
    sampled(
        product(["smollm_folder", "flan_t5_folder"], ["fp8", "nvfp4", "int8", "int4-convrot", "q8_0", "q4_k"]),
        [("smollm_folder", "fp8"), ("flan_t5_folder", "nvfp4")],
    ),
)
def test_no_real_layer_is_called_inaccurate(folder, format, request):
    state = load_file(request.getfixturevalue(folder) / "model.safetensors")
    report = loadquant.quantize_state_dict(state, recipe="all-linear", format=format, scales="absmax")
    assert report.converted > 200
    assert "inaccurate" not in report.warning_codes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("top", [1e38, 3.2e38, 3.38e38])
@pytest.mark.parametrize("format", kitchen.ALL_FORMATS)
def test_the_largest_values_decode_finite_or_are_an_error(format, top, dtype):
    weight = with_outlier(top, rows=8).to(dtype)
    state = {"layer.weight": weight}
    try:
        loadquant.quantize_state_dict(state, format=format, **ALL)
    except loadquant.LoadquantError as refusal:
        assert (refusal.code, refusal.tensor) == (ErrorCode.NON_FINITE, "layer.weight"), str(refusal)
        assert state["layer.weight"] is weight
    else:
        assert kitchen.decode(state, "layer").isfinite().all()
