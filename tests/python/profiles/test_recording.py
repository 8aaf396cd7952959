"""`loadquant.record`."""

import copy
import os

import kitchen
import pytest
import torch
from made_up_profiles import entry_of, inputs_for, output_error
from refusals import refused
from safetensors.torch import load_file
from tensors import ANY_MATRIX, assert_same_state, quantized, random_weight
from two_paths import read, save

import loadquant
from loadquant import ErrorCode

WIDTH = 512
NARROW = 64  # Quicker to record, for the tests that round no weight.
WEIGHT = random_weight(64, WIDTH)


class Model(torch.nn.Module):
    def __init__(self, width=WIDTH, seed=0):
        super().__init__()
        self.layer, self.twin, self.idle = (torch.nn.Linear(width, 64, bias=False) for _ in range(3))
        for number, parameter in enumerate(self.parameters()):
            parameter.data = random_weight(64, width, seed=seed + number).float()

    def forward(self, inputs):
        return self.layer(inputs) + self.twin(input=inputs)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "profile.safetensors"


def record(model, path, *batches, **options):
    with loadquant.record(model, **options) as profile:
        for batch in batches:
            model(batch)
    profile.save(path)
    return read(path)[0]


def error_with(profile, format="nvfp4"):
    return output_error(kitchen.decode(quantized(WEIGHT, format, profile=profile), "layer"), WEIGHT)


def test_it_holds_the_inputs_statistics_once_in_160_bytes_a_column(path):
    inputs = inputs_for(WIDTH, tokens=5000)
    tensors, exact = record(Model(), path, inputs.reshape(2, -1, WIDTH)), entry_of(inputs)
    for kind in ("energy", "amax", "tokens"):
        torch.testing.assert_close(tensors[f"{kind}/layer.weight"], exact[kind])
    ours, theirs = (
        parts.float() @ parts.float().T for parts in (tensors["directions/layer.weight"], exact["directions"])
    )
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
    assert path.stat().st_size < 160 * WIDTH
    report = loadquant.plan(Model().state_dict(), recipe=ANY_MATRIX, format="nvfp4", profile=path)
    assert report.profile == {"guided": 2, "lacking": 1, "smoothed": 0, "tokens": 5000}


def test_runs_add_up_in_memory_and_in_a_file(path):
    def errors():
        """A rotated format has directions of its own."""
        return torch.tensor([error_with(path, format) for format in ("nvfp4", "w4a8")])

    # Each run has strong directions of its own, so that neither does for both.
    model, runs = Model(), [inputs_for(WIDTH), inputs_for(WIDTH, seed=2).roll(1, dims=1)]
    together = record(model, path, *runs)
    expected = errors()

    profile = loadquant.record(model)
    for run in runs:
        with profile:
            model(run)
    profile.save(path)
    assert_same_state(read(path)[0], together)

    record(model, path, runs[0])
    added = record(model, path, runs[1], add_to=path)
    assert sorted(added) == sorted(together) and added["tokens/layer.weight"] == 4096
    torch.testing.assert_close(added["energy/layer.weight"], together["energy/layer.weight"])
    torch.testing.assert_close(errors(), expected, rtol=0.05, atol=0)
    record(model, path, runs[1])
    assert (errors() > 1.5 * expected).all()


def test_runs_of_another_model_are_not_added(path):
    record(Model(NARROW), path, inputs_for(NARROW))
    for other in (Model(2 * NARROW), Model(NARROW, seed=5), torch.nn.Sequential(Model(NARROW))):
        with refused(ErrorCode.INVALID_OPTIONS, path.name, ".weight"):
            loadquant.record(other, add_to=path)


def test_a_model_that_is_cast_to_fp8_is_told_from_another(path):
    def cast(model):
        for layer in model.children():
            layer.to(torch.float8_e4m3fn).forward = lambda input: input[..., :64]
        return model

    record(cast(Model(NARROW)), path, inputs_for(NARROW))
    options = {"recipe": ANY_MATRIX, "format": "int8", "profile": path}
    assert loadquant.plan(Model(NARROW).state_dict(), **options).notes == []
    for other in (Model(NARROW, seed=5), cast(Model(NARROW, seed=5))):
        with refused(ErrorCode.INVALID_OPTIONS, path.name, ".weight"):
            loadquant.plan(other.state_dict(), **options)
        with refused(ErrorCode.INVALID_OPTIONS, path.name, ".weight"):
            loadquant.record(other, add_to=path)


@pytest.mark.integration
def test_a_model_that_is_compiled_already(path):
    compiled, inputs = torch.compile(Model(NARROW), backend="eager", fullgraph=True), inputs_for(NARROW)
    compiled(inputs)
    record(compiled, path, inputs)
    assert record(Model(NARROW), path, inputs, add_to=path)["tokens/layer.weight"] == 2 * len(inputs)


def test_two_models_share_a_file_under_prefixes(path):
    record(Model(NARROW), path, inputs_for(NARROW), prefix="first.")
    with pytest.warns(match=r"second\b.*\b5\b|\b5\b.*second\b"):
        record(Model(NARROW, seed=5), path, inputs_for(NARROW, tokens=5), prefix="second.", add_to=path)
    for seed, tokens in [(0, 2048), (5, 5)]:
        report = loadquant.plan(Model(NARROW, seed=seed).state_dict(), recipe=ANY_MATRIX, format="int8", profile=path)
        assert report.profile["tokens"] == tokens


def test_a_copy_in_bf16_is_the_same_model(path):
    for seed in range(10):
        model = torch.nn.Sequential(torch.nn.LayerNorm(NARROW, bias=False), Model(NARROW))
        model[0].weight.data += random_weight(NARROW, dtype=torch.float32, scale=0.001, seed=seed)
        record(model, path, inputs_for(NARROW))
        report = loadquant.plan(model.bfloat16().state_dict(), recipe=ANY_MATRIX, format="int8", profile=path)
        assert (report.profile["guided"], report.note_codes) == (2, [])


@pytest.mark.parametrize("where", [lambda data: -100, lambda data: data.index(b"twin")])
def test_a_flipped_bit_is_found(where, path):
    record(Model(), path, inputs_for(WIDTH))
    data = bytearray(path.read_bytes())
    data[where(data)] ^= 1
    path.write_bytes(data)
    for use in (lambda: error_with(path), lambda: loadquant.record(Model(), add_to=path)):
        with refused(ErrorCode.INVALID_FILE, path.name):
            use()


def test_the_model_is_left_as_it_was(path):
    model, inputs = Model(NARROW), inputs_for(NARROW)
    with pytest.raises(KeyError), loadquant.record(model) as profile:
        outputs, twin = model(inputs), copy.deepcopy(model)
        twin(inputs)
        raise KeyError
    assert torch.equal(outputs, model(inputs)) and outputs.requires_grad
    profile.save(path)
    assert read(path)[0]["tokens/layer.weight"] == len(inputs)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu", dtype=torch.bfloat16)])
def test_the_callers_mode_changes_nothing(mode, path):
    expected = record(Model(NARROW), path, inputs_for(NARROW))
    model, inputs = Model(NARROW), inputs_for(NARROW)
    with mode():
        assert_same_state(record(model, path, inputs), expected)


def test_f16_inputs_whose_squares_overflow_f16(path):
    inputs = (inputs_for(NARROW) * 300).half()
    torch.testing.assert_close(
        record(Model(NARROW).half(), path, inputs)["energy/layer.weight"], inputs.float().square().mean(0)
    )


def test_inputs_that_are_not_finite_are_left_out_with_a_warning(path):
    bad = torch.full((4, NARROW), torch.nan)
    with refused(ErrorCode.INVALID_ARGUMENT):
        record(Model(NARROW), path, bad)
    with pytest.warns(match=r"layer\.weight"):
        assert record(Model(NARROW), path, bad, inputs_for(NARROW))["tokens/layer.weight"] == 2048


def test_an_infinity_costs_only_its_token(path):
    batches = inputs_for(NARROW).clone().reshape(4, -1, NARROW)
    batches[:, 0, 5] = torch.inf
    expected = record(Model(NARROW), path, *batches[:, 1:])
    with pytest.warns(match=r"layer\.weight"):
        assert_same_state(record(Model(NARROW), path, *batches), expected)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_drops_its_padding_into_nested_tensors(path):
    layer = torch.nn.TransformerEncoderLayer(NARROW, 2, NARROW, batch_first=True)
    model, inputs = torch.nn.TransformerEncoder(layer, 1).eval(), inputs_for(NARROW).reshape(32, 64, NARROW)
    padding = torch.arange(64) >= torch.arange(32, 64)[:, None]
    with torch.no_grad():
        expected = model(inputs, src_key_padding_mask=padding)
        with loadquant.record(model) as profile:
            torch.testing.assert_close(model(inputs, src_key_padding_mask=padding), expected)
    profile.save(path)
    assert read(path)[0]["tokens/layers.0.linear2.weight"] == (~padding).sum()


@pytest.mark.parametrize("inputs", [torch.ones(WIDTH), torch.zeros(3, WIDTH), inputs_for(WIDTH, tokens=40)])
def test_too_few_tokens_is_a_warning(inputs, path):
    with pytest.warns(match=rf"\b{inputs.numel() // WIDTH}\b"):
        record(Model(), path, inputs)
    assert error_with(path) < 1.1 * error_with(None)


def test_what_cannot_be_recorded_or_saved(path):
    for model in ({}, torch.nn.LayerNorm(1)):
        with refused(ErrorCode.INVALID_ARGUMENT, type(model).__name__):
            loadquant.record(model)
    with refused(ErrorCode.INVALID_ARGUMENT):
        record(Model(NARROW), path, torch.zeros(0, NARROW))
    assert list(path.parent.iterdir()) == []
    with refused(ErrorCode.INVALID_ARGUMENT, path.name):
        record(Model(NARROW), save({"weight": WEIGHT}, path), inputs_for(NARROW))
    assert list(read(path)[0]) == ["weight"]
    with refused(ErrorCode.INVALID_ARGUMENT):
        error_with(loadquant.record(Model(NARROW)))


@pytest.mark.parametrize("seed", range(4))
def test_inputs_that_are_mostly_zero_padding(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(256, 16))
    inputs = torch.randn(256, 256) * (torch.rand(256, 1) < 0.1)
    with loadquant.record(model) as profile:
        model(inputs)
    assert torch.allclose(load_file(os.fspath(profile))["energy/0.weight"], inputs.square().mean(0), rtol=1e-3)
