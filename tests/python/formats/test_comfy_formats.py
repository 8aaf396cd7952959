"""Every format of ComfyUI's two dialects, judged by comfy-kitchen."""

import math

import kitchen
import pytest
import torch
from refusals import refused
from tensors import (
    ANY_MATRIX,
    SOURCE_DTYPES,
    assert_same_bytes,
    assert_same_state,
    assert_untouched,
    decisions,
    layout,
    quantized,
    random_weight,
)
from two_paths import convert_both_ways

import loadquant
from loadquant import ErrorCode

ROTATED_FORMATS = ["int8-convrot", "int4-convrot"]
EXPERTS_RECIPE = {"version": 1, "layers": [{"match": "*", "take": "experts"}]}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("format", "scales", "expected"),
    [
        ("fp8", "auto", 0.0265),
        ("fp8-e5m2", "auto", 0.053),  # one bit of mantissa less
        ("mxfp8", "auto", 0.0266),
        ("nvfp4", "absmax", 0.0947),
        ("nvfp4", "auto", 0.0813),
        ("int8", "auto", 0.0086),
        ("int8-convrot", "auto", 0.0077),
        ("int4-convrot", "absmax", 0.140),
        ("int4-convrot", "auto", 0.113),
    ],
)
def test_error_on_real_weights(real_weights, format, scales, expected):
    sources = {name: weight for name, weight in real_weights.items() if name.startswith("model.layers.")}
    state = dict(sources)
    assert loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format=format, scales=scales).converted == 7
    decoded = {name: kitchen.decode(state, name.removesuffix(".weight")) for name in sources}
    error = math.hypot(*((decoded[name] - weight).norm() for name, weight in sources.items()))
    size = math.hypot(*(weight.float().norm() for weight in sources.values()))
    assert error / size == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("format", kitchen.EXACT_FORMATS)
@pytest.mark.parametrize("dtype", SOURCE_DTYPES, ids=str)
def test_exact_bytes(weights, format, dtype):
    odd_widths = [] if format in ("mxfp8", "nvfp4") else [random_weight(17, 60), random_weight(1, 8)]
    for source in (weight.to(dtype) for weight in [*weights.values(), *odd_widths]):
        kitchen.assert_layer_matches(quantized(source, format, scales="absmax"), "layer", source, format)


def integer_codes(stored, format):
    return stored.int() if format == "int8-convrot" else torch.stack([stored << 4 >> 4, stored >> 4], -1).int()


@pytest.mark.parametrize("format", ROTATED_FORMATS)
def test_rotated_codes_rarely_differ_and_only_by_one(weights, format):
    group_of_16 = [random_weight(300, 48 * 7, dtype=torch.float32)] if format == "int8-convrot" else []
    for source in [*weights.values(), *group_of_16]:
        state, expected = quantized(source, format, scales="absmax"), kitchen.encode("layer", source, format)
        assert layout(state) == layout(expected)
        assert kitchen.marker(state, "layer") == kitchen.marker(expected, "layer")
        torch.testing.assert_close(state["layer.weight_scale"], expected["layer.weight_scale"], rtol=1e-5, atol=0)
        difference = integer_codes(state["layer.weight"], format) - integer_codes(expected["layer.weight"], format)
        assert difference.abs().max() <= 1
        assert difference.count_nonzero() <= source.numel() * 1e-4


@pytest.mark.parametrize("format", kitchen.FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_dequantize(format, dtype):
    source = kitchen.encode("layer", random_weight(33, 320), format)
    state = dict(source)
    assert loadquant.dequantize_state_dict(state, dtype=dtype).converted == 1
    assert_same_state(convert_both_ways(source, recipe=ANY_MATRIX, format=str(dtype).removeprefix("torch."))[0], state)
    assert list(state) == ["layer.weight"]
    expected = kitchen.decode(source, "layer").to(dtype)
    if format in ROTATED_FORMATS:
        torch.testing.assert_close(state["layer.weight"], expected, rtol=torch.finfo(dtype).eps, atol=1e-7)
    else:
        assert_same_bytes(state["layer.weight"], expected)


def test_dequantize_leaves_floats_and_integers():
    state = {"a.weight": random_weight(8, 8, dtype=torch.float32), "ids": torch.ones(4, 4, dtype=torch.int8)}
    before = dict(state)
    assert loadquant.dequantize_state_dict(state).converted == 0
    assert_untouched(state, before)


def test_dequantize_beyond_f16_is_an_error():
    state = kitchen.encode("layer", random_weight(8, 8, scale=1e6), "fp8")
    before = dict(state)
    with refused(ErrorCode.NON_FINITE, tensor="layer.weight"):
        loadquant.dequantize_state_dict(state, dtype="f16")
    assert_untouched(state, before)


def expert_stack():
    """Experts of unlike sizes, so that a shared scale would show; 17 rows need padding."""
    return torch.stack([random_weight(17, 64, scale=10.0**-expert, seed=expert) for expert in range(3)])


@pytest.mark.parametrize("format", kitchen.EXACT_FORMATS)
def test_stacked_experts_match_the_experts_encoded_separately(format):
    stack = expert_stack()
    state, _ = convert_both_ways({"stack.weight": stack}, recipe=EXPERTS_RECIPE, format=format, scales="absmax")
    experts = [kitchen.encode_parts(expert, format) for expert in stack]
    assert kitchen.marker(state, "stack").items() >= (experts[0][0] | {"num_experts": 3}).items()
    stacked = {f"stack.{part}": torch.stack([parts[part] for _, parts in experts]) for part in experts[0][1]}
    assert_same_state(state, stacked | {"stack.comfy_quant": state["stack.comfy_quant"]})

    decoded = kitchen.decode(state, "stack")
    assert_same_state(convert_both_ways(state, format="bf16")[0], {"stack.weight": decoded.bfloat16()})
    other = "fp8" if format == "nvfp4" else "nvfp4"
    again, _ = convert_both_ways(state, recipe=EXPERTS_RECIPE, format=other, requantize=True)
    assert_same_state(again, convert_both_ways({"stack.weight": decoded}, recipe=EXPERTS_RECIPE, format=other)[0])


def test_expert_stack_with_one_scale_for_all_experts_is_read():
    source = kitchen.encode("stack", expert_stack(), "fp8")
    expected = (source["stack.weight"].float() * source["stack.weight_scale"]).bfloat16()
    assert_same_state(convert_both_ways(source, format="bf16")[0], {"stack.weight": expected})


@pytest.mark.parametrize("format", ROTATED_FORMATS)
def test_expert_stack_is_never_rotated(format):
    state = {"stack.weight": expert_stack()}
    before = dict(state)
    report = loadquant.quantize_state_dict(state, recipe=EXPERTS_RECIPE, format=format)
    assert decisions(report)["stack.weight"]["code"] == "unsupported-shape"
    assert_untouched(state, before)
    quantized(state["stack.weight"][0], format)  # One expert alone has a shape that the format supports.


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_legacy_dialect(prefix):
    weight = random_weight(33, 60)
    source = {f"{prefix}layer.weight": weight}
    state, _ = convert_both_ways(source, recipe=ANY_MATRIX, format="fp8", dialect="comfy-legacy")
    parts = kitchen.encode_parts(weight, "fp8")[1]
    expected = {"layer.weight": parts["weight"], "layer.scale_weight": parts["weight_scale"]}
    expected["scaled_fp8"] = torch.ones(1)
    assert_same_state(state, {prefix + name: tensor for name, tensor in expected.items()})
    decoded = (parts["weight"].float() * parts["weight_scale"]).bfloat16()
    assert_same_state(convert_both_ways(state, format="bf16")[0], {f"{prefix}layer.weight": decoded})


@pytest.mark.parametrize("format", [format for format in kitchen.ALL_FORMATS if format != "fp8"])
def test_legacy_dialect_has_e4m3_only(format):
    with refused(ErrorCode.UNSUPPORTED, format, "comfy-legacy"):
        quantized(random_weight(32, 64), format, dialect="comfy-legacy")


def test_marked_fp8_moves_to_the_legacy_dialect():
    source = kitchen.encode("a", random_weight(32, 64), "fp8") | {"b.weight": random_weight(32, 64)}
    state, _ = convert_both_ways(source, recipe=ANY_MATRIX, format="fp8", dialect="comfy-legacy", requantize=True)
    assert sorted(state) == ["a.scale_weight", "a.weight", "b.scale_weight", "b.weight", "scaled_fp8"]


def test_full_precision_crosses_between_the_dialects():
    marked = kitchen.encode("layer", random_weight(32, 64), "fp8")
    fields = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    marked["layer.comfy_quant"] = kitchen.marker_tensor(fields)
    options = {"recipe": ANY_MATRIX, "format": "fp8", "requantize": True}
    legacy, _ = convert_both_ways(marked, dialect="comfy-legacy", **options)
    assert legacy["scaled_fp8"].numel() == 2
    back, _ = convert_both_ways(legacy, **options)
    assert sorted(back) == sorted(marked)
    assert kitchen.marker(back, "layer") == fields
