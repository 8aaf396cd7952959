"""Other tools' layouts: FP8 is decoded with its scales, and all else is named and left whole."""

import json

import kitchen
import pytest
import torch
from other_tools import (
    BLOCK_CONFIG,
    DECODED,
    E4M3,
    FROM_THE_TOOLS,
    LEFT_WHOLE,
    WEIGHT,
    blocks,
    scaled,
    torchao_file,
)
from refusals import refused
from tensors import (
    ANY_MATRIX,
    assert_same_bytes,
    assert_same_state,
    assert_untouched,
    layout,
    message_for,
    quantized,
    random_weight,
    relative_error,
)
from two_paths import convert_both_ways, read, save

import loadquant
from loadquant import ErrorCode

OTHER = {"other.weight": random_weight(256, 256)}
REQUANTIZE = {"recipe": ANY_MATRIX, "requantize": True}
EVERY_WAY = [
    {"format": "bf16"},
    {"format": "int8", "recipe": ANY_MATRIX},
    {"format": "int8", **REQUANTIZE},
    {"format": "fp8", "requantize": True, "recipe": {"version": 1, "name": "cast", "layers": [{"match": "*"}]}},
]
EVERY_WAY[-1]["recipe"]["cast_rest"] = "f16"


def of_layer(state):
    return {name: tensor for name, tensor in state.items() if name.startswith("layer.")}


def names_one_of(state, message):
    return any(name in message for name in state)


def assert_decodes_to(source, values):
    state, report = convert_both_ways(source, format="bf16")
    assert report.warnings == []
    [(name, decoded)] = state.items()
    assert name == ("layer.weight" if values.ndim == 2 else next(iter(source)))
    assert_same_bytes(decoded, values.bfloat16())


@pytest.mark.parametrize("kind", DECODED)
def test_fp8_is_decoded_with_its_scales(kind):
    assert_decodes_to(*DECODED[kind]())


@pytest.mark.integration
@pytest.mark.parametrize("kind", FROM_THE_TOOLS)
def test_the_tools_own_fp8_has_the_same_layout_and_is_decoded(kind):
    source, values = FROM_THE_TOOLS[kind]()
    assert layout(source) == layout(DECODED[kind]()[0])
    assert_decodes_to(source, values)


@pytest.mark.parametrize("kind", ["blocks", "torchao rows", "quanto"])
@pytest.mark.parametrize("format", ["fp8", "mxfp8", "int8"])
def test_fp8_is_requantized_from_its_values(kind, format):
    source, values = DECODED[kind]()
    assert_same_state(convert_both_ways(source, format=format, **REQUANTIZE)[0], quantized(values, format))


@pytest.mark.parametrize("kind", DECODED)
def test_without_requantize_it_stays_and_the_report_says_that_comfyui_ignores_its_scales(kind):
    source, _ = DECODED[kind]()
    state = source | OTHER
    report = loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format="int8")
    assert_untouched(of_layer(state), source)
    assert names_one_of(source, message_for(report, "scales-ignored"))


def test_with_no_recipe_named_a_layer_whose_scales_comfyui_ignores_is_refused():
    state = DECODED["blocks"]()[0] | {"blocks.0.fc.weight": torch.ones(256, 256, dtype=torch.bfloat16)}
    with refused(ErrorCode.UNSUPPORTED, "requantize", tensor="layer.weight"):
        loadquant.plan(state, format="int8")


def test_a_block_fp8_folder_is_decoded_and_its_config_goes(tmp_path):
    source, values = DECODED["blocks"]()
    folder = tmp_path / "model"
    folder.mkdir()
    save(source, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3", "quantization_config": BLOCK_CONFIG}))
    loadquant.convert(folder, tmp_path / "out.safetensors", format="bf16")
    assert_same_state(read(tmp_path / "out.safetensors")[0], {"layer.weight": values.bfloat16()})
    loadquant.convert(folder, tmp_path / "out", format="bf16")
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"model_type": "qwen3"}


def test_ragged_blocks_are_read_as_their_config_says():
    """192 rows under two scales are 128 and 64, as DeepSeek has them, or else 96 twice."""
    codes, scale = scaled(WEIGHT[:192], (0, 1))[0], torch.tensor([[1e-4, 2e-4], [3e-4, 4e-4]])
    source = {"layer.weight": codes, "layer.weight_scale_inv": scale}
    state = dict(source)
    for config in [None, BLOCK_CONFIG | {"weight_block_size": [96, 128]}]:
        assert loadquant.dequantize_state_dict(state, source_config=config).warning_codes == ["unknown-layout"]
        assert_untouched(state, source)
    loadquant.dequantize_state_dict(state, source_config=BLOCK_CONFIG)
    values = codes.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:192]
    assert_same_state(state, {"layer.weight": values.bfloat16()})


@pytest.mark.integration
def test_torchao_still_reads_a_file_of_its_own_that_was_decoded():
    from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

    source, values, metadata = torchao_file("PerRow")
    state, _ = convert_both_ways(source, metadata, format="bf16")
    assert_same_state(unflatten_tensor_state_dict(state, metadata)[0], {"layer.weight": values.bfloat16()})


@pytest.mark.parametrize("options", EVERY_WAY)
@pytest.mark.parametrize("kind", LEFT_WHOLE)
def test_other_layouts_are_named_and_left_whole(kind, options):
    state = LEFT_WHOLE[kind] | OTHER
    report = loadquant.quantize_state_dict(state, **options)
    assert_untouched(of_layer(state), LEFT_WHOLE[kind])
    warning = message_for(report, "foreign-format")
    assert kind.split(",")[0] in warning and names_one_of(LEFT_WHOLE[kind], warning)


@pytest.mark.parametrize("kind", LEFT_WHOLE)
def test_inspect_counts_them_by_name(kind, tmp_path):
    found = loadquant.inspect(save(LEFT_WHOLE[kind], tmp_path / "in.safetensors"))
    [(name, count)] = found.formats.items()
    assert name.startswith(kind.split(",")[0]) and count == 1
    assert found.warning_codes == ["foreign-format"]


CODES, SCALE = scaled(WEIGHT, (0, 1))
UNEXPLAINED = {
    "a name that no list has": {"layer.weight": CODES, "layer.dequant_factor": SCALE},
    "a scale one level down": {"layer.weight": CODES, "layer.weight_quantizer.amax": SCALE * 448},
    "a scale one level up": {"layer.q.weight": CODES, "layer.q_scale": SCALE},
    "a scale in another module": {"layer.weight": CODES, "scales.0": SCALE},
    "an embedding that lost its scale": {"layer.embed_tokens.weight": CODES},
    "floats as large as codes, under a scale": {"layer.q.weight": CODES.bfloat16(), "layer.q_scale": SCALE},
    "a Python float": {"layer.weight": CODES, "layer.weight_scale": SCALE.item()},
    "stacked experts with a strange scale": {"layer.w1": CODES.reshape(4, 64, 256), "layer.w1_factor": torch.ones(4)},
    "blocks of another size": blocks("layer.weight", WEIGHT, 64)[0],
    "a zero point": DECODED["blocks"]()[0] | {"layer.weight_zero_point": torch.ones(2, 2)},
    "square stacked experts with an ambiguous scale axis": {
        "layer.w1": CODES.reshape(4, 128, 128),
        "layer.w1_scale": torch.ones(4, 128),
    },
    "a lone FP8 scale": {"layer.weight_scale": torch.ones(256, 16).to(E4M3)},
    "INT8 with no scale": {"layer.weight": torch.ones(256, 256, dtype=torch.int8)},
}


@pytest.mark.parametrize("options", EVERY_WAY)
@pytest.mark.parametrize("kind", UNEXPLAINED)
def test_what_cannot_be_explained_is_left_whole_and_named(kind, options):
    source = UNEXPLAINED[kind]
    state = source | OTHER
    try:
        message = message_for(loadquant.quantize_state_dict(state, **options), "unknown-layout")
    except loadquant.LoadquantError as error:
        assert error.code == ErrorCode.UNSUPPORTED and error.tensor in source, str(error)
        message = str(error)
        assert_untouched(state, source | OTHER)
    assert_untouched(of_layer(state), of_layer(source))
    assert names_one_of(of_layer(source), message)


MARKED_SCALES = [
    {"layer.weight_scale": SCALE, "layer.comfy_quant": kitchen.marker_tensor({"format": "float8_e4m3fn"})},
    {"layer.scale_weight": SCALE, "scaled_fp8": torch.empty(0)},
]


@pytest.mark.parametrize("format", ["bf16", "int8"])
@pytest.mark.parametrize("beside", MARKED_SCALES)
def test_codes_cast_to_floats_get_their_scale_where_comfyui_would_apply_it(beside, format):
    state, _ = convert_both_ways({"layer.weight": CODES.bfloat16()} | beside, format=format, **REQUANTIZE)
    values = CODES.float() * SCALE
    assert_same_state(state, {"layer.weight": values.bfloat16()} if format == "bf16" else quantized(values, format))


@pytest.mark.parametrize("name", ["weight_scale", "scale_weight", "weight_scale_inv"])
def test_floats_beside_a_scale_that_nothing_explains_are_refused(name):
    source = {"layer.weight": CODES.bfloat16(), f"layer.{name}": SCALE} | OTHER
    state = dict(source)
    with refused(ErrorCode.UNSUPPORTED, name, tensor="layer.weight"):
        loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format="int8")
    assert_untouched(state, source)
    loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format="int8", exclude="layer")
    assert_untouched(of_layer(state), of_layer(source))


@pytest.mark.parametrize("beside", MARKED_SCALES)
def test_values_under_a_stale_marker_are_not_scaled_again(beside):
    scale = next(iter(beside)).removeprefix("layer.")
    with refused(ErrorCode.UNSUPPORTED, scale, tensor="layer.weight"):
        loadquant.quantize_state_dict({"layer.weight": WEIGHT} | beside, format="int8", **REQUANTIZE)


def test_a_scale_of_one_beside_floats_is_not_ambiguous():
    state, _ = convert_both_ways(
        {"layer.weight": WEIGHT, "layer.scale_weight": torch.ones(1)}, format="int8", **REQUANTIZE
    )
    assert_same_state(state, quantized(WEIGHT, "int8"))


@pytest.mark.parametrize(("dialect", "name"), [("comfy", "input_scale"), ("comfy-legacy", "scale_input")])
def test_a_calibrated_input_scale_is_kept_for_fp8(dialect, name):
    source = {"layer.weight": WEIGHT, "layer.input_scale": torch.tensor(0.25)}
    state, report = convert_both_ways(source, recipe=ANY_MATRIX, format="fp8", dialect=dialect)
    assert [key for key in state if "input" in key] == [f"layer.{name}"]
    assert state[f"layer.{name}"].item() == 0.25
    assert "activations-clipped" not in report.warning_codes and "input-scales-dropped" not in report.note_codes


def test_an_input_scale_of_one_is_no_calibration():
    source = {"layer.weight": WEIGHT, "layer.input_scale": torch.tensor(1.0)}
    state, report = convert_both_ways(source, recipe=ANY_MATRIX, format="fp8")
    assert_same_state(state, quantized(WEIGHT, "fp8"))
    assert "activations-clipped" in report.warning_codes


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "int8"])
def test_the_report_says_when_an_input_scale_goes(format):
    source = {"layer.weight": WEIGHT, "layer.input_scale": torch.tensor(0.25)}
    state, report = convert_both_ways(source, recipe=ANY_MATRIX, format=format)
    assert "layer.input_scale" not in state
    assert "layer.input_scale" in message_for(report, "input-scales-dropped")
    assert relative_error(kitchen.decode(state, "layer"), WEIGHT) < 0.1


@pytest.mark.parametrize("factors", [("lora_A", "lora_B"), ("lora_down", "lora_up")])
def test_a_lora_is_refused_unless_a_recipe_is_named(factors):
    source = {f"blocks.{block}.attn.{factor}.weight": random_weight(256, 256) for block in (0, 1) for factor in factors}
    state = dict(source)
    with refused(ErrorCode.UNSUPPORTED):
        loadquant.quantize_state_dict(state, format="fp8")
    assert_untouched(state, source)
    assert loadquant.quantize_state_dict(state, format="fp8", recipe="generic").converted == 4


@pytest.mark.parametrize("own", ["scale", "mask", "norm.scale", "weight_fake_quant.scale"])
@pytest.mark.parametrize("dialect", ["comfy", "comfy-legacy", "compressed-tensors"])
def test_a_layer_with_a_tensor_of_the_models_own_is_converted_and_read_back(own, dialect, tmp_path):
    source = {"layer.weight": WEIGHT, f"layer.{own}": random_weight(256)}
    before, after = save(source, tmp_path / "in.safetensors"), tmp_path / "out.safetensors"
    loadquant.convert(
        before, after, recipe=ANY_MATRIX, dialect=dialect, format="fp8" if "legacy" in dialect else "int8"
    )
    assert loadquant.inspect(after, before).faults == []
    state, metadata = read(after)
    assert loadquant.dequantize_state_dict(state, metadata=metadata).warnings == []
    assert sorted(state) == sorted(source) and relative_error(state["layer.weight"], WEIGHT) < 0.03


def cast(*shape, scale=0.02):
    return random_weight(*shape, scale=scale).to(E4M3)


PLAIN_CASTS = {
    "OpenCLIP": {"positional_embedding": cast(77, 1024), "text_projection": cast(256, 256), "logit_scale": cast()},
    "with a float logit scale": {"text_projection": cast(256, 256), "logit_scale": torch.tensor(4.6)},
    "Swin": {"attn.bias_table": cast(169, 4), "attn.position_index": torch.zeros(49, 49, dtype=torch.int64)},
    "shifts and scales": {"ada.attn_shift": cast(256), "ada.attn_scale": cast(256), "block.layer_scale": cast(8, 1, 1)},
    "partly cast": {"block.modulation": cast(1, 6, 256), "block.gate": random_weight(256)},
    "attention": {"attn.in_proj_weight": cast(768, 256), "attn.bias_k": random_weight(1, 1, 256)},
    "a weight and its gain": {"fc.weight": cast(256, 256), "fc.gain": cast(256)},
    "T5": {"shared.weight": cast(64, 64, scale=20), "attn.relative_attention_bias.weight": cast(32, 12, scale=10)},
}


@pytest.mark.parametrize("kind", PLAIN_CASTS)
def test_a_model_that_was_cast_is_decoded_whole(kind):
    source = PLAIN_CASTS[kind]
    state, report = convert_both_ways(source, format="bf16")
    assert report.warnings == []
    assert_same_state(state, {name: part.bfloat16() if part.dtype == E4M3 else part for name, part in source.items()})
