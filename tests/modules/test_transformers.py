"""Small models, as transformers loads, adapts and saves them."""

from unittest import mock

import peft
import pytest
import torch
import transformers
from refusals import refused
from safetensors.torch import load_file, save_file
from sweeps import sampled
from torch_modules.module_checks import quantized_layers
from transformers import AutoModel, AutoModelForCausalLM
from transformers.quantizers import auto

import loadquant
from loadquant import ErrorCode, LoadquantConfig

IDS = torch.arange(12)[None]


def write_llama(folder, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config)
    for name, norm in model.named_parameters():
        if "norm" in name:
            norm.data.uniform_(0.5, 1.5)
    model.bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def load(folder, format="int8-convrot", **options):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=LoadquantConfig(format, **options))


def test_a_tied_head_stays_tied(llama):
    recipe = {"version": 1, "layers": [{"match": "*"}]}
    later = AutoModelForCausalLM.from_pretrained(llama)
    loadquant.quantize_model(later, format="int8-convrot", recipe=recipe)
    for model in [load(llama, recipe=recipe), later]:
        assert len(quantized_layers(model)) == 14 and model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("format", sampled(["int8-convrot", "nvfp4", "w4a8"], ["nvfp4"]))
def test_a_model_is_saved_and_reloaded(llama, tmp_path, format):
    later = AutoModelForCausalLM.from_pretrained(llama)
    assert loadquant.quantize_model(later, format=format).converted == 14
    for number, model in enumerate([load(llama, format), later]):
        model.save_pretrained(tmp_path / str(number), max_shard_size="300KB")
        again, keys = AutoModelForCausalLM.from_pretrained(tmp_path / str(number), output_loading_info=True)
        assert torch.equal(again(IDS).logits, later(IDS).logits) and not any(keys.values())
        again.save_pretrained(tmp_path / "again")
        assert torch.equal(AutoModel.from_pretrained(tmp_path / "again")(IDS)[0], later.model(IDS)[0])


def test_a_weight_that_is_fused_in_the_file_is_saved_with_one_part_quantized(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
    transformers.NomicBertModel(transformers.NomicBertConfig(**sizes, vocab_size=64)).save_pretrained(tmp_path / "a")
    model = AutoModel.from_pretrained(tmp_path / "a", quantization_config=LoadquantConfig("int8", exclude="*.k_proj"))
    assert [name[-6:] for name in quantized_layers(model) if "attn" in name] == ["q_proj", "v_proj", "o_proj"]
    model.save_pretrained(tmp_path / "b")
    assert torch.equal(AutoModel.from_pretrained(tmp_path / "b")(IDS)[0], model(IDS)[0])


def test_a_float32_layer_still_computes_in_float32_after_reloading(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=256, d_kv=64, d_ff=512, num_layers=1, num_heads=4)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path / "a")
    model = transformers.T5EncoderModel.from_pretrained(tmp_path / "a", dtype=torch.float16)
    loadquant.quantize_model(model, format="int8", recipe="all-linear", target="none")
    model.save_pretrained(tmp_path / "b")
    again = transformers.T5EncoderModel.from_pretrained(tmp_path / "b", dtype=torch.float16)
    assert again.encoder.block[0].layer[1].DenseReluDense.wo.weight_dtype == torch.float32
    assert torch.equal(again(IDS)[0], model(IDS)[0])


def test_a_model_with_nothing_converted_is_saved_as_a_float_one(llama, tmp_path):
    with pytest.warns(UserWarning, match="LlamaForCausalLM"):
        model = load(llama, "auto", target="none")
    assert "no-format" in model.loadquant_report.note_codes
    model.half().save_pretrained(tmp_path)
    assert load(tmp_path).loadquant_report.converted == 14


@pytest.mark.parametrize("options", [{}, {"budget": "50%"}, {"format": "int8"}])
def test_a_model_with_no_layer_to_convert_gets_the_true_cause_and_no_format_is_timed(options, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    report = loadquant.quantize_model(torch.nn.LSTM(256, 256), **options)
    assert report.converted == 0 and "no-format" not in report.note_codes
    assert "LSTM" in report.notes[report.note_codes.index("nothing-to-convert")]
    assert not any(tmp_path.iterdir())


def test_the_config_refuses_another_engine():
    with refused(ErrorCode.INVALID_OPTIONS, "comfyui"):
        LoadquantConfig(engine="comfyui")


def test_the_config_of_another_model_is_refused(llama):
    config = load(llama).config.quantization_config
    with refused(ErrorCode.INVALID_ARGUMENT, "LoadquantConfig"):
        AutoModelForCausalLM.from_pretrained(llama, quantization_config=config)


def test_any_error_of_a_layer_reaches_the_caller(llama, monkeypatch):
    monkeypatch.setattr("loadquant._torch._layout.allocate", mock.Mock(side_effect=MemoryError("made up")))
    with pytest.raises(MemoryError, match="made up"):
        load(llama, target="none")


def test_an_old_transformers_gives_the_upgrade_command(llama, monkeypatch):
    monkeypatch.setattr("loadquant._torch._for_transformers.transformers.__version__", "5.3.0")
    with refused(ErrorCode.UNSUPPORTED, "pip install --upgrade transformers"):
        load(llama)


def test_a_saved_model_does_not_load_without_loadquant(llama, tmp_path, monkeypatch):
    load(llama).save_pretrained(tmp_path)
    AutoModelForCausalLM.from_pretrained(tmp_path)
    # These two entries are all that transformers knows of loadquant.
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "loadquant")
    monkeypatch.delitem(auto.AUTO_QUANTIZER_MAPPING, "loadquant")
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def edited(folder, target, edit):
    state = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    edit(state)
    target.mkdir()
    save_file(state, target / "model.safetensors")
    (target / "config.json").write_text((folder / "config.json").read_text())
    return target


def test_a_damaged_model_is_refused_with_the_layers_name(llama, tmp_path):
    layer = "model.layers.1.mlp.up_proj"
    with refused(ErrorCode.NON_FINITE, tensor=f"{layer}.weight"):
        load(edited(llama, tmp_path / "nan", lambda state: state[f"{layer}.weight"].fill_(torch.nan)))
    with refused(ErrorCode.INVALID_TENSOR, tensor=f"{layer}.weight"):
        load(edited(llama, tmp_path / "cut", lambda state: state.update({f"{layer}.weight": torch.ones(256, 256)})))
    load(llama).save_pretrained(tmp_path / "saved")
    with refused(ErrorCode.INVALID_FILE, tensor=f"{layer}.weight"):
        load(edited(tmp_path / "saved", tmp_path / "short", lambda state: state.pop(f"{layer}.packed")))


@pytest.mark.filterwarnings("ignore::UserWarning")  # The recording is short.
def test_a_profile_of_another_model_is_refused(llama, tmp_path):
    source, profile = AutoModelForCausalLM.from_pretrained(llama), tmp_path / "profile.safetensors"
    with loadquant.record(source) as recording, torch.no_grad():
        source(torch.arange(1024)[None] % 256)
    recording.save(profile)
    report = load(llama, "nvfp4", profile=profile).loadquant_report
    assert report.profile["guided"] == 14 and not report.warnings
    other = write_llama(tmp_path / "other", seed=1)
    with refused(ErrorCode.INVALID_OPTIONS):
        load(other, "nvfp4", profile=profile)


@torch.no_grad()
def test_a_smoothed_model_takes_a_lora_and_is_saved_and_decoded(llama, tmp_path):
    source = AutoModelForCausalLM.from_pretrained(llama)
    with loadquant.record(source) as profile:
        source(torch.arange(1024)[None] % 256)
    profile.save(tmp_path / "profile.safetensors")
    model = load(llama, "int8", profile=tmp_path / "profile.safetensors")
    assert model.loadquant_report.profile["smoothed"] == 14
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")(IDS).logits, model(IDS).logits)
    assert loadquant.inspect(tmp_path / "saved", against=llama).faults == []
    loadquant.convert(tmp_path / "saved", tmp_path / "decoded", format="bf16")

    logits = []
    for base in (source, model, AutoModelForCausalLM.from_pretrained(tmp_path / "decoded")):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
        logits.append(peft.get_peft_model(base, config)(IDS).logits.float())
    assert all((other - logits[0]).norm() < 0.04 * logits[0].norm() for other in logits[1:])


def test_a_lora_trains_and_is_not_merged(llama):
    model = peft.get_peft_model(load(llama), peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
    optimizer, losses = torch.optim.Adam([it for it in model.parameters() if it.requires_grad], lr=0.003), []
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    assert model.base_model.model.model.layers[0].self_attn.q_proj.lora_B["default"].weight.any()
    with refused(ErrorCode.UNSUPPORTED, tensor="model.layers.0.self_attn.q_proj.weight"):
        model.merge_and_unload()


def test_a_layer_that_peft_trains_in_full_is_skipped_or_refused(llama):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    with refused(ErrorCode.UNSUPPORTED, tensor="model.layers.0.mlp.down_proj.weight"):
        peft.get_peft_model(load(llama), config)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config)
    assert loadquant.quantize_model(model, format="int8", recipe="all-linear").converted == 12
    assert not any("down_proj" in name for name in quantized_layers(model))
