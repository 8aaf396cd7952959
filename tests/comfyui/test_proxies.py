"""With the switch on, each stock loader gives a quantized model, or else just what it would have given."""

import json
import re
from importlib.resources import files

import comfy.model_management
import comfy.utils
import made_up_timings
import nodes
import pytest
import torch
from graph import encode, forward, load, loras, nodes_module, quantized_weights, rebuilt, run, stock_load, with_switch
from library_reports import assert_shows
from small_models import checkpoint, clip_l, flux, path_of, save, saved, t5, wan
from tensors import assert_same_state, relative_error

import loadquant

proxies = nodes_module("proxies")


def unet(name, format="auto", weight_dtype="default", **more):
    (model,), report = with_switch("UNETLoader", format, unet_name=name, weight_dtype=weight_dtype, **more)
    return model, report


def is_stock(model):
    return model.cached_patcher_init[0].__module__ == "comfy.sd"


@pytest.mark.parametrize("loader", proxies.LOADERS)
def test_each_proxy_has_the_stock_loaders_inputs_and_outputs(loader):
    stock, proxy = (nodes.NODE_CLASS_MAPPINGS[prefix + loader] for prefix in ("", "LoadquantBehind"))
    inputs = proxy.INPUT_TYPES()
    del inputs["optional"]["loadquant"]
    assert inputs == {"optional": {}} | stock.INPUT_TYPES() and tuple(stock.RETURN_TYPES) == proxy.RETURN_TYPES


def test_the_result_is_that_of_our_own_loader(use_timings):
    use_timings(made_up_timings.AMPERE)
    model, report = unet(saved(flux))
    expected = forward(load(saved(flux), format="int8-convrot"))
    assert torch.equal(forward(model), expected) and torch.equal(forward(rebuilt(model)), expected)
    assert report.outcomes == ["quantized"]


def report_of_a_stock_load(**settings):
    """Checks that the model is the stock loader's, with its weight_dtype."""
    model, report = unet(saved(wan), weight_dtype="fp8_e5m2", **settings)
    (stock,) = run("UNETLoader", unet_name=saved(wan), weight_dtype="fp8_e5m2")
    assert_same_state(model.model.state_dict(), stock.model.state_dict())
    assert is_stock(model)
    return report


@pytest.mark.parametrize(
    ("settings", "code"), [({}, "no-format"), ({"format": "fp8", "budget": "1TB"}, "within-budget")]
)
def test_a_model_that_needs_no_conversion_loads_as_stock(conversions, settings, code):
    report = report_of_a_stock_load(**settings)
    assert report.outcomes == [code] and code in conversions[0].note_codes
    assert_shows(report, conversions[0])


@pytest.mark.parametrize(("name", "value"), [("format", "fp9"), ("budget", "plenty")])
def test_with_an_invalid_setting_a_model_loads_as_stock(name, value):
    report = report_of_a_stock_load(**{"format": "fp8", name: value})
    assert report.warnings == ["invalid-setting"] and value in report


def test_a_model_that_we_cannot_convert_loads_as_stock():
    state = wan()
    state["blocks.1.ffn.0.weight"][0, 0] = torch.inf
    model, report = unet(save("diffusion_models", "infinite", state), "int8")
    assert is_stock(model) and report.warnings == ["conversion-failed"]
    assert re.search("(?s)infinite.safetensors.*blocks.1.ffn.0", report)


def test_a_file_that_nobody_loads_fails_as_it_does_in_stock(caplog):
    """The error has ComfyUI's words, and then ours."""
    with pytest.raises(RuntimeError, match=r"(?s)Could not detect model type.*loadquant.*no-model"):
        unet(save("diffusion_models", "no-model", {"x": torch.zeros(1)}), "int8")
    caplog.clear()


LOADS_OF_A_FILE = {
    "model": ("diffusion_models", load),
    "switch": ("diffusion_models", lambda name: unet(name, "int8")),
    "encoder": ("text_encoders", lambda name: run("LoadquantTextEncoderLoader", clip_name=name, type="mochi")),
    "checkpoint": ("checkpoints", lambda name: run("LoadquantCheckpointLoader", ckpt_name=name)),
    "lora": ("loras", lambda name: load(saved(wan), loras=loras(name))),
}


@pytest.mark.parametrize("length", [0, 20, -100])
@pytest.mark.parametrize("route", LOADS_OF_A_FILE)
def test_a_truncated_file_gets_the_commands_message(route, length):
    folder, load_file = LOADS_OF_A_FILE[route]
    path = path_of(folder, save(folder, "truncated", {"fc.weight": torch.ones(16, 16)}))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(loadquant.LoadquantError) as by_library:
        loadquant.inspect(path)
    with pytest.raises(loadquant.LoadquantError, match=path.name) as by_node:
        load_file(path.name)
    assert (by_node.value.code, str(by_node.value)) == (loadquant.ErrorCode.INVALID_FILE, str(by_library.value))


def test_a_cancel_does_not_start_the_stock_loader(monkeypatch):
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda *_, **__: nodes.interrupt_processing())
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        unet(saved(flux), "fp8")


def test_an_fp8_file_is_requantized_only_where_it_is_slow(use_timings):
    state = flux()
    loadquant.quantize_state_dict(state, format="fp8")
    name = save("diffusion_models", "flux-in-fp8", state)
    use_timings(made_up_timings.BLACKWELL)
    model, report = unet(name)
    assert is_stock(model) and report.outcomes == ["already-quantized"]
    use_timings(made_up_timings.AMPERE)
    model, report = unet(name)
    assert {layer._layout_cls for layer in quantized_weights(model.model).values()} == {"TensorWiseINT8Layout"}
    assert relative_error(forward(model), forward(stock_load(name))) < 0.03


def test_encoders_and_checkpoints_are_those_of_our_own_loaders(small_text_encoders):
    first, second = saved(clip_l, "text_encoders"), saved(t5, "text_encoders")
    own, _ = run("LoadquantTextEncoderLoader", clip_name=first, clip_name2=second, type="flux", format="int8")
    (clip,), _ = with_switch("DualCLIPLoader", "int8", clip_name2=second, clip_name1=first, type="flux", device="cpu")
    (model, inside, _), _ = with_switch("CheckpointLoaderSimple", "int8", ckpt_name=saved(checkpoint, "checkpoints"))
    assert torch.equal(encode(clip), encode(own)) and quantized_weights(inside.cond_stage_model)
    assert torch.equal(forward(model), forward(load(saved(flux), format="int8")))
    (clip,), report = with_switch("CLIPLoader", "int8", clip_name=first, type="stable_diffusion")
    assert is_stock(clip.patcher) and report.outcomes == ["not-supported"]


# What else the templates load. None of these loaders reads scales for a diffusion model or a text encoder.
ADD_ONS = {"ControlNetLoader", "ModelPatchLoader"}
OTHERS = {
    *("VAELoader", "LTXVAudioVAELoader", "LoraLoader", "LoraLoaderModelOnly", "CLIPVisionLoader", "StyleModelLoader"),
    *("UpscaleModelLoader", "LatentUpscaleModelLoader", "AudioEncoderLoader", "ConditioningLoader", "LoadMoGeModel"),
    *("LoadDA3Model", "SAM3DBody_Loader", "LoadBackgroundRemovalModel", "OpticalFlowLoader"),
    "FrameInterpolationModelLoader",
}


def test_the_switch_reaches_every_diffusion_model_and_text_encoder_of_the_official_templates():
    counts = dict.fromkeys(["with local files", "reached", "in a subgraph", "with an add-on"], 0)
    for path in (files("comfyui_workflow_templates_json") / "templates").glob("*.json"):
        workflow = json.loads(path.read_bytes())
        if "nodes" not in workflow:
            continue
        subgraphs = {graph["id"]: graph for graph in workflow.get("definitions", {}).get("subgraphs", [])}
        inner = [node for graph in subgraphs.values() for node in graph["nodes"]]
        loaders = {
            node["type"]
            for node in workflow["nodes"] + inner
            if re.search(r'\.(safetensors|sft|ckpt|pth?|bin)"', json.dumps(node.get("widgets_values")))
            and node["type"] not in subgraphs
            and "Note" not in node["type"]
        }
        assert loaders <= proxies.LOADERS.keys() | ADD_ONS | OTHERS, path.name
        is_inside = any(node["type"] in proxies.LOADERS for node in inner)
        for name, holds in zip(counts, (loaders, loaders & proxies.LOADERS.keys(), is_inside, loaders & ADD_ONS)):
            counts[name] += bool(holds)
    assert list(counts.values()) == [261, 252, 172, 14], counts


@pytest.mark.parametrize(("budget", "outcome", "problems"), [("", "quantized", 1), ("lots", "invalid-setting", 2)])
def test_an_invalid_cache_size_turns_off_only_the_cache_and_every_invalid_value_is_reported(budget, outcome, problems):
    _, report = with_switch("UNETLoader", "fp8", budget, "-5", unet_name=saved(wan), weight_dtype="default")
    assert (report.outcomes, report.warnings.count("invalid-setting")) == ([outcome], problems)
    assert "cache-stored" not in report.notes
