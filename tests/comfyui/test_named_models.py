"""Models that a plan must know by name, because their layers are unsupported or outside the usual blocks."""

import json
from pathlib import Path

import comfy.clip_model
import comfy.controlnet
import pytest
import small_models
import torch
from checkpoints import answer, refusal, run, save_zeros
from comfy.audio_encoders.wav2vec2 import Wav2Vec2Model
from comfy.audio_encoders.whisper import WhisperLargeV3
from comfy.background_removal.birefnet import BiRefNet
from comfy.ldm.flux.controlnet import ControlNetFlux
from every_model import tensors_of
from sweeps import sampled
from tensors import chosen, relative_error

import loadquant

LOADED_PLAIN = ["CLIP_L", "CLIP_H", "CLIP_G", "T5_XL", "T5_BASE", "BYT5_SMALL_GLYPH", "T5_GEMMA", "JINA_CLIP_2"]


def plan(label, **options):
    return loadquant.plan(tensors_of(label), **options)


@pytest.mark.parametrize("label", sampled(LOADED_PLAIN, ["CLIP_L", "T5_BASE"]))
def test_an_encoder_that_loads_plain_is_converted_only_under_a_named_recipe_and_a_warning(label):
    report = plan(label, target="sm_86")
    assert (report.converted, report.speed) == (0, None)
    assert report.note_codes == ["scales-ignored"]
    report = plan(label, target="sm_86", recipe="generic")
    assert report.converted > 0
    assert report.warning_codes[0] == "scales-ignored"
    assert report.speed == "only-smaller"


def test_the_command_refuses_clip_and_inspect_finds_one_that_was_converted(tmp_path):
    shapes = {name: list(tensor.shape) for name, tensor in tensors_of("CLIP_L").items()}
    source, output = save_zeros(tmp_path / "clip_l.safetensors", shapes), tmp_path / "out.safetensors"
    (note,) = plan("CLIP_L", target="sm_86").notes
    assert note in refusal("convert", source, output, "--target", "sm_86")
    assert not output.exists()
    run("convert", source, output, "--target", "sm_86", "--recipe", "generic", "--include", "layers.0.mlp")
    faults = answer("inspect", output, status=1)["faults"]
    assert [fault["code"] for fault in faults] == ["scales-ignored"] * 2


def test_a_controlnet_is_not_taken_for_its_base_model():
    network = ControlNetFlux(**small_models.FLUX | {"depth_single_blocks": 0}, **small_models.SHAPES_ONLY)
    source = {
        key.replace("_norm.weight", "_norm.scale"): tensor for key, tensor in small_models.random_state(network).items()
    }
    state = dict(source)
    assert loadquant.quantize_state_dict(state, target="sm_86").note_codes == ["scales-ignored"]

    report = loadquant.quantize_state_dict(state, target="sm_86", recipe="flux1")
    assert report.warning_codes[0] == "scales-ignored"
    key = next(iter(chosen(report)))
    loaded = comfy.controlnet.load_controlnet_state_dict(state).control_model.state_dict()[key]
    assert relative_error(loaded, source[key]) > 10


def clip_vision():
    config = json.loads((Path(comfy.clip_model.__file__).parent / "clip_vision_config_vitl.json").read_text())
    return comfy.clip_model.CLIPVisionModelProjection(config, *small_models.SHAPES_ONLY.values())


@pytest.mark.parametrize("build", [clip_vision, Wav2Vec2Model, WhisperLargeV3, BiRefNet])
def test_image_and_audio_encoders_stay_in_floats(build):
    network = build() if build is clip_vision else build(**small_models.SHAPES_ONLY)
    state = network.state_dict(prefix="model." if build is WhisperLargeV3 else "")
    report = loadquant.plan(state, target="sm_89")
    assert report.converted == 0 and "scales-ignored" in report.note_codes


def test_a_clip_file_with_both_towers_stays_in_floats():
    text_tower = {key: value.to("meta") for key, value in small_models.clip_l().items()}
    assert loadquant.plan(text_tower | clip_vision().state_dict(), target="sm_89").converted == 0


def test_a_text_encoder_with_a_vision_tower_is_converted():
    assert "vision_model.encoder.layers.22.layer_norm1.weight" in tensors_of("GEMMA_3_4B_VISION")
    assert "model.layers.5.mlp.up_proj.weight" in chosen(plan("GEMMA_3_4B_VISION", format="fp8"))


def test_a_caller_that_has_checked_the_layers_overrules_the_catalogue():
    assert plan("CLIP_L", format="int8", checked=True).converted > 0
    unknown = {"blocks.0.fc.weight": torch.empty(256, 256, dtype=torch.bfloat16, device="meta")}
    assert loadquant.plan(unknown, format="int8").warning_codes == ["unknown-model"]
    assert loadquant.plan(unknown, format="int8", checked=True).warnings == []


def test_omnigen2_takes_int8_where_no_rotation_fits():
    report = plan("Omnigen2", target="sm_86")
    assert set(chosen(report).values()) == {"int8", "int8-convrot"}
    assert report.bytes_after == pytest.approx(plan("Omnigen2", format="int8").bytes_after, rel=0.001)


def test_boogu_in_four_bits_warns_of_unsupported_shapes_and_names_a_format_that_fits():
    report = plan("Boogu", format="int4-convrot", target="sm_86")
    assert report.warning_codes[0] == "unsupported-shape" and "int8-convrot" in report.warnings[0]
    assert report.warnings[0] in str(report).partition("\n\n")[0]


@pytest.mark.parametrize(
    ("label", "layer"),
    [
        ("WAN21_Vace", "vace_blocks.0.ffn.0"),
        ("WAN21_Vace", "vace_blocks.0.self_attn.q"),
        ("FluxSchnell/Ovis", "double_blocks.0.img_mlp.gate_proj"),
        ("FluxSchnell/Ovis", "double_blocks.0.txt_mlp.down_proj"),
    ],
)
def test_a_variants_own_layers_are_converted(label, layer):
    assert f"{layer}.weight" in chosen(plan(label, target="sm_86"))
