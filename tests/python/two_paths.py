"""Converts a model in memory and through a file, which must agree."""

import tempfile
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load, save_file
from tensors import assert_same_state

import loadquant


def save(state, path, metadata=None):
    save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, path, metadata or None)
    return path


def read(path):
    """A file's tensors and metadata, with no mapping left open."""
    with safe_open(path, "pt") as file:
        return load(path.read_bytes()), file.metadata() or {}


def convert_both_ways(source, metadata=None, **options):
    """The result and the report. `source` stays as it is, and `metadata` is updated."""
    metadata = {} if metadata is None else metadata
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.safetensors")
        loadquant.convert(save(source, Path(folder, "in.safetensors"), metadata), output, **options)
        written, written_metadata = read(output)
        assert loadquant.inspect(output).faults == []
    state = dict(source)
    report = loadquant.quantize_state_dict(state, metadata=metadata, **options)
    assert_same_state(written, state)
    assert written_metadata == metadata
    assert report.bytes_after == sum(tensor.nbytes for tensor in state.values())
    return state, report


class Stop(Exception):
    pass


def assert_any_stop_can_be_resumed(source, metadata=None, **options):
    """Stops at each call of `progress` in turn. A second call must reach the result of an unbroken one."""
    # With more threads, the calls of `progress` differ from run to run.
    options["threads"] = 1
    expected, expected_metadata, calls = dict(source), dict(metadata or {}), []
    loadquant.quantize_state_dict(
        expected, metadata=expected_metadata, progress=lambda *at: calls.append(at), **options
    )
    assert len(set(calls)) > 2

    for stop_at in dict.fromkeys(calls):

        def progress(*at, stop_at=stop_at):
            if at == stop_at:
                raise Stop

        state, state_metadata = dict(source), dict(metadata or {})
        try:
            loadquant.quantize_state_dict(state, metadata=state_metadata, progress=progress, **options)
        except Stop:
            loadquant.quantize_state_dict(state, metadata=state_metadata, **options)
        else:
            raise AssertionError(f"the work went on after {stop_at}")
        assert_same_state(state, expected)
        assert state_metadata == expected_metadata, stop_at
