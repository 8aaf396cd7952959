"""What a report says about the engines that load the result."""

import pytest
import torch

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
        ({"target": "sm_120"}, ALL[:2], "every engine loads: fp8-channel"),
        ({"target": "sm_75"}, ALL[:2], "On sm_75 no format suits every engine; on newer cards: fp8-channel"),
        ({"target": "sm_90", "dialect": "modelopt"}, ["vLLM"], "every engine loads: nvfp4"),
    ],
)
def test_an_engine_that_refuses_the_format_is_named(options, engines, common):
    report = plan(**options)
    (warning,) = report.warnings
    assert report.engines == engines and warning.startswith("SGLang") and common in report.notes[0]


def test_engines_that_load_a_format_only_in_dense_layers():
    assert plan("mlp.experts.0.up_proj", format="int8", model_type="olmoe").engines == ["vLLM"]
    assert plan("mlp.experts.0.up_proj", format="fp8-channel", model_type="olmoe", dialect="modelopt").engines == []


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_a_weight_only_config_is_not_called_faster(dialect):
    report = plan(format="nvfp4", target="sm_120", dialect=dialect)
    assert report.speed == "only-smaller" and "weight-only" in str(report) and "natively" not in str(report)
    assert plan(format="mxfp8", target="sm_120", dialect=dialect).speed == "faster"


@pytest.mark.parametrize("bank", ["experts.down_proj", "mlp.experts.down_proj", "moe.input_linear.weight"])
def test_a_bank_that_stays_in_floats_is_reported(bank):
    state = {"layers.0.o_proj.weight": torch.empty(8, 8), f"layers.0.{bank}": torch.empty(2, 8, 8)}
    (warning,) = loadquant.plan(state, dialect="compressed-tensors", format="int8", model_type="llama").warnings
    assert "bank of experts" in warning


def test_an_architecture_that_is_not_tested_says_so():
    assert "'unheard_of' is not tested" in plan(format="int8", model_type="unheard_of").warnings[0]
    assert "set model_type" in plan(format="int8", model_type=None).warnings[0]
    assert plan(format="int8", model_type=None, source_config={"model_type": "llama"}).warnings == []
