"""`inspect` and `convert` read what `save_pretrained` wrote for a model that loadquant quantized."""

import json
import shutil
from itertools import product
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from checkpoints import answer
from refusals import refused
from safetensors.torch import load_file, save_file
from sweeps import sampled
from tensors import assert_same_bytes, assert_same_state, chosen, relative_error

import loadquant
from loadquant import ErrorCode
from transformers_catalogue.small_models import SPECIMENS
from transformers_catalogue.trial import quietly, trial_of

RELEASED = Path(__file__).parents[1] / "released/0.2.0/modules"
# These have Conv1D, each layout of experts, convolutions, tied embeddings, and tensors that are renamed on loading.
KINDS = ["gpt2", "gpt_oss", "mixtral", "granitemoe", "qwen3_vl_moe", "whisper", "vit", "llava"]
NO_GPU = {"target": "none"}


def trial_for(model_type):
    return trial_of(next(specimen for specimen in SPECIMENS if specimen.model_type == model_type))


@pytest.fixture(scope="module")
def llama():
    with trial_for("llama") as trial:
        yield trial


def saved(trial, format, folder, **options):
    """Returns the quantized model, after saving it in `folder`."""
    config = loadquant.LoadquantConfig(format, **NO_GPU, **options)
    with quietly():
        model = trial.specimen.model_class.from_pretrained(trial.folder, quantization_config=config)
        model.save_pretrained(folder, max_shard_size="200KB")
    return model


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("format", ["int8-convrot", "fp8", "mxfp8", "nvfp4", "w4a8"])
def test_a_folder_is_checked_and_decoded(format, llama, command, tmp_path):
    model = saved(llama, format, tmp_path / "saved")
    found = answer("inspect", tmp_path / "saved", "--against", llama.folder)
    assert (found["formats"], found["faults"], found["warnings"]) == ({format: 14}, [], [])
    assert len(found["errors"]) == 14 and all(0 < layer["error"] < 0.1 for layer in found["errors"])

    loadquant.convert(tmp_path / "saved", tmp_path / "floats", format="f32")
    with quietly():
        decoded, keys = type(model).from_pretrained(tmp_path / "floats", output_loading_info=True)
    assert not any(keys.values()) and not hasattr(decoded.config, "quantization_config")
    for name in chosen(model.loadquant_report):
        layer = name.removesuffix(".weight")
        ours, theirs = (it.get_submodule(layer).weight.float() for it in (decoded, model))
        torch.testing.assert_close(ours, theirs, rtol=0.02, atol=1e-3)


def test_a_diffusers_folder_is_decoded(tmp_path):
    import diffusers

    for _ in range(2):
        loadquant.convert(RELEASED / "diffusers", tmp_path / "out", format="f32", overwrite=True)
    decoded = diffusers.DiTTransformer2DModel.from_pretrained(tmp_path / "out")
    loadquant.LoadquantConfig()
    quantized = diffusers.DiTTransformer2DModel.from_pretrained(RELEASED / "diffusers")
    assert type(decoded.proj_out_1) is torch.nn.Linear
    assert_same_bytes(decoded.proj_out_1.weight.data, quantized.proj_out_1.weight.clone())


@pytest.mark.parametrize("format", ["int8-convrot", "nvfp4", "w4a8"])
def test_comfyui_gets_the_bytes_of_a_direct_conversion(format, llama, tmp_path):
    saved(llama, format, tmp_path / "saved")
    loadquant.convert(llama.folder, tmp_path / "direct.safetensors", format=format, **NO_GPU)
    report = loadquant.convert(tmp_path / "saved", tmp_path / "passed.safetensors", **NO_GPU)
    assert report.converted == 0
    assert_same_state(*(load_file(tmp_path / f"{name}.safetensors") for name in ("passed", "direct")))


def test_a_layer_that_comfyui_cannot_load_is_not_passed_on(llama, tmp_path):
    saved(llama, "w4a8", tmp_path / "saved")
    report = loadquant.convert(tmp_path / "saved", tmp_path / "out.safetensors", engine="comfyui-0.30", **NO_GPU)
    assert list(chosen(report).values()) == ["int8-convrot"] * 14 and "requantized" in report.warning_codes


@pytest.mark.parametrize("format", ["int8", "mxfp8"])
def test_a_serving_engine_gets_the_bytes_of_a_direct_conversion(format, llama, tmp_path):
    saved(llama, format, tmp_path / "saved")
    direct, folder = llama.convert(format, engine="transformers")
    report = loadquant.convert(tmp_path / "saved", tmp_path / "out", engine="transformers", target="sm_90")
    assert (report.config, report.warnings) == (direct.config, [])
    assert_same_state(weights(tmp_path / "out"), weights(folder))


@pytest.mark.parametrize(
    ("format", "dialect", "exact"),
    [("fp8", "compressed-tensors", 14), ("nvfp4", "modelopt", 4), ("nvfp4", "compressed-tensors", 4)],
)
def test_values_are_kept_unless_fused_layers_must_share_a_scale(format, dialect, exact, llama, tmp_path):
    saved(llama, format, tmp_path / "saved")
    report = loadquant.convert(tmp_path / "saved", tmp_path / "out", dialect=dialect, **NO_GPU)
    assert ("requantized" in report.warning_codes) == (exact < 14)
    assert dialect == "modelopt" or llama.fault(tmp_path / "out", format) is None
    for name in "saved", "out":
        loadquant.convert(tmp_path / name, tmp_path / f"{name}-floats", format="f32")
    before, after = weights(tmp_path / "saved-floats"), weights(tmp_path / "out-floats")
    kept = [name for name in chosen(report) if format == "fp8" or name.split(".")[-2] in ("o_proj", "down_proj")]
    assert len(kept) == exact
    # compressed-tensors stores the inverse of NVFP4's tensor scale, which may differ in its last bit.
    tolerance = 3e-7 if (format, dialect) == ("nvfp4", "compressed-tensors") else 0
    for name in kept:
        torch.testing.assert_close(after[name], before[name], rtol=tolerance, atol=0)


def test_other_formats_and_layers_are_converted_for_a_serving_engine(llama, tmp_path):
    saved(llama, "int8-convrot", tmp_path / "saved")
    report = loadquant.convert(tmp_path / "saved", tmp_path / "out", exclude="mlp", target="sm_90")
    assert set(chosen(report).values()) == {"fp8-channel", "bf16"} and "requantized" in report.warning_codes
    assert llama.fault(tmp_path / "out", "fp8-channel") is None


@pytest.mark.parametrize("options", [{"format": "bf16", "exclude": "mlp"}, {"engine": "comfyui"}])
def test_a_folder_is_never_left_with_layers_that_nothing_loads(options, tmp_path):
    with refused(ErrorCode.UNSUPPORTED):
        loadquant.convert(RELEASED / "transformers", f"{tmp_path}/out", **options, **NO_GPU)
    assert not (tmp_path / "out").exists()


LAYER = "model.layers.0.mlp.up_proj"


def with_layout(**changes):
    def change(state):
        layout = json.loads(bytes(state[f"{LAYER}.weight"].tolist())) | changes
        state[f"{LAYER}.weight"] = torch.tensor(list(json.dumps(layout).encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (with_layout(version=99), ErrorCode.UNSUPPORTED),
        (with_layout(new_key=True), ErrorCode.UNSUPPORTED),
        (with_layout(parts=[["weight", "int8", [640, 64]]]), ErrorCode.INVALID_FILE),
        (lambda state: state[f"{LAYER}.weight"].zero_(), ErrorCode.INVALID_FILE),
    ],
)
def test_an_unknown_or_damaged_layout_is_refused(damage, code, tmp_path):
    folder = shutil.copytree(RELEASED / "transformers", tmp_path / "saved")
    state = {name: tensor.clone() for name, tensor in weights(folder).items()}
    damage(state)
    save_file(state, folder / "model.safetensors")
    with refused(code, tensor=f"{LAYER}.weight"):
        loadquant.convert(folder, tmp_path / "out", format="bf16")

    # The config lists the layer, so it must be there.
    del state[f"{LAYER}.packed"]
    save_file(state, folder / "model.safetensors")
    with refused(ErrorCode.UNSUPPORTED):
        loadquant.convert(folder, tmp_path / "out", format="bf16")


@pytest.mark.parametrize(
    ("model_type", "format"),
    sampled(
        product(KINDS, ["int8", "nvfp4", "w4a8"]),
        [("gpt2", "int8"), ("gpt_oss", "w4a8"), ("mixtral", "nvfp4"), ("granitemoe", "int8"), ("vit", "int8")],
    ),
)
def test_every_kind_of_layer_is_checked_and_decoded(model_type, format, command, tmp_path):
    with trial_for(model_type) as trial:
        model = saved(trial, format, tmp_path / "saved", budget="1B")
        found = answer("inspect", tmp_path / "saved", "--against", trial.folder)
    assert len(found["errors"]) == model.loadquant_report.converted and found["warnings"] == []
    assert all(0 < layer["error"] < 0.12 for layer in found["errors"])

    loadquant.convert(tmp_path / "saved", tmp_path / "floats", format="bf16")
    with quietly():
        decoded, keys = type(model).from_pretrained(tmp_path / "floats", output_loading_info=True)
    assert not any(keys.values())
    # comfy-kitchen decodes in BF16, so it rounds more than once.
    modules = dict(model.named_modules())
    for name, weight in decoded.named_parameters():
        # A quantized stack is a module with the name of its parameter.
        theirs = modules[name].weight if name in modules else attrgetter(name)(model)
        assert not weight.any() or relative_error(weight.data, theirs.data) < 0.01, name


def test_saved_experts_and_embeddings_reach_only_an_engine_that_loads_them(tmp_path):
    with trial_for("granitemoe") as trial:
        saved(trial, "int8", tmp_path / "saved", budget="1B")
        with pytest.raises(loadquant.LoadquantError) as caught:
            loadquant.convert(tmp_path / "saved", tmp_path / "out", engine="vllm", **NO_GPU)
        assert caught.value.code == ErrorCode.UNSUPPORTED
        report = loadquant.convert(tmp_path / "saved", tmp_path / "out", engine="transformers", **NO_GPU)
        assert list(chosen(report).values()).count("int8") == 8
        assert trial.fault(tmp_path / "out", "int8") is None


def test_a_renamed_head_does_not_reach_vllm(tmp_path):
    with trial_for("gpt_neox") as trial:
        saved(trial, "int8", tmp_path / "saved", recipe="serving")
        with pytest.raises(loadquant.LoadquantError) as caught:
            loadquant.convert(tmp_path / "saved", tmp_path / "out", engine="vllm", **NO_GPU)
        assert (caught.value.code, caught.value.tensor) == (ErrorCode.UNSUPPORTED, "lm_head.weight")


def test_renamed_layers_are_still_checked(command, tmp_path):
    with trial_for("mixtral") as trial:
        saved(trial, "int8", tmp_path / "saved", exclude="layers.0")
        assert answer("inspect", tmp_path / "saved", "--against", trial.folder)["warnings"] == []
        state = {name: tensor.clone() for name, tensor in weights(trial.folder).items()}
        for block in range(2):
            state[f"model.layers.{block}.block_sparse_moe.experts.2.w2.weight"].neg_()
        save_file(state | {"extra.weight": torch.ones(3)}, trial.folder / "model.safetensors")
        found = answer("inspect", tmp_path / "saved", "--against", trial.folder, status=1)
    assert [fault["code"] for fault in found["faults"]] == ["differs-from-source"] * 2
    assert found["warning_codes"] == ["not-in-source"]
