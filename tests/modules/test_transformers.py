"""SmolLM2 and flan-t5-base, as transformers loads, runs and saves them."""

import json
import pydoc_data.topics
import subprocess
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from small_modules import ERRORS, quantized_layers
from tensors import relative_error
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import loadquant
from loadquant import LoadquantConfig, LoadquantError

QUICK = ["int8-convrot", "nvfp4"]
FORMATS = [format if format in QUICK else pytest.param(format, marks=pytest.mark.sweep) for format in ERRORS]
IDS = torch.arange(12)[None]


def check_each_layer(kind, folder, format, count, inputs):
    """Each layer, given the inputs that it has in the source, is within its format's error. Returns both outputs."""
    source = kind.from_pretrained(folder, dtype=torch.float32)
    model = kind.from_pretrained(folder, dtype=torch.float32, quantization_config=LoadquantConfig(format))
    layers, errors = quantized_layers(model), []
    assert len(layers) == model.loadquant_report.converted == count and not model.loadquant_report.warnings
    for name, layer in layers.items():
        source.get_submodule(name).register_forward_hook(
            lambda _, given, output, layer=layer: errors.append(relative_error(layer(*given), output))
        )
    with torch.no_grad():
        expected, logits = source(**inputs).logits, model(**inputs).logits
    assert len(errors) == count and 0 < torch.tensor(errors).median() < 1.5 * ERRORS[format] and max(errors) < 1
    assert logits.isfinite().all()
    return logits, expected


@pytest.mark.parametrize("format", FORMATS)
def test_smollm_in_each_format(smollm_folder, format):
    inputs = AutoTokenizer.from_pretrained(smollm_folder)("The capital of France is", return_tensors="pt")
    logits, expected = check_each_layer(AutoModelForCausalLM, smollm_folder, format, 210, inputs)
    assert ERRORS[format] >= 0.2 or expected[0, -1].argmax() in logits[0, -1].topk(3).indices


@pytest.mark.parametrize("format", FORMATS)
def test_flan_t5_in_each_format(flan_t5_folder, format):
    tokenizer = AutoTokenizer.from_pretrained(flan_t5_folder)
    inputs = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    inputs["labels"] = tokenizer("Das Haus ist klein.", return_tensors="pt").input_ids
    logits, expected = check_each_layer(AutoModelForSeq2SeqLM, flan_t5_folder, format, 216, inputs)
    assert ERRORS[format] >= 0.2 or torch.equal(logits.argmax(-1), expected.argmax(-1))


@pytest.mark.sweep
@torch.no_grad()
def test_smollm_generates_with_a_profile_and_without(smollm_folder, root, tmp_path):
    tokenizer, profile = AutoTokenizer.from_pretrained(smollm_folder), tmp_path / "profile.safetensors"

    def tokens(text, count):
        return tokenizer(" ".join(text.split())[:8000], return_tensors="pt").input_ids[:, :count]

    def load(config=None):
        return AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32, quantization_config=config)

    source, scored = load(), tokens((root / "LICENSE-APACHE").read_text(), 128)
    with loadquant.record(source) as recording:
        source.model(tokens(pydoc_data.topics.topics["compound"], 1100))
    recording.save(profile)
    expected, divergences = source(scored).logits.log_softmax(-1), []
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    for path in [None, profile]:
        model = load(LoadquantConfig("nvfp4", profile=path))
        assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0])
        divergences.append((expected.exp() * (expected - model(scored).logits.log_softmax(-1))).sum(-1).mean())
    assert divergences[1] < 0.8 * divergences[0]


def write_llama(folder, seed=0, hidden=256, layers=2):
    torch.manual_seed(seed)
    sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": layers, "vocab_size": 256}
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


@pytest.mark.parametrize("format", ["int8-convrot", "nvfp4", "w4a8"])
def test_it_is_saved_and_loaded_again(llama, tmp_path, format):
    later = AutoModelForCausalLM.from_pretrained(llama)
    loadquant.quantize_model(later, format=format)
    for number, model in enumerate([load(llama, format), later]):
        model.save_pretrained(tmp_path / str(number), max_shard_size="300KB")
        again, keys = AutoModelForCausalLM.from_pretrained(tmp_path / str(number), output_loading_info=True)
        assert torch.equal(again(IDS).logits, later(IDS).logits) and not any(keys.values())
        again.save_pretrained(tmp_path / "again")
        assert torch.equal(AutoModel.from_pretrained(tmp_path / "again")(IDS)[0], later.model(IDS)[0])


def test_a_weight_that_the_file_has_joined_is_saved_with_one_part_quantized(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
    transformers.NomicBertModel(transformers.NomicBertConfig(**sizes, vocab_size=64)).save_pretrained(tmp_path / "a")
    model = AutoModel.from_pretrained(tmp_path / "a", quantization_config=LoadquantConfig("int8", exclude="*.k_proj"))
    assert [name[-6:] for name in quantized_layers(model) if "attn" in name] == ["q_proj", "v_proj", "o_proj"]
    model.save_pretrained(tmp_path / "b")
    assert torch.equal(AutoModel.from_pretrained(tmp_path / "b")(IDS)[0], model(IDS)[0])


def test_a_layer_that_the_model_keeps_in_float32_computes_so_after_loading(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=256, d_kv=64, d_ff=512, num_layers=1, num_heads=4)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path / "a")
    model = transformers.T5EncoderModel.from_pretrained(tmp_path / "a", dtype=torch.float16)
    loadquant.quantize_model(model, format="int8", recipe="all-linear", target="none")
    model.save_pretrained(tmp_path / "b")
    again = transformers.T5EncoderModel.from_pretrained(tmp_path / "b", dtype=torch.float16)
    assert again.encoder.block[0].layer[1].DenseReluDense.wo.weight_dtype == torch.float32
    assert torch.equal(again(IDS)[0], model(IDS)[0])


def test_a_model_with_nothing_converted_is_saved_as_a_float_one(llama, tmp_path):
    with pytest.warns(UserWarning, match="nothing is converted"):
        load(llama, "auto", target="none").half().save_pretrained(tmp_path)
    assert load(tmp_path).loadquant_report.converted == 14


def test_the_config_of_another_model_is_refused(llama):
    with pytest.raises(LoadquantError, match="make a LoadquantConfig"):
        AutoModelForCausalLM.from_pretrained(llama, quantization_config=load(llama).config.quantization_config)


def test_any_error_of_a_layer_reaches_the_caller(llama, monkeypatch):
    monkeypatch.setattr("loadquant._layout.allocate", mock.Mock(side_effect=MemoryError("made up")))
    with pytest.raises(MemoryError, match="made up"):
        load(llama, target="none")


def test_an_old_transformers_gives_the_command(llama, monkeypatch):
    monkeypatch.setattr("loadquant._for_transformers.transformers.__version__", "4.57.1")
    with pytest.raises(LoadquantError, match="pip install --upgrade transformers"):
        load(llama)


def test_a_saved_model_does_not_load_without_loadquant(llama, tmp_path):
    load(llama).save_pretrained(tmp_path)
    script = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode != 0 and "loadquant" in done.stderr and "mismatch" in done.stderr.lower()


def edited(folder, target, edit):
    state = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    edit(state)
    target.mkdir()
    save_file(state, target / "model.safetensors")
    (target / "config.json").write_text((folder / "config.json").read_text())
    return target


def test_a_damaged_model_is_refused_by_name(llama, tmp_path):
    layer = "model.layers.1.mlp.up_proj"
    with pytest.raises(LoadquantError, match=rf"{layer}\.weight.*NaN"):
        load(edited(llama, tmp_path / "nan", lambda state: state[f"{layer}.weight"].fill_(torch.nan)))
    with pytest.raises(LoadquantError, match=rf"{layer}\.weight.*shape"):
        load(edited(llama, tmp_path / "cut", lambda state: state.update({f"{layer}.weight": torch.ones(256, 256)})))
    load(llama).save_pretrained(tmp_path / "saved")
    with pytest.raises(LoadquantError, match=rf"{layer}.*the file lacks it"):
        load(edited(tmp_path / "saved", tmp_path / "short", lambda state: state.pop(f"{layer}.packed")))


@pytest.mark.filterwarnings("ignore:.*too few tokens")
def test_a_profile_of_another_model_is_refused(llama, tmp_path):
    source, profile = AutoModelForCausalLM.from_pretrained(llama), tmp_path / "profile.safetensors"
    with loadquant.record(source) as recording, torch.no_grad():
        source(torch.arange(1024)[None] % 256)
    recording.save(profile)
    report = load(llama, "nvfp4", profile=profile).loadquant_report
    assert report.profile["guided"] == 14 and not report.warnings
    with pytest.raises(LoadquantError, match="another model"):
        load(write_llama(tmp_path / "other", seed=1), "nvfp4", profile=profile)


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
    with pytest.raises(LoadquantError, match=r"q_proj\.weight: it is quantized"):
        model.merge_and_unload()


def test_a_layer_that_peft_trains_whole_stays_or_is_refused(llama):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    with pytest.raises(RuntimeError, match="floating point dtype can require gradients"):
        peft.get_peft_model(load(llama), config)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config)
    assert loadquant.quantize_model(model, format="int8", recipe="all-linear").converted == 12
    assert not any("down_proj" in name for name in quantized_layers(model))


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
@pytest.mark.sweep
def test_the_peak_is_the_quantized_size_and_two_layers(tmp_path, library):
    script = Path(__file__).with_name("peak_of_loading.py")
    figures = json.loads(subprocess.check_output([sys.executable, script, library, tmp_path]))
    # What is not converted may stay in the mapped file.
    assert 0.9 * figures["quantized"] < figures["peak"] <= figures["quantized"] + 2 * figures["layer"]
    assert figures["peak"] < 0.6 * figures["source"]
