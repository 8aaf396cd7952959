"""The compressed-tensors dialect, judged by transformers and the compressed-tensors package."""

import subprocess

import pytest
import torch
from engines import (
    ERROR_LIMITS,
    FORMATS,
    assert_read_back,
    llama_state,
    load_exactly,
    projections,
    read_folder,
    save_llama,
    tiny_llama,
)
from safetensors.torch import load_file, save_file
from sweeps import sampled
from tensors import relative_error

import loadquant

pytestmark = pytest.mark.integration

DIALECT = "compressed-tensors"


@pytest.mark.parametrize("format", [*FORMATS, "w4a16"])
def test_transformers_runs_our_folder_and_it_is_read_back(tmp_path, format):
    source, weights = save_llama(tmp_path / "source"), llama_state()
    loadquant.convert(source, tmp_path / "ours", format=format, dialect=DIALECT, target="none")
    model = load_exactly(tmp_path / "ours")
    assert model(torch.arange(4)[None]).logits.isfinite().all()
    for layer in projections(weights):
        error = relative_error(model.get_submodule(layer).weight, weights[f"{layer}.weight"])
        assert 0 < error < ERROR_LIMITS[format], layer

    assert_read_back(tmp_path / "ours", DIALECT, tmp_path / "plain")
    load_exactly(tmp_path / "plain")


@pytest.mark.slow
@pytest.mark.parametrize("format", sampled([*FORMATS, "w4a16"], ["nvfp4", "fp8-block"]))
def test_transformers_generates_from_a_real_model(smollm_folder, command, tmp_path, format):
    from transformers import AutoTokenizer

    folder, flags = tmp_path / "out", ["--dialect", DIALECT, "--format", format, "--target", "none"]
    subprocess.run([command, "convert", smollm_folder, folder, *flags], check=True)
    state, _ = read_folder(folder)

    model, tokenizer = load_exactly(folder), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("1, 2, 3, 4, 5, 6,", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=2, do_sample=False)
    assert tokenizer.decode(tokens[0, -2:]) == " 7"

    # Only down_proj has a width that 128 divides.
    layers = [layer for layer in projections(state) if f"{layer}.weight_scale" in state]
    assert len(layers) == (30 if format == "fp8-block" else 210)
    source = load_file(smollm_folder / "model.safetensors")
    for layer in layers:
        error = relative_error(model.get_submodule(layer).weight, source[f"{layer}.weight"])
        assert 0 < error < ERROR_LIMITS[format], layer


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


@pytest.mark.parametrize(
    "preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "NVFP4", "NVFP4A16", "MXFP4", "W8A8", "W4A16"]
)
def test_the_packages_own_output_is_read(tmp_path, preset):
    compressed_by_the_package(preset, tmp_path / "theirs")
    assert_read_back(tmp_path / "theirs", DIALECT, tmp_path / "plain")
    plain, source = read_folder(tmp_path / "plain")[0], tiny_llama().state_dict()
    assert 0 < max(relative_error(plain[name], source[name]) for name in source) < ERROR_LIMITS["mxfp4"]
