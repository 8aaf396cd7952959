"""The error that a report measures, and the layers that an outlier ruins."""

import kitchen
import pytest
import torch
from safetensors.torch import load_file
from tensors import quantized, random_weight, relative_error
from two_paths import save

import loadquant

ALL = {"recipe": "all-linear"}


def with_outlier(value=1e5, place=(3, 200)):
    weight = random_weight(256, 256)
    weight[place] = value
    return weight


@pytest.mark.parametrize("format", kitchen.ALL_FORMATS)
def test_the_sample_is_near_the_whole_error_on_real_weights(format, real_weights):
    state = dict(real_weights)
    report = loadquant.quantize_state_dict(state, format=format, **ALL)
    errors = {
        name: relative_error(kitchen.decode(state, name.removesuffix(".weight")), weight)
        for name, weight in real_weights.items()
    }
    assert report.error["typical"] == pytest.approx(torch.tensor(list(errors.values())).median().item(), rel=0.3)
    assert report.error["typical"] <= report.error["worst"] < 2 * max(errors.values())
    assert report.error["worst_layer"] in errors


def test_a_plan_and_a_decoding_have_no_error():
    assert loadquant.plan({"layer.weight": random_weight(64, 64)}, format="fp8", **ALL).error is None
    assert loadquant.dequantize_state_dict(quantized(random_weight(64, 64), "fp8")).error is None


def test_the_verdict_and_the_warnings_come_before_the_layers():
    state = {"blocks.0.fc.weight": with_outlier(), "blocks.1.fc.weight": random_weight(256, 256)}
    summary, layers = str(loadquant.quantize_state_dict(state, format="nvfp4", target="sm_120", **ALL)).split("\n\n")
    starts = [line.split()[0] for line in summary.splitlines()]
    assert starts == ["Recipe", "Smaller", "Warning:", "Warning:", "Weight"]
    assert "ruined" in summary.splitlines()[2]
    assert "blocks.{0-1}.fc.weight" in layers


@pytest.mark.parametrize("place", [(0, 0), (3, 200), (255, 255)])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_an_outlier_is_a_warning_and_a_fault(format, place, tmp_path):
    state = {"good.weight": random_weight(256, 256), "bad.weight": with_outlier(place=place)}
    source, output = save(state, tmp_path / "in.safetensors"), tmp_path / "out.safetensors"
    in_memory = loadquant.quantize_state_dict(state, format=format, **ALL)
    for report in [in_memory, loadquant.convert(source, output, format=format, **ALL)]:
        assert "an outlier has ruined 'bad.weight'" in report.warnings[0]
        assert (report.error["worst_layer"], sum("ruined" in line for line in report.warnings)) == ("bad.weight", 1)
    for against in [None, source]:
        found = loadquant.inspect(output, against)
        assert [(fault["name"], "outlier" in fault["message"]) for fault in found.faults] == [("bad.weight", True)]
    assert found.errors[0]["error"] > 0.3


@pytest.mark.parametrize("row", [0, 5, 500])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_whole_row_of_outliers_is_a_warning(format, row):
    state = {"layer.weight": random_weight(1024, 1024)}
    state["layer.weight"][row] *= 1e6
    assert "ruined" in loadquant.quantize_state_dict(state, format=format, **ALL).warnings[0]


@pytest.mark.parametrize("format", ["mxfp8", "int8", "int8-convrot"])
def test_an_outlier_that_harms_one_row_ruins_no_layer(format):
    state = {"layer.weight": with_outlier(place=(0, 0))}
    assert not any("ruined" in line for line in loadquant.quantize_state_dict(state, format=format, **ALL).warnings)


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int8", "int4-convrot"])
@pytest.mark.parametrize("folder", ["smollm_folder", "flan_t5_folder"])
def test_no_real_layer_is_called_ruined(folder, format, request):
    state = load_file(request.getfixturevalue(folder) / "model.safetensors")
    report = loadquant.quantize_state_dict(state, format=format, scales="absmax", **ALL)
    assert report.converted > 200
    assert [line for line in report.warnings if "ruined" in line] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("top", [1e38, 3.2e38, 3.38e38])
@pytest.mark.parametrize("format", kitchen.ALL_FORMATS)
def test_the_largest_values_decode_finite_or_are_an_error(format, top, dtype):
    weight = with_outlier(top).to(dtype)
    state = {"layer.weight": weight}
    try:
        loadquant.quantize_state_dict(state, format=format, **ALL)
    except loadquant.LoadquantError as refusal:
        assert "'layer.weight'" in str(refusal)
        assert state["layer.weight"] is weight
    else:
        assert kitchen.decode(state, "layer").isfinite().all()
