"""What `auto` and the switch decide from a machine's timings. All the timings here are made up."""

import made_up_timings as made_up
import pytest
import torch
from node_package import node_module
from stand_in_host import FIRST, SECOND, machine_with, noise, quantized, weights
from tensors import assert_same_state

SIZE = sum(tensor.nbytes for tensor in weights().values())


@pytest.mark.parametrize(
    ("timings", "format"),
    [
        (made_up.AMPERE, "int8-convrot"),
        (made_up.ADA_WITH_CUDA_12, "fp8"),
        (made_up.BLACKWELL, "mxfp8"),
        (made_up.CLOSE_BLACKWELL, "int8-convrot"),
        (made_up.RDNA_3, "int8-convrot"),
        (made_up.BLACKWELL | made_up.timings({"int8-convrot": 2}, failures=["mxfp8", "fp8"]), "int8-convrot"),
    ],
)
def test_auto_follows_the_timings(load, timings, format):
    part, report = load(machine=machine_with(timings))
    assert_same_state(part.tensors, quantized(weights(), format))
    assert "Smaller and faster, as measured" in report


@pytest.mark.parametrize("timings", [made_up.NOTHING_FASTER, made_up.APPLE])
def test_with_no_faster_format_a_model_that_fits_stays(load, timings):
    part, report = load(machine=machine_with(timings, room=SIZE))
    assert_same_state(part.tensors, weights())
    assert "none of the recipe's formats is faster on this machine" in report


@pytest.mark.parametrize(("room", "layers"), [(SIZE - 1, 1), (SIZE * 6 // 10, 2), (1000, 2)])
def test_with_no_faster_format_a_model_is_converted_as_far_as_it_must_and_to_8_bits(load, room, layers):
    part, report = load(machine=machine_with(made_up.APPLE, room=room))
    assert sum(key.endswith("comfy_quant") for key in part.tensors) == layers
    assert "to int8-convrot" in report and "converted only because it would not fit" in report


def test_what_fits_is_judged_by_the_dtype_that_comfyui_loads(load):
    in_f32 = {key: tensor.float() for key, tensor in weights().items()}
    part, _ = load(dict(in_f32), machine=machine_with(made_up.NOTHING_FASTER, room=SIZE))
    assert_same_state(part.tensors, in_f32)


@pytest.mark.parametrize("budget", ["gpu", " GPU "])
def test_budget_gpu_is_what_comfyui_has_room_for(load, budget):
    part, report = load(machine=machine_with(made_up.RDNA_3, room=SIZE - 1), budget=budget)
    assert sum(key.endswith("comfy_quant") for key in part.tensors) == 1 and "fits the budget" in report


def test_a_text_encoder_takes_no_format_that_fails(load):
    machine = machine_with(made_up.timings({}, failures=["int8", "int8-convrot"]))
    _, report = load(machine=machine, part={"is_text_encoder": True}, recipe="all-linear", budget="1")
    assert "int8" not in report.partition("\n")[0]


def test_a_format_that_fails_is_obeyed_under_a_warning_but_not_behind_a_stock_loader(load):
    machine = machine_with(made_up.APPLE)
    part, report = load(machine=machine, format="fp8")
    assert part.is_converted and "Warning: fp8 does not work on a made-up card: it raises RuntimeError" in report
    part, report = load(machine=machine, format="fp8", behind_stock=True)
    assert_same_state(part.tensors, weights())
    assert "Left as it is: fp8 does not work" in report


def test_the_report_has_the_timings_and_the_failures():
    first, *failures = machine_with(made_up.RDNA_3).describe()
    assert first.startswith("A layer's speed over BF16 (and its error) on a made-up card: int8 1.35 (0.030), int8-con")
    assert [line.split()[2] for line in failures] == ["mxfp8", "nvfp4"] and "mxfp8" not in first


@pytest.mark.parametrize(
    "settings", [{"format": "nvfp4"}, {"budget": "1000"}, {"format": "nvfp4", "behind_stock": True}]
)
def test_the_first_line_names_requantize_where_the_file_is_quantized_already(load, settings):
    _, report = load(quantized(weights(), "fp8"), **settings)
    first_line = report.partition("\n")[0]
    assert "requantize" in first_line and "fp8" in first_line and "already" in first_line
    other = ["Text encoder: clip_l.safetensors. Left as it is."]
    assert node_module("reporting").whole_report([other, report.splitlines()], [])[0] == first_line


@pytest.mark.parametrize(
    ("stored", "timings", "settings", "result"),
    [
        ("fp8", made_up.AMPERE, {}, "int8-convrot"),
        ("fp8", made_up.AMPERE, {"format": "w4a8"}, "w4a8"),
        ("int8-convrot", made_up.ADA_WITH_CUDA_12, {}, "fp8"),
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
    part, report = load(dict(source), machine=machine_with(timings), behind_stock=True, **settings)
    assert part.is_converted == (result is not None)
    if result is None:
        assert_same_state(part.tensors, source)
    else:
        assert f"3 layers to {result}" in report and f"since {stored} is slow here" in report


def test_the_switch_counts_fp8_without_scales_as_slow(load):
    """ComfyUI widens it for each product, even on a card that multiplies FP8."""
    source = weights() | {key: weights()[key].to(torch.float8_e4m3fn) for key in (FIRST, SECOND)}
    _, report = load(source, behind_stock=True)
    assert "2 layers to mxfp8" in report


def test_the_switch_leaves_a_text_encoder_that_fits_where_nothing_is_faster(load):
    inputs = {
        "part": {"is_text_encoder": True},
        "recipe": '{"version": 1, "kind": "text-encoder", "layers": [{"match": "*fc"}]}',
    }
    assert load(machine=machine_with(made_up.NOTHING_FASTER), **inputs)[0].is_converted
    assert load(machine=machine_with(made_up.AMPERE), behind_stock=True, **inputs)[0].is_converted
    assert not load(machine=machine_with(made_up.NOTHING_FASTER), behind_stock=True, **inputs)[0].is_converted
    assert load(machine=machine_with(made_up.NOTHING_FASTER, room=1000), behind_stock=True, **inputs)[0].is_converted


def test_the_switch_converts_a_file_that_is_mostly_in_16_bits(load):
    source = quantized(weights(), "fp8") | {f"blocks.{n}.fc.weight": noise(256, 256).bfloat16() for n in (2, 3, 4)}
    assert "3 layers to mxfp8" in load(source, behind_stock=True)[1]


def test_the_switch_does_not_call_a_file_fast_that_asks_for_full_precision(load):
    marker = torch.tensor(list(b'{"format": "float8_e4m3fn", "full_precision_matrix_mult": true}'), dtype=torch.uint8)
    source = {key: marker if key.endswith("comfy_quant") else t for key, t in quantized(weights(), "fp8").items()}
    assert "which is fast" not in load(source, behind_stock=True)[1]


@pytest.mark.parametrize(
    ("timings", "format", "is_converted"),
    [(made_up.NOTHING_FASTER, "auto", False), (made_up.NOTHING_FASTER, "nvfp4", True), (made_up.AMPERE, "auto", True)],
)
def test_the_switch_replaces_an_fp8_weight_dtype_only_by_something_faster_or_smaller(
    load, timings, format, is_converted
):
    part, _ = load(
        machine=machine_with(timings, room=SIZE - 1), format=format, behind_stock=True, weight_dtype="fp8_e5m2"
    )
    assert part.is_converted == is_converted


def test_the_switch_says_what_a_budget_means_for_a_quantized_file(load):
    source, inputs = quantized(weights(), "fp8"), {"machine": machine_with(made_up.AMPERE), "behind_stock": True}
    assert "fp8 already, and it fits the budget" in load(dict(source), budget="1GB", **inputs)[1]
    assert "Warning: nothing fits the budget" in load(dict(source), budget="1", behind_stock=True)[1]


def test_a_part_that_is_converted_is_not_put_behind_one_that_is_quantized_already():
    parts = [["Diffusion model: 2 layers to int8."], ["Text encoder: Left as it is: only requantize converts it."]]
    assert node_module("reporting").whole_report(parts, []) == [*parts[0], *parts[1]]
