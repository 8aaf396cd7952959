"""W3A8 to W6A8, judged by comfy-kitchen."""

import kitchen
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from tensors import (
    ANY_MATRIX,
    assert_same_state,
    assert_untouched,
    decisions,
    layout,
    quantized,
    random_weight,
    relative_error,
)
from two_paths import convert_both_ways, save

import loadquant

every_width = pytest.mark.parametrize("format", kitchen.GROUPED)
WEIGHT = random_weight(36, 512)
E4M3_NAN = 0x7F


def decoded(state):
    return convert_both_ways(state, recipe=ANY_MATRIX, format="f16")[0]["layer.weight"]


def assert_we_decode_as_kitchen_does(state):
    torch.testing.assert_close(decoded(state), kitchen.decode(state, "layer").half(), rtol=2**-10, atol=1e-6)


@every_width
def test_weights_cross_both_ways_and_ours_have_less_error(weights, format):
    for name, source in list(weights.items())[::4]:
        ours, theirs = quantized(source, format), kitchen.encode("layer", source, format)
        assert layout(ours) == layout(theirs)
        assert kitchen.marker(ours, "layer") == kitchen.marker(theirs, "layer")
        errors = [relative_error(kitchen.decode(side, "layer"), source) for side in (ours, theirs)]
        assert errors[0] < 0.995 * errors[1], name
        assert_we_decode_as_kitchen_does(theirs)


@every_width
def test_search_beats_absmax_in_the_same_layout(format):
    searched, absmax = (quantized(WEIGHT, format, scales=scales) for scales in ("search", "absmax"))
    errors = [relative_error(kitchen.decode(state, "layer"), WEIGHT) for state in (searched, absmax)]
    assert errors[0] < 0.95 * errors[1] < 1.5 / 2 ** int(format[1])


@every_width
@pytest.mark.parametrize("width", [64, 320, 512])
def test_kitchen_multiplies_it(format, width):
    weight, inputs = random_weight(36, width), random_weight(8, width, dtype=torch.float32, scale=1, seed=1)
    state, _ = convert_both_ways({"layer.weight": weight}, recipe=ANY_MATRIX, format=format)
    params = kitchen.GroupedLayout.Params(
        scale=state["layer.weight_s_rel"],
        s_channel=state["layer.weight_s_channel"],
        codebook=state.get("layer.weight_codebook"),
        orig_dtype=torch.float32,
        orig_shape=tuple(weight.shape),
        convrot_groupsize=kitchen.marker(state, "layer")["convrot_groupsize"],
    )
    product = torch.nn.functional.linear(inputs, QuantizedTensor(state["layer.weight"], "AsymW4A8Int8Layout", params))
    assert relative_error(product, inputs @ weight.float().T) < 1.5 / 2 ** int(format[1])


VARIANTS = [{"group_size": 32}, {"group_size": 512}, {"scale_dtype": torch.float32}, {"convrot_groupsize": 16}]
FOUR_BIT_VARIANTS = [{"codebook": False}, {"group_size": 4}, {"group_size": 8, "convrot_groupsize": 4}]


@pytest.mark.parametrize(
    ("format", "variant"),
    [(format, variant) for format in kitchen.GROUPED for variant in VARIANTS]
    + [("w4a8", variant) for variant in FOUR_BIT_VARIANTS],
    ids=str,
)
def test_every_variant_is_read(format, variant):
    source = kitchen.encode("layer", WEIGHT, format, **variant)
    assert_we_decode_as_kitchen_does(source)
    # Encoding it again could only add error.
    state = dict(source)
    assert loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format=format, requantize=True).converted == 0
    assert_untouched(state, source)


@every_width
def test_any_codes_and_scales_decode_as_in_kitchen(format):
    """Every code under every finite scale of either sign, so that the clamp and the ties are met."""
    state = kitchen.encode("layer", WEIGHT, format)
    noise = torch.Generator().manual_seed(0)
    state["layer.weight"] = torch.randint(-128, 128, state["layer.weight"].shape, generator=noise, dtype=torch.int8)
    scales = torch.randint(0, 256, state["layer.weight_s_rel"].shape, generator=noise, dtype=torch.uint8)
    state["layer.weight_s_rel"] = scales.masked_fill(scales & E4M3_NAN == E4M3_NAN, 0)
    assert_we_decode_as_kitchen_does(state)


@every_width
@pytest.mark.parametrize("other", ["nvfp4", "int8-convrot"])
def test_requantize_in_both_directions(format, other):
    for first, second in [(format, other), (other, format)]:
        source = kitchen.encode("layer", WEIGHT, first)
        state, _ = convert_both_ways(source, recipe=ANY_MATRIX, format=second, requantize=True)
        values = kitchen.decode(source, "layer")
        direct = quantized(values, second)
        assert sorted(state) == sorted(direct)
        errors = [relative_error(kitchen.decode(side, "layer"), values) for side in (state, direct)]
        assert errors[0] == pytest.approx(errors[1], rel=0.02, abs=1e-6)


def changed(format="w4a8", marker=(), **parts):
    state = kitchen.encode("layer", WEIGHT, format)
    state["layer.comfy_quant"] = kitchen.marker_tensor(kitchen.marker(state, "layer") | dict(marker))
    for name, change in parts.items():
        part = state.pop(f"layer.{name}", None)
        state |= {} if change is None else {f"layer.{name}": change(part)}
    return state


def faults_of(state, folder):
    return loadquant.inspect(save(state, folder / "model.safetensors")).faults


def fault_codes(state, folder):
    return [fault["code"] for fault in faults_of(state, folder)]


def all_but_the_last_row_empty(scales):
    return torch.cat([torch.zeros_like(scales[:-1]), scales[-1:]])


def as_bytes(scales):
    return scales.view(torch.uint8)


def with_correction():
    return kitchen.encode("layer", WEIGHT, "w4a8", symmetric=False, codebook=False)


# Each with its fault's code, and the tensor or field that the message must name.
UNREADABLE = {
    "a correction": (with_correction, "engine-cannot-load", "weight_correction"),
    "no codebook": (lambda: changed(weight_codebook=None), "unknown-layout", "weight_codebook"),
    "no codebook, scales as bytes": (
        lambda: changed(weight_codebook=None, weight_s_rel=as_bytes),
        "unknown-layout",
        "weight_codebook",
    ),
    "no codebook, empty rows": (
        lambda: changed(weight_codebook=None, weight_s_rel=all_but_the_last_row_empty),
        "unknown-layout",
        "weight_codebook",
    ),
    "no group scales": (lambda: changed(weight_s_rel=None), "invalid-layer", "weight_s_rel"),
    "no row scales": (lambda: changed(weight_s_channel=None), "invalid-layer", "weight_s_channel"),
    "group scales in BF16": (lambda: changed(weight_s_rel=torch.Tensor.bfloat16), "invalid-layer", "weight_s_rel"),
    "too few group scales": (lambda: changed(weight_s_rel=lambda part: part[1:]), "invalid-layer", "weight_s_rel"),
    "2-D row scales": (
        lambda: changed(weight_s_channel=lambda part: part[:, None]),
        "invalid-layer",
        "weight_s_channel",
    ),
    "short codebook": (lambda: changed(weight_codebook=lambda part: part[:8]), "invalid-layer", "weight_codebook"),
    "codes in BF16": (lambda: changed(weight=torch.Tensor.bfloat16), "invalid-layer", "BF16"),
    "wrong group size": (lambda: changed(marker={"group_size": 32}), "invalid-layer", "group_size"),
    "huge group size": (lambda: changed(marker={"group_size": 2**40}), "invalid-layer", str(2**40)),
    "wrong rotation": (lambda: changed(marker={"convrot_groupsize": 128}), "invalid-layer", "convrot_groupsize"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_what_cannot_be_read_is_left_whole_with_its_cause(case, tmp_path):
    make, code, named = UNREADABLE[case]
    source = make()
    for format in ("bf16", "int8"):
        state = dict(source)
        report = loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format=format, requantize=True)
        assert_untouched(state, source)
        assert any(found == code and named in text for found, text in zip(report.warning_codes, report.warnings))
    assert any(fault["code"] == code and named in fault["message"] for fault in faults_of(source, tmp_path))


def test_requantize_mends_a_marker_that_names_another_width():
    source = changed("w6a8", marker={"format": kitchen.GROUPED["w4a8"]})
    state, _ = convert_both_ways(source, recipe=ANY_MATRIX, format="w6a8", requantize=True)
    assert kitchen.marker(state, "layer")["format"] == kitchen.GROUPED["w6a8"]
    assert relative_error(kitchen.decode(state, "layer"), WEIGHT) < 0.03


def test_stacked_experts_are_neither_written_nor_read():
    state = {"stack.weight": WEIGHT.reshape(4, 9, 512)}
    report = loadquant.plan(state, recipe={"version": 1, "layers": [{"match": "*", "take": "experts"}]}, format="w4a8")
    assert decisions(report)["stack.weight"]["code"] == "unsupported-shape"
    source = changed(marker={"num_experts": 4})
    state, report = convert_both_ways(source | kitchen.encode("other", WEIGHT, "fp8"), format="bf16")
    assert_same_state({key: state[key] for key in source}, source)
    assert report.warning_codes == ["foreign-format"]


def with_first(value):
    def change(part):
        part = part.clone()
        (part.view(torch.uint8) if part.element_size() == 1 else part).view(-1)[0] = value
        return part

    return change


@pytest.mark.parametrize(
    ("damage", "codes"),
    [
        ({"weight_s_rel": with_first(E4M3_NAN)}, ["invalid-scale"]),
        ({"weight_s_channel": with_first(torch.inf)}, ["invalid-scale"]),
        ({"weight_codebook": with_first(torch.nan)}, ["invalid-scale"]),
        ({"weight_s_channel": with_first(0)}, ["invalid-scale"]),
        ({"weight_s_rel": torch.zeros_like}, ["invalid-scale"]),
        ({"weight_codebook": torch.zeros_like}, ["invalid-scale"]),
        ({"weight_codebook": with_first(0), "weight_s_rel": with_first(0)}, []),
    ],
)
def test_inspect_finds_damaged_scales(damage, codes, tmp_path):
    assert fault_codes(changed(**damage), tmp_path) == codes


@every_width
def test_a_layer_of_zeros_is_no_fault(format, tmp_path):
    zeros = torch.zeros(4, 64)
    for state in (quantized(zeros, format), kitchen.encode("layer", zeros, format)):
        assert faults_of(state, tmp_path) == []
    assert not kitchen.decode(quantized(-zeros, format), "layer").any()


def test_a_grouped_embedding_is_a_fault(tmp_path):
    assert fault_codes(kitchen.encode("model.embed_tokens", WEIGHT, "w4a8"), tmp_path) == ["engine-cannot-load"]
