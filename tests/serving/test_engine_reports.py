"""What a report says about the engines that load the result."""

import re

import pytest
import torch
from engines import FORMATS
from tensors import decisions

import loadquant

ALL = ["transformers", "vLLM", "SGLang"]


def plan(*layers, **options):
    state = {f"model.layers.0.{name}.weight": torch.empty(128, 128) for name in ["self_attn.o_proj", *layers]}
    return loadquant.plan(state, **{"dialect": "compressed-tensors", "model_type": "llama"} | options)


def test_a_format_that_all_load_needs_no_warning():
    report = plan(target="sm_90")
    assert (report.engines, report.warnings, report.speed) == (ALL, [], "faster")
    assert all(engine in str(report) for engine in ALL)


@pytest.mark.parametrize(
    ("options", "engines", "common"),
    [
        ({"target": "sm_120", "format": "mxfp8"}, ALL[:2], {"fp8-channel", "fp8-block", "nvfp4", "int8"}),
        ({"target": "sm_90", "dialect": "modelopt"}, ["vLLM"], {"nvfp4"}),
        # SGLang needs a newer card than this.
        ({"target": "sm_75"}, ALL[:2], set()),
    ],
)
def test_an_engine_that_refuses_the_format_is_named_with_the_formats_that_all_load(options, engines, common):
    report = plan(**options)
    assert (report.engines, report.warning_codes) == (engines, ["engine-cannot-load"])
    assert [engine for engine in ALL if engine in report.warnings[0]] == ["SGLang"]
    words = set(re.findall(r"[\w-]+", report.notes[report.note_codes.index("engines")]))
    assert words & set(FORMATS) == common


def test_engines_that_load_a_format_only_in_dense_layers():
    assert plan("mlp.experts.0.up_proj", format="int8", model_type="olmoe", engine="vllm").engines == ["vLLM"]
    assert plan("mlp.experts.0.up_proj", format="fp8-channel", model_type="olmoe", dialect="modelopt").engines == []


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_a_weight_only_config_is_not_called_faster(dialect):
    report = plan(format="nvfp4", target="sm_120", dialect=dialect)
    assert report.speed == "only-smaller" and "weight-only" in report.note_codes
    report = plan(format="mxfp8", target="sm_120", dialect=dialect)
    assert report.speed == "faster" and "weight-only" not in report.note_codes


@pytest.mark.parametrize("stack", ["experts.down_proj", "mlp.experts.down_proj", "moe.input_linear.weight"])
def test_unquantized_stacked_experts_are_reported(stack):
    state = {"layers.0.o_proj.weight": torch.empty(8, 8), f"layers.0.{stack}": torch.empty(2, 8, 8)}
    report = loadquant.plan(state, dialect="compressed-tensors", format="int8", model_type="llama")
    assert report.warning_codes == ["unsupported-shape"] and stack in report.warnings[0]
    assert decisions(report)[f"layers.0.{stack}"]["code"] == "unsupported-shape"


def test_an_architecture_that_is_not_tested_says_so():
    for model_type, name in [("unheard_of", "unheard_of"), (None, "model_type")]:
        report = plan(format="int8", model_type=model_type)
        assert report.warning_codes == ["unknown-model"] and name in report.warnings[0]
    assert plan(format="int8", model_type=None, source_config={"model_type": "llama"}).warnings == []
