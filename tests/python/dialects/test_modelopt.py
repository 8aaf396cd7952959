"""The modelopt dialect, judged by NVIDIA's nvidia-modelopt on the CPU."""

import copy
import json
from functools import cache
from itertools import product

import pytest
import torch
from engines import (
    DECODERS,
    DIALECTS,
    ERROR_LIMITS,
    FORMATS,
    assert_read_back,
    decode_modelopt,
    import_modelopt,
    load_exactly,
    projections,
    read_folder,
    save_llama,
    tiny_llama,
)
from sweeps import sampled
from tensors import chosen, layout, relative_error

import loadquant

pytestmark = pytest.mark.integration

# The package's preset that exports each of our formats.
PRESETS = {
    "fp8-channel": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "fp8-block": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "mxfp8": "MXFP8_DEFAULT_CFG",
    "nvfp4": "W4A16_NVFP4_CFG",
    "mxfp4": "MXFP4_DEFAULT_CFG",
    "int8": "INT8_WEIGHT_ONLY_CFG",
}


def export(preset, folder, weights_only):
    mtq, tokens = import_modelopt("quantization"), torch.arange(16)[None]
    config = copy.deepcopy(getattr(mtq, preset))
    if weights_only:
        config["quant_cfg"].append({"quantizer_name": "*input_quantizer", "enable": False})
    model = mtq.quantize(tiny_llama(), config, lambda model: model(tokens))
    import_modelopt("export").export_hf_checkpoint(model, export_dir=folder)
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives the folder that the package exports with a preset."""
    return cache(lambda preset, weights_only: export(preset, tmp_path_factory.mktemp("export"), weights_only))


@pytest.mark.parametrize("format", FORMATS)
def test_the_package_decodes_our_real_weights(real_weights, format):
    source = {name: weight[:128] for name, weight in real_weights.items()}
    state = dict(source)
    report = loadquant.quantize_state_dict(state, recipe="all-linear", format=format, dialect="modelopt")
    assert len(chosen(report)) == (8 if format == "fp8-block" else 14)
    for name in chosen(report):
        decoded = decode_modelopt(state, name.removesuffix(".weight"), report.config)
        assert 0 < relative_error(decoded, source[name]) < ERROR_LIMITS[format], name


@pytest.mark.parametrize("format", FORMATS)
def test_our_folder_has_the_layout_of_the_packages_export(exported, tmp_path, format):
    ours, theirs = tmp_path / "ours", exported(PRESETS[format], format == "mxfp4")
    loadquant.convert(save_llama(tmp_path / "source"), ours, format=format, dialect="modelopt", target="none")
    assert layout(read_folder(ours)[0]) == layout(read_folder(theirs)[0])
    our_settings, their_settings = (
        json.loads((folder / "hf_quant_config.json").read_text())["quantization"] for folder in (ours, theirs)
    )
    assert sorted(our_settings) == ["exclude_modules", "group_size", "kv_cache_quant_algo", "quant_algo"]
    assert our_settings["quant_algo"] == their_settings["quant_algo"].upper()
    assert set(our_settings["exclude_modules"]) >= set(their_settings["exclude_modules"])


@pytest.mark.parametrize("preset", [*PRESETS.values(), "FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG", "W4A8_MXFP4_FP8_CFG"])
def test_the_packages_own_export_is_read(exported, tmp_path, preset):
    assert_read_back(exported(preset, False), "modelopt", tmp_path / "plain")


@pytest.mark.parametrize("format", FORMATS)
def test_our_folder_is_read_back(tmp_path, format):
    source = save_llama(tmp_path / "source")
    loadquant.convert(source, tmp_path / "ours", format=format, dialect="modelopt", target="none")
    assert_read_back(tmp_path / "ours", "modelopt", tmp_path / "plain")
    load_exactly(tmp_path / "plain")


@pytest.mark.parametrize(
    ("dialect", "format"),
    sampled(
        product(DIALECTS, FORMATS), [("modelopt", "nvfp4"), ("compressed-tensors", "nvfp4"), ("modelopt", "fp8-block")]
    ),
)
def test_a_folder_is_requantized_to_the_other_dialect(tmp_path, dialect, format):
    (other,) = set(DIALECTS) - {dialect}
    # A scale search may round the largest value down, and NVFP4's next tensor scale would then give another grid.
    options = {"format": format, "dialect": dialect, "target": "none", "scales": "absmax"}
    loadquant.convert(save_llama(tmp_path / "source"), tmp_path / "first", **options)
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
