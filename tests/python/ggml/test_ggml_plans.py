"""Which of ggml's types each layer gets, and recipes whose rules have their own formats."""

import pytest
import torch
from refusals import refused
from tensors import chosen, decisions, random_weight

import loadquant
from loadquant import ErrorCode


def test_an_unsupported_shape_gets_the_next_type():
    state = {f"{width}.weight": random_weight(8, width) for width in (256, 96, 48)}
    for format, next_type in {"q3_k": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}.items():
        report = loadquant.plan(state, recipe="all-linear", format=format)
        assert chosen(report) == {"256.weight": format, "96.weight": next_type}
        reasons = [(layer["code"], layer.get("cause")) for layer in report.layers]
        assert reasons == [("selected", None), ("fallback", "unsupported-shape"), ("unsupported-shape", None)]
    assert list(chosen(loadquant.plan(state, recipe="all-linear", format="q4_k", loadable=["q4_k"]))) == ["256.weight"]


def llama_cpp_model():
    layers = ["attn_q", "attn_v", "ffn_down", "ffn_gate_inp", "ssm_conv1d"]
    names = ["token_embd", "output", *(f"blk.0.{layer}" for layer in layers)]
    return {f"{name}.weight": random_weight(32, 256) for name in names}


@pytest.mark.parametrize(
    ("options", "tables", "query", "others"),
    [
        ({"format": "q4_k"}, "q6_k", "q4_k", "q4_k"),
        ({"format": "q8_0"}, "q8_0", "q8_0", "q8_0"),
        ({"recipe": "llama-cpp-mixed"}, "q6_k", "q4_k", "q6_k"),
        ({"format": "mxfp4", "dialect": "ggml"}, "q6_k", "mxfp4", "mxfp4"),
    ],
)
def test_llama_cpps_names(options, tables, query, others):
    formats = [row["format"] for row in decisions(loadquant.plan(llama_cpp_model(), **options)).values()]
    assert formats == [tables, tables, query, others, others, None, None]


@pytest.mark.parametrize(("own", "rest"), [("q8_0", "q4_k"), ("int8", "nvfp4"), ("int8", "auto")])
def test_a_rule_has_its_own_format(own, rest):
    recipe = {"version": 1, "layers": [{"match": "a", "format": own}, {"match": "b"}]}
    state = {name: random_weight(32, 256) for name in ("a.weight", "b.weight")}
    report = loadquant.quantize_state_dict(state, recipe=recipe, format=rest, target="none")
    assert chosen(report) == {"a.weight": own} | ({} if rest == "auto" else {"b.weight": rest})
    assert not {"no-format", "nothing-to-convert"} & set(report.note_codes)


def test_going_back_to_floats_ignores_the_rules_formats():
    recipe = {"version": 1, "layers": [{"match": "a", "format": "q4_k"}, {"match": "b", "format": "int8"}]}
    state = {name: random_weight(32, 256) for name in ("a.weight", "b.weight")}
    loadquant.quantize_state_dict(state, recipe="all-linear", format="int8", target="none")
    loadquant.quantize_state_dict(state, recipe=recipe, format="bf16")
    assert {name: weight.dtype for name, weight in state.items()} == dict.fromkeys(
        ["a.weight", "b.weight"], torch.bfloat16
    )


@pytest.mark.parametrize(
    ("own", "options", "code", "named"),
    [
        ("int8", {"format": "q4_k"}, ErrorCode.UNSUPPORTED, ["q4_k", "int8"]),
        ("q4_k", {"format": "mxfp8"}, ErrorCode.UNSUPPORTED, ["q4_k", "mxfp8"]),
        ("int8", {"format": "q4_k", "dialect": "ggml"}, ErrorCode.UNSUPPORTED, ["int8", "ggml"]),
        ("int8", {"format": "mxfp8", "dialect": "compressed-tensors"}, ErrorCode.UNSUPPORTED, ["compressed-tensors"]),
        ("bf16", {}, ErrorCode.INVALID_RECIPE, []),
        ("Q4_K_M", {}, ErrorCode.INVALID_RECIPE, ["Q4_K_M", "q4_k"]),
    ],
)
def test_a_rules_format_must_suit_the_dialect(own, options, code, named):
    rule = {"match": "*"}
    with refused(code, *named):
        loadquant.plan(llama_cpp_model(), recipe={"version": 1, "layers": [rule | {"format": own}]}, **options)
    assert loadquant.plan(llama_cpp_model(), recipe={"version": 1, "layers": [rule]}, **options).layers
