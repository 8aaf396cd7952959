"""Making, converting and comparing tensors."""

import torch

import loadquant

SOURCE_DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def random_weight(*shape, dtype=torch.bfloat16, scale=0.02, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)


def raw_bytes(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def relative_error(decoded, source):
    return ((decoded.double() - source.double()).norm() / source.double().norm()).item()


def assert_same_bytes(actual, expected, name="tensor"):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    differing = int((raw_bytes(actual) != raw_bytes(expected)).sum())
    assert differing == 0, f"{name}: {differing} of {actual.nbytes} bytes differ"


def assert_same_state(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        assert_same_bytes(actual[name], expected[name], name)


def assert_untouched(state, before):
    """`state` holds the very objects of `before`, a shallow copy taken earlier."""
    assert sorted(state) == sorted(before)
    assert [name for name in before if state[name] is not before[name]] == []


def quantized(weight, format, **options):
    """The state dict that loadquant makes of one weight, as the layer "layer"."""
    state = {"layer.weight": weight}
    report = loadquant.quantize_state_dict(state, recipe="all-linear", format=format, **options)
    assert report.converted == 1, str(report)
    return state


def decisions(report):
    """A report's {"name", "format", "reason"} rows, by name."""
    return {row["name"]: row for row in report.to_dict()["layers"]}


def chosen(report):
    """The format of each layer that a report converts, by name."""
    return {name: row["format"] for name, row in decisions(report).items() if row["format"]}
