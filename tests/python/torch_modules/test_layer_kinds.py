"""Embeddings, convolutions and subclasses in plain torch modules."""

import copy
import pickle

import pytest
import torch
from tensors import decisions, relative_error
from torch import nn
from torch_modules.module_checks import ERRORS, held_bytes, quantized_layers

import loadquant
from loadquant._torch import _kitchen

pytestmark = pytest.mark.filterwarnings("ignore:The profile of")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def smallest(module, format="int8-convrot", **options):
    return loadquant.quantize_model(module, format=format, budget="1%", target="none", **options)


class ScaledEmbedding(nn.Embedding):
    def forward(self, ids):
        return 3 * super().forward(ids)


class CausalConv(nn.Conv1d):
    def forward(self, inputs):
        return super().forward(nn.functional.pad(inputs, (2, 0)))


class NamedLinear(nn.Linear):
    def name(self):
        return "named"


@pytest.mark.parametrize("format", ERRORS)
def test_a_lookup_decodes_only_its_rows(format, monkeypatch):
    layer, ids = nn.Embedding(1001, 192), torch.tensor([[1000, 0, 37], [37, 129, 700]])
    expected = layer(ids).detach()
    assert smallest(layer, format).converted == 1
    whole, real, rows = layer.weight.clone(), _kitchen._dequantize, []
    monkeypatch.setattr(_kitchen, "_dequantize", lambda *args: rows.append(len(args[1]["codes"])) or real(*args))
    assert torch.allclose(layer(ids), whole[ids], atol=1e-5) and max(rows) <= 128
    assert 0 < relative_error(layer(ids), expected) < ERRORS[format]
    assert layer(ids[:0]).shape == (0, 3, 192) and layer.bfloat16()(ids[0, 0]).dtype == torch.bfloat16
    with pytest.raises(IndexError):
        layer(torch.tensor([1001]))


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(64, 64, 3, padding="same"), (2, 64, 9)),
    "conv2d": (lambda: nn.Conv2d(32, 64, 3, stride=2, dilation=2).to(memory_format=torch.channels_last), (1, 32, 9, 9)),
    "conv3d": (lambda: nn.Conv3d(32, 64, (1, 2, 4), groups=2), (1, 32, 2, 3, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(64, 32, 2, stride=2), (1, 64, 3, 3)),
    "causal": (lambda: CausalConv(64, 64, 3), (1, 64, 5)),
    "subclass": (lambda: NamedLinear(128, 67), (3, 128)),
    "scaled": (lambda: ScaledEmbedding(64, 128), None),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_runs_copies_and_passes_gradients(name):
    make, shape = LAYERS[name]
    layer, inputs = make(), torch.arange(5) if shape is None else torch.randn(shape, requires_grad=True)
    original, report = copy.deepcopy(layer), smallest(layer)
    output = layer(inputs)
    assert isinstance(layer, type(original)) and held_bytes(layer) < 0.3 * held_bytes(original)
    assert 0 < relative_error(output.detach(), original(inputs).detach()) < ERRORS["int8-convrot"]
    assert relative_error(layer.weight.clone(), original.weight.detach()) < 0.01
    assert ("weight-only" in report.note_codes) == (name != "subclass")
    blank = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    blank.load_state_dict(layer.state_dict())
    for same in [blank, pickle.loads(pickle.dumps(layer))]:
        assert torch.equal(same(inputs), output)
    if shape is not None:
        ours, theirs = (torch.autograd.grad(it(inputs).square().sum(), inputs)[0] for it in (layer, original))
        assert relative_error(ours, theirs) < 0.03


def language_model():
    torch.manual_seed(0)
    model = nn.ModuleDict({"embed": nn.Embedding(1001, 256), "conv": nn.Conv1d(256, 256, 3)})
    model.update({"body": nn.Linear(256, 1024), "lm_head": nn.Linear(256, 1001, bias=False)})
    model["lm_head"].weight = model["embed"].weight
    return model


def test_only_a_budget_takes_embeddings_and_convolutions():
    rows = decisions(loadquant.quantize_model(language_model(), format="int8", target="none"))
    assert {name: row["code"] for name, row in rows.items()} == {
        "embed.weight": "needs-budget",
        "conv.weight": "needs-budget",
        "body.weight": "selected",
    }
    assert smallest(language_model(), recipe="all-linear").converted == 1


def test_a_tighter_budget_is_met_and_never_gives_a_larger_model():
    sizes = []
    for budget in range(2_900_000, 400_000, -300_000):
        model = language_model()
        report = loadquant.quantize_model(model, budget=budget, target="none")
        sizes.append(held_bytes(model))
        assert max(sizes[-1], report.bytes_after) <= budget
    assert sizes == sorted(sizes, reverse=True)


@pytest.mark.parametrize("format", ["int8-convrot", "w4a8", "nvfp4"])
def test_a_tied_head_shares_its_embeddings_bytes(format):
    model, inputs = language_model(), torch.randn(32, 256)
    expected = model["lm_head"](inputs).detach()
    assert smallest(model, format).converted == 3
    assert model["lm_head"].packed is model["embed"].packed
    # The last row does not fit the kernel.
    for columns in [slice(None), slice(-1, None)]:
        assert relative_error(model["lm_head"](inputs)[:, columns], expected[:, columns]) < 2 * ERRORS[format]


@pytest.mark.parametrize("name", ["embed", "lm_head"])
def test_either_name_excludes_a_tied_weight(name):
    model = language_model()
    assert "unmatched-pattern" not in smallest(model, exclude=name).warning_codes
    assert list(quantized_layers(model)) == ["conv", "body"]


@pytest.mark.parametrize("axes", [1, 2, 3])
@torch.no_grad()
def test_a_profile_calibrates_a_convolution(axes):
    kind, side = [nn.Conv1d, nn.Conv2d, nn.Conv3d][axes - 1], [512, 24, 9][axes - 1]
    layer, mixing = kind(64, 64, 2, stride=2, padding=1), torch.randn(64, 3)

    def images():
        return (torch.randn(8, *[side] * axes, 3) @ mixing.T).movedim(-1, 1)

    with loadquant.record(layer) as profile:
        layer(images())
    plain, calibrated, inputs = copy.deepcopy(layer), copy.deepcopy(layer), images()
    smallest(plain, "w4a8")
    assert smallest(calibrated, "w4a8", profile=profile).profile["guided"] == 1
    assert relative_error(calibrated(inputs), layer(inputs)) < 0.6 * relative_error(plain(inputs), layer(inputs))
