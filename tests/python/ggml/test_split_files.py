"""Models that the real llama-gguf-split has cut into parts."""

import os
import shutil
import struct

import pytest
import real_ggml
import torch
from real_ggml import llama, our_blocks, read_gguf, write_gguf
from refusals import refused
from tensors import assert_same_state, random_weight

import loadquant
from loadquant import ErrorCode
from loadquant._reports import Answer, ask

pytestmark = pytest.mark.integration
OPTIONS = {"recipe": "all-linear", "format": "q8_0", "overwrite": True}


def write_model(path, layers=5):
    tensors = {f"blk.{layer}.ffn_up.weight": random_weight(32, 256, seed=layer) for layer in range(layers)}
    tensors["last.weight"] = "q4_k", our_blocks("q4_k", random_weight(2, 256))

    def describe(writer):
        writer.add_array("own.words", ["a", "b"])
        writer.add_array("comfy.gguf.orig_shape.last.weight", [16, 32])

    return write_gguf(path, tensors, "own", describe)


def split(whole, folder, *options):
    real_ggml.require(real_ggml.PROGRAMS / "llama-gguf-split")
    folder.mkdir()
    llama("gguf-split", "--split-max-tensors", *options, whole, folder / "model")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("split") / "whole.gguf")


@pytest.fixture(scope="module")
def original_parts(whole):
    return split(whole, whole.with_name("parts"), 2)


@pytest.fixture
def parts(original_parts, tmp_path):
    return sorted(shutil.copytree(original_parts[0].parent, tmp_path / "parts").iterdir())


def assert_reads_as(path, whole, folder):
    ours, expected = loadquant.read_gguf(path), loadquant.read_gguf(whole)
    assert_same_state(ours.tensors, expected.tensors)
    assert list(ours.tensors) == list(expected.tensors)
    assert ours.metadata == expected.metadata and ours.decoded_shapes == {"last.weight": (16, 32)}
    assert loadquant.plan(path, **OPTIONS).layers == loadquant.plan(whole, **OPTIONS).layers
    for source, name in [(path, "ours.gguf"), (whole, "expected.gguf")]:
        assert loadquant.convert(source, folder / name, **OPTIONS).converted == 5
    assert (folder / "ours.gguf").read_bytes() == (folder / "expected.gguf").read_bytes()
    assert not [key for key in read_gguf(folder / "ours.gguf")[1] if key.startswith("split.")]
    assert loadquant.inspect(path).to_dict() == loadquant.inspect(whole).to_dict()
    errors = [loadquant.inspect(folder / "ours.gguf", against=source).errors for source in (path, whole)]
    assert len(errors[0]) >= 5 and errors[0] == errors[1]


@pytest.mark.parametrize("index", [0, 2])
def test_any_part_stands_for_the_whole_model(whole, parts, tmp_path, monkeypatch, index):
    assert loadquant.model_files(parts[index]).files == list(map(str, parts))
    monkeypatch.chdir(parts[0].parent)
    assert_reads_as(f"./{parts[index].name}", whole, tmp_path)


def test_a_first_part_with_no_tensors(whole, tmp_path):
    assert_reads_as(split(whole, tmp_path / "parts", 4, "--no-tensor-first-split")[0], whole, tmp_path)


def test_the_keys_that_merging_leaves_are_dropped(whole, parts, tmp_path):
    llama("gguf-split", "--merge", parts[0], tmp_path / "merged.gguf")
    assert "split.count" in read_gguf(tmp_path / "merged.gguf")[1]
    assert_reads_as(tmp_path / "merged.gguf", whole, tmp_path)


def test_the_call_for_one_file_does_not_return_part_of_a_model(parts):
    with refused(ErrorCode.UNSUPPORTED, "lq_gguf_parts"):
        ask(Answer, "lq_gguf_contents", bytes(parts[0]))


def assert_refused(path, *named, tensor=None):
    def convert(path):
        loadquant.convert(path, path.with_name("out.gguf"), **OPTIONS)

    for use in loadquant.read_gguf, loadquant.plan, loadquant.inspect, loadquant.model_files, convert:
        with refused(ErrorCode.INVALID_FILE, *named, tensor=tensor):
            use(path)


@pytest.mark.parametrize(("given", "missing"), [(0, 2), (1, 0)])
def test_a_missing_part_is_named(parts, given, missing):
    parts[missing].unlink()
    assert_refused(parts[given], parts[missing].name)


def test_a_truncated_part_is_named(parts):
    os.truncate(parts[1], 5000)
    assert_refused(parts[0], parts[1].name, 5000)


def test_a_renamed_part_says_what_to_call_it(parts):
    assert_refused(parts[1].rename(parts[1].with_name("other.gguf")), "other.gguf", "-00002-of-00003.gguf")


def test_a_part_in_the_place_of_another(parts):
    shutil.copy(parts[1], parts[2])
    assert_refused(parts[0], parts[2].name, "split.no")


def test_a_part_of_another_split(parts, tmp_path):
    shutil.copy(split(write_model(tmp_path / "other.gguf", layers=4), tmp_path / "other", 2)[2], parts[2])
    assert_refused(parts[0], parts[2].name, "split.tensors.count", 5, 6)


def test_parts_that_lack_a_tensor(parts):
    key = b"split.tensors.count" + struct.pack("<I", 5)
    for part in parts:
        part.write_bytes(part.read_bytes().replace(key + struct.pack("<i", 6), key + struct.pack("<i", 7)))
    assert_refused(parts[0], parts[0].name, 6, 7)


def test_no_part_is_overwritten(parts):
    before = loadquant.read_gguf(parts[0]).tensors["last.weight"].clone()
    with refused(ErrorCode.INVALID_ARGUMENT, parts[2].name):
        loadquant.convert(parts[0], parts[2], **OPTIONS)
    assert torch.equal(loadquant.read_gguf(parts[0]).tensors["last.weight"], before)
