"""Small random models in vLLM's loader: it gets every weight right exactly where the report says that it loads them."""

import contextlib
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import vllm
from safetensors.torch import load_file, save_file
from vllm_loading import load
from vllm_weights import decoded_weights

import loadquant
from transformers_catalogue.small_models import SPECIMENS
from transformers_catalogue.trial import WEIGHT_ERRORS, relative_error, trial_of

DATA = Path(__file__).resolve().parents[2] / "src/engine/serving"
LACKING = json.loads((DATA / "engines_lack.json").read_text())["vLLM"]
SPECIMEN_OF = {specimen.model_type: specimen for specimen in SPECIMENS}
# No engine loads GPT-2 quantized, and vLLM has ModernBERT only with other heads than the specimen's.
TESTED = [name for name in SPECIMEN_OF if name not in [*LACKING, "gpt2", "modernbert"]]
# A budget gives these one format, because vLLM loads them only with all their experts quantized.
ONE_FORMAT = ["llama4", "llama4_text"]
# vLLM splits one of their stored matrices. `fp8-block` needs its parts to be whole tiles, as they are in real models.
WHOLE_TILES = {
    "phi3": {"num_key_value_heads": 4},
    "mamba2": {"state_size": 128},
    **{key: {"num_attention_heads": 1, "num_key_value_heads": 1} for key in ["gpt_bigcode", "falcon"]},
    **{key: {"linear_num_key_heads": 4} for key in ["qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"]},
}
# Published configs have these keys, and vLLM reads them, but transformers does not write them.
PUBLISHED_KEYS = {
    "glm4_moe": {"head_dim": 32},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "lfm2": {"conv_dim": 128, "block_dim": 128},
}


def save_as_published(trial):
    config_file, weights_file = trial.folder / "config.json", trial.folder / "model.safetensors"
    config = json.loads(config_file.read_text())
    config.get("text_config", config).update(PUBLISHED_KEYS.get(trial.specimen.model_type, {}))
    config_file.write_text(json.dumps(config))
    state = load_file(weights_file)
    if trial.specimen.model_type in ["gemma3", "llava"]:
        state = {key.replace("vision_tower.", "vision_tower.vision_model."): part for key, part in state.items()}
    if trial.specimen.model_type == "qwen3_vl_moe":
        state |= {key: part.mT.contiguous() for key, part in state.items() if ".experts." in key}
    save_file({key: part.clone() for key, part in state.items()}, weights_file, {"format": "pt"})


class Judge:
    """Compares what vLLM loads from a converted folder with what it loads from the original."""

    def __init__(self, trial):
        self.trial = trial
        save_as_published(trial)
        self.expected = {name: parameter.data for name, parameter in load(trial.folder)[0].named_parameters()}
        # The original lacks these too, such as a pooler.
        self.unset = {name for name, weight in self.expected.items() if weight.isnan().any()}

    def fault(self, folder, formats, has_input_scales):
        try:
            model = load(folder)[0]
            decoded = decoded_weights(model)
        except Exception as failure:
            return f"it raises {failure!r:.300}"
        if not decoded or decoded.keys() - self.expected.keys():
            return f"it takes these for quantized: {list(decoded)}"
        limit, actual = max(WEIGHT_ERRORS[format] for format in formats), dict(model.named_parameters()) | decoded
        for name in self.expected.keys() - self.unset:
            weight = self.expected[name]
            if name not in actual or actual[name].shape != weight.shape:
                return f"{name} is missing, or has another shape"
            if not (relative_error(actual[name], weight) < limit if name in decoded else actual[name].equal(weight)):
                return f"{name} is wrong"
        owners = {name.rpartition(".")[0] for name in decoded.keys() - self.unset if has_input_scales}
        input_scales = [
            name for name in actual if re.search("input_.*scale$", name) and name.rpartition(".")[0] in owners
        ]
        return next((f"{name} is not loaded" for name in input_scales if not actual[name].isfinite().all()), None)

    def outcome(self, format, **options):
        """Checks the report against what vLLM does. Returns the formats of the layers, if it loads them."""
        try:
            report, folder = self.trial.convert(format, engine="vllm", **options)
        except loadquant.LoadquantError as refusal:
            assert refusal.code == loadquant.ErrorCode.UNSUPPORTED
            report, folder = self.trial.convert(format, engine="vllm", recipe="serving", **options)
        formats = {layer["format"] for layer in report.layers} - {None}
        fault = self.fault(folder, formats, format == "fp8" or "quantize_activations" in options)
        assert ("vLLM" in report.engines) == (fault is None), f"{format}, {options}: {fault}"
        return None if fault else formats


@contextlib.contextmanager
def judge_of(model_type):
    specimen, sizes = SPECIMEN_OF[model_type], WHOLE_TILES.get(model_type, {})
    if "text_config" in specimen.settings:
        sizes = {"text_config": specimen.settings["text_config"] | sizes}
    with trial_of(replace(specimen, settings=specimen.settings | sizes)) as trial, torch.no_grad():
        yield Judge(trial)


def test_the_catalogue_is_of_this_version():
    assert json.loads((DATA / "engines.json").read_text())[0]["version"] == vllm.__version__


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("model_type", TESTED)
def test_every_format(model_type, dialect):
    with judge_of(model_type) as judge:
        formats = [row["name"] for row in loadquant.formats() if dialect in row["dialects"]]
        loaded = [format for format in formats if judge.outcome(format, dialect=dialect)]
        assert "mxfp8" in loaded
        judge.outcome("nvfp4", dialect=dialect, quantize_activations=True, profile=judge.trial.even_profile())
        # Now float layers lie among quantized ones of the same name.
        judge.outcome("mxfp8", dialect=dialect, keep_first=1)
        if model_type == "lfm2":
            assert judge.outcome("mxfp8", dialect=dialect, exclude="*.conv.*")
        if any("experts" in name for name in judge.expected):
            judge.outcome("mxfp8", dialect=dialect, exclude="*{experts,put_linear}*")


@pytest.mark.parametrize("model_type", TESTED)
def test_budgets_with_two_formats(model_type):
    with judge_of(model_type) as judge:
        mixes = [["fp8-channel", "mxfp4"]] if model_type == "bloom" else [["fp8-channel", "nvfp4"], ["int8", "w4a16"]]
        for share, formats in zip([0.25, 0.4], mixes):
            loaded = judge.outcome(
                "auto", budget=judge.trial.budget_between_8_and_4_bits(share, "vllm"), loadable=formats
            )
            assert loaded == set(formats) or (loaded and model_type in ONE_FORMAT)


def test_the_gpt_oss_dialect():
    with judge_of("gpt_oss") as judge:
        assert judge.outcome("mxfp4", dialect="gpt-oss") == {"mxfp4"}


@pytest.mark.parametrize("model_type", LACKING)
def test_a_model_that_vllm_lacks_does_not_load_even_unquantized(model_type):
    with trial_of(SPECIMEN_OF[model_type]) as trial, pytest.raises(ValueError):
        load(trial.folder)
