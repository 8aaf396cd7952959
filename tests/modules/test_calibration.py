"""The argument `calibration`, on small transformers and diffusers models."""

import copy
import pickle
import shutil
import string
import sys
from unittest import mock

import diffusers
import pytest
import tokenizers
import torch
import transformers
from diffusion_models import FLUX
from refusals import refused
from safetensors.torch import load_file, save_file
from tensors import chosen, relative_error
from torch_modules.module_checks import quantized_layers
from transformers import AutoModelForCausalLM

import loadquant
from loadquant import ErrorCode, LoadquantConfig
from loadquant.__main__ import main
from loadquant._torch import _profile_file
from loadquant._torch._calibration import _in_memory, _inputs, _language, _source

pytestmark = pytest.mark.filterwarnings("ignore:.*too few tokens")
IDS = torch.randint(100, (4, 32), generator=torch.Generator().manual_seed(5))
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(_language, "SAMPLED_TOKENS", 16)
    for module in (_language, _inputs):
        monkeypatch.setattr(module, "PASSAGES", [text[:40] for text in module.PASSAGES[:8]])
    monkeypatch.setattr(_inputs, "PIPELINE_LIMITS", {"num_inference_steps": 2})


def character_tokenizer():
    vocabulary = {letter: index for index, letter in enumerate(["?", *string.ascii_letters, *string.digits, " "])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="?", model_max_length=64)


def write(model, folder):
    for name, norm in model.named_parameters():
        if "norm" in name.lower():
            norm.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    character_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, vocab_size=128, tie_word_embeddings=True, initializer_range=0.05)
    return write(transformers.LlamaForCausalLM(config).bfloat16(), tmp_path_factory.mktemp("llama"))


def load(folder, format="w4a8", loader=AutoModelForCausalLM, **options):
    return loader.from_pretrained(folder, quantization_config=LoadquantConfig(format, target="none", **options))


def quantize(model, **options):
    return loadquant.quantize_model(model, **{"format": "w4a8", "target": "none", **options})


@torch.no_grad()
def divergence(model, original, ids=IDS):
    ours, theirs = (it(ids).logits.float().log_softmax(-1) for it in (model, original))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.state_dict().values(), other.state_dict().values(), strict=True))


def spy(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def test_auto_reduces_the_error_and_the_report_measures_it(llama):
    original, model = AutoModelForCausalLM.from_pretrained(llama), load(llama, calibration="auto")
    report = model.loadquant_report
    assert report.profile["guided"] == report.converted == 14
    assert report.quality["metric"] == "kl" and report.to_dict()["quality"] == report.quality
    assert report.summary["quality"] in str(report) and report.summary["quality"] in report.details()
    assert 0.5 < report.quality["value"] / divergence(model, original) < 1.5
    assert load(llama).loadquant_report.quality is None


def test_svdquant_is_calibrated_while_loading_and_is_saved(llama, tmp_path):
    original, model = AutoModelForCausalLM.from_pretrained(llama), load(llama, "svdquant", calibration="auto", rank=16)
    assert set(chosen(model.loadquant_report).values()) == {"svdquant"} and model.loadquant_report.converted == 14
    assert divergence(model, original) < divergence(load(llama, "int4-convrot", calibration="auto"), original)
    quantize(original, format="svdquant", calibration="auto", rank=16)
    assert same_weights(original, model)
    model.save_pretrained(tmp_path / "saved")
    assert divergence(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), model) == 0
    recipe = {"version": 1, "format": "svdquant", "layers": [{"match": "*_proj.weight"}]}
    assert same_weights(load(llama, "auto", recipe=recipe, calibration="auto", rank=16), model)
    with refused(ErrorCode.INVALID_OPTIONS, "svdquant", "profile"):
        load(llama, "svdquant")


def test_the_quality_is_the_divergence_on_inputs_that_were_not_recorded(llama):
    original, model = AutoModelForCausalLM.from_pretrained(llama), load(llama, calibration=IDS.split(1))
    assert model.loadquant_report.profile["tokens"] == 3 * 32
    assert model.loadquant_report.quality["value"] == pytest.approx(divergence(model, original, IDS[3:]), rel=0.1)


def test_a_second_load_skips_the_work_and_a_fresh_one_repeats_it_exactly(llama, tmp_path):
    state = torch.random.get_rng_state()
    first = load(llama, calibration="auto")
    assert torch.equal(torch.random.get_rng_state(), state)
    with mock.patch.object(transformers.LlamaForCausalLM, "forward", side_effect=AssertionError):
        renamed = load(shutil.copytree(llama, tmp_path / "renamed"), calibration="auto")
    shutil.rmtree(tmp_path / "cache")
    torch.manual_seed(1)
    for model in (renamed, load(llama, calibration="auto")):
        assert same_weights(model, first) and model.loadquant_report.quality == first.loadquant_report.quality


def test_other_weights_inputs_or_damage_miss_the_cache(llama, tmp_path):
    tuned = shutil.copytree(llama, tmp_path / "tuned")
    state = load_file(llama / "model.safetensors")
    state["model.norm.weight"] = state["model.norm.weight"].index_fill(0, torch.tensor(200), 3)
    save_file(state, tuned / "model.safetensors")
    with spy(_source, "record") as recording:
        four_bits = load(llama, calibration=["one text", "another"]).loadquant_report.quality
        eight_bits = load(llama, "int8", calibration=["one text", "another"]).loadquant_report.quality
        assert recording.call_count == 1 and eight_bits["value"] < four_bits["value"] / 4
        for name in ("profile.safetensors", "held-back.bin"):
            path = next((tmp_path / "cache").rglob(name))
            path.write_bytes(path.read_bytes()[:-100] + bytes(range(100)))
            assert load(llama, calibration=["one text", "another"]).loadquant_report.quality == four_bits
        load(llama, calibration=["one text", "a third"])
        load(tuned, calibration=["one text", "another"])
        assert recording.call_count == 5


def test_a_cache_that_cannot_be_written_is_not_needed(llama, tmp_path):
    (tmp_path / "cache").write_text("")
    assert load(llama, calibration="auto").loadquant_report.quality["value"] > 0


def test_a_model_that_does_not_fit_is_recorded_quantized_and_converted_from_the_source(llama, tmp_path):
    batches = IDS.split(1)
    fitting = load(llama, calibration=batches)
    shutil.rmtree(tmp_path / "cache")
    config = LoadquantConfig("w4a8", target="none", calibration=batches)
    with spy(_source, "record") as recording:
        memory = {"device_map": "auto", "max_memory": {"cpu": "1500KB"}}
        model = AutoModelForCausalLM.from_pretrained(llama, quantization_config=config, **memory)
    assert len(quantized_layers(recording.call_args.args[0])) >= 14
    original = AutoModelForCausalLM.from_pretrained(llama)
    assert divergence(model, original) < 1.15 * divergence(fitting, original)
    assert model.loadquant_report.quality["value"] == pytest.approx(divergence(model, original, IDS[3:]), rel=0.1)


def test_quantize_model_leaves_the_model_as_it_was_apart_from_the_weights(llama):
    model = AutoModelForCausalLM.from_pretrained(llama).train()
    with spy(_in_memory, "record") as recording, torch.inference_mode():
        reports = [quantize(it, calibration="auto") for it in (copy.deepcopy(model), model)]
    assert recording.call_count == 1 and reports[0].quality == reports[1].quality is not None
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert model.model.norm.weight.requires_grad and model.model.norm.weight.grad is None


def test_a_function_may_generate(llama):
    def run(model):
        for ids in IDS.split(1):
            model.generate(ids, max_new_tokens=2, min_new_tokens=2, do_sample=False)

    report = load(llama, calibration=run).loadquant_report
    assert report.profile["tokens"] == 3 * 32 + 4 and report.quality["metric"] == "kl"


def test_token_ids_give_the_same_result_in_any_container(llama):
    expected = load(llama, calibration=IDS.split(1))
    for batches in (list(IDS.numpy()), IDS.tolist(), [{"input_ids": ids} for ids in IDS.tolist()]):
        assert same_weights(load(llama, calibration=batches), expected)


def test_a_model_keeps_none_of_its_inputs(llama):
    assert b"a private text" not in pickle.dumps(load(llama, calibration=["a private text", "another"]))
    assert pickle.dumps(load(llama, calibration=lambda model: model(IDS)))


def test_no_quality_is_reported_without_the_original(llama):
    partly = AutoModelForCausalLM.from_pretrained(llama)
    quantize(partly, include="*.mlp.*")
    assert quantize(partly, calibration=IDS.split(1)).quality is None
    with_new_head = load(llama, loader=transformers.AutoModelForSequenceClassification, calibration=IDS.split(1))
    assert with_new_head.loadquant_report.profile["guided"] == 14 and with_new_head.loadquant_report.quality is None


def test_an_encoder_and_decoder_are_measured_together_or_not_at_all():
    sizes = {"vocab_size": 128, "d_model": 256, "d_ff": 256, "num_layers": 1, "num_heads": 4}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    batches = [{"input_ids": ids, "labels": ids} for ids in IDS.split(1)]
    assert quantize(copy.deepcopy(model), include="encoder.*", calibration=batches).quality["value"] > 0
    assert quantize(model, calibration=lambda: [model.generate(IDS, max_new_tokens=2) for _ in "ab"]).quality is None


def test_nothing_is_calibrated_if_nothing_is_quantized(llama):
    model = AutoModelForCausalLM.from_pretrained(llama)
    assert quantize(model, budget="1GB", calibration=lambda: pytest.fail("it ran")).converted == 0


class TwoBranches(torch.nn.Module):
    """Two equal layers, of which one hardly affects the output."""

    def __init__(self, loud, finish=lambda output: output):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(256, 256, bias=False) for _ in range(2))
        self.gains, self.finish = [1 if index == loud else 0.01 for index in range(2)], finish

    def forward(self, inputs):
        return self.finish(sum(gain * block(inputs) for gain, block in zip(self.gains, self.blocks)))


BATCHES = list(torch.randn(3, 600, 256, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("loud", [0, 1])
def test_a_budget_gives_its_bits_to_the_layer_that_matters(loud):
    model = TwoBranches(loud)
    expected = model(BATCHES[2])
    report = quantize(model, format="auto", recipe="all-linear", budget=108_000, calibration=BATCHES)
    bits = {it["name"]: it["bits"] for it in loadquant.formats()}
    assert [bits[chosen(report)[f"blocks.{index}.weight"]] for index in (loud, 1 - loud)] == [8, 4]
    assert report.quality["metric"] == "relative-error"
    assert report.quality["value"] == pytest.approx(relative_error(model(BATCHES[2]), expected), rel=0.02)


def test_equal_weights_that_are_used_differently_do_not_share_a_calibration():
    with spy(_in_memory, "record") as recording:
        for loud in (0, 1, 0):
            quantize(TwoBranches(loud), recipe="all-linear", calibration=BATCHES)
    assert recording.call_count == 2


def test_a_model_without_gradients_is_still_calibrated():
    report = quantize(TwoBranches(0, torch.Tensor.detach), recipe="all-linear", calibration=BATCHES)
    assert report.profile["guided"] == 2 and 0.03 < report.quality["value"] < 0.1


@pytest.mark.parametrize(
    ("kind", "metric"),
    [("BertModel", "relative-error"), ("T5EncoderModel", "relative-error"), ("T5ForConditionalGeneration", "kl")],
)
def test_auto_for_other_text_models(tmp_path, kind, metric):
    torch.manual_seed(0)
    t5 = transformers.T5Config(
        vocab_size=128, d_model=256, d_ff=256, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    config = transformers.BertConfig(**SIZES, vocab_size=128) if kind == "BertModel" else t5
    loader = getattr(transformers, kind)
    report = load(write(loader(config), tmp_path / "model"), loader=loader, calibration="auto").loadquant_report
    assert report.profile["guided"] == report.converted > 0 and report.quality["metric"] == metric
    # T5 never calls the module that owns its tied embedding.
    sensitivity = _profile_file.read(next(tmp_path.rglob("profile.safetensors"))).sensitivity
    assert ("shared.weight" if kind.startswith("T5") else "embeddings.word_embeddings.weight") in sensitivity


def test_stacked_experts_get_a_sensitivity(tmp_path, monkeypatch):
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=4, vocab_size=128, num_local_experts=4)
    folder = write(transformers.MixtralForCausalLM(config), tmp_path / "model")
    monkeypatch.setattr(sys, "argv", ["loadquant", "calibrate", str(folder), str(tmp_path / "profile")])
    main()
    sensitivity = _profile_file.read(tmp_path / "profile").sensitivity
    assert sum("experts" in key for key in sensitivity) == 4 and "model.embed_tokens.weight" in sensitivity
    # The routers are in no profile. They must not make it look like another model's when few other layers are left.
    model, options = AutoModelForCausalLM.from_pretrained(folder), {"profile": tmp_path / "profile", "budget": "1%"}
    quantize(model, exclude="*.1.self_attn.o_proj.*", **options)
    assert quantize(model, **options).profile["guided"] == 1


@pytest.mark.parametrize(
    "value", ["profile.safetensors", [], [" "], ["text", IDS], [1, 2], [[{"role": "user"}]], 5, range(10**9)]
)
def test_a_wrong_argument_is_refused_at_once(value):
    with refused(ErrorCode.INVALID_OPTIONS):
        LoadquantConfig(calibration=value)


def test_a_model_without_built_in_inputs_asks_for_them():
    model = TwoBranches(0)
    for calibration in ("auto", ["a text"], [torch.zeros(4, 100)], lambda: None):
        with refused(ErrorCode.INVALID_OPTIONS, "TwoBranches"):
            quantize(model, recipe="all-linear", calibration=calibration)
    with refused(ErrorCode.INVALID_OPTIONS, "calibration", "profile"):
        quantize(model, calibration=BATCHES, profile="a.safetensors")
    assert not quantized_layers(model)


def test_a_language_model_needs_no_tokenizer_but_texts_do(llama, tmp_path):
    bare = shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert load(bare, calibration="auto").loadquant_report.profile["guided"] == 14
    with refused(ErrorCode.INVALID_OPTIONS, "tokenizer"):
        load(bare, calibration=["a text"])


@pytest.fixture(scope="module")
def pipeline_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    torch.manual_seed(0)
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**SIZES, vocab_size=128, eos_token_id=2))
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(256,),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        cross_attention_dim=256,
    )
    parts = {"vae": diffusers.AutoencoderKL(block_out_channels=(32,)), "text_encoder": encoder, "unet": unet}
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(
        **parts, **absent, tokenizer=character_tokenizer(), scheduler=scheduler
    )
    pipeline.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("fits", [True, False])
def test_a_pipeline_is_calibrated_once_as_a_whole(pipeline_folder, monkeypatch, fits):
    if not fits:
        monkeypatch.setattr(_source, "memory_limits", lambda *_: {"cpu": 4_000_000})
    with spy(_source, "record") as recording:
        pipelines = [load(pipeline_folder, loader=diffusers.DiffusionPipeline, calibration="auto") for _ in range(2)]
    assert recording.call_count == 1
    for name in ("unet", "text_encoder"):
        first, second = (getattr(pipeline, name).loadquant_report for pipeline in pipelines)
        assert first.profile["guided"] == first.converted > 0 and first.quality == second.quality
        assert 0 < first.quality["value"] < 0.2


def test_a_pipelines_text_encoder_finds_its_tokenizer(pipeline_folder):
    config = LoadquantConfig("int8", target="none", calibration="auto")
    for folder, subfolder in [(pipeline_folder, "text_encoder"), (pipeline_folder / "text_encoder", "")]:
        model = transformers.CLIPTextModel.from_pretrained(folder, subfolder=subfolder, quantization_config=config)
        assert 0 < model.loadquant_report.quality["value"] < 0.03


def test_a_pipeline_that_fits_its_budget_does_not_run(pipeline_folder):
    options = {"loader": diffusers.DiffusionPipeline, "calibration": lambda: pytest.fail("it ran")}
    with pytest.warns(UserWarning):
        assert not quantized_layers(load(pipeline_folder, budget="1GB", **options).unet)


@pytest.mark.slow
def test_quantize_model_takes_a_pipeline_and_prompts(pipeline_folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(pipeline_folder)
    report = quantize(pipeline, calibration=["a cat", "a dog", "a boat"])
    assert report is pipeline.unet.loadquant_report and report.quality["metric"] == "relative-error"
    assert pipeline.text_encoder.loadquant_report.profile["tokens"] == 4 * 64 and not quantized_layers(pipeline.vae)


def test_svdquant_names_a_component_that_never_ran_and_changes_nothing(pipeline_folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(pipeline_folder)
    with refused(ErrorCode.INVALID_OPTIONS, "unet", "svdquant"):
        quantize(pipeline, format="svdquant", rank=4, calibration=lambda it: it.text_encoder(IDS[:, :8] % 50))
    assert not quantized_layers(pipeline.text_encoder)


def test_a_diffusers_model_takes_batches(tmp_path):
    torch.manual_seed(0)
    FLUX[0](**FLUX[1]).save_pretrained(tmp_path / "flux")
    with refused(ErrorCode.INVALID_OPTIONS, "FluxTransformer2DModel"):
        load(tmp_path / "flux", loader=FLUX[0], calibration="auto")
    batches = [FLUX[2](torch.randn) for _ in range(3)]
    assert 0 < load(tmp_path / "flux", loader=FLUX[0], calibration=batches).loadquant_report.quality["value"] < 0.2


def test_the_command_writes_the_profile_that_auto_uses(llama, tmp_path, monkeypatch):
    path = tmp_path / "new" / "llama.profile"
    monkeypatch.setattr(sys, "argv", ["loadquant", "calibrate", str(llama), str(path)])
    main()
    options = {"format": "auto", "budget": "33%"}
    assert same_weights(load(llama, profile=path, **options), load(llama, calibration="auto", **options))
    assert loadquant.convert(llama, tmp_path / "served", format="nvfp4", profile=path).profile["guided"] == 14


def test_the_command_refuses_to_overwrite_a_model_before_it_starts(llama, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["loadquant", "calibrate", "missing/model", str(llama / "model.safetensors")])
    with pytest.raises(SystemExit, match=r"model\.safetensors"):
        main()
