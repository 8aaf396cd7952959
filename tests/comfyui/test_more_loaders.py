"""Three and four text encoders, LTX's, `device`, and sharded models."""

import io
import json
import os

import comfy.model_management
import comfy.text_encoders.llama
import comfy.text_encoders.lt
import nodes
import pytest
import sentencepiece
import torch
from graph import encode, forward, load, quantized_weights, rebuilt, run, save_quantized, stock_output, with_switch
from safetensors.torch import save_file
from small_models import (
    SHAPES_ONLY,
    checkpoint,
    clip_l,
    flux,
    flux_with_diffusers_names,
    path_of,
    random_state,
    save,
    saved,
    t5,
)
from sweeps import sampled
from tensors import assert_same_state, random_weight, relative_error

llama = comfy.text_encoders.llama


def shrink(monkeypatch, model_class, **sizes):
    build = model_class.__init__
    sizes |= {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
    monkeypatch.setattr(model_class, "__init__", lambda self, config, *rest: build(self, config | sizes, *rest))
    return random_state(model_class({}, *SHAPES_ONLY.values()))


def assert_all_agree(stock_loader, stock_inputs, own_loader, own_inputs, quantized, encode=encode, blocks=2):
    (stock,) = run(stock_loader, **stock_inputs)
    own, report = run(own_loader, format="int8-convrot", **own_inputs)
    (switched,), _ = with_switch(stock_loader, "int8-convrot", **stock_inputs)
    assert type(own.cond_stage_model).__name__ == type(stock.cond_stage_model).__name__
    assert {name.partition(".")[0] for name in quantized_weights(own.cond_stage_model)} == quantized, report
    # The errors of random blocks add in quadrature. A wrong layout gives an error near 1.
    assert 0 < relative_error(encode(own), encode(stock)) < 0.035 * blocks**0.5
    assert torch.equal(encode(switched), encode(own))
    assert_same_state(rebuilt(own.patcher).model.state_dict(), own.patcher.model.state_dict())
    return own


def numbered(names, first):
    return {first: names[0]} | {f"clip_name{number}": name for number, name in enumerate(names[1:], 2)}


@pytest.fixture
def clips(small_text_encoders):
    """CLIP-L twice, since ComfyUI tells CLIP-G by a layer that a small one lacks."""
    return [saved(clip_l, "text_encoders"), saved(clip_l, "text_encoders")]


def unloaded_weights_are_zero(monkeypatch):
    monkeypatch.setattr(torch, "empty", torch.zeros)


@pytest.mark.slow
def test_three_text_encoders(clips, monkeypatch):
    unloaded_weights_are_zero(monkeypatch)
    names = [*clips, saved(t5, "text_encoders")]
    own = numbered(names, "clip_name") | {"type": "flux"}

    def t5_alone(clip):
        """The small ones' widths do not match."""
        return clip.encode_from_tokens(clip.tokenize("a lighthouse") | {"l": [], "g": []})

    stock = numbered(names, "clip_name1")
    assert_all_agree("TripleCLIPLoader", stock, "LoadquantTextEncoderLoader", own, {"t5xxl"}, t5_alone)


@pytest.mark.sweep
def test_four_text_encoders(clips, monkeypatch):
    unloaded_weights_are_zero(monkeypatch)
    state = shrink(monkeypatch, llama.Llama2, num_hidden_layers=2, vocab_size=128256)
    names = [*clips, saved(t5, "text_encoders"), save("text_encoders", "llama", state)]

    def with_llama(clip):
        extra = clip.encode_from_tokens(clip.tokenize("a lighthouse"), return_dict=True)
        return torch.cat([extra["cond"].flatten(), extra["conditioning_llama3"].flatten()])

    own = numbered(names, "clip_name") | {"type": "sd3"}
    stock = numbered(names, "clip_name1")
    assert_all_agree("QuadrupleCLIPLoader", stock, "LoadquantTextEncoderLoader", own, {"t5xxl", "llama"}, with_llama)


@pytest.mark.slow
def test_ltx_text_encoder_leaves_the_checkpoint_alone(monkeypatch):
    vision = {"num_channels": 3, "hidden_act": "gelu", "hidden_size": 32, "image_size": 28, "intermediate_size": 32}
    vision |= {"model_type": "siglip_vision_model", "num_attention_heads": 2, "num_hidden_layers": 1, "patch_size": 14}
    monkeypatch.setattr(llama.Gemma3_12B_Config, "vision_config", vision)
    # ComfyUI tells Gemma 3 12B by its 48th block.
    gemma = shrink(monkeypatch, llama.Gemma3_12B, num_hidden_layers=48, vocab_size=64)
    tokenizer = io.BytesIO()
    sentences = iter(["a lighthouse in the fog"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=tokenizer, model_type="char", vocab_size=16, minloglevel=2
    )
    gemma["spiece_model"] = torch.tensor(list(tokenizer.getvalue()), dtype=torch.uint8)
    projection = {"text_embedding_projection.aggregate_embed.weight": random_weight(64, 256 * 49)}
    build = comfy.text_encoders.lt.LTXAVTEModel.__init__

    def build_small(self, **options):
        build(self, **options)
        sizes = {"bias": False, "dtype": options["dtype"], "device": options["device"]}
        self.text_embedding_projection = self.gemma3_12b.operations.Linear(256 * 49, 64, **sizes)

    monkeypatch.setattr(comfy.text_encoders.lt.LTXAVTEModel, "__init__", build_small)
    inputs = {
        "text_encoder": save("text_encoders", "gemma", gemma),
        "ckpt_name": save(
            "checkpoints", "ltx", projection | {"model.diffusion_model.0.fc.weight": random_weight(256, 256)}
        ),
    }

    def briefly(clip):
        tokens = {name: [rows[0][-16:]] for name, rows in clip.tokenize("a lighthouse").items()}
        with torch.inference_mode():
            return clip.encode_from_tokens(tokens)

    own = assert_all_agree(
        "LTXAVTextEncoderLoader", inputs, "LoadquantLtxTextEncoderLoader", inputs, {"gemma3_12b"}, briefly, blocks=48
    )
    assert "gemma" in save_quantized("text_encoders", "ltx-encoder", clip=own)


@pytest.mark.parametrize(("device", "expected"), [("default", "meta"), ("cpu", "cpu")])
def test_device_cpu_keeps_a_text_encoder_off_the_card(small_text_encoders, monkeypatch, device, expected):
    monkeypatch.setattr(comfy.model_management, "text_encoder_device", lambda: torch.device("meta"))
    inputs = {"clip_name": saved(t5, "text_encoders"), "type": "mochi", "device": device}
    own, _ = run("LoadquantTextEncoderLoader", format="int8", **inputs)
    (switched,), _ = with_switch("CLIPLoader", "int8", **inputs)
    assert [patcher.load_device.type for patcher in (own.patcher, switched.patcher, rebuilt(own.patcher))] == [
        expected
    ] * 3


def sharded(folder, subfolder, state):
    """Saves it as diffusers does. Returns the names of the index and the shards."""
    stem = "diffusion_pytorch_model"
    shards = [f"{stem}-{number:05}-of-00003.safetensors" for number in (1, 2, 3)]
    weight_map = {key: shards[place % 3] for place, key in enumerate(state)}
    path_of(folder, subfolder).mkdir(parents=True)
    for shard in shards:
        own = {key: tensor for key, tensor in state.items() if weight_map[key] == shard}
        save_file(own, path_of(folder, subfolder) / shard, {"format": "pt"})
    (path_of(folder, subfolder) / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return [os.path.join(subfolder, name) for name in (f"{stem}.safetensors.index.json", *shards)]


@pytest.mark.parametrize("build", sampled([flux, flux_with_diffusers_names], [flux_with_diffusers_names]))
def test_a_sharded_model_loads_from_its_index_or_any_shard(build):
    names = sharded("diffusion_models", f"{build.__name__} [shards]", build())
    expected = load(saved(flux), format="int8").model.state_dict()
    assert set(names) <= set(
        nodes.NODE_CLASS_MAPPINGS["LoadquantDiffusionLoader"].INPUT_TYPES()["required"]["unet_name"][0]
    )
    for name in names:
        assert_same_state(load(name, format="int8").model.state_dict(), expected)
    (unconverted,), _ = with_switch("UNETLoader", "auto", unet_name=names[2], weight_dtype="default")
    assert torch.equal(forward(unconverted), stock_output(flux))


def test_a_sharded_model_that_the_switch_leaves_is_still_whole(caplog):
    names = sharded("diffusion_models", "left shards", flux())
    (stock,) = run("UNETLoader", unet_name=saved(flux), weight_dtype="fp8_e5m2")
    for format in ("auto", "fp9"):
        (left,), report = with_switch("UNETLoader", format, unet_name=names[1], weight_dtype="fp8_e5m2")
        assert_same_state(left.model.state_dict(), stock.model.state_dict())
        assert "fp8_e5m2" not in report
    _, report = with_switch("UNETLoader", "nvfp4", unet_name=names[1], weight_dtype="fp8_e5m2")
    assert "fp8_e5m2" in report  # The report names the weight_dtype only where a conversion replaces it.
    path_of("diffusion_models", names[2]).unlink()
    _, report = with_switch("UNETLoader", "auto", unet_name=names[1], weight_dtype="default")
    assert report.warnings == ["conversion-failed"] and "00002-of-00003.safetensors" in report
    caplog.clear()


def test_the_cache_sees_a_change_in_another_shard(conversions):
    names = sharded("diffusion_models", "cached shards", flux())

    def is_hit():
        conversions.clear()
        load(names[1], format="fp8", cache_gb=1)
        return not conversions

    assert [is_hit(), is_hit()] == [False, True]
    last = path_of("diffusion_models", names[3])
    last.write_bytes(last.read_bytes()[:-2] + b"\0\0")
    assert not is_hit()


@pytest.mark.slow
def test_sharded_encoders_and_checkpoints_load(small_text_encoders):
    def clip_from(name):
        return run("LoadquantTextEncoderLoader", clip_name=name, type="mochi", format="int8")[0]

    whole = clip_from(saved(t5, "text_encoders"))
    assert torch.equal(encode(clip_from(sharded("text_encoders", "t5 shards", t5())[2])), encode(whole))
    name = sharded("checkpoints", "shards", checkpoint())[0]
    model, _, vae, _ = run("LoadquantCheckpointLoader", ckpt_name=name, format="int8")
    assert torch.equal(forward(model), forward(load(saved(flux), format="int8")))
    assert_same_state(rebuilt(vae.patcher).model.state_dict(), vae.patcher.model.state_dict())
