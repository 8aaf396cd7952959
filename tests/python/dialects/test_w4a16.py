"""INT4 in groups: its tensors, its rounding, and other tools' files in the same layout."""

import pytest
import torch
from engines import dequantized, parts_of
from made_up_profiles import entry_of, inputs_for, write_entries
from refusals import refused
from tensors import random_weight, relative_error

import loadquant

WEIGHT = random_weight(40, 192)
OPTIONS = {"format": "w4a16", "dialect": "compressed-tensors", "recipe": "all-linear", "target": "none"}


def quantized(weight, **options):
    state = {"layer.weight": weight}
    report = loadquant.quantize_state_dict(state, **OPTIONS | options)
    return state, report.config


def decoded(state, layer="layer"):
    """Decodes a layer as docs/formats.md describes it."""
    words, scales = state[f"{layer}.weight_packed"], state[f"{layer}.weight_scale"].float()
    levels = (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
    return levels * scales.repeat_interleave(levels.shape[1] // scales.shape[1], 1)


def test_the_tensors_are_as_documented():
    state, config = quantized(WEIGHT)
    assert {name: (part.dtype, part.shape) for name, part in parts_of(state, "layer").items()} == {
        "weight_packed": (torch.int32, (40, 24)),
        "weight_scale": (torch.bfloat16, (40, 3)),
        "weight_shape": (torch.int64, (2,)),
    }
    assert state["layer.weight_shape"].tolist() == [40, 192]
    plain = dequantized(state, source_config=config, dtype="f32")
    assert list(plain) == ["layer.weight"] and torch.equal(plain["layer.weight"], decoded(state))


def test_the_search_lowers_the_error():
    searched, plain = (relative_error(decoded(quantized(WEIGHT, scales=it)[0]), WEIGHT) for it in ["search", "absmax"])
    assert searched < 0.1 and searched < 0.95 * plain


def test_scales_are_positive_and_survive_f16():
    weight = torch.cat([torch.zeros(1, 192), -WEIGHT[:8].abs(), 1e-2 * WEIGHT[8:], 5e5 * WEIGHT[8:]]).bfloat16()
    scales = quantized(weight)[0]["layer.weight_scale"]
    assert (scales > 0).all() and torch.equal(scales[1:].half().bfloat16(), scales[1:])


@pytest.mark.parametrize("name", ["int4", "gptq", "AWQ", "gptq-4bit"])
@pytest.mark.parametrize("engine", ["vllm", "comfyui"])
def test_the_usual_names_point_to_it(name, engine):
    with refused(loadquant.ErrorCode.INVALID_OPTIONS, "w4a16", "nvfp4"):
        loadquant.plan({"layer.weight": WEIGHT}, format=name, engine=engine)


def foreign_layer(group_size, bits=4, **extras):
    words = torch.randint(-(2**31), 2**31, (16, 256 * bits // 32), generator=torch.Generator().manual_seed(0)).int()
    parts = {"weight_packed": words, "weight_scale": random_weight(16, 256 // group_size).half()}
    parts |= {"weight_shape": torch.tensor([16, 256])} | extras
    return {f"layer.{name}": part for name, part in parts.items()}


def foreign_config(*changes):
    usual = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
    groups = {f"group_{number}": {"targets": ["Linear"], "weights": usual | it} for number, it in enumerate(changes)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


@pytest.mark.parametrize("group_size", [32, 128, 256])
def test_groups_of_other_sizes_are_read(group_size):
    state = foreign_layer(group_size)
    config = foreign_config({"group_size": group_size} if group_size < 256 else {"strategy": "channel"})
    assert torch.equal(dequantized(state, source_config=config, dtype="f32")["layer.weight"], decoded(state))


@pytest.mark.parametrize(
    ("state", "config"),
    [
        (foreign_layer(128, weight_zero_point=torch.ones(2, 2).int()), foreign_config({}, {"symmetric": False})),
        (foreign_layer(128, weight_g_idx=torch.arange(256).int() % 2), foreign_config({"actorder": "group"})),
        (foreign_layer(128, bits=8), foreign_config({}, {"num_bits": 8})),
    ],
    ids=["zero points", "reordered columns", "8 bits"],
)
def test_similar_layouts_are_left_alone(state, config):
    assert dequantized(state, source_config=config).keys() == state.keys()


def expert_inputs(expert, width, seed=0):
    """Each expert has its large columns elsewhere."""
    return inputs_for(width, seed=seed).roll(37 * expert, 1)


def profile_of_stacked_experts(path):
    """Two experts, as transformers has them in memory."""
    entries = {"model.layers.0.self_attn.o_proj.weight": entry_of(inputs_for(128))}
    for name, width in [("gate_up_proj", 128), ("down_proj", 192)]:
        each = [entry_of(expert_inputs(expert, width)) for expert in range(2)]
        entry = {kind: torch.cat([it[kind] for it in each]) for kind in ["energy", "directions"]}
        entry |= {"amax": each[0]["amax"], "tokens": torch.stack([it["tokens"] for it in each])}
        entries[f"model.layers.0.mlp.experts.{name}.weight"] = entry
    return write_entries(path, entries)


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe"])
def test_each_expert_is_rounded_for_its_own_inputs(model_type, tmp_path):
    block, gate_up, down = "model.layers.0.block_sparse_moe", random_weight(2, 384, 128), random_weight(2, 128, 192)
    names = ["w1", "w3", "w2"] if model_type == "mixtral" else ["gate_proj", "up_proj", "down_proj"]
    layers = {
        (expert, f"{block}.experts.{expert}.{name}"): weight.clone()
        for expert in range(2)
        for name, weight in zip(names, [*gate_up[expert].chunk(2), down[expert]])
    }
    source = {f"{layer}.weight": weight for (_, layer), weight in layers.items()}
    if model_type == "granitemoe":
        source = {f"{block}.input_linear.weight": gate_up, f"{block}.output_linear.weight": down}
    source["model.layers.0.self_attn.o_proj.weight"] = random_weight(128, 128)

    plain, calibrated, options = (
        dict(source),
        dict(source),
        {"format": "w4a16", "engine": "vllm", "model_type": model_type},
    )
    loadquant.quantize_state_dict(plain, **options)
    report = loadquant.quantize_state_dict(calibrated, profile=profile_of_stacked_experts(tmp_path / "p"), **options)
    assert "not-in-profile" not in report.warning_codes
    for (expert, layer), weight in layers.items():
        inputs = expert_inputs(expert, weight.shape[1], seed=1)
        before, after = ((inputs @ (decoded(state, layer) - weight).T).norm() for state in (plain, calibrated))
        assert after < 0.5 * before, layer
