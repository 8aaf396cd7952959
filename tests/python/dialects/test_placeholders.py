"""Values that the library cannot be given. It knows that they are there, and they stay as they are."""

import pytest
import torch
from refusals import refused
from tensors import assert_untouched, message_for, random_weight

import loadquant
from loadquant import ErrorCode

OPTIONS = {"recipe": "all-linear", "target": "none"}
WEIGHT = random_weight(256, 256)
CODES = (100 * WEIGHT).to(torch.float8_e4m3fn)


@pytest.mark.parametrize("scale", [0.01, [0.01], torch.tensor(0.01, dtype=torch.complex128)], ids=repr)
@pytest.mark.parametrize("name", ["weight_scale", "scale_weight", "weight_scale_inv"])
@pytest.mark.parametrize("format", ["bf16", "int8"])
def test_codes_are_never_decoded_without_a_scale_that_is_no_tensor(format, name, scale):
    source = {"L.weight": CODES, f"L.{name}": scale}
    state = dict(source)
    report = loadquant.quantize_state_dict(state, **OPTIONS, format=format, requantize=True)
    assert report.warning_codes == ["unknown-layout"]
    assert "L.weight" in report.warnings[0] and name in report.warnings[0]
    assert_untouched(state, source)


def test_other_layers_are_converted_beside_one_that_is_left_whole():
    layer = {"L.weight": CODES, "L.factor": 0.01}
    state = {"A.weight": WEIGHT, "A.bias": None, **layer}
    report = loadquant.quantize_state_dict(state, **OPTIONS, format="int8", requantize=True)
    warning = message_for(report, "unknown-layout")
    assert report.converted == 1 and "L.weight" in warning and "factor" in warning
    assert_untouched({key: value for key, value in state.items() if key.startswith("L.")}, layer)


def test_a_value_is_not_overwritten_by_a_renamed_tensor():
    recipe = loadquant.recipes("all-linear") | {"append_weight": ["bare"]}
    source = {"L.weight": WEIGHT, "bare": torch.ones(1), "bare.weight": 1}
    state = dict(source)
    with refused(ErrorCode.INVALID_TENSOR, tensor="bare.weight"):
        loadquant.quantize_state_dict(state, recipe=recipe, format="int8")
    assert_untouched(state, source)


def test_a_value_is_neither_dropped_nor_renamed_nor_transformed():
    recipe = loadquant.recipes("all-linear") | {"drop": ["dropped*"], "append_weight": ["bare*"]}
    values = {"dropped": 1, "bare": "text", "other.weight": None}
    state, seen = {"L.weight": WEIGHT, "dropped_too": torch.ones(1), "bare_too": torch.ones(1), **values}, []
    loadquant.quantize_state_dict(
        state, recipe=recipe, format="int8", transform=lambda name, weight: seen.append(name) or weight
    )
    assert {key for key in state if not key.startswith("L.")} == {*values, "bare_too.weight"}
    assert all(state[key] is value for key, value in values.items())
    assert seen == ["L.weight"]


def torchao_tensor():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer = torch.nn.Linear(256, 256, dtype=torch.bfloat16)
    quantize_(layer, Int8WeightOnlyConfig())
    return layer.weight


def kitchen_tensor():
    from comfy_kitchen.tensor import QuantizedTensor

    return QuantizedTensor.from_float(WEIGHT, "TensorCoreFP8Layout")


def codes_that_carry_their_scale():
    class Scaled(torch.Tensor):
        pass

    codes = CODES.as_subclass(Scaled)
    codes.scale = torch.tensor(0.01)
    return codes


@pytest.mark.parametrize(
    "make", [pytest.param(torchao_tensor, marks=pytest.mark.integration), kitchen_tensor, codes_that_carry_their_scale]
)
@pytest.mark.parametrize("format", ["bf16", "int8"])
def test_a_subclass_that_holds_quantized_data_is_left_whole(make, format):
    wrapped = make()
    state = {"A.weight": WEIGHT, "L.weight": wrapped}
    report = loadquant.quantize_state_dict(state, **OPTIONS, format=format, requantize=True)
    assert report.converted == (format == "int8")
    assert state["L.weight"] is wrapped
    assert [key for key in state if key.startswith("L.")] == ["L.weight"]
