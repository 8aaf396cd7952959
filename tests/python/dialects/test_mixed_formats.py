"""Budgets that give a compressed-tensors model two formats. tests/serving and tests/vllm_loader load them."""

import re

import pytest
import torch
from engines import dequantized
from tensors import random_weight, relative_error

import loadquant

ATTENTION = ["q_proj", "k_proj", "v_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


def model(blocks=4, experts=0, inner=256):
    mlps = ["mlp"] if not experts else ["mlp.shared_experts", *(f"mlp.experts.{number}" for number in range(experts))]
    shapes = {f"self_attn.{name}": (128, 128) for name in [*ATTENTION, "o_proj"]}
    shapes |= {f"{mlp}.{name}": (128, inner) if name == "down_proj" else (inner, 128) for mlp in mlps for name in MLP}
    return {
        f"model.layers.{block}.{name}.weight": random_weight(*shape, seed=seed)
        for block in range(blocks)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def formats_of(report):
    return {layer["name"].removesuffix(".weight"): layer["format"] for layer in report.layers}


def declared_bits(config, layer):
    """The engines try `ignore`, then the regular expressions, and then the class."""

    def matches(patterns):
        return any(re.match(pattern[3:], layer) for pattern in patterns if pattern.startswith("re:"))

    groups = config["config_groups"].values()
    group = next(
        (it for it in groups if matches(it["targets"])), next(it for it in groups if it["targets"] == ["Linear"])
    )
    return None if matches(config["ignore"]) else group["weights"]["num_bits"]


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
@pytest.mark.parametrize("experts", [0, 2])
@pytest.mark.parametrize("share", [31, 37, 43, 49])
def test_the_config_declares_each_layer_and_fused_layers_agree(engine, experts, share):
    model_type = "glm4_moe" if experts else "llama"
    report = loadquant.plan(
        model(experts=experts), engine=engine, model_type=model_type, budget=f"{share}%", target="sm_89"
    )
    formats = formats_of(report)
    assert report.warnings == [] and 100 * report.bytes_after <= share * report.bytes_before
    assert "fp8-channel" in formats.values() and len(set(formats.values()) - {None}) == 2
    groups = {}
    for layer, format in formats.items():
        assert declared_bits(report.config, layer) == {None: None, "fp8-channel": 8}.get(format, 4), layer
        fused = re.sub(r"[qkv]_proj|(?<=\.experts)\..*|(gate|up)_proj", "", layer)
        groups.setdefault("experts" if engine == "transformers" and ".experts." in layer else fused, set()).add(format)
    assert all(len(group) == 1 for group in groups.values())


def test_one_format_is_used_while_it_fits():
    report = loadquant.plan(model(), engine="vllm", budget="60%", target="sm_89")
    assert set(formats_of(report).values()) == {None, "fp8-channel"} and len(report.config["config_groups"]) == 1


def test_experts_stay_together_if_one_of_their_layers_has_an_unsupported_width():
    options = {"engine": "vllm", "model_type": "glm4_moe", "loadable": ["int8", "w4a16"], "target": "sm_80"}
    formats = formats_of(loadquant.plan(model(experts=2, inner=96), budget="1B", **options))
    assert {format for layer, format in formats.items() if ".experts." in layer} == {"int8"}
    assert formats["model.layers.0.mlp.shared_experts.up_proj"] == "w4a16"


@pytest.mark.parametrize("declared_by", ["metadata", "source_config"])
def test_a_mixed_model_is_read_back_and_can_shrink_further(declared_by):
    source, metadata, options = model(), {}, {"engine": "vllm", "target": "sm_89", "loadable": ["fp8-channel", "w4a16"]}
    state = dict(source)
    first = loadquant.quantize_state_dict(state, metadata=metadata, budget="42%", **options)
    layouts = {declared_by: metadata if declared_by == "metadata" else first.config}
    plain = dequantized(state, **{name: dict(value) for name, value in layouts.items()})
    assert plain.keys() == source.keys() and all(relative_error(plain[key], source[key]) < 0.11 for key in source)

    again = loadquant.plan(state, budget="100%", requantize=True, **options, **layouts)
    assert (again.converted, again.config) == (0, first.config)
    packed = {key: tensor for key, tensor in state.items() if key.endswith("weight_packed")}
    smaller = loadquant.quantize_state_dict(state, budget="85%", requantize=True, **options, **layouts)
    assert smaller.bytes_after <= 0.85 * first.bytes_after and all(
        torch.equal(state[key], packed[key]) for key in packed
    )
    for layer in formats_of(first):
        assert declared_bits(smaller.config, layer) == (4 if f"{layer}.weight_packed" in state else 8), layer


@pytest.mark.parametrize("steps", [3, 9, 20])
def test_a_second_call_finishes_an_interrupted_one(steps):
    state, metadata = model(experts=2), {}
    budget = int(0.4 * sum(tensor.nbytes for tensor in state.values()))
    options = {"dialect": "compressed-tensors", "model_type": "glm4_moe", "target": "sm_89", "budget": budget}

    def interrupt(*_):
        if sum(key.endswith("weight_scale") for key in state) >= steps:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        loadquant.quantize_state_dict(state, metadata=metadata, progress=interrupt, **options)
    report = loadquant.quantize_state_dict(state, metadata=metadata, **options)
    assert report.bytes_after <= budget and report.engines == ["transformers", "vLLM", "SGLang"]
    assert (
        len({tensor.dtype for key, tensor in state.items() if re.search(r"\.experts\..*weight(_packed)?$", key)}) == 1
    )
