"""What `auto` and the switch decide from a machine's timings. All the timings here are made up."""

import re

import made_up_timings as made_up
import pytest
import torch
from library_reports import assert_shows
from mock_host import FIRST, SECOND, machine_with, noise, quantized, stored_formats, weights
from refusals import refused
from tensors import assert_same_state

import loadquant

SIZE = sum(tensor.nbytes for tensor in weights().values())


@pytest.mark.parametrize(
    ("timings", "format"),
    [
        (made_up.AMPERE, "int8-convrot"),
        (made_up.timings({"fp8": 2.4, "mxfp8": 1.2}), "mxfp8"),
        (made_up.BLACKWELL, "mxfp8"),
        (made_up.CLOSE_BLACKWELL, "int8-convrot"),
        (made_up.RDNA_3, "int8-convrot"),
        (made_up.BLACKWELL | made_up.timings({"int8-convrot": 2}, failures=["mxfp8", "fp8"]), "int8-convrot"),
    ],
)
def test_auto_follows_the_timings(load, conversions, timings, format):
    part, report = load(machine=machine_with(timings))
    assert_same_state(part.tensors, quantized(weights(), format))
    assert conversions[0].speed == "faster"
    assert_shows(report, conversions[0])


@pytest.mark.parametrize("timings", [made_up.NOTHING_FASTER, made_up.APPLE])
def test_with_no_faster_format_a_model_that_fits_stays(load, conversions, timings):
    part, report = load(machine=machine_with(timings, weight_memory=SIZE))
    assert_same_state(part.tensors, weights())
    assert "no-format" in conversions[0].note_codes
    assert_shows(report, conversions[0])


@pytest.mark.parametrize(("weight_memory", "layers"), [(SIZE - 1, 1), (SIZE * 6 // 10, 2), (1000, 2)])
def test_with_no_faster_format_a_model_is_converted_as_far_as_it_must_and_to_8_bits(load, weight_memory, layers):
    part, report = load(machine=machine_with(made_up.APPLE, weight_memory=weight_memory))
    assert stored_formats(part.tensors) == {"int8-convrot": layers}
    assert report.notes == ["quantized-to-fit"]


def test_what_fits_is_judged_by_the_dtype_that_comfyui_loads(load):
    in_f32 = {key: tensor.float() for key, tensor in weights().items()}
    part, _ = load(dict(in_f32), machine=machine_with(made_up.NOTHING_FASTER, weight_memory=SIZE))
    assert_same_state(part.tensors, in_f32)


@pytest.mark.parametrize("budget", ["gpu", " GPU "])
def test_budget_gpu_is_what_comfyui_has_memory_for(load, conversions, budget):
    part, _ = load(machine=machine_with(made_up.RDNA_3, weight_memory=SIZE - 1), budget=budget)
    assert stored_formats(part.tensors) == {"int8-convrot": 1}
    assert "within-budget" in conversions[0].note_codes


@pytest.mark.parametrize(("failures", "format"), [([], "int8-convrot"), (["int8", "int8-convrot"], "mxfp8")])
def test_a_text_encoder_takes_no_format_that_fails(load, failures, format):
    machine = machine_with(made_up.timings({}, failures))
    part, _ = load(machine=machine, part={"is_text_encoder": True}, recipe="all-linear", budget=f"{SIZE * 6 // 10}B")
    assert stored_formats(part.tensors) == {format: 2}


def test_a_format_that_fails_is_refused_or_left_to_the_stock_loader(load):
    machine, failure = machine_with(made_up.APPLE), made_up.APPLE["fp8"]["failure"]
    with refused(loadquant.ErrorCode.UNSUPPORTED, "model.safetensors", "fp8", failure):
        load(machine=machine, format="fp8")
    part, report = load(machine=machine, format="fp8", from_switch=True)
    assert_same_state(part.tensors, weights())
    assert report.warnings == ["format-fails"] and failure in report


def test_the_report_has_the_timings_fastest_first_and_the_failures():
    machine = machine_with(made_up.RDNA_3)
    lines = machine.describe().details
    first, failures = " ".join(lines[:-2]), lines[-2:]
    assert machine.name in first and "BF16" in first and "mxfp8" not in first
    assert re.search(r"int8\D+1\.4x\D+3\.0%\D+int8-convrot\D+1\.3x\D+1\.1%", first)
    for format, line in zip(["mxfp8", "nvfp4"], failures, strict=True):
        assert format in line and made_up.RDNA_3[format]["failure"] in line


@pytest.mark.parametrize("settings", [{"format": "nvfp4"}, {"budget": "1kB"}, {"format": "nvfp4", "from_switch": True}])
def test_the_report_names_requantize_where_the_file_is_quantized_already(load, settings):
    _, report = load(quantized(weights(), "fp8"), **settings)
    assert report.outcomes == ["already-quantized"] and not report.cards[0]["is_minor"]
    assert re.search("fp8.*requantize", report.cards[0]["explanation"])


@pytest.mark.parametrize(
    ("stored", "timings", "settings", "result"),
    [
        ("fp8", made_up.AMPERE, {}, "int8-convrot"),
        ("fp8", made_up.AMPERE, {"format": "w4a8"}, "w4a8"),
        ("int8-convrot", made_up.ADA_WITH_CUDA_12, {"format": "fp8"}, "fp8"),
        ("fp8", made_up.AMPERE, {"format": "mxfp8"}, None),
        ("fp8", made_up.BLACKWELL, {}, None),
        ("fp8", made_up.BLACKWELL, {"format": "nvfp4"}, None),
        ("fp8", made_up.NOTHING_FASTER, {}, None),
        ("nvfp4", made_up.AMPERE, {}, None),
        ("fp8", made_up.AMPERE, {"part": {"is_text_encoder": True}}, None),
    ],
)
def test_the_switch_requantizes_only_an_8_bit_file_that_is_slow(load, stored, timings, settings, result):
    # A layer that the publisher has left in 16 bits.
    source = quantized(weights(), stored) | {"blocks.2.fc.weight": noise(256, 256).bfloat16()}
    part, report = load(dict(source), machine=machine_with(timings), from_switch=True, **settings)
    assert part.is_converted == (result is not None)
    if result is None:
        assert_same_state(part.tensors, source)
    else:
        assert stored_formats(part.tensors) == {result: 3} and "slow-source-format" in report.notes


def test_the_switch_counts_fp8_without_scales_as_slow(load):
    """ComfyUI widens it for each product, even on a card that multiplies FP8."""
    source = weights() | {key: weights()[key].to(torch.float8_e4m3fn) for key in (FIRST, SECOND)}
    part, _ = load(source, from_switch=True)
    assert stored_formats(part.tensors) == {"mxfp8": 2}


def test_the_switch_leaves_a_text_encoder_that_fits_where_nothing_is_faster(load):
    inputs = {
        "part": {"is_text_encoder": True},
        "recipe": '{"version": 1, "kind": "text-encoder", "layers": [{"match": "*fc"}]}',
    }
    assert load(machine=machine_with(made_up.NOTHING_FASTER), **inputs)[0].is_converted
    assert load(machine=machine_with(made_up.AMPERE), from_switch=True, **inputs)[0].is_converted
    assert not load(machine=machine_with(made_up.NOTHING_FASTER), from_switch=True, **inputs)[0].is_converted
    assert load(machine=machine_with(made_up.NOTHING_FASTER, weight_memory=1000), from_switch=True, **inputs)[
        0
    ].is_converted


def test_the_switch_converts_a_file_that_is_mostly_in_16_bits(load):
    source = quantized(weights(), "fp8") | {f"blocks.{n}.fc.weight": noise(256, 256).bfloat16() for n in (2, 3, 4)}
    part, _ = load(source, from_switch=True)
    assert stored_formats(part.tensors) == {"fp8": 2, "mxfp8": 3}


def test_the_switch_does_not_call_a_file_fast_that_asks_for_full_precision(load):
    marker = torch.tensor(list(b'{"format": "float8_e4m3fn", "full_precision_matrix_mult": true}'), dtype=torch.uint8)
    source = {key: marker if key.endswith("comfy_quant") else t for key, t in quantized(weights(), "fp8").items()}
    sources = quantized(weights(), "fp8"), source
    fast, slow = (load(it, from_switch=True)[1].cards[0]["explanation"] for it in sources)
    assert fast != slow


@pytest.mark.parametrize(
    ("timings", "format", "is_converted"),
    [(made_up.NOTHING_FASTER, "auto", False), (made_up.NOTHING_FASTER, "nvfp4", True), (made_up.AMPERE, "auto", True)],
)
def test_the_switch_replaces_an_fp8_weight_dtype_only_by_something_faster_or_smaller(
    load, timings, format, is_converted
):
    part, _ = load(
        machine=machine_with(timings, weight_memory=SIZE - 1), format=format, from_switch=True, weight_dtype="fp8_e5m2"
    )
    assert part.is_converted == is_converted


def test_the_switch_says_what_a_budget_means_for_a_quantized_file(load):
    source, inputs = quantized(weights(), "fp8"), {"machine": machine_with(made_up.AMPERE), "from_switch": True}
    _, report = load(dict(source), budget="1GB", **inputs)
    assert (report.outcomes, report.warnings) == (["already-quantized"], [])
    _, report = load(dict(source), budget="1B", from_switch=True)
    assert (report.outcomes, report.warnings) == (["already-quantized"], ["over-budget"])
