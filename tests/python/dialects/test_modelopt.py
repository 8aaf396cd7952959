"""The modelopt dialect, judged by NVIDIA's nvidia-modelopt on the CPU."""

import copy
import json

import pytest
import torch
from engines import ERROR_LIMITS, FORMATS, assert_read_back, decode_modelopt, import_modelopt, read_folder, tiny_llama
from tensors import chosen, relative_error

import loadquant

# The package's preset that exports each of our formats.
PRESETS = {
    "fp8-channel": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "fp8-block": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "mxfp8": "MXFP8_DEFAULT_CFG",
    "nvfp4": "W4A16_NVFP4_CFG",
    "mxfp4": "MXFP4_DEFAULT_CFG",
    "int8": "INT8_WEIGHT_ONLY_CFG",
}


def exported_by_the_package(preset, folder, weights_only=False):
    mtq, tokens = import_modelopt("quantization"), torch.arange(16)[None]
    config = copy.deepcopy(getattr(mtq, preset))
    if weights_only:
        config["quant_cfg"].append({"quantizer_name": "*input_quantizer", "enable": False})
    model = mtq.quantize(tiny_llama(), config, lambda model: model(tokens))
    import_modelopt("export").export_hf_checkpoint(model, export_dir=folder)


@pytest.mark.parametrize("format", FORMATS)
def test_the_package_decodes_our_real_weights(real_weights, format):
    state = dict(real_weights)
    report = loadquant.quantize_state_dict(state, recipe="all-linear", format=format, dialect="modelopt")
    assert len(chosen(report)) == (7 if format == "fp8-block" else 14)
    for name in chosen(report):
        decoded = decode_modelopt(state, name.removesuffix(".weight"), report.config)
        assert 0 < relative_error(decoded, real_weights[name]) < ERROR_LIMITS[format], name


@pytest.mark.parametrize("format", FORMATS)
def test_our_folder_has_the_layout_of_the_packages_export(tmp_path, format):
    exported_by_the_package(PRESETS[format], tmp_path / "theirs", weights_only=format == "mxfp4")
    tiny_llama().save_pretrained(tmp_path / "source")
    loadquant.convert(tmp_path / "source", tmp_path / "ours", format=format, dialect="modelopt", target="none")

    def layout(folder):
        state, _ = read_folder(folder)
        settings = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
        return {name: (tensor.dtype, tensor.shape) for name, tensor in state.items()}, settings

    (ours, our_settings), (theirs, their_settings) = layout(tmp_path / "ours"), layout(tmp_path / "theirs")
    assert ours == theirs
    assert sorted(our_settings) == ["exclude_modules", "group_size", "kv_cache_quant_algo", "quant_algo"]
    assert our_settings["quant_algo"] == their_settings["quant_algo"].upper()
    assert set(our_settings["exclude_modules"]) >= set(their_settings["exclude_modules"])


@pytest.mark.parametrize("preset", [*PRESETS.values(), "FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG", "W4A8_MXFP4_FP8_CFG"])
def test_the_packages_own_export_is_read(tmp_path, preset):
    exported_by_the_package(preset, tmp_path / "theirs")
    assert_read_back(tmp_path / "theirs", "modelopt", tmp_path / "plain")
