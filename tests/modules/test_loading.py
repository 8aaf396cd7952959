"""Arguments of `from_pretrained`: budgets, device maps, and checkpoints that are already quantized."""

import os
from functools import partial

import diffusers
import pytest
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

IDS = torch.arange(12)[None]
INT8 = {"format": "int8", "target": "none"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 512}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    model = FLUX.kind(**FLUX.config | {"num_layers": 1, "num_single_layers": 1})
    model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("flux"))
    return folder


def size(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def test_a_budget_counts_a_tied_head_once(llama):
    later, options = AutoModelForCausalLM.from_pretrained(llama), {"budget": 900_000, "target": "sm_86"}
    expected = loadquant.quantize_model(later, **options)
    model = AutoModelForCausalLM.from_pretrained(llama, quantization_config=LoadquantConfig(**options))
    report = model.loadquant_report
    assert chosen(report) == chosen(expected) and 0 < report.converted < 7
    assert report.work["cpu_layers"] == expected.work["cpu_layers"] == report.converted
    assert report.bytes_after == pytest.approx(size(model), rel=0.002) and size(model) <= options["budget"]


def test_the_report_counts_weights_kept_in_float32(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=256, d_kv=64, d_ff=256, num_layers=1, num_heads=4)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    given = {"dtype": torch.float16, "quantization_config": LoadquantConfig(**INT8)}
    model = transformers.T5EncoderModel.from_pretrained(tmp_path, **given)
    assert model.loadquant_report.bytes_after == pytest.approx(size(model), rel=0.005)


def rewritten(folder, target, edit):
    [path] = folder.glob("*.safetensors")
    edit(state := load_file(path))
    (target / "config.json").write_text((folder / "config.json").read_text())
    return state, target / path.name


LAYOUTS = [("comfy", "int8"), ("comfy", "w4a8"), ("comfy-legacy", "fp8"), ("modelopt", "fp8-channel")]


@pytest.mark.parametrize(("dialect", "format"), LAYOUTS)
@pytest.mark.parametrize("route", ["transformers", "pickled", "state dict", "diffusers", "single file"])
def test_a_checkpoint_that_is_quantized_already_is_refused(llama, flux, tmp_path, route, dialect, format):
    is_llama = route in ("transformers", "pickled", "state dict")
    key = "model.layers.0.mlp.up_proj.weight" if is_llama else "transformer_blocks.0.attn.to_q.weight"

    def quantize(state):
        layer = {key: state.pop(key)}
        loadquant.quantize_state_dict(layer, recipe="all-linear", dialect=dialect, format=format, target="none")
        state.update(layer)

    state, path = rewritten(llama if is_llama else flux, tmp_path, quantize)
    torch.save(state, tmp_path / "pytorch_model.bin") if route == "pickled" else save_file(state, path)
    given = {"quantization_config": LoadquantConfig(**INT8)}
    with refused(ErrorCode.UNSUPPORTED, "bf16", tensor=key):
        if route == "single file":
            FLUX.kind.from_single_file(str(path), config=str(tmp_path), **given)
        elif route == "state dict":
            transformers.LlamaForCausalLM.from_pretrained(None, config=str(tmp_path), state_dict=state, **given)
        else:
            (AutoModelForCausalLM if is_llama else FLUX.kind).from_pretrained(tmp_path, **given)


def test_a_state_dict_of_floats_loads_as_its_file_does(llama):
    def load(source, **given):
        return transformers.LlamaForCausalLM.from_pretrained(
            source, quantization_config=LoadquantConfig(**INT8), **given
        )

    model = load(None, config=str(llama), state_dict=load_file(llama / "model.safetensors"))
    assert torch.equal(model(IDS).logits, load(llama)(IDS).logits)


@pytest.mark.parametrize("shard_size", ["1GB", "1MB"])
@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_an_unfinished_download_is_refused(llama, flux, tmp_path, library, shard_size):
    kind, source = (AutoModelForCausalLM, llama) if library == "transformers" else (FLUX.kind, flux)
    kind.from_pretrained(source).save_pretrained(tmp_path, max_shard_size=shard_size, variant="bf16")
    loads = [partial(kind.from_pretrained, tmp_path, variant="bf16")]
    assert loads[0](quantization_config=LoadquantConfig(**INT8)).loadquant_report.converted
    path = max(tmp_path.glob("*.safetensors"), key=os.path.getsize)
    length = path.stat().st_size
    os.truncate(path, length // 2 + 300)  # In the middle of a row, where no padding begins.
    os.truncate(path, length)
    if (library, shard_size) == ("diffusers", "1GB"):
        loads.append(partial(kind.from_single_file, str(path), config=str(tmp_path)))
    for load in loads:
        with pytest.raises(loadquant.LoadquantError) as caught:
            load(quantization_config=LoadquantConfig(**INT8))
        assert caught.value.code == ErrorCode.INVALID_FILE and caught.value.tensor in load_file(path)
    assert loads[0](quantization_config=LoadquantConfig(**INT8, allow_inaccurate=True)).loadquant_report.converted


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_a_model_that_is_loaded_in_inference_mode_has_the_same_gradients(llama, flux, library):
    def gradients(in_inference_mode):
        kind, source = (AutoModelForCausalLM, llama) if library == "transformers" else (FLUX.kind, flux)
        with torch.inference_mode(in_inference_mode):
            model = kind.from_pretrained(source, quantization_config=LoadquantConfig(**INT8))
        (model(IDS).logits if library == "transformers" else FLUX.run(model)).sum().backward()
        # A tied weight is listed once.
        return {key: it.grad for key, it in model.named_parameters() if it.grad is not None}

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


def test_a_plain_cast_to_fp8_loads(llama, tmp_path):
    def cast(state):
        state.update({key: it.to(torch.float8_e4m3fn) for key, it in state.items() if "proj" in key})

    save_file(*rewritten(llama, tmp_path, cast))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=LoadquantConfig(**INT8))
    assert (
        relative_error(model(IDS).logits.detach(), AutoModelForCausalLM.from_pretrained(llama)(IDS).logits.detach())
        < 0.1
    )


def test_transformers_loads_a_saved_model_as_onto_a_gpu(llama, tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(llama, quantization_config=LoadquantConfig(**INT8))
    model.save_pretrained(tmp_path)
    count, reserved = transformers.modeling_utils.get_total_byte_count, []

    def counting(*args):
        reserved.extend((counts := count(*args)).values())
        return counts

    monkeypatch.setattr(transformers.modeling_utils, "is_accelerator_device", lambda _: True)
    monkeypatch.setattr(transformers.modeling_utils, "get_total_byte_count", counting)
    again = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")
    assert torch.equal(again(IDS).logits, model(IDS).logits) and reserved == [pytest.approx(size(model), rel=0.01)]


def test_diffusers_loads_a_saved_model_as_onto_a_gpu(flux, tmp_path):
    model = FLUX.load(flux, quantization_config=LoadquantConfig(**INT8))
    model.save_pretrained(tmp_path)
    # diffusers treats any device other than "cpu" as an accelerator.
    assert torch.equal(FLUX.run(FLUX.load(tmp_path, device_map="cpu:0")), FLUX.run(model))


def test_diffusers_sizes_an_automatic_device_map_as_quantized(flux):
    def load(room):
        config = LoadquantConfig("nvfp4", target="none")
        return FLUX.load(flux, torch.bfloat16, quantization_config=config, device_map="auto", max_memory={"cpu": room})

    # accelerate reserves memory for the largest block, in case it has to offload.
    model = load(10**9)
    needed = size(model) + size(model.transformer_blocks[0])
    assert quantized_layers(load(int(1.15 * needed))).keys() == quantized_layers(model).keys()
    with refused(ErrorCode.UNSUPPORTED, "disk"):
        load(int(0.98 * size(model)))


def test_rwkv_rescales_its_weights_and_runs():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 64}
    model = transformers.RwkvModel(transformers.RwkvConfig(**sizes, rescale_every=1))
    with torch.no_grad():
        expected = model(IDS)[0]
        assert loadquant.quantize_model(model, recipe="all-linear", **INT8).converted == 10
        assert 0 < relative_error(model.eval()(IDS)[0], expected) < 0.03


def test_an_old_diffusers_gives_the_upgrade_command(flux, monkeypatch):
    monkeypatch.setattr(diffusers, "__version__", "0.34.0")
    with refused(ErrorCode.UNSUPPORTED, "pip install --upgrade diffusers"):
        FLUX.load(flux, quantization_config=LoadquantConfig(**INT8))
