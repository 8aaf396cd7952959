"""A config declares the converted layers and no others, and never replaces one that says something else."""

import json
import random
from fnmatch import fnmatchcase

import pytest
import torch
from checkpoints import save, snapshot
from compressed_tensors.utils.match import match_name
from engines import DIALECTS, llama_state, read_folder, save_llama
from other_tools import BLOCK_CONFIG, LEFT_WHOLE, WEIGHT, transformers_blocks
from refusals import refused
from sweeps import sampled
from tensors import assert_untouched, chosen, random_weight

import loadquant
from loadquant import ErrorCode, LoadquantError

DIALECT = "compressed-tensors"
both_dialects = pytest.mark.parametrize("dialect", DIALECTS)


def declares(config, name):
    if config["quant_method"] == "modelopt":
        return not any(fnmatchcase(name, glob) for glob in config["ignore"])
    assert [group["targets"] for group in config["config_groups"].values()] == [["Linear"]]
    return not any(match_name(name, pattern) for pattern in config["ignore"])


def plan_of(quantized, floats, dialect=DIALECT, **options):
    """Only the layers in `quantized` are large enough for the recipe."""
    state = {f"{name}.weight": torch.empty(64 if name in quantized else 32, 32) for name in [*quantized, *floats]}
    recipe = {"version": 1, "layers": [{"match": "*", "min_long_side": 64}]}
    return loadquant.plan(state, recipe=recipe, format="int8", dialect=dialect, **options)


@both_dialects
@pytest.mark.parametrize("seed", sampled(range(4), [0]))
def test_any_choice_of_layers_under_any_names_is_declared_exactly(dialect, seed):
    chance = random.Random(seed)
    words = ["model", "layers", "encoder", "mlp", "output", "dense", "q_proj", "qkv_proj", "lm_head", "w1"]
    words += ["0", "1", "10", "01", "a+b", "x[0]", "é$", "(", "a|b", "*"]
    for _ in range(100):
        few = chance.sample(words, 5)
        names = sorted({".".join(chance.choices(few, k=chance.randint(1, 6))) for _ in range(12)})
        quantized = chance.sample(names, chance.randint(1, len(names)))
        config = plan_of(quantized, [name for name in names if name not in quantized], dialect).config
        assert {name for name in names if declares(config, name)} == set(quantized), config


@both_dialects
def test_the_config_survives_prefixes_and_fusing(dialect):
    block = ["attn.q_proj", "attn.k_proj", "attn.v_proj", "moe.experts.0.w1", "moe.experts.0.w2", "moe.experts.0.w3"]
    quantized = [f"model.layers.1.{name}" for name in block]
    floats = [f"model.layers.0.{name}" for name in block] + ["model.layers.1.moe.gate", "tower.layers.1.attn.q_proj"]
    config = plan_of(quantized, floats, dialect).config
    for asked in ["attn.qkv_proj", "moe.experts", "moe.experts.0.gate_proj", "moe.experts.7.down_proj"]:
        assert declares(config, f"language_model.model.layers.1.{asked}")
        assert not declares(config, f"language_model.model.layers.0.{asked}")
    assert not declares(config, "model.tower.layers.1.attn.qkv_proj")
    assert not declares(config, "language_model.lm_head")


def test_a_layer_that_the_file_lacks_is_quantized_only_in_a_quantized_block():
    config = plan_of(["model.layers.0.self_attn.out_proj"], []).config
    # SGLang renames OPT's layer, and gives Phi's no name.
    assert declares(config, "model.layers.0.self_attn.o_proj") and declares(config, "")
    assert not any(declares(config, name) for name in ["proj_out", "pooler.dense", "model.layers.1.self_attn.o_proj"])


@both_dialects
def test_float_layers_are_ignored_under_the_engines_names(dialect):
    floats = [f"layer.0.attention.{name}" for name in ["self.query", "self.key", "self.value", "out_proj"]]
    config = plan_of(["layer.0.attention.output.dense"], floats, dialect).config
    assert declares(config, "bert.layer.0.attention.output.dense")
    assert not any(declares(config, f"bert.layer.0.attention.{name}") for name in ["output.qkv_proj", "o_proj"])


@both_dialects
@pytest.mark.parametrize("is_quantized", [True, False])
def test_a_block_for_multi_token_prediction_is_declared_under_sglangs_name(dialect, is_quantized):
    draft = [f"model.layers.1.{name}" for name in ["mlp.up_proj", "mlp.experts.0.up_proj"]]
    quantized, floats = ["model.layers.0.mlp.up_proj"], ["model.layers.1.eh_proj"]
    (quantized if is_quantized else floats).extend(draft)
    config = plan_of(quantized, floats, dialect).config
    for name in ["gate_up_proj", "experts", "experts.0.gate_proj"]:
        assert declares(config, f"model.decoder.mlp.{name}") == is_quantized


def test_some_experts_alone_cannot_be_declared():
    experts = ["layers.0.experts.0.w1", "layers.0.experts.1.w1"]
    assert plan_of(experts, []).converted == 2
    with refused(ErrorCode.UNSUPPORTED, tensor=f"{experts[1]}.weight"):
        plan_of(experts[:1], experts[1:])


def folder_with(tmp_path, state, quantization):
    folder = tmp_path / "source"
    folder.mkdir()
    save(folder / "model.safetensors", state | {"layers.0.o_proj.weight": random_weight(256, 256)})
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": quantization}))
    return folder


def in_block(state):
    return {key.replace("layer.", "layers.0.down_proj.", 1): tensor.contiguous() for key, tensor in state.items()}


def refusal_of(folder, **options):
    """The error of a conversion that is not supported, and that must write nothing."""
    before = snapshot(folder.parent)
    with pytest.raises(LoadquantError) as error:
        loadquant.convert(folder, folder.with_name("out"), **{"format": "nvfp4", "dialect": DIALECT} | options)
    assert error.value.code == ErrorCode.UNSUPPORTED and snapshot(folder.parent) == before
    return error.value


@both_dialects
@pytest.mark.parametrize("requantize", [False, True])
@pytest.mark.parametrize("tool", ["AWQ", "bitsandbytes NF4", "gpt-oss MXFP4"])
def test_another_tools_folder_with_one_float_layer_is_refused(tmp_path, tool, requantize, dialect):
    folder = folder_with(tmp_path, in_block(LEFT_WHOLE[tool]), {"quant_method": "theirs"})
    error = refusal_of(folder, dialect=dialect, requantize=requantize)
    assert error.tensor.startswith("layers.0.down_proj") and tool.split()[0] in str(error)


def marked_fp8():
    state = {"layer.weight": WEIGHT}
    loadquant.quantize_state_dict(state, recipe="all-linear", format="fp8")
    return state


@pytest.mark.parametrize(
    ("make", "config"), [(lambda: transformers_blocks("layer.weight", WEIGHT)[0], BLOCK_CONFIG), (marked_fp8, None)]
)
def test_fp8_beside_floats_is_requantized_whole_or_refused(tmp_path, make, config):
    folder = folder_with(tmp_path, in_block(make()), config)
    error = refusal_of(folder)
    assert error.tensor == "layers.0.down_proj.weight" and "requantize" in str(error)
    loadquant.convert(folder, tmp_path / "out", format="nvfp4", dialect=DIALECT, requantize=True)
    assert loadquant.inspect(tmp_path / "out").formats == {"nvfp4": 2}


@pytest.mark.parametrize(
    "names", [["weight"], ["weight", "weight_scale"], ["weight", "mystery"]], ids=["no scale", "unmarked", "mystery"]
)
def test_codes_that_nothing_explains_get_no_config(tmp_path, names):
    tensors = {"weight": (WEIGHT * 9000).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.5)}
    state = {f"layers.0.down_proj.{name}": tensors.get(name, torch.ones(2)) for name in names}
    assert refusal_of(folder_with(tmp_path, state, None)).tensor == "layers.0.down_proj.weight"


def test_the_config_of_a_method_that_no_layer_has_is_not_replaced(tmp_path):
    error = refusal_of(folder_with(tmp_path, {}, {"quant_method": "hqq"}))
    assert error.tensor is None and "hqq" in str(error)


def test_a_config_with_transforms_is_not_replaced(tmp_path):
    folder = folder_with(tmp_path, {}, {"quant_method": DIALECT, "transform_config": {"a": 1}})
    assert refusal_of(folder).tensor is None
    (folder / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": DIALECT}}))
    assert loadquant.convert(folder, tmp_path / "out", format="nvfp4", dialect=DIALECT).converted == 1


def test_layers_of_our_format_under_another_scheme_are_not_redeclared(tmp_path):
    save_llama(tmp_path / "source")
    half = tmp_path / "half"
    loadquant.convert(tmp_path / "source", half, format="nvfp4", dialect=DIALECT, include="mlp")
    assert loadquant.convert(half, tmp_path / "whole", format="nvfp4", dialect=DIALECT).converted == 4

    config = json.loads((half / "config.json").read_text())
    group = config["quantization_config"]["config_groups"]["group_0"]
    group["input_activations"] = group["weights"] | {"dynamic": "local"}
    (half / "config.json").write_text(json.dumps(config))
    assert refusal_of(half).tensor.startswith("model.layers.0.mlp.")


def test_the_scheme_of_the_caches_is_carried_over_or_reported(tmp_path):
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
    scales = {f"layers.0.self_attn.{name}": torch.tensor([0.5]) for name in ["k_scale", "v_scale"]}
    folder = folder_with(tmp_path, scales, {"quant_method": DIALECT, "config_groups": {}, "kv_cache_scheme": scheme})
    assert loadquant.convert(folder, tmp_path / "same", format="int8", dialect=DIALECT).warning_codes == []
    state, config = read_folder(tmp_path / "same")
    assert config["quantization_config"]["kv_cache_scheme"] == scheme and set(scales) < set(state)
    for name, options in [("other", {"format": "nvfp4", "dialect": "modelopt"}), ("plain", {"format": "bf16"})]:
        report = loadquant.convert(tmp_path / "same", tmp_path / name, requantize=True, **options)
        assert "cache-scheme-dropped" in report.warning_codes


FUSED = [
    ["self.query", "self.key", "self.value"],
    ["in_proj_qkv", "in_proj_z"],
    ["in_proj_b", "in_proj_a"],
    ["wq", "wk", "wv"],
    ["wq_a", "wkv"],
    ["wkv", "wgate"],
    ["fc1", "fc3"],
    ["attn.q", "attn.k", "attn.v"],
    ["attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.gate_proj"],
    ["q_proj", "k_proj", "v_proj", "g_proj"],
]


@pytest.mark.parametrize("group", FUSED, ids="+".join)
def test_each_fused_group_has_one_scale(group):
    layers = [f"layers.0.{name}" for name in [*group, "o_proj"]]
    state = {f"{layer}.weight": random_weight(256, 256, scale=0.01 * size) for size, layer in enumerate(layers, 1)}
    loadquant.quantize_state_dict(state, format="nvfp4", dialect=DIALECT)
    *shared, other = [state[f"{layer}.weight_global_scale"].item() for layer in layers]
    assert len(set(shared)) == 1 and other not in shared


@pytest.mark.parametrize("options", [{"metadata": {}}, {}, {"metadata": {}, "requantize": True}])
def test_a_second_call_does_not_give_a_fused_layer_a_scale_of_its_own(options):
    state, options = llama_state(), {"format": "nvfp4", "dialect": DIALECT} | options
    first = loadquant.quantize_state_dict(state, exclude="k_proj", **options)
    assert first.engines == ["transformers"] and first.warning_codes[:2] == ["engine-cannot-load"] * 2
    before = dict(state)
    with pytest.raises(LoadquantError, match=r"self_attn\.[qv]_proj") as error:
        loadquant.quantize_state_dict(state, **options)
    assert (error.value.code, error.value.tensor) == (ErrorCode.UNSUPPORTED, "model.layers.0.self_attn.k_proj.weight")
    assert_untouched(state, before)


def test_a_group_is_not_quantized_if_one_layer_has_an_unsupported_shape():
    shapes = {"q_proj": (128, 128), "k_proj": (64, 128), "o_proj": (128, 128)}
    shapes |= {"experts.0.up_proj": (128, 128), "experts.0.down_proj": (128, 96)}
    state = {f"layers.0.{name}.weight": torch.empty(shape) for name, shape in shapes.items()}
    assert list(chosen(loadquant.plan(state, format="fp8-block", dialect="modelopt"))) == ["layers.0.o_proj.weight"]
