"""Whether a result is faster depends on the engine, the format and the shape."""

import kitchen
import pytest
import torch
from other_tools import WEIGHT, scaled
from refusals import assert_mentions
from tensors import chosen, decisions, random_weight
from two_paths import convert_both_ways

import loadquant


def plan(shape, *, bias=False, **options):
    state = {"blocks.0.fc.weight": torch.empty(shape, dtype=torch.bfloat16, device="meta")}
    state |= {"blocks.0.fc.bias": torch.zeros(shape[0])} if bias else {}
    return loadquant.plan(state, recipe="all-linear", **options)


def warning_with(report, code):
    [warning] = [warning for found, warning in zip(report.warning_codes, report.warnings) if found == code]
    return warning


@pytest.mark.parametrize(
    ("format", "shape", "bias", "code"),
    [
        ("int8", (256, 258), False, "kernel-fails"),
        ("int8", (258, 256), False, "kernel-fails"),
        ("int8-convrot", (258, 256), False, "kernel-fails"),
        ("nvfp4", (256, 272), False, "slow-kernel"),
        ("fp8", (264, 256), False, "slow-kernel"),
        ("fp8", (256, 264), False, "slow-kernel"),
        ("mxfp8", (272, 256), True, "slow-kernel"),
        ("nvfp4", (264, 256), True, "slow-kernel"),
    ],
)
def test_a_named_format_names_the_layers_that_its_kernel_cannot_take(format, shape, bias, code):
    report = plan(shape, bias=bias, format=format, target="sm_120")
    assert (report.converted, report.speed) == (1, "only-smaller")
    assert_mentions(warning_with(report, code), "blocks.0.fc.weight")
    assert plan((256, 256), bias=bias, format=format, target="sm_120").speed == "faster"


@pytest.mark.parametrize(("format", "shape"), [("mxfp8", (272, 256)), ("nvfp4", (264, 256))])
def test_padded_rows_need_no_decoding_without_a_bias(format, shape):
    assert plan(shape, format=format, target="sm_120").speed == "faster"


@pytest.mark.parametrize(
    ("target", "shape", "code"),
    [
        ("sm_86", (258, 256), "no-kernel"),
        ("sm_120", (258, 256), "no-kernel"),
        ("sm_86", (256, 258), "unsupported-shape"),
    ],
)
def test_auto_avoids_them(target, shape, code):
    report = plan(shape, bias=True, target=target, loadable=kitchen.FORMATS)
    assert (report.converted, report.layers[0]["code"]) == (0, code)
    assert_mentions(warning_with(report, "unsupported-shape"), "blocks.0.fc.weight", 258)


@pytest.mark.parametrize(
    ("target", "shape", "second"),
    [("sm_86", (256, 2520), "int8"), ("sm_120", (256, 2520), "int8"), ("sm_120", (272, 256), "int8-convrot")],
)
def test_an_unsupported_shape_takes_the_next_format_that_the_engine_loads(target, shape, second):
    for budget in [None, 1.5 * shape[0] * shape[1]]:
        options = {"bias": True, "target": target, "budget": budget and int(budget)}
        [layer] = plan(shape, **options).layers
        assert (layer["format"], layer["code"]) == (second, "lowered-for-budget" if budget else "fallback")
    first = "mxfp8" if target == "sm_120" else "int8-convrot"
    assert plan(shape, bias=True, target=target, loadable=[first]).converted == 0


def test_a_named_format_has_no_second_and_says_what_would_take_the_rest():
    report = plan((256, 3360), format="int4-convrot", loadable=kitchen.FORMATS)
    assert report.converted == 0
    assert_mentions(warning_with(report, "unsupported-shape"), "int8-convrot", "1.7 MB")


@pytest.mark.parametrize(
    ("format", "target", "speed"),
    [
        ("fp8-e5m2", "sm_89", "only-smaller"),
        ("fp8-e5m2", "sm_120", "only-smaller"),
        ("int4-convrot", "sm_86", "faster"),
        ("int4-convrot", "sm_89", "faster"),
        ("int4-convrot", "sm_90", "only-smaller"),
        ("int4-convrot", "sm_120", "only-smaller"),
    ],
)
def test_formats_that_are_not_native(format, target, speed):
    assert plan((256, 256), format=format, target=target).speed == speed


def test_fp8_without_an_input_scale_warns_of_clipping():
    state, options = (
        {"fc.weight": random_weight(256, 256)},
        {"recipe": "all-linear", "format": "fp8", "target": "sm_89"},
    )
    assert_mentions(warning_with(loadquant.plan(state, **options), "activations-clipped"), "fc.weight", 448)
    calibrated = state | {"fc.input_scale": torch.tensor(0.5)}
    assert "activations-clipped" not in loadquant.plan(calibrated, **options).warning_codes


@pytest.mark.parametrize(("format", "keeps_flag"), [("int8-convrot", False), ("mxfp8", False), ("fp8", True)])
def test_the_legacy_flag_for_full_precision_stays_only_with_fp8(format, keeps_flag):
    codes, scale = scaled(WEIGHT, (0, 1))
    source = {"fc.weight": codes, "fc.scale_weight": scale.reshape(()), "scaled_fp8": torch.zeros(2).to(codes.dtype)}
    state, report = convert_both_ways(source, recipe="all-linear", format=format, requantize=True, target="sm_120")
    assert decisions(report)["fc.weight"]["format"] == format
    assert kitchen.marker(state, "fc").get("full_precision_matrix_mult", False) == keeps_flag
    assert report.speed == ("only-smaller" if keeps_flag else "faster")
    assert ("full-precision" in report.note_codes) == keeps_flag


def test_requantize_is_advised_for_just_the_layers_that_it_would_convert():
    state = {f"{name}.weight": random_weight(256, 256) for name in ("blocks.0.fc", "blocks.1.fc", "head")}
    loadquant.quantize_state_dict(state, recipe="all-linear", format="fp8")
    options = {"recipe": {"version": 1, "layers": [{"match": "blocks.*"}]}, "exclude": "blocks.1", "format": "int8"}
    report = loadquant.plan(state, **options)
    advised = {name for name, row in decisions(report).items() if row["code"] == "already-quantized"}
    assert advised == set(chosen(loadquant.plan(state, requantize=True, **options))) == {"blocks.0.fc.weight"}
    assert_mentions(decisions(report)["blocks.0.fc.weight"]["reason"], "requantize")
    assert [kept["layers"] for kept in report.kept_quantized] == [1]
