"""Recording on an accelerator. Fake CUDA tensors show what is copied or awaited, and the CPU checks the values."""

import pytest
import torch
from made_up_profiles import inputs_for
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import loadquant
from loadquant._torch import _layer_sums, _profile_file, _sketch
from loadquant._torch._sampling import RunSampler, sample_rows

WIDTH = 64
SKETCH_BYTES = 4 * 256 * WIDTH


class Block(torch.nn.Module):
    """Its layers compute nothing. `first` and `second` get one tensor, which is modified between them."""

    def __init__(self):
        super().__init__()
        for name in ("q", "k", "v", "first", "second"):
            self.add_module(name, layer := torch.nn.Identity())
            layer.in_features = WIDTH

    def forward(self, inputs):
        self.q(inputs), self.k(inputs), self.v(inputs)
        self.second(self.first(inputs * 2).mul_(2))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.transfers = self.sketched = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.transfers += len({it.device for it in (*args, result) if isinstance(it, torch.Tensor)}) > 1
        self.sketched += function.overloadpacket is torch.ops.aten.addmm
        return result


@pytest.fixture
def device():
    """Reading a value of one of its tensors raises an error, and so does a shape that depends on values."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield torch.device("cuda", 0)
    _sketch._signs.cache_clear()


def entries(*batches):
    model = Block()
    with loadquant.record(model) as profile:
        for batch in batches:
            model(batch)
    return profile._contents().entries


def assert_same_statistics(ours, theirs):
    for kind in ("energy", "amax", "tokens"):
        torch.testing.assert_close(getattr(ours, kind), getattr(theirs, kind), rtol=1e-5, atol=0)
    products = [entry.directions.float() @ entry.directions.float().T for entry in (ours, theirs)]
    torch.testing.assert_close(*products, rtol=0, atol=0.01)


@pytest.mark.parametrize(("spare", "layers_on_device"), [(1 << 30, 3), (2.5 * SKETCH_BYTES, 2), (0, 0)])
def test_only_the_sums_that_do_not_fit_are_copied_during_a_run(device, spare, layers_on_device):
    model = Block()
    profile = loadquant.record(model)
    profile._sums.spare_memory = lambda _: spare

    def used():
        return [sums.device_bytes for sums in set(profile._sums.by_site.values())]

    with profile:
        model(torch.empty(300, WIDTH, device=device))
        with Operations() as operations:
            for tokens in (5000, 1, 63, 100):
                model(torch.empty(tokens, WIDTH, dtype=torch.bfloat16, device=device))
        assert sum(map(bool, used())) == layers_on_device and sum(used()) <= spare
    assert (operations.transfers == 0) == (layers_on_device == 3)
    assert operations.sketched == 3 * 4 and used() == [0, 0, 0]


def test_a_sample_of_a_video_needs_no_copy_and_no_sketch(device):
    model = Block()
    sampler = RunSampler(model, 256, lambda _: 1 << 30)
    with Operations() as operations, sampler.watching(64):
        for _ in range(6):
            model(torch.empty(2, 100_000, WIDTH, dtype=torch.bfloat16, device=device))
    assert (sampler.failure, operations.transfers, operations.sketched) == (None, 0, 0)
    assert all(sums.offered == 256 for sums in sampler._sums.by_site.values())
    assert all(0 < sums.device_bytes < 0.51 * SKETCH_BYTES for sums in sampler._sums.by_site.values())


def test_a_device_skips_and_limits_the_same_tokens(monkeypatch):
    inputs = inputs_for(WIDTH).clone()
    inputs[::7], inputs[::50], inputs[3::90, 5], inputs[4::90, 6] = 0, inputs[::50] * 1e4, torch.nan, torch.inf
    batches = [torch.zeros(70, WIDTH), torch.full((70, WIDTH), torch.nan), *inputs.split([1000, 1000, 48])]
    expected = entries(*batches)
    monkeypatch.setattr(_sketch, "is_host", lambda _: False)
    assert_same_statistics(entries(*batches)["q.weight"], expected["q.weight"])


def test_running_out_of_device_memory_loses_no_token(monkeypatch):
    batches, with_batch, calls = inputs_for(WIDTH).split(512), _sketch._with_batch, []
    expected = entries(*batches)

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return with_batch(*arguments)

    monkeypatch.setattr(_layer_sums, "is_host", lambda _: False)
    monkeypatch.setattr(_sketch, "_with_batch", failing)
    for key, entry in entries(*batches).items():
        assert_same_statistics(entry, expected[key])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("tokens", [10, 100, 1000])
def test_layers_share_sums_only_while_their_inputs_are_the_same(mode, tokens):
    model = Block()
    with mode(), loadquant.record(model) as profile:
        model(inputs_for(WIDTH)[:tokens].clone())
        assert len(set(profile._sums.by_site.values())) == 3
        model.k(inputs_for(WIDTH)[:7])
    found = {key.partition(".")[0]: entry for key, entry in profile._contents().entries.items()}
    assert found["q"] is found["v"] and (found["q"].tokens, found["k"].tokens) == (tokens, tokens + 7)
    torch.testing.assert_close(found["second"].energy, 4 * found["first"].energy)


def test_a_sample_is_spread_over_the_batch_and_the_image_and_continues_without_repeats():
    positions = torch.cartesian_prod(torch.arange(2), torch.arange(32), torch.arange(32)).reshape(2, 32, 32, 3)
    first, second = (sample_rows(positions.transpose(1, 2), 3, 64, start) for start in (0, 64))
    assert len(torch.cat([first, second]).unique(dim=0)) == 128
    assert 28 <= first[:, 0].sum() <= 36 and all(len(first[:, axis].unique()) >= 24 for axis in (1, 2))


@pytest.mark.parametrize("activation", [None, torch.nn.functional.relu])
def test_a_sample_has_the_largest_magnitude_of_all_tokens(activation, tmp_path):
    model, inputs = Block(), inputs_for(WIDTH, tokens=5000).clone()
    inputs[4999, 0], inputs[4998, 0], inputs[4997, 0] = 1e4, -2e4, torch.inf
    sampler = RunSampler(model, 256, lambda _: 0)
    with sampler.watching(64):
        sampler._observe(model.q, inputs, activation)
    assert sampler.finish().add_to(tmp_path / "profile")
    entry = _profile_file.read(tmp_path / "profile").entries["q.weight"]
    assert (entry.tokens, entry.amax) == (64, 1e4 if activation else 2e4) and entry.energy.max() < 1e4
