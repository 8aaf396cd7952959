"""The compressed-tensors dialect, judged by transformers; and what holds for both engine dialects."""

import json

import kitchen
import pytest
import torch
from checkpoints import refusal, run
from engines import (
    DECODERS,
    DIALECTS,
    ERROR_LIMITS,
    FORMATS,
    assert_read_back,
    dequantized,
    projections,
    read_folder,
    tiny_llama,
)
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensors import assert_same_state, assert_untouched, chosen, random_weight, relative_error
from transformers import AutoModelForCausalLM, AutoTokenizer, T5Config, T5ForConditionalGeneration

import loadquant

DIALECT = "compressed-tensors"
every_format = pytest.mark.parametrize("format", FORMATS)
both_dialects = pytest.mark.parametrize("dialect", DIALECTS)


def load_exactly(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


@every_format
def test_transformers_generates_from_our_folder(smollm_folder, tmp_path, format):
    folder = tmp_path / "out"
    run("convert", smollm_folder, folder, "--dialect", DIALECT, "--format", format, "--target", "none")
    state, _ = read_folder(folder)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == dict.fromkeys(state, "model.safetensors")
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in state.values())

    model, tokenizer = load_exactly(folder), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=2, do_sample=False)
    assert tokenizer.decode(tokens[0, -2:]) in (" Thursday,", " and Thursday")

    # Only down_proj has a width that 128 divides.
    layers = [layer for layer in projections(state) if f"{layer}.weight_scale" in state]
    assert len(layers) == (30 if format == "fp8-block" else 210)
    source = load_file(smollm_folder / "model.safetensors")
    for layer in layers:
        error = relative_error(model.get_submodule(layer).weight, source[f"{layer}.weight"])
        assert 0 < error < ERROR_LIMITS[format], layer


@pytest.mark.parametrize(
    ("dialect", "name"), [("compressed-tensors", "weight_global_scale"), ("modelopt", "weight_scale_2")]
)
def test_layers_that_engines_fuse_share_the_scale_of_their_largest_value(real_weights, dialect, name):
    source = {key: weight for key, weight in real_weights.items() if key.startswith("model.")}
    state = dict(source)
    loadquant.quantize_state_dict(state, recipe="all-linear", format="nvfp4", dialect=dialect)
    for group in [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("o_proj",), ("down_proj",)]:
        layers = [layer for layer in projections(source) if layer.endswith(group)]
        peaks = {source[f"{layer}.weight"].abs().max().item() for layer in layers}
        assert len(peaks) == len(group)
        (scale,) = {state[f"{layer}.{name}"].item() for layer in layers}
        assert (scale if dialect == "modelopt" else 1 / scale) == pytest.approx(max(peaks) / 2688, rel=1e-6)


@both_dialects
@every_format
def test_our_folder_is_read_back(tmp_path, dialect, format):
    tiny_llama().save_pretrained(tmp_path / "source")
    loadquant.convert(tmp_path / "source", tmp_path / "ours", format=format, dialect=dialect, target="none")
    assert_read_back(tmp_path / "ours", dialect, tmp_path / "plain")
    load_exactly(tmp_path / "plain")


@both_dialects
@every_format
def test_a_folder_is_requantized_to_the_other_dialect(tmp_path, dialect, format):
    (other,) = set(DIALECTS) - {dialect}
    tiny_llama().save_pretrained(tmp_path / "source")
    loadquant.convert(tmp_path / "source", tmp_path / "first", format=format, dialect=dialect, target="none")
    first, first_config = read_folder(tmp_path / "first")
    for new_format in dict.fromkeys([format, "int8"]):
        output = tmp_path / new_format
        loadquant.convert(tmp_path / "first", output, format=new_format, dialect=other, requantize=True, target="none")
        second, config = read_folder(output)
        assert config["quantization_config"]["quant_method"] == other
        assert (output / "hf_quant_config.json").exists() == (other == "modelopt")
        for layer in projections(first):
            before = DECODERS[dialect](first, layer, first_config["quantization_config"])
            after = DECODERS[other](second, layer, config["quantization_config"])
            # Within one format only the packaging changes, so only the decoder's BF16 rounding is left.
            assert relative_error(after, before) < (0.004 if new_format == format else ERROR_LIMITS["int8"]), layer


def compressed_by_the_package(preset, folder):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny_llama()
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for layer in projections(model.state_dict()):
        module = model.get_submodule(layer)
        weight, arguments = module.weight.data, module.quantization_scheme.weights
        rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
        blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
        global_scale = None
        if hasattr(module, "weight_global_scale"):
            global_scale = module.weight_global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
        scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
        module.weight_scale.data.copy_(scale.reshape(module.weight_scale.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "NVFP4", "NVFP4A16", "MXFP4", "W8A8"])
def test_the_packages_own_output_is_read(tmp_path, preset):
    compressed_by_the_package(preset, tmp_path / "theirs")
    assert_read_back(tmp_path / "theirs", DIALECT, tmp_path / "plain")
    plain, source = read_folder(tmp_path / "plain")[0], tiny_llama().state_dict()
    assert 0 < max(relative_error(plain[name], source[name]) for name in source) < ERROR_LIMITS["mxfp4"]


@both_dialects
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8-block"])
def test_a_layout_is_never_guessed_without_a_config(dialect, format):
    state = tiny_llama().state_dict()
    loadquant.quantize_state_dict(state, format=format, dialect=dialect)
    before = dict(state)
    with pytest.raises(loadquant.LoadquantError, match=r"_proj.*source_config"):
        loadquant.dequantize_state_dict(state)
    assert_untouched(state, before)


def test_the_file_and_the_metadata_remember_the_layout(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "source")
    path = tmp_path / "weights.safetensors"
    report = loadquant.convert(tmp_path / "source", path, format="nvfp4", dialect=DIALECT)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    by_config = dequantized(load_file(path), source_config=report.config)
    assert_same_state(dequantized(load_file(path), metadata=metadata), by_config)
    assert "loadquant.layouts" not in metadata


def tiny_t5():
    config = T5Config(vocab_size=128, d_model=128, d_ff=256, num_layers=1, num_heads=2, feed_forward_proj="gated-gelu")
    shapes = T5ForConditionalGeneration(config).state_dict()
    return {name: random_weight(*tensor.shape, seed=seed) for seed, (name, tensor) in enumerate(shapes.items())}


@both_dialects
@every_format
@pytest.mark.parametrize("make", [lambda: tiny_llama().state_dict(), tiny_t5], ids=["llama", "t5"])
def test_a_second_call_finishes_after_a_stop_at_any_layer(make, dialect, format):
    source, options = make(), {"format": format, "dialect": dialect, "target": "none"}
    expected, expected_metadata = dict(source), {}
    whole = loadquant.quantize_state_dict(expected, metadata=expected_metadata, **options)
    assert len(chosen(whole)) >= 7
    for last in chosen(whole):

        def stop(done, total, name, last=last):
            if name == last:
                raise InterruptedError

        state, metadata = dict(source), {}
        with pytest.raises(InterruptedError):
            loadquant.quantize_state_dict(state, metadata=metadata, progress=stop, **options)
        report = loadquant.quantize_state_dict(state, metadata=metadata, **options)
        assert_same_state(state, expected)
        assert (metadata, report.config) == (expected_metadata, whole.config), last


def test_a_call_with_nothing_left_to_do_gives_the_same_config():
    state, options = tiny_llama().state_dict(), {"format": "nvfp4", "dialect": DIALECT, "metadata": {}}
    first = loadquant.quantize_state_dict(state, **options)
    before = dict(state)
    again = loadquant.quantize_state_dict(state, **options)
    assert_untouched(state, before)
    assert again.config == first.config


def test_two_formats_are_not_mixed_under_a_config_for_one():
    state, options = tiny_llama().state_dict(), {"dialect": DIALECT, "metadata": {}}
    loadquant.quantize_state_dict(state, format="nvfp4", include="*mlp*", **options)
    before = dict(state)
    with pytest.raises(loadquant.LoadquantError, match="nvfp4"):
        loadquant.quantize_state_dict(state, format="int8", **options)
    assert_untouched(state, before)


REFUSED = [
    *[(dialect, format) for dialect in DIALECTS for format in ["fp8", "fp8-e5m2", "int4-convrot", "w4a8"]],
    *[("comfy", format) for format in ["fp8-channel", "fp8-block", "mxfp4"]],
    ("comfy-legacy", "nvfp4"),
    ("ggml", "mxfp8"),
]
LOADABLE = dict.fromkeys(DIALECTS, ", ".join(FORMATS)) | {
    "comfy": ", ".join(kitchen.ALL_FORMATS),
    "comfy-legacy": "fp8",
    "ggml": "nvfp4, mxfp4",
}


@pytest.mark.parametrize(("dialect", "format"), REFUSED)
def test_a_pair_that_nothing_loads_is_refused_with_those_that_work(dialect, format):
    state = {"layer.weight": torch.ones(256, 256)}
    before = dict(state)
    with pytest.raises(loadquant.LoadquantError) as failure:
        loadquant.quantize_state_dict(state, recipe="all-linear", format=format, dialect=dialect)
    assert all(words in str(failure.value) for words in (format, dialect, LOADABLE[dialect])), failure.value
    assert_untouched(state, before)


def test_the_command_refuses_such_a_pair_and_writes_nothing(smollm_folder, tmp_path):
    message = refusal("convert", smollm_folder, tmp_path / "out", "--dialect", DIALECT, "--format", "int4-convrot")
    assert LOADABLE[DIALECT] in message
    assert list(tmp_path.iterdir()) == []
