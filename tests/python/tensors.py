"""Making, converting and comparing tensors, and reading what a conversion reports."""

import torch

import loadquant

SOURCE_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# "all-linear" without its exceptions, whose patterns take longer to compile than a small layer takes to convert.
ANY_MATRIX = {"version": 1, "name": "any-matrix", "layers": [{"match": "*"}]}


def random_weight(*shape, dtype=torch.bfloat16, scale=0.02, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)


def raw_bytes(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def relative_error(decoded, source):
    return ((decoded.double() - source.double()).norm() / source.double().norm()).item()


def layout(state):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in state.items()}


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
    report = loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format=format, allow_inaccurate=True, **options)
    assert report.converted == 1, str(report)
    return state


def decisions(report):
    """A report's {"name", "format", "code", "reason"} rows, by name."""
    return {row["name"]: row for row in report.to_dict()["layers"]}


def chosen(report):
    """The format of each layer that a report converts, by name."""
    return {name: row["format"] for name, row in decisions(report).items() if row["format"]}


def message_for(report, code):
    """The text of the only warning or note with this code, in a report or an inspection."""
    fields = report.to_dict()
    codes = fields["warning_codes"] + fields.get("note_codes", [])
    assert codes.count(code) == 1, codes
    return (fields["warnings"] + fields.get("notes", []))[codes.index(code)]
