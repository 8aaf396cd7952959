"""Models whose names, heads or experts a config must take care of, judged by transformers."""

import json
import re
from itertools import cycle, product

import pytest
import torch
from checkpoints import answer, refusal
from refusals import refused
from safetensors.torch import load_file
from sweeps import sampled
from tensors import assert_same_state, chosen, decisions

import loadquant
from loadquant import ErrorCode
from transformers_catalogue.small_models import SPECIMENS, Specimen, inputs_for
from transformers_catalogue.trial import quietly, relative_error, trial_of

DIALECT = "compressed-tensors"
RENAMED = ["qwen2_5_vl", "gemma3", "whisper", "bert", "vit", "llama4", "gpt_oss"]
SAMPLE = list(zip(RENAMED, cycle(["nvfp4", "fp8-channel"])))


def trial_for(model_type):
    return trial_of(next(specimen for specimen in SPECIMENS if specimen.model_type == model_type))


@pytest.mark.parametrize(("model_type", "format"), sampled(product(RENAMED, ["fp8-channel", "nvfp4"]), SAMPLE))
def test_renamed_modules_tied_heads_and_stacked_experts_work(model_type, format):
    with trial_for(model_type) as trial:
        report, folder = trial.convert(format)
        assert trial.fault(folder, format) is None
        assert "transformers" in report.engines and report.converted >= 8


@pytest.mark.parametrize("model_type", ["gemma3", "bert"])
def test_every_linear_layer_may_be_asked_for_under_a_warning(model_type):
    with trial_for(model_type) as trial:
        report, folder = trial.convert("fp8-channel", recipe="all-linear")
        assert trial.fault(folder, "fp8-channel") is None
        assert "unknown-layer" in report.warning_codes


def test_the_judge_notices_a_false_config():
    with trial_for("gemma3") as trial:
        _, folder = trial.convert("fp8-channel")
        assert trial.fault(folder, "fp8-channel") is None
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"]["ignore"] = ["lm_head"]
        (folder / "config.json").write_text(json.dumps(config))
        assert trial.fault(folder, "fp8-channel") is not None


@pytest.mark.parametrize("dialect", [DIALECT, "modelopt"])
def test_gpt2_is_refused(dialect, command, tmp_path):
    transposed = "h.0.attn.c_attn.weight"
    with trial_for("gpt2") as trial:
        assert transposed in refusal("convert", trial.folder, tmp_path / "out", "--format=int8", "--dialect", dialect)
        state = load_file(trial.folder / "model.safetensors")
    with refused(ErrorCode.UNSUPPORTED, transposed):
        loadquant.quantize_state_dict(state, format="int8", dialect=dialect, include="attn.c_proj")
    report = loadquant.plan(state, format="int8", dialect=dialect, recipe="all-linear")
    assert (report.engines, report.warning_codes) == ([], ["engine-cannot-load"]) and transposed in report.warnings[0]


def test_what_no_engine_loads_is_refused_with_a_format_that_works():
    with trial_for("t5") as trial:
        with refused(ErrorCode.UNSUPPORTED, "transformers", "t5", "nvfp4", "fp8-channel"):
            trial.convert("nvfp4")
        report, _ = trial.convert("fp8-channel")
        assert {name.split(".")[0] for name in chosen(report)} == {"encoder", "decoder"}


def test_experts_that_transformers_misloads_are_refused_with_a_format_that_it_loads():
    with trial_for("qwen3_moe") as trial:
        for model_type in ["qwen3_moe", "unheard_of"]:
            with refused(ErrorCode.UNSUPPORTED, "transformers", "nvfp4", "fp8-channel"):
                trial.convert("nvfp4", model_type=model_type)
        report, folder = trial.convert("nvfp4", engine="vllm")
        assert (report.engines, report.warnings) == (["vLLM", "SGLang"], [])
        # transformers raises no error, and gives a wrong output.
        with quietly():
            loaded, inputs = trial.specimen.model_class.from_pretrained(folder), inputs_for(trial.model)
            assert not relative_error(loaded(**inputs).logits, trial.model(**inputs).logits) < 0.5


@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text", "qwen3_5_moe_text"])
def test_the_experts_are_converted(model_type):
    with trial_for(model_type) as trial:
        report, folder = trial.convert("fp8-channel")
        assert trial.fault(folder, "fp8-channel") is None
        assert report.bytes_after < 0.58 * report.bytes_before and report.warnings == []


def test_unquantized_stacked_experts_are_reported():
    with trial_for("gpt_oss") as trial:
        report, _ = trial.convert("fp8-channel")
    assert "unsupported-shape" in report.warning_codes
    assert {row["code"] for name, row in decisions(report).items() if name.endswith("_proj")} == {"unsupported-shape"}


def test_gpt_oss_gets_the_layout_in_which_it_is_published(command):
    with trial_for("gpt_oss") as trial:
        report, folder = trial.convert("auto", dialect=None)
        assert (report.dialect, report.engines) == ("gpt-oss", ["transformers", "vLLM", "SGLang"])
        assert list(chosen(report).values()) == ["mxfp4"] * 4 and report.bytes_after < 0.5 * report.bytes_before
        assert report.bytes_after == sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
        assert trial.fault(folder, "mxfp4") is None
        found = answer("inspect", folder, "--against", trial.folder)
        assert [0.1 < layer["error"] < 0.13 for layer in found["errors"]] == [True] * 4 and found["warnings"] == []

        # The engines expect all the experts to be quantized.
        assert trial.convert("auto", dialect=None, budget="90%")[0].converted == 4
        with refused(ErrorCode.UNSUPPORTED):
            trial.convert("auto", dialect=None, keep_first=1)
        with refused(ErrorCode.UNSUPPORTED):
            trial.convert("auto", dialect="gpt-oss", model_type="llama4")


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_vl_moe"])
def test_experts_that_only_the_servers_load_quantized(model_type, command):
    with trial_for(model_type) as trial:
        report, folder = trial.convert("fp8-channel", dialect=None)
        assert report.converted == 8 and trial.fault(folder, "fp8-channel") is None

        report, folder = trial.convert("fp8-channel", engine="vllm")
        assert (report.converted, report.engines, report.warnings) == (12, ["vLLM", "SGLang"], [])
        assert trial.fault(folder, "fp8-channel") is not None
        # The reference is transformers' module, which is `[experts, out, in]` whatever the file has.
        decoded = loadquant.convert(folder, folder.with_name("floats"), format="f32", engine="vllm")
        assert decoded.warning_codes == ["experts-not-stacked"]
        layers = load_file(folder.with_name("floats") / "model.safetensors")
        for name, module in trial.model.named_modules():
            for expert in range(3) if name.endswith(".experts") else ():
                gate, up, down = (layers[f"{name}.{expert}.{it}_proj.weight"] for it in ("gate", "up", "down"))
                assert relative_error(torch.cat([gate, up]), module.gate_up_proj.data[expert]) < 0.04
                assert relative_error(down, module.down_proj.data[expert]) < 0.04
        assert len(answer("inspect", folder, "--against", trial.folder)["errors"]) == 8 + 2 * 3 * 3

        # The servers look up the first expert of a block to learn whether its experts are quantized.
        report, _ = trial.convert("fp8-channel", engine="vllm", keep_first=1)
        ignore = [pattern.removeprefix("re:") for pattern in report.config["ignore"]]
        stacks = [name for name, _ in trial.model.named_modules() if name.endswith(".experts")]
        assert [any(re.match(it, f"{name}.0.gate_proj") for it in ignore) for name in stacks] == [True, False]


def test_sglang_gets_all_of_qwen3_vls_experts_split_or_none():
    with trial_for("qwen3_vl_moe") as trial:
        with refused(ErrorCode.UNSUPPORTED, "SGLang"):
            trial.convert("fp8-channel", engine="sglang", keep_first=1)
        assert trial.convert("fp8-channel", engine="sglang", budget="99%")[0].converted == 12


@pytest.mark.parametrize("model_type", ["llama4_text", "qwen3_5_moe_text"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_stack_gives_the_bytes_of_its_experts_saved_one_by_one(model_type, dtype):
    with trial_for(model_type) as trial:
        stacks = {key: weight.to(dtype) for key, weight in load_file(trial.folder / "model.safetensors").items()}
    layers = dict(stacks)
    for key in [key for key in stacks if ".experts." in key]:
        stack, _, name = key.rpartition(".")
        names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
        for number, expert in enumerate(layers.pop(key)):
            parts = (expert.T if model_type == "llama4_text" else expert).chunk(len(names))
            layers |= {f"{stack}.{number}.{name}.weight": part.contiguous() for name, part in zip(names, parts)}
    options = {"format": "nvfp4", "dialect": "modelopt", "model_type": model_type}
    assert loadquant.quantize_state_dict(stacks, **options).config == loadquant.plan(layers, **options).config
    loadquant.quantize_state_dict(layers, **options)
    assert_same_state(stacks, layers)


def test_inspect_compares_experts_with_the_stack_that_they_came_from(command):
    with trial_for("llama4_text") as trial:
        _, folder = trial.convert("fp8-channel")
        layers = answer("inspect", folder, "--against", trial.folder)["errors"]
        errors = {layer["name"]: layer["error"] for layer in layers}
        assert sum(".experts." in name for name in errors) == 2 * 3 * 3 and max(errors.values()) < 0.04

        stack = trial.model.model.layers[1].feed_forward.experts.down_proj.data
        stack.copy_(stack.flip(0))
        trial.model.save_pretrained(trial.folder)
        faults = answer("inspect", folder, "--against", trial.folder, status=1)["faults"]
        assert [fault["name"].split("experts.")[1] for fault in faults] == ["0.down_proj.weight", "2.down_proj.weight"]
        assert {fault["code"] for fault in faults} == {"differs-from-source"}

        with refused(ErrorCode.UNSUPPORTED, "llama4_text"):
            loadquant.convert(folder, folder.with_name("plain"), format="bf16")
        decoded = loadquant.convert(folder, folder.with_name("plain"), format="bf16", engine="vllm")
        assert decoded.warning_codes == ["experts-not-stacked"]


@pytest.mark.slow
def test_a_real_encoder_and_decoder(flan_t5_folder, tmp_path):
    from transformers import T5ForConditionalGeneration

    report = loadquant.convert(flan_t5_folder, tmp_path / "out", format="fp8-channel", dialect=DIALECT, target="sm_90")
    assert (report.converted, report.engines, report.warnings) == (12 * 7 + 12 * 11, ["transformers"], [])
    with quietly():
        ours, theirs = map(T5ForConditionalGeneration.from_pretrained, [tmp_path / "out", flan_t5_folder])
        inputs = inputs_for(theirs)
        assert 0 < relative_error(ours(**inputs).logits, theirs(**inputs).logits) < 0.07


@pytest.mark.parametrize("format", ["fp8-channel", "nvfp4"])
def test_a_layer_that_transformers_splits_stays_in_floats(format):
    with trial_of(Specimen("encoder", "NomicBertForMaskedLM", {"intermediate_size": 256, "hidden_size": 256})) as trial:
        report, folder = trial.convert(format)
        assert trial.fault(folder, format) is None
        assert decisions(report)["nomic_bert.encoder.layers.0.attn.Wqkv.weight"]["code"] == "scales-ignored"
        assert "transformers" in report.engines and report.converted == 8
        assert "transformers" not in trial.convert(format, recipe="serving")[0].engines
