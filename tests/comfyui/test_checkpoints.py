"""Whatever the stock checkpoint loader loads, ours loads, with the same outputs."""

import json
import logging
import re
from functools import cache
from pathlib import Path

import comfy.clip_vision
import comfy.model_base
import comfy.sampler_helpers
import comfy.utils
import made_up_timings
import pytest
import torch
from full_size_checkpoints import sam31, sdxl, stable_audio, svd, zero123
from graph import encode, loras, nodes_module, quantized_weights, rebuilt, run, stock_load, with_switch
from small_models import lora, path_of, save, saved, wan
from sweeps import sampled
from tensors import assert_same_state

import loadquant

pytestmark = pytest.mark.filterwarnings("ignore:.*non-meta parameter")

META = torch.device("meta")
# One layer of each model, to convert. The others would only cost time.
LAYER = {
    stable_audio: "transformer.layers.1.self_attn.to_out",
    sam31: "detector.backbone.vision_backbone.trunk.blocks.1.attn.proj",
    zero123: "middle_block.1.transformer_blocks.0.attn1.to_q",
    sdxl: "middle_block.1.transformer_blocks.0.attn1.to_q",
}
state_of = cache(lambda build: build())


@pytest.fixture
def files(monkeypatch, small_text_encoders):
    """State dicts that mock files, by name. Diffusion models are built without data."""
    files, read = {}, comfy.utils.load_torch_file

    def load_torch_file(path, **options):
        state = files.get(Path(path).name)
        return read(path, **options) if state is None else (dict(state), None)

    build = comfy.model_base.BaseModel.__init__

    def build_without_data(self, config, *arguments, **options):
        build(self, config, *arguments, **options | {"device": META})

    monkeypatch.setattr(comfy.utils, "load_torch_file", load_torch_file)
    monkeypatch.setattr(comfy.model_base.BaseModel, "__init__", build_without_data)
    monkeypatch.setattr(comfy.model_base.BaseModel, "to", lambda self, *_: self)
    return files


def mock_file(files, build):
    name = save("checkpoints", build.__name__, {})
    files[name] = state_of(build)
    return name


def recipe_for(build, folder):
    path = folder / "recipe.json"
    path.write_text(json.dumps({"version": 1, "name": "one-layer", "layers": [{"match": [f"{LAYER[build]}.weight"]}]}))
    return str(path)


def beside_the_network(patcher):
    """What a model has from outside its prefix."""
    state = {name: value for name, value in patcher.model.named_parameters() if not name.startswith("diffusion_model.")}
    return {name: value for name, value in state.items() if not value.is_meta}


def assert_same_model(model, stock):
    assert (type(model.model), model.model.model_type) == (type(stock.model), stock.model.model_type)
    assert_same_state(beside_the_network(model), beside_the_network(stock))


@pytest.mark.parametrize("build", sampled(LAYER, [sdxl]))
def test_outputs_are_those_of_the_stock_loader(files, build, tmp_path):
    name, layer = mock_file(files, build), f"diffusion_model.{LAYER[build]}"
    stock, stock_clip, _ = run("CheckpointLoaderSimple", ckpt_name=name)
    shape = next(value.shape for key, value in files[name].items() if key.endswith(f"{LAYER[build]}.weight"))
    settings = {"format": "int8", "recipe": recipe_for(build, tmp_path)}
    lora_name, _ = lora(f"for-{build.__name__}", layer, shape, 0.01)
    settings["loras"] = loras(lora_name)
    model, clip, _, report = run("LoadquantCheckpointLoader", ckpt_name=name, **settings)
    (matched,) = (card["headline"] for card in report.cards if card["file"] == lora_name)
    assert re.findall(r"\d+", matched) == ["1"]
    for patcher in (model, rebuilt(model)):
        assert_same_model(patcher, stock)
        assert list(quantized_weights(patcher.model)) == [layer]
    assert (clip is None) == (stock_clip is None) == (build in (stable_audio, zero123))
    if clip is not None:
        assert torch.equal(encode(clip), encode(stock_clip))
        clip.cond_stage_model = rebuilt(clip.patcher).model
        assert torch.equal(encode(clip), encode(stock_clip))


@pytest.mark.parametrize("build", sampled([stable_audio, sdxl], [sdxl]))
def test_a_saved_model_has_what_it_needs_from_the_checkpoint(files, build, tmp_path, monkeypatch, caplog):
    inputs = {"ckpt_name": mock_file(files, build), "format": "int8", "recipe": recipe_for(build, tmp_path)}
    model, *_ = run("LoadquantCheckpointLoader", **inputs)
    name = save("diffusion_models", "saved-full-size", {})

    def write(folder, _names, state, _metadata):
        files[name] = state
        return folder / name

    monkeypatch.setattr(nodes_module("saving"), "write_safetensors", write)
    run("LoadquantSave", filename_prefix="full-size", model=model)
    assert not any("embedders" in key for key in files[name])
    with caplog.at_level(logging.ERROR):  # The stock loader reads `v_pred`, and then calls it unexpected.
        assert_same_model(stock_load(name), model)


def test_a_control_lora_is_known_and_may_not_copy_a_quantized_unet(files, tmp_path, monkeypatch):
    name = save("controlnet", "lora", {"lora_controlnet": torch.zeros(1)})
    is_one = nodes_module("control_loras").is_control_lora
    assert is_one(name) and not is_one(save("controlnet", "whole", {"a": torch.zeros(1)})) and not is_one("absent")
    (control,) = run("ControlNetLoader", control_net_name=name)
    monkeypatch.setattr(comfy.sampler_helpers, "_prepare_sampling", lambda *_, **__: pytest.fail("it is sampled"))
    inputs = {"ckpt_name": mock_file(files, sdxl), "format": "int8", "recipe": recipe_for(sdxl, tmp_path)}
    model, *_ = run("LoadquantCheckpointLoader", **inputs)
    text = [[torch.zeros(1, 8, 2048), {"control": control}]]
    sampling = {"seed": 0, "steps": 1, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    latent = {"samples": torch.ones(1, 4, 8, 8)}
    with pytest.raises(loadquant.LoadquantError, match="Control-LoRA"):
        run("KSampler", model=model, positive=text, negative=text, latent_image=latent, **sampling)


@pytest.mark.slow
def test_svd_loads_in_four_bits(files):
    only_the_first_blocks = "middle_block.*, output_blocks.*, input_blocks.{4,5,7,8}.*"
    inputs = {"ckpt_name": mock_file(files, svd), "format": "int4-convrot", "exclude": only_the_first_blocks}
    model, *_ = run("LoadquantCheckpointLoader", **inputs)
    assert type(model.model).__name__ == "SVD_img2vid" and quantized_weights(model.model)


def test_each_part_of_sdxl_gets_its_own_card(files, tmp_path, use_timings, conversions):
    use_timings(made_up_timings.AMPERE)
    *_, report = run("LoadquantCheckpointLoader", ckpt_name=mock_file(files, sdxl), recipe=recipe_for(sdxl, tmp_path))
    (conversion,) = conversions
    assert conversion.speed == "faster"
    assert report.outcomes == ["quantized", "not-supported", "not-supported"]
    _, first, second = (card["file"] for card in report.cards)
    assert "conditioner.embedders.0.transformer" in first and "conditioner.embedders.1.model" in second


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["own", "switch"])
def test_an_image_only_checkpoint_gives_its_image_encoder(files, monkeypatch, loader):
    """ComfyUI knows its image encoders only at full size, so what it is given stands for one."""
    monkeypatch.setattr(
        comfy.clip_vision, "load_clipvision_from_sd", lambda state, prefix, _: parts.take(state, prefix)
    )
    parts, name = nodes_module("parts"), mock_file(files, svd)
    stock, stock_vision, stock_vae = run("ImageOnlyCheckpointLoader", ckpt_name=name)
    if loader == "own":
        model, vision, vae, _ = run("LoadquantImageOnlyCheckpointLoader", ckpt_name=name, format="int8")
    else:
        (model, vision, vae), _ = with_switch("ImageOnlyCheckpointLoader", "int8", ckpt_name=name)
    assert_same_model(model, stock)
    assert quantized_weights(model.model) and stock_vision and type(vae) is type(stock_vae)
    assert_same_state(vision, stock_vision)


def test_a_diffusion_model_alone_is_loaded_as_the_stock_loader_does():
    name = saved(wan, "checkpoints")
    model, clip, vae, _ = run("LoadquantCheckpointLoader", ckpt_name=name, format="int8")
    assert clip is None and vae.first_stage_model is None
    assert_same_state(rebuilt(model).model.state_dict(), model.model.state_dict())
    assert quantized_weights(model.model)


def test_values_of_a_pickle_that_are_no_tensors_keep_their_keys():
    path = path_of("checkpoints", "values.pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"v_pred": True, "fc.weight_scale": 0.5, "fc.weight": torch.ones(1)}, path)
    tensors, _ = nodes_module("loading").HOST.read(path)
    assert "v_pred" in tensors and tensors["fc.weight_scale"].item() == 0.5
