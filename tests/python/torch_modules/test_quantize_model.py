"""`quantize_model` on plain torch modules."""

import copy
import gc
import json
import pickle
import subprocess
import sys
import weakref
from unittest import mock

import kitchen
import pytest
import torch
from refusals import refused
from safetensors.torch import save
from tensors import decisions, relative_error
from torch import nn
from torch_modules.module_checks import ERRORS, quantized_layers

import loadquant
from loadquant import ErrorCode
from loadquant._torch import _kitchen, _machine

FAILURE = "a made-up failure"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256, bias=False))


def tokens(width=256):
    return torch.randn(2, 5, width, generator=torch.Generator().manual_seed(1))


def quantized(format="int8-convrot"):
    model = mlp()
    assert loadquant.quantize_model(model, format=format, target="none").converted == 2
    return model


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.integration)]
)
@pytest.mark.parametrize("format", ERRORS)
def test_a_layer_has_the_state_dicts_weight_and_its_formats_error(format, dtype):
    layer, inputs = nn.Linear(256, 100).to(dtype), tokens().to(dtype)
    expected, state = layer(inputs).detach(), {"a.weight": layer.weight.detach().clone()}
    assert loadquant.quantize_model(layer, format=format, target="none").converted == 1
    loadquant.quantize_state_dict(state, recipe="all-linear", format=format)
    assert (layer(inputs).dtype, layer.weight.dtype) == (dtype, dtype)
    assert 0 < relative_error(layer(inputs).detach(), expected) < ERRORS[format]
    assert torch.equal(layer.float().weight.clone(), kitchen.decode(state, "a"))
    assert layer(inputs[:0].float()).shape == (0, 5, 100)


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "nvfp4"])
def test_the_route_of_a_card_that_rounds_the_input_too(format, monkeypatch):
    layer, inputs = nn.Linear(256, 128).bfloat16(), 1000 * tokens().bfloat16()
    expected = layer(inputs).detach()
    loadquant.quantize_model(layer, format=format, target="none")
    decoded = relative_error(layer(inputs).detach(), expected)
    monkeypatch.setattr(_kitchen, "is_native", lambda *_: True)
    # A CPU has no such product. On this error comfy-kitchen decodes both sides.
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", mock.Mock(side_effect=RuntimeError))
    assert decoded < relative_error(layer(inputs).detach(), expected) < 1.5 * ERRORS[format]
    assert torch.equal(layer(0 * inputs)[0, 0], layer.bias)


@pytest.mark.parametrize("format", ERRORS)
def test_large_inputs_do_not_overflow_f16(format):
    layer, inputs = nn.Linear(2048, 64).half(), 1000 * tokens(2048).half()
    expected = layer(inputs).detach()
    loadquant.quantize_model(layer, format=format, target="none")
    assert 0 < relative_error(layer(inputs).detach(), expected) < ERRORS[format]


def test_an_input_with_the_dtype_of_the_parameters_is_refused():
    model = quantized()
    with refused(ErrorCode.INVALID_ARGUMENT, "torch.int8", tensor="0.weight"):
        model(tokens().to(model[0].packed.dtype))


def test_the_tree_says_what_is_a_linear_layer():
    class Scaled(nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    model = nn.ModuleDict({name: nn.Linear(256, 256) for name in ["plain", "first", "second", "view", "viewed"]})
    model.update({"table": nn.Embedding(256, 256), "own": Scaled(256, 256), "twice": model["plain"]})
    model.update({"attention": nn.MultiheadAttention(256, 4), "lazy": nn.LazyLinear(256)})
    model["normed"] = nn.utils.parametrizations.weight_norm(nn.Linear(256, 256))
    model["second"].weight = model["first"].weight
    model["view"].weight = nn.Parameter(model["viewed"].weight.detach().t())
    report = loadquant.quantize_model(model, format="int8")
    assert list(quantized_layers(model)) == ["plain"] and report.converted == 1
    assert model["second"].weight is model["first"].weight and model["twice"] is model["plain"]
    rows = decisions(report)
    assert {rows[f"{name}.weight"]["code"] for name in ["first", "view", "viewed", "own"]} == {"held"}
    assert rows["table.weight"]["code"] == "needs-budget" and "Scaled" in rows["own.weight"]["reason"]
    assert report.warning_codes == ["mostly-unquantized"] and "ComfyUI" not in str(report)


def test_each_source_is_freed_before_the_next_layer():
    model, alive = mlp(), []
    first = weakref.ref(model[0].weight)
    gc.disable()
    try:
        loadquant.quantize_model(
            model, format="int8", progress=lambda _, __, name: alive.append((name, bool(first() is not None)))
        )
    finally:
        gc.enable()
    assert {is_alive for name, is_alive in alive if name == "2.weight"} == {False}


def test_after_an_error_the_model_runs_and_a_second_call_finishes():
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    with refused(ErrorCode.NON_FINITE, tensor="2.weight"):
        loadquant.quantize_model(model, format="int8-convrot")
    assert list(quantized_layers(model)) == ["0"] and model(tokens())[..., 1:].isfinite().all()
    model[2].weight.data.copy_(mlp()[2].weight)
    report = loadquant.quantize_model(model, format="int8-convrot")
    assert report.converted == 1 and not report.warnings
    assert torch.equal(model(tokens()), quantized()(tokens()))


@pytest.mark.parametrize(
    ("options", "code", "name"),
    [
        ({"format": "q4_k"}, ErrorCode.UNSUPPORTED, "q4_k"),
        ({"format": "bf16"}, ErrorCode.INVALID_OPTIONS, "bf16"),
        ({"format": "Float16"}, ErrorCode.INVALID_OPTIONS, "Float16"),
        ({"engine": "vllm"}, ErrorCode.INVALID_OPTIONS, "vllm"),
        ({"dialect": "modelopt"}, ErrorCode.INVALID_OPTIONS, "dialect"),
        ({"device": "cuda"}, ErrorCode.INVALID_OPTIONS, "device"),
        ({"keep_frist": 1}, ErrorCode.INVALID_OPTIONS, "keep_frist"),
    ],
)
def test_an_unusable_option_is_refused_by_name(options, code, name):
    with refused(code, name):
        loadquant.quantize_model(mlp(), **{"format": "int8", **options})


def test_a_recipe_that_casts_is_refused():
    model, recipe = mlp(), {"version": 1, "layers": [{"match": "0"}]}
    with refused(ErrorCode.INVALID_RECIPE):
        loadquant.quantize_model(model, format="int8", recipe=recipe | {"cast_rest": "f16"})
    assert loadquant.quantize_model(model, format="int8", recipe=recipe).converted == 1


def test_a_model_must_be_a_module_with_data():
    with refused(ErrorCode.INVALID_ARGUMENT, "dict"):
        loadquant.quantize_model({}, format="int8")
    with refused(ErrorCode.UNSUPPORTED, tensor="0.weight"):
        loadquant.quantize_model(mlp().to("meta"), format="int8")


def record_timings(**speeds):
    """Made-up timings, where the machine test keeps its own."""
    path = _machine.record_path(torch.device("cpu"), torch.float32)
    path.parent.mkdir(parents=True, exist_ok=True)
    timings = {format: {"speed": speeds.get(format, 0.5), "error": error} for format, error in ERRORS.items()}
    path.write_text(json.dumps(timings | {"int8": {"failure": FAILURE}}))


def test_auto_and_budgets_ask_the_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    loadquant.quantize_model(mlp())
    [record] = tmp_path.glob("loadquant/timings-*.json")
    assert [timing["error"] < 0.05 for timing in json.loads(record.read_text()).values()] == [True] * 4

    def formats(**options):
        return {layer["format"] for layer in loadquant.quantize_model(mlp(), **options).layers}

    record_timings()
    assert formats() == {None} and formats(budget=300_000) == {"int8-convrot"} and formats(budget=155_000) == {"w4a8"}
    record_timings(fp8=1.6)
    assert formats() == {"fp8"} and formats(target="sm_120") == {"mxfp8"}
    with refused(ErrorCode.UNSUPPORTED, "int8", FAILURE, record):
        formats(format="INT8")


@pytest.mark.parametrize("format", ["int8-convrot", "nvfp4", "fp8", "w4a8"])
def test_it_moves_casts_copies_and_saves(format, tmp_path):
    model = quantized(format)
    expected = model(tokens())
    torch.save(model.state_dict(), tmp_path / "state.pt")
    blank = copy.deepcopy(model).to("meta")
    assert blank(tokens().to("meta")).shape == expected.shape
    blank.to_empty(device="cpu").load_state_dict(torch.load(tmp_path / "state.pt"))
    for same in [blank, pickle.loads(pickle.dumps(model))]:
        assert torch.equal(same(tokens()), expected)
    with torch.inference_mode():
        assert torch.equal(model(tokens()), expected)
    with torch.autocast("cpu"):
        halved = model(tokens())
    for output in [halved, model.to(torch.bfloat16)(tokens().bfloat16())]:
        assert output.dtype == torch.bfloat16 and relative_error(output.detach(), expected.detach()) < 0.03
    assert model[2].weight.dtype == torch.bfloat16


def test_a_state_dict_of_another_kind_is_refused():
    for model, state in [(quantized("int8"), quantized()), (quantized(), mlp())]:
        with refused(ErrorCode.INVALID_TENSOR, tensor="0.weight"):
            model.load_state_dict(state.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match=r"0\.weight"):
        mlp().load_state_dict(quantized().state_dict(), strict=False)


@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.data += 1",
        "layer.weight.data = torch.ones(512, 256)",
        "layer.weight = torch.nn.Parameter(torch.ones(512, 256))",
        "layer.weight.data.copy_(torch.ones(512, 256))",
        "layer.weight[:3] = 0",
        "layer.weight.detach().t()[0].zero_()",
        "layer.weight.chunk(2)[1].mul_(2)",
        "torch.add(torch.ones(512, 256), 1, out=layer.weight)",
        "torch._foreach_mul_([layer.weight], 2)",
        "layer.reset_parameters()",
        "layer.type(torch.float16)",
    ],
)
def test_no_write_to_a_weight_is_lost(write):
    with refused(ErrorCode.UNSUPPORTED, tensor="0.weight"):
        exec(write, {"layer": quantized()[0], "torch": torch})


def test_code_that_reads_a_weight_gets_its_values():
    layer = nn.TransformerEncoderLayer(256, 4, 512, batch_first=True).eval()
    with torch.no_grad():
        expected = layer(tokens())
        assert loadquant.quantize_model(layer, format="int8").converted == 2
        assert 0 < relative_error(layer(tokens()), expected) < 0.003
    assert type(torch.cat([layer.linear1.weight.data] * 2)) is torch.Tensor


def test_a_weight_is_copied_and_saved_as_its_values():
    weight = quantized()[0].weight
    values = weight.clone()
    for same in [copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), torch.tensor(weight.tolist())]:
        assert type(same) is torch.Tensor and torch.equal(same, values)
    assert (weight.detach().numpy() == values.numpy()).all() and not weight.numpy().flags.writeable
    with refused(ErrorCode.UNSUPPORTED, "clone", tensor="0.weight"):
        save({"weight": weight})


def test_gradients_pass_through():
    def gradients(model):
        inputs = tokens().requires_grad_()
        model(inputs).square().sum().backward()
        return inputs.grad, model[0].bias.grad

    for actual, expected in zip(gradients(quantized()), gradients(mlp())):
        assert relative_error(actual, expected) < 0.03


def test_a_missing_package_gives_the_command():
    script = """
import sys
from loadquant import *
assert "torch" not in sys.modules
import loadquant
sys.modules["comfy_kitchen"] = None
for use in [lambda: loadquant.quantize_model(None), lambda: loadquant.LoadquantConfig]:
    try:
        use()
    except LoadquantError as error:
        print(error.code == ErrorCode.UNSUPPORTED, "pip install comfy-kitchen" in str(error))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.split() == ["True"] * 4
