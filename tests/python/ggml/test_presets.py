"""Budgets for GGUF, and llama.cpp's names for its mixes. `llama-quantize` is the judge of their sizes."""

import json
import re
import subprocess

import gguf
import pytest
import real_ggml
import torch
from made_up_profiles import entry_of, inputs_for, usual_entry, write_entries
from refusals import refused
from tensors import chosen, random_weight

import loadquant
from loadquant import ErrorCode

PRESETS = ["Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "Q2_K_S"]
BLOCKS = 32


def model(width=256, blocks=BLOCKS, is_tied=False, experts=()):
    shapes = {"token_embd": (2048, width), "output_norm": (width,)} | ({} if is_tied else {"output": (2048, width)})
    layers = {"attn_q": (width, width), "attn_k": (64, width), "attn_v": (64, width), "attn_output": (width, width)}
    for name, shape in {"ffn_gate": (512, width), "ffn_up": (512, width), "ffn_down": (width, 512)}.items():
        layers[name + "_exps" * len(experts)] = (*experts, *shape)
    shapes |= {f"blk.{block}.{name}": shape for block in range(blocks) for name, shape in layers.items()}
    weights = {shape: random_weight(*shape) for shape in set(shapes.values())}
    return {f"{name}.weight": weights[shape].clone() for name, shape in shapes.items()}


def write(path, state):
    def describe(writer):
        writer.add_block_count(BLOCKS)
        writer.add_context_length(128)
        writer.add_embedding_length(state["token_embd.weight"].shape[1])
        writer.add_feed_forward_length(512)
        writer.add_head_count(4)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_vocab_size(2048)

    return real_ggml.write_gguf(path, state, "llama", describe)


@pytest.mark.integration
@pytest.mark.parametrize("shape", [{}, {"width": 320, "is_tied": True}, {"experts": [2]}], ids=str)
def test_a_preset_has_the_size_of_llama_cpps(tmp_path, shape):
    real_ggml.require(real_ggml.PROGRAMS / "llama-quantize")
    source = write(tmp_path / "bf16.gguf", model(**shape))
    for preset in PRESETS:
        command = [real_ggml.PROGRAMS / "llama-quantize", "--dry-run", source, preset]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        theirs = float(re.findall(r"quant size\s*=\s*([\d.]+) MiB", printed)[0]) * 2**20
        assert loadquant.plan(source, budget=preset).bytes_after == pytest.approx(theirs, rel=0.02), preset


@pytest.mark.parametrize("name", ["Q4_K_M", "q3_k_l", "q5-k-s"])
def test_the_file_is_labelled_with_its_preset(tmp_path, name):
    loadquant.convert(write(tmp_path / "bf16.gguf", model(blocks=2)), tmp_path / "out.gguf", format=name)
    file_type = real_ggml.read_gguf(tmp_path / "out.gguf")[1]["general.file_type"][1]
    assert gguf.LlamaFileType(file_type).name == "MOSTLY_" + name.upper().replace("-", "_")


def test_without_roles_a_preset_has_its_typical_bits():
    state = {f"blocks.{block}.mlp.weight": random_weight(8, 256) for block in range(100)}
    for preset, bits in {"Q4_K_S": 4.54, "Q4_K_M": 4.81, "Q3_K_M": 3.86}.items():
        report = loadquant.plan(state, recipe="all-linear", format=preset)
        assert 16 * report.bytes_after / report.bytes_before == pytest.approx(bits, abs=0.02)


def test_q2_k_is_one_type_as_a_format():
    formats = chosen(loadquant.plan(model(blocks=2), format="Q2_K"))
    assert {format for key, format in formats.items() if key.startswith("blk")} == {"q2_k"}


def test_a_preset_needs_gguf_and_no_other_budget():
    with refused(ErrorCode.UNSUPPORTED, "Q4_K_M", ".gguf"):
        loadquant.plan(model(blocks=1), format="Q4_K_M", engine="vllm")
    with refused(ErrorCode.INVALID_OPTIONS, "Q4_K_M", "budget"):
        loadquant.plan(model(blocks=1), format="Q4_K_M", budget="1GB")
    with refused(ErrorCode.INVALID_OPTIONS, "IQ3_M", "Q3_K_M"):
        loadquant.plan(model(blocks=1), format="IQ3_M", engine="llama.cpp")


def bits(report):
    of_format = {row["name"]: 16 * row["size"] for row in loadquant.formats()}
    return {layer["name"].removesuffix(".weight"): of_format[layer["format"] or "bf16"] for layer in report.layers}


def test_a_budget_favours_the_roles_that_are_usually_sensitive():
    got = bits(loadquant.plan(model(), format="Q3_K_M"))
    assert got["output"] > got["token_embd"]
    assert got["blk.15.attn_v"] > got["blk.15.attn_q"]
    assert got["blk.31.ffn_down"] > got["blk.15.ffn_down"]


@pytest.mark.parametrize(("width", "least"), [(256, "q6_k"), (320, "q8_0")])
def test_an_unmeasured_head_keeps_six_bits(width, least):
    """With fewer, GPT-2's divergence is ten times that of llama.cpp's file."""
    for is_tied, head in [(False, "output.weight"), (True, "token_embd.weight")]:
        assert chosen(loadquant.plan(model(width, 2, is_tied), engine="llama.cpp", budget="1B"))[head] == least


@pytest.mark.parametrize(
    ("norms", "has_head"),
    [
        ([], True),
        (["token_embd_norm"], True),
        (["enc.output_norm", "dec.output_norm"], True),
        (["enc.output_norm"], False),
        (["token_embd_norm", "blk.0.attn_output_norm"], False),
    ],
)
def test_an_embedding_is_also_the_head_unless_the_model_is_an_encoder(norms, has_head):
    state = model(blocks=1, is_tied=True) | {f"{name}.weight": torch.ones(256) for name in norms}
    del state["output_norm.weight"]
    formats = chosen(loadquant.plan(state, engine="llama.cpp", budget="1B"))
    assert formats["token_embd.weight"] == ("q6_k" if has_head else "q2_k")


@pytest.mark.parametrize("format", ["Q4_K_M", "q8_0", "q4_0"])
def test_a_head_gets_a_wider_type_if_q6_k_is_not_loadable(format):
    assert chosen(loadquant.plan(model(blocks=2), format=format, loadable=["q8_0", "q4_0"]))["output.weight"] == "q8_0"


def test_layers_that_are_already_quantized_do_not_squeeze_the_others():
    state, metadata = model(), {}
    loadquant.quantize_state_dict(state, format="q8_0", include="ffn_*", metadata=metadata)
    formats = chosen(loadquant.plan(state, format="Q4_K_M", metadata=metadata))
    assert formats["blk.15.attn_q.weight"] == "q4_k" and "blk.15.ffn_up.weight" not in formats


def test_narrow_layers_use_each_of_their_types_as_a_budget_falls():
    state = model(width=320, blocks=2)
    plans = [loadquant.plan(state, engine="llama.cpp", budget=f"{share}%") for share in range(56, 24, -1)]
    formats = [chosen(plan).get("blk.0.ffn_up.weight") for plan in plans]
    assert list(dict.fromkeys(filter(None, formats))) == ["q8_0", "q5_1", "q5_0", "iq4_nl"]


def test_a_profile_from_transformers_reaches_experts_and_a_tied_head(tmp_path):
    state, stacked = model(blocks=3, is_tied=True, experts=[2]), {}
    for width in (256, 512):
        both = usual_entry(width), entry_of(inputs_for(width, seed=1))
        stacked[width] = {part: torch.cat([entry[part] for entry in both]) for part in ("energy", "directions")}
        stacked[width] |= {"amax": both[0]["amax"], "tokens": torch.tensor([2048, 2048])}
    entries = {"lm_head.weight": usual_entry(256)}
    for block in range(3):
        start = f"model.layers.{block}"
        entries |= {f"{start}.self_attn.{name}_proj.weight": usual_entry(256) for name in "qkvo"}
        entries[f"{start}.block_sparse_moe.experts.gate_up_proj.weight"] = stacked[256]
        entries[f"{start}.block_sparse_moe.experts.down_proj.weight"] = stacked[512]
    sensitivity = dict.fromkeys(entries, 1.0) | {"model.layers.1.block_sparse_moe.experts.gate_up_proj.weight": 100.0}
    metadata = {"loadquant.profile.sensitivity": json.dumps(sensitivity)}
    report = loadquant.plan(state, format="Q4_K_M", profile=write_entries(tmp_path / "profile", entries, (), metadata))
    assert (report.profile["guided"], report.profile["lacking"]) == (report.converted, 0)
    got = bits(report)
    assert (
        got["blk.1.ffn_gate_exps"] > got["blk.2.ffn_gate_exps"] and got["blk.1.ffn_up_exps"] > got["blk.2.ffn_up_exps"]
    )
