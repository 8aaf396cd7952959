"""Detection and the family recipes, on the full-size manifests."""

import re

import manifests
import pytest
import torch
from refusals import refused
from tensors import chosen

import loadquant
from loadquant import ErrorCode

# manifest: its recipe, and the layers that the recipe takes
FAMILIES = {
    "minimax_h3": ("minimax-h3", 180),
    "minimax_h3_pruned": ("minimax-h3", 180),
    "flux1_dev": ("flux1", 304),
    "flux2_dev": ("flux2", 160),
    "flux2_klein_4b": ("flux2", 80),
    "qwen_image": ("qwen-image", 839),
    "wan22_t2v_14b": ("wan", 400),
    "z_image": ("z-image", 150),
    "ltx2_19b": ("ltx", 44 * 28),
    "hunyuan_video_15": ("hunyuan-video", 54 * 10),
    "sd35_large": ("sd3", 38 * 10 - 3),
    "sdxl_unet": ("sdxl", 70 * 10 + 11 * 2),
    "krea2": ("krea2", 28 * 8),
    "ideogram4": ("ideogram4", 204),
    "t5xxl": ("t5", 168),
    "qwen3_4b": ("llama", 252),
    "qwen25_vl_7b": ("llama", 28 * 7),
    "gemma3_12b": ("llama", 48 * 7),
    "mistral3_24b": ("llama", 280),
}
DIFFUSION = [model for model, (recipe, _) in FAMILIES.items() if recipe not in ("t5", "llama")]


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize("model", FAMILIES)
def test_the_family_is_detected_under_any_prefix_and_its_layers_counted(model):
    report = loadquant.plan(manifests.load(model).state_dict("some.prefix."), target="sm_86")
    assert (report.recipe, report.converted) == FAMILIES[model]
    assert set(chosen(report).values()) == {"int8-convrot"}


@pytest.mark.parametrize("recipe", ["auto", pytest.param("generic", marks=pytest.mark.integration)])
@pytest.mark.parametrize("model", FAMILIES)
def test_only_linears_are_converted_and_detection_sees_the_same_shapes(model, recipe):
    manifest = manifests.load(model)
    state_dict = manifest.state_dict()
    for format, row_multiple in [("fp8", 1), ("mxfp8", 32), ("nvfp4", 16), ("int4-convrot", 1)]:
        options = {"recipe": recipe, "format": format, "target": "none", "keep_first": 0}
        report = loadquant.plan(state_dict, **options)
        assert report.recipe == (FAMILIES[model][0] if recipe == "auto" else recipe)
        converted = set(chosen(report))
        assert converted and converted <= manifest.linears
        if format in ("nvfp4", "int4-convrot"):
            assert not converted & manifest.columns_read
        for name in converted & (manifest.columns_read | manifest.rows_read):
            assert manifest.tensors[name][1][0] % row_multiple == 0


@pytest.mark.parametrize("recipe", ["auto", "generic", "all-linear"])
@pytest.mark.parametrize("model", DIFFUSION)
def test_in_a_checkpoint_only_the_diffusion_model_is_taken(model, recipe):
    checkpoint = manifests.load(model).state_dict("model.diffusion_model.")
    checkpoint |= manifests.load("t5xxl").state_dict("text_encoders.t5xxl.transformer.")
    checkpoint["vae.blocks.9.mlp.fc1.weight"] = meta(512, 512)
    report = loadquant.plan(checkpoint, recipe=recipe, target="sm_120")
    assert report.converted > 0 and all(name.startswith("model.diffusion_model.") for name in chosen(report))
    if recipe == "auto":
        assert (report.recipe, report.converted) == FAMILIES[model]


def test_chroma_is_flux_without_modulation():
    flux = manifests.load("flux1_dev").state_dict()
    chroma = {name: tensor for name, tensor in flux.items() if not re.search(r"_mod\.|modulation\.", name)}
    chroma["distilled_guidance_layer.norms.0.scale"] = meta(5120)
    chroma["distilled_guidance_layer.layers.0.in_layer.weight"] = meta(5120, 5120)
    report = loadquant.plan(chroma, target="sm_120")
    assert (report.recipe, report.converted) == ("chroma", 228)


def test_an_unknown_model_gets_generic_and_the_report_says_so():
    names = ["stack.0.proj", "stack.0.router", "stack.0.pos_embed", "refiner.0.proj", "outside"]
    state_dict = {f"{name}.weight": meta(256, 256) for name in names} | {"stack.0.small.weight": meta(255, 256)}
    report = loadquant.plan(state_dict, target="sm_120")
    assert chosen(report) == {"stack.0.proj.weight": "mxfp8"}
    assert (report.recipe, report.note_codes) == ("generic", ["generic-recipe"])


def test_a_text_encoder_needs_no_gpu_and_is_only_smaller():
    report = loadquant.plan(manifests.load("t5xxl").state_dict(), target="none")
    assert (report.converted, report.speed) == (168, "only-smaller")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target": "sm_75"}, {"int8-convrot"}),
        ({"target": "sm_90"}, {"int8-convrot"}),
        ({"target": "sm_103"}, {"mxfp8"}),
        ({"target": "sm_150"}, {"mxfp8"}),
        ({"target": "sm_120", "native": ["int8-convrot", "nvfp4"]}, {"int8-convrot"}),
        ({"target": "sm_120", "native": ["nvfp4"]}, set()),
        ({"target": "sm_61"}, set()),
    ],
)
def test_auto_takes_the_first_native_format(options, expected):
    report = loadquant.plan(manifests.load("flux2_klein_4b").state_dict(), **options)
    assert set(chosen(report).values()) == expected


def test_diffusers_names_are_refused():
    state_dict = {"x_embedder.weight": meta(256, 64), "transformer_blocks.0.attn.add_q_proj.weight": meta(256, 256)}
    with refused(ErrorCode.UNSUPPORTED, "diffusers"):
        loadquant.plan(state_dict, format="fp8", target="none")


def test_fp8_marks_the_layers_that_overflow_as_full_precision():
    names = ["attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"]
    state_dict = {f"blocks.0.{name}.weight": torch.ones(32, 32) for name in names}
    loadquant.quantize_state_dict(state_dict, recipe="minimax-h3", format="fp8", keep_first=0, keep_last=0)
    marked = [name for name in names if b"full_precision" in bytes(state_dict[f"blocks.0.{name}.comfy_quant"])]
    assert marked == ["attn.out_proj", "mlp.fc2"]
