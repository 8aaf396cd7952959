"""What the loaders give is a working ComfyUI model."""

from functools import partial
from itertools import product

import comfy.model_management
import comfy.ops
import comfy.quant_ops
import comfy.text_encoders.llama
import comfy.utils
import kitchen
import pytest
import torch
from comfy.ldm.wan.model import WanModel
from graph import (
    FORMATS,
    WEIGHT_ERROR,
    encode,
    forward,
    load,
    needs_w4a8,
    nodes_module,
    noise,
    quantized_weights,
    rebuilt,
    run,
    save_quantized,
    stock_load,
    stock_output,
)
from library_reports import assert_shows
from small_models import (
    WIDTH,
    checkpoint,
    clip_l,
    flux,
    flux_with_diffusers_names,
    h3,
    lora,
    random_state,
    save,
    saved,
    t5,
    wan,
)
from sweeps import sampled
from tensors import assert_same_state, chosen, relative_error

import loadquant

LAYERS = {h3: 3 * 4, flux: 10 + 3, wan: 2 * 10, t5: 2 * 7}


def assert_close(actual, expected, format):
    """Rounding errors add in quadrature over a few layers. A wrong layout or scale gives an error near 1."""
    error = relative_error(actual, expected)
    assert 0 < error < 3 * WEIGHT_ERROR[format]


@pytest.mark.parametrize(
    ("family", "format"),
    sampled(product([h3, flux, wan], FORMATS), [*product([wan], FORMATS), (h3, "int8-convrot"), (flux, "nvfp4")]),
)
def test_forward_pass_is_close_to_bf16(family, format):
    model, stock = load(saved(family), format=format), stock_load(saved(family))
    assert (type(model), type(model.model)) == (type(stock), type(stock.model))
    assert len(quantized_weights(model.model)) == LAYERS[family]
    assert_close(forward(model), stock_output(family), format)


@needs_w4a8
@pytest.mark.parametrize("format", kitchen.GROUPED)
def test_the_stock_loader_runs_every_grouped_width(format):
    """A ComfyUI that lacks a width's name still loads it under that of W4A8."""
    state = flux()
    loadquant.quantize_state_dict(state, format=format)
    if kitchen.GROUPED[format] not in comfy.quant_ops.QUANT_ALGOS:
        for layer in [key.removesuffix(".comfy_quant") for key in state if key.endswith(".comfy_quant")]:
            fields = kitchen.marker(state, layer) | {"format": kitchen.GROUPED["w4a8"]}
            state[f"{layer}.comfy_quant"] = kitchen.marker_tensor(fields)
    model = stock_load(save("diffusion_models", f"flux-{format}", state))
    assert len(quantized_weights(model.model)) == LAYERS[flux]
    assert_close(forward(model), stock_output(flux), format)


def test_auto_converts_nothing_where_no_format_is_faster_and_says_why(conversions):
    model, report = run("LoadquantDiffusionLoader", unet_name=saved(wan))
    assert torch.equal(forward(model), stock_output(wan))
    assert "no-format" in conversions[0].note_codes
    assert_shows(report, conversions[0])


def test_report_says_what_was_converted_and_that_it_is_only_smaller(conversions):
    _, report = run("LoadquantDiffusionLoader", unet_name=saved(wan), format="nvfp4")
    (conversion,) = conversions
    assert (conversion.converted, conversion.speed) == (LAYERS[wan], "only-smaller")
    assert conversion.error["typical"] == pytest.approx(WEIGHT_ERROR["nvfp4"], rel=0.1)
    assert_shows(report, conversion)
    assert nodes_module("loading").HOST.machine().describe().details[0] in report


def test_a_layer_that_the_running_comfyui_loads_only_plain_is_kept(monkeypatch, conversions):
    build = WanModel.__init__

    def build_with_a_plain_layer(self, *arguments, **options):
        build(self, *arguments, **options)
        self.blocks[0].ffn[0] = comfy.ops.manual_cast.Linear(WIDTH, 4 * WIDTH, device=options["device"])

    monkeypatch.setattr(WanModel, "__init__", build_with_a_plain_layer)
    model = load(saved(wan), format="int8")
    assert len(quantized_weights(model.model)) == LAYERS[wan] - 1
    assert [layer["name"] for layer in conversions[0].layers if layer["code"] == "held"] == ["blocks.0.ffn.0.weight"]
    assert_close(forward(model), stock_output(wan), "int8")


def test_a_model_that_computes_while_it_is_built_loads(monkeypatch):
    """As ACE-Step 1.5 does, so that it cannot be built on the meta device."""
    name, build = saved(wan), WanModel.__init__  # Making the file builds the model on the meta device.

    def build_and_compute(self, *arguments, **options):
        build(self, *arguments, **options)
        torch.ones(1, device=options["device"]).item()

    monkeypatch.setattr(WanModel, "__init__", build_and_compute)
    assert len(quantized_weights(load(name, format="int8").model)) == LAYERS[wan]


@pytest.mark.parametrize("format", sampled(["fp8", "nvfp4"], ["nvfp4"]))
def test_diffusers_names_give_the_same_model(format):
    renamed, native = (load(saved(build), format=format) for build in (flux_with_diffusers_names, flux))
    assert_same_state(renamed.model.state_dict(), native.model.state_dict())


@torch.inference_mode()
def test_clones_and_rebuilt_copies_are_the_same_quantized_model():
    model = load(saved(flux), format="nvfp4")
    expected = forward(model)
    for copy in (model.clone(), rebuilt(model), model.deepclone_multigpu()):
        assert torch.equal(forward(copy), expected)


@pytest.mark.slow
def test_torch_compile_node_runs():
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    model = load(saved(wan), format="fp8")
    graphs = []

    def backend(graph, inputs, **options):
        graphs.append(graph)
        return graph

    def denoise(patcher):
        comfy.model_management.load_models_gpu([patcher])
        inputs = noise(1, 16, 1, 8, 8), torch.tensor([0.5])
        options = {"wrappers": patcher.wrappers}
        return patcher.model.apply_model(*inputs, c_crossattn=noise(1, 8, 4096), transformer_options=options)

    with torch.inference_mode():
        assert relative_error(denoise(TorchCompileModel.execute(model, backend)[0]), denoise(model)) < 1e-5
    assert graphs


@pytest.mark.parametrize("format", sampled(FORMATS, ["nvfp4", "int8-convrot"]))
def test_saved_model_loads_with_the_stock_loader(format):
    model = load(saved(wan), format=format)
    expected = forward(model)
    stock = stock_load(save_quantized("diffusion_models", f"saved-{format}-wan", model=model))
    assert len(quantized_weights(stock.model)) == LAYERS[wan]
    assert torch.equal(forward(stock), expected)


@pytest.mark.parametrize("format", sampled(FORMATS, ["nvfp4"]))
def test_text_encoder_is_close_to_bf16(small_text_encoders, format):
    name = saved(t5, "text_encoders")
    clip, _ = run("LoadquantTextEncoderLoader", clip_name=name, type="mochi", format=format)
    assert len(quantized_weights(clip.cond_stage_model)) == LAYERS[t5]
    assert_close(encode(clip), encode(run("CLIPLoader", clip_name=name, type="mochi")[0]), format)


def test_a_budget_takes_a_text_encoders_embedding(small_text_encoders):
    name = saved(t5, "text_encoders")
    clip, report = run("LoadquantTextEncoderLoader", clip_name=name, type="mochi", format="int8", budget="1MB")
    assert "t5xxl.transformer.shared" in quantized_weights(clip.cond_stage_model), report
    assert_close(encode(clip), encode(run("CLIPLoader", clip_name=name, type="mochi")[0]), "int8")


def test_a_saved_text_encoder_keeps_an_embedding_that_the_stock_lora_node_can_patch(small_text_encoders):
    inputs = {"clip_name": saved(t5, "text_encoders"), "type": "mochi", "format": "int8"}
    clip, _ = run("LoadquantTextEncoderLoader", **inputs, budget="1MB")
    assert "t5xxl.transformer.shared" in quantized_weights(clip.cond_stage_model)
    (stock,) = run("CLIPLoader", clip_name=save_quantized("text_encoders", "saved-embedding", clip=clip), type="mochi")
    assert len(quantized_weights(stock.cond_stage_model)) >= LAYERS[t5]
    name, _ = lora("embedding", "text_encoders.t5xxl.transformer.shared", t5()["shared.weight"].shape, 1.0)
    _, patched = run("LoraLoader", model=None, clip=stock, lora_name=name, strength_model=0, strength_clip=1)
    assert relative_error(encode(patched), encode(stock)) > 0.5


def test_a_budget_selects_the_embedding_before_any_layer_goes_below_8_bits(small_text_encoders, conversions):
    name = saved(t5, "text_encoders")
    eight = loadquant.plan(t5(), format="int8", recipe="t5").bytes_after
    clip, report = run("LoadquantTextEncoderLoader", clip_name=name, type="mochi", budget=f"{int(eight * 0.99)}B")
    assert "t5xxl.transformer.shared" in quantized_weights(clip.cond_stage_model), report
    assert set(chosen(conversions[0]).values()) <= {"int8", "int8-convrot", "fp8", "mxfp8"}


def test_a_format_that_this_comfyui_lacks_is_named_and_can_be_requantized():
    state = flux()
    loadquant.quantize_state_dict(state, format="w5a8")
    name = save("diffusion_models", "flux-w5a8", state)
    with pytest.raises(loadquant.LoadquantError, match=r"w5a8.*requantize"):
        load(name)
    assert_close(forward(load(name, requantize=True)), stock_output(flux), "w5a8")


@torch.inference_mode()
def test_an_embedding_that_is_also_the_head_gives_the_same_logits():
    sizes = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    build = partial(comfy.text_encoders.llama.Qwen3_06B, sizes, torch.float32, "cpu")
    source = random_state(build(comfy.ops.manual_cast))
    state = dict(source)
    loadquant.quantize_state_dict(
        state, recipe={"version": 1, "layers": [{"match": "*embed_tokens"}]}, format="int8-convrot"
    )
    logits = []
    for tensors in (state, source):
        model = build(comfy.ops.mixed_precision_ops(compute_dtype=torch.float32, full_precision_mm=True))
        model.load_state_dict(tensors, strict=False)
        logits.append(model.logits(model(torch.arange(8)[None])[0]))
    assert "model.embed_tokens.comfy_quant" in state
    assert_close(*logits, "int8")


def test_text_encoder_is_rebuilt_and_saved(small_text_encoders):
    clip, _ = run("LoadquantTextEncoderLoader", clip_name=saved(t5, "text_encoders"), type="mochi", format="int8")
    assert_same_state(rebuilt(clip.patcher).model.state_dict(), clip.patcher.model.state_dict())
    (stock,) = run("CLIPLoader", clip_name=save_quantized("text_encoders", "saved-t5", clip=clip), type="mochi")
    assert torch.equal(encode(stock), encode(clip))


def test_two_text_encoders_load_together(small_text_encoders):
    first, second = saved(clip_l, "text_encoders"), saved(t5, "text_encoders")
    clip, _ = run("LoadquantTextEncoderLoader", clip_name=first, clip_name2=second, type="flux", format="int8")
    (stock,) = run("DualCLIPLoader", clip_name1=first, clip_name2=second, type="flux")
    assert len(quantized_weights(clip.cond_stage_model.t5xxl)) == LAYERS[t5]
    assert_close(encode(clip), encode(stock), "int8")


@pytest.mark.parametrize("format", sampled(["fp8", "nvfp4"], ["fp8"]))
def test_checkpoint_gives_all_three_parts(small_text_encoders, format):
    name = saved(checkpoint, "checkpoints")
    model, clip, vae, _ = run("LoadquantCheckpointLoader", ckpt_name=name, format=format)
    _, stock_clip, stock_vae = run("CheckpointLoaderSimple", ckpt_name=name)
    assert torch.equal(forward(model), forward(load(saved(flux), format=format)))
    assert len(quantized_weights(clip.cond_stage_model)) == LAYERS[t5]
    assert_close(encode(clip), encode(stock_clip), format)
    assert_same_state(vae.get_sd(), stock_vae.get_sd())
    for patcher in (model, clip.patcher, vae.patcher):
        assert_same_state(rebuilt(patcher).model.state_dict(), patcher.model.state_dict())


def test_interrupt_stops_the_load_and_the_next_one_works(monkeypatch):
    seen = []

    def press_cancel(value, total, *preview, **node):
        seen.append(value / total)
        comfy.model_management.interrupt_current_processing()

    with monkeypatch.context() as patch, pytest.raises(comfy.model_management.InterruptProcessingException):
        patch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", press_cancel)
        load(saved(flux), format="fp8")
    assert 0 <= max(seen) < 0.5
    assert len(quantized_weights(load(saved(flux), format="fp8").model)) == LAYERS[flux]


def test_a_text_encoders_report_has_no_timings(small_text_encoders):
    names = {"clip_name": saved(t5, "text_encoders"), "clip_name2": saved(clip_l, "text_encoders")}
    _, report = run("LoadquantTextEncoderLoader", **names, type="flux", format="fp8")
    assert report.outcomes == ["quantized", "not-supported"]
    assert not set(nodes_module("loading").HOST.machine().describe().details) & set(report.cards[0]["details"])
