"""A quantized layer under unusual inputs and modes, and on mocks of a GPU."""

import contextlib
import json
import weakref
from types import SimpleNamespace
from unittest import mock

import comfy_kitchen
import pytest
import torch
from tensors import relative_error
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch_modules.module_checks import ERRORS

import loadquant
from loadquant._torch import _kitchen, _machine, _matmul, _timing


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def quantized(module, format="int8"):
    assert loadquant.quantize_model(module, format=format, target="none").converted
    return module


@pytest.mark.parametrize(("format", "is_native"), [*((format, False) for format in ERRORS), ("nvfp4", True)])
def test_tiny_weights_do_not_underflow_f16(format, is_native, monkeypatch):
    monkeypatch.setattr(_kitchen, "is_native", lambda *_: is_native)
    monkeypatch.setattr(torch.nn.functional, "scaled_mm", mock.Mock(side_effect=RuntimeError))
    layer, inputs = nn.Linear(256, 64, bias=False).half(), torch.randn(4, 256).half() * 30
    weight = layer.weight.data.mul_(1e-4 / layer.weight.data.abs().max()).float()
    quantized(layer, format)
    assert relative_error(layer(inputs), inputs.float() @ weight.T) < ERRORS[format] * (1 + is_native / 2)
    assert relative_error(layer.weight.clone(), weight) < ERRORS[format]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_with_a_padding_mask_and_a_hook():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 256, batch_first=True), 1).eval()
    inputs, padding, nested = torch.randn(2, 5, 256), torch.arange(5) >= torch.tensor([[5], [3]]), []
    encoder.layers[0].linear1.register_forward_pre_hook(lambda _, args: nested.append(args[0].is_nested))
    with torch.no_grad():
        expected = encoder(inputs, src_key_padding_mask=padding)
        assert 0 < relative_error(quantized(encoder)(inputs, src_key_padding_mask=padding), expected) < 0.005
    assert nested == [True, True]


def test_a_jagged_input_keeps_its_lengths():
    layer, parts = quantized(nn.Linear(256, 256)), [torch.randn(3, 256), torch.randn(5, 256)]
    inputs = torch.nested.nested_tensor(parts, layout=torch.jagged)
    for output, part in zip((layer(inputs) + inputs).unbind(), parts):
        assert torch.equal(output, layer(part) + part)


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_layer_from_inference_mode_passes_gradients(is_moved):
    layer, inputs = nn.Linear(256, 64), torch.randn(4, 256, requires_grad=True)
    expected = layer.weight.detach().sum(0).expand(4, 256)
    with torch.inference_mode():
        quantized(layer)
        if is_moved:
            layer.packed = nn.Parameter(layer.packed.clone(), requires_grad=False)
    layer(inputs).sum().backward()
    assert layer.packed.is_inference() == is_moved and relative_error(inputs.grad, expected) < 0.01


@pytest.mark.parametrize("format", ["int8-convrot", "w4a8", "int4-convrot", "nvfp4"])
def test_plain_inference_skips_the_operator_and_keeps_no_view(format, monkeypatch):
    layer, inputs = quantized(nn.Linear(256, 64), format), torch.randn(1, 256)
    expected = layer(inputs)
    monkeypatch.setattr(_matmul, "_linear_operator", None)
    with torch.no_grad():
        assert torch.equal(layer(inputs), expected) and torch.equal(layer(inputs[0]), expected[0])
        del expected
        # As diffusers offloads a layer. This copy also starts in the middle of its storage.
        expected, memory = layer(inputs), weakref.ref(layer.packed.untyped_storage())
        layer.packed.data = layer.packed.repeat(2)[len(layer.packed) :]
        assert memory() is None and torch.equal(layer(inputs), expected)


def test_a_trace_sees_the_operator():
    layer = quantized(nn.Linear(256, 64))
    with torch.no_grad():
        graph = make_fx(layer)(torch.randn(1, 256)).graph
    assert torch.ops.loadquant.linear.default in [node.target for node in graph.nodes]


class OnSecondCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def get_device(self):
        return 1


def test_both_operators_run_on_the_layers_own_card(monkeypatch):
    layer, current, used = quantized(nn.Linear(256, 64)), [0], []

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    def implementation(*args, **kwargs):
        used.append(current[-1])
        return real(*args, **kwargs)

    real = comfy_kitchen.registry.get_implementation
    monkeypatch.setattr(comfy_kitchen.registry, "get_implementation", implementation)
    monkeypatch.setattr(_kitchen, "choose_back_end", lambda: None)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    packed = layer.packed.data.as_subclass(OnSecondCard)
    _matmul._multiply(torch.randn(1, 256), packed, None, layer.layout)
    _matmul._decode(packed, layer.layout, torch.float32)
    assert used == [1, 1] and current == [0]


@pytest.mark.parametrize(("driver", "disabled"), [("12.8", [mock.call("cuda")]), ("13.0", [])])
def test_an_old_driver_switches_kitchens_cuda_kernels_off(driver, disabled, monkeypatch):
    monkeypatch.setattr(_kitchen, "probe", lambda: SimpleNamespace(driver=driver))
    monkeypatch.setattr(_kitchen, "choose_back_end", _kitchen.choose_back_end.__wrapped__)
    monkeypatch.setattr(comfy_kitchen.registry, "disable", disable := mock.Mock())
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    layer = quantized(nn.Linear(256, 64))
    _matmul._multiply(torch.randn(1, 256), layer.packed.data.as_subclass(OnSecondCard), None, layer.layout)
    assert disable.call_args_list == disabled


def test_a_model_that_generates_text_needs_a_format_that_is_faster_for_one_token(tmp_path, monkeypatch):
    class Generator(nn.Sequential):
        def can_generate(self):
            return True

    def seconds(layer, inputs, calls):
        return 1.0 if not hasattr(layer, "packed") else 2.0 if inputs.shape[1] == 1 else 0.5

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_timing, "_seconds", seconds)
    converted = [loadquant.quantize_model(kind(nn.Linear(256, 256))).converted for kind in (nn.Sequential, Generator)]
    assert converted == [1, 0]
    record = _machine.record_path(torch.device("cpu"), torch.float32, "generation")
    assert json.loads(record.read_text())["fp8"]["speed"] == 0.5


def test_a_shape_that_fails_gets_the_next_format_or_stays_in_floats(tmp_path, monkeypatch):
    def kernel(inputs, *args, **kwargs):
        if inputs.shape[-1] == 512:
            raise RuntimeError("too much shared memory")
        return real(inputs, *args, **kwargs)

    def formats(**options):
        model = nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 256))
        report = loadquant.quantize_model(model, **options)
        assert model(torch.randn(2, 256)).isfinite().all()
        return [layer["format"] or layer["code"] for layer in report.layers]

    real = comfy_kitchen.w4a8_int8_linear
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(comfy_kitchen, "w4a8_int8_linear", kernel)
    monkeypatch.setattr(_timing, "_seconds", lambda *_: 1.0)
    assert formats(format="w4a8") == ["w4a8", "no-kernel"]
    assert formats(budget=160_000) == ["w4a8", "nvfp4"]
