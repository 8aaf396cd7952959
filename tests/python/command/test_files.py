"""What `convert` reads and writes: awkward files, shards, wrong files, limits and memory."""

import io
import json
import os
import struct
import subprocess
import sys

import kitchen
import pytest
import torch
from checkpoints import (
    FP8,
    LAYERS,
    command_line,
    framed,
    packed,
    read_header,
    refusal,
    run,
    save,
    save_shards,
    save_zeros,
    small_model,
    snapshot,
)
from refusals import assert_mentions, refused, without_numbers
from safetensors import safe_open
from safetensors.torch import load_file
from tensors import assert_same_bytes, assert_same_state, random_weight, relative_error

import loadquant
from loadquant import ErrorCode

pytestmark = pytest.mark.usefixtures("command")

ENCODINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16-le": lambda text: f"\ufeff{text}".encode("utf-16-le"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.fixture
def index(tmp_path):
    return save_shards(tmp_path / "model", [{name: tensor} for name, tensor in small_model().items()])


def shard(index, number):
    return index.with_name(f"model-{number:05}-of-00004.safetensors")


def assert_is_small_model_in_fp8(path):
    state, source = load_file(path), small_model()
    for layer in LAYERS:
        kitchen.assert_layer_matches(state, layer, source[f"{layer}.weight"], "fp8")
    assert_same_bytes(state["norm.weight"], source["norm.weight"])


@pytest.mark.parametrize("format", kitchen.ALL_FORMATS)
def test_file_and_memory_give_the_same_bytes(tmp_path, out, format):
    # The large layer spans two bands of rows, and ends inside a tile of scales.
    state = small_model() | {"blocks.3.mlp.weight": random_weight(1076, 1024, dtype=torch.float16)}
    run("convert", save(tmp_path / "in.safetensors", state), out, "--format", format)
    assert loadquant.quantize_state_dict(state, format=format).converted == 4
    assert_same_state(load_file(out), state)


def test_metadata_is_kept(tmp_path, out):
    metadata = {"config": json.dumps({"transformer": {"layers": 3}}), "author": "Zoë\n"}
    run("convert", save(tmp_path / "in.safetensors", metadata=metadata), out, *FP8)
    with safe_open(out, "pt") as file:
        assert file.metadata() == metadata


def test_unaligned_input_with_trailing_bytes_gives_an_aligned_output(tmp_path, out):
    blob, source = torch.arange(19, dtype=torch.uint8), tmp_path / "in.safetensors"
    source.write_bytes(packed({"blob": blob} | small_model()) + b"extra")
    run("convert", source, out, *FP8)
    assert_is_small_model_in_fp8(out)
    assert_same_bytes(load_file(out)["blob"], blob)


def test_kept_tensors_are_copied_and_laid_out_widest_first(tmp_path, out):
    dtypes = [torch.bool, torch.int64, torch.uint8, torch.float16, torch.float64, torch.int32, torch.float8_e4m3fn]
    kept = {f"buffer{number}": torch.arange(19).to(dtype) for number, dtype in enumerate(dtypes)}
    kept |= {"flag": torch.empty(0), "scalar": torch.tensor(2.5), "table": random_weight(1_500_001)}
    run("convert", save(tmp_path / "in.safetensors", small_model() | kept), out, *FP8)
    state = load_file(out)
    assert_same_state({name: state[name] for name in kept}, kept)
    start, header = read_header(out)
    places = sorted((entry["data_offsets"], state[name].itemsize) for name, entry in header.items())
    assert all((start + begin) % width == 0 for (begin, _), width in places)
    widths = [width for _, width in places]
    assert widths == sorted(widths, reverse=True)


@pytest.mark.parametrize("given", ["index", "folder", "folder without index"])
def test_shards_are_one_model(index, out, given):
    if given == "folder without index":
        index.unlink()
    run("convert", index if given == "index" else index.parent, out, *FP8)
    assert_is_small_model_in_fp8(out)


def test_a_scale_is_found_in_another_shard(tmp_path, out):
    layer = kitchen.encode(LAYERS[0], random_weight(256, 256), "nvfp4")
    index = save_shards(tmp_path / "model", [{name: tensor} for name, tensor in layer.items()])
    run("convert", index, out, "--format", "bf16")
    ((name, weight),) = load_file(out).items()
    assert name == f"{LAYERS[0]}.weight"
    assert relative_error(weight, kitchen.decode(layer, LAYERS[0])) < 2**-8


@pytest.mark.parametrize("number", [1, 2, 4])
@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard_is_named(index, out, has_index, number):
    shard(index, number).unlink()
    if not has_index:
        index.unlink()
    with refused(ErrorCode.INVALID_FILE, shard(index, number)):
        loadquant.convert(index.parent, out, format="fp8")


def test_a_key_in_two_shards_names_both(index, out):
    save(shard(index, 4), {"norm.weight": torch.ones(4), "blocks.0.mlp.weight": torch.ones(4)})
    with refused(ErrorCode.INVALID_FILE, shard(index, 1), shard(index, 4), tensor="blocks.0.mlp.weight"):
        loadquant.convert(index, out, format="fp8")


def test_a_key_that_its_shard_lacks_is_named(index, out):
    save(shard(index, 4), {"other": torch.ones(4)})
    with refused(ErrorCode.INVALID_FILE, shard(index, 4).name, tensor="norm.weight"):
        loadquant.convert(index, out, format="fp8")


def test_a_nan_names_its_shard_and_tensor(index, out, tmp_path):
    save(shard(index, 3), {"blocks.2.mlp.weight": torch.full((256, 256), torch.nan)})
    before = snapshot(tmp_path)
    with refused(ErrorCode.NON_FINITE, shard(index, 3), tensor="blocks.2.mlp.weight"):
        loadquant.convert(index, out, format="fp8")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["../outside.safetensors", "sub/../../outside.safetensors", "{absolute}"])
def test_an_index_cannot_name_a_path_outside_its_folder(index, tmp_path, name):
    outside = save(tmp_path / "outside.safetensors")
    (index.parent / "sub").mkdir()
    name = name.format(absolute=outside)
    index.write_text(json.dumps({"weight_map": {"norm.weight": name}}))
    with refused(ErrorCode.INVALID_FILE, index, name):
        loadquant.plan(index)
    outside.rename(index.parent / "sub" / "inside.safetensors")
    index.write_text(json.dumps({"weight_map": {"norm.weight": "sub/inside.safetensors"}}))
    assert loadquant.plan(index, format="fp8").converted == 3


def test_symbolic_links_are_followed_as_in_a_hub_snapshot(index, tmp_path, out):
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(index.parent.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(f"../blobs/{number}")
    run("convert", index.parent, out, *FP8)
    assert_is_small_model_in_fp8(out)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_index_and_a_recipe_as_windows_saves_them(index, tmp_path, out, encoding):
    recipe = tmp_path / "recipe.json"
    recipe.write_bytes(ENCODINGS[encoding](run("recipes", "generic").stdout))
    index.write_bytes(ENCODINGS[encoding](index.read_text()))
    run("convert", index, out, "--recipe", recipe, *FP8)
    assert_is_small_model_in_fp8(out)


def pickled(**options):
    buffer = io.BytesIO()
    torch.save({"weight": torch.ones(4)}, buffer, **options)
    return buffer.getvalue()


def entry(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


WHOLE = packed(small_model())
TWICE = framed(f'{{"fc1": {json.dumps(entry([1], 0, 4))}, "fc1": {json.dumps(entry([1], 4, 8))}}}') + bytes(8)
# Each file's content, the tensor at fault, and what the message must name.
WRONG_FILES = {
    "noise": (bytes(range(9, 256)), None, []),
    "empty": (b"", None, []),
    "cut in the length": (WHOLE[:5], None, [5]),
    "cut in the header": (WHOLE[:100], None, [100]),
    "cut in the data": (WHOLE[:-1], None, [len(WHOLE) - 1, len(WHOLE)]),
    "reserved, never filled": (bytes(4096), None, []),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", None, ["git lfs pull"]),
    "html": (b"<!DOCTYPE html>\n<html><body>403</body></html>", None, ["HTML"]),
    "html after blanks": (b"\xef\xbb\xbf\r\n <html></html>", None, ["HTML"]),
    "zipped pickle": (pickled(), None, ["pickle"]),
    "old pickle": (pickled(_use_new_zipfile_serialization=False), None, ["pickle"]),
    "gguf": (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), None, ["GGUF"]),
    "json": (b'{"error": "Entry not found"}', None, ["JSON"]),
    "wrong offsets": (framed({"fc1": entry([77], 0, 4)}) + bytes(308), "fc1", [77]),
    "overlap": (framed({"fc1": entry([2], 0, 8), "fc2": entry([1], 4, 8)}) + bytes(8), "fc2", ["fc1"]),
    "overflow": (framed({"fc1": entry([2**40, 2**40], 0, 0)}), "fc1", []),
    "unknown dtype": (framed({"fc1": entry([1], 0, 4, "F33")}) + bytes(4), None, ["F33"]),
    "repeated key": (TWICE, "fc1", []),
}


@pytest.mark.parametrize("kind", WRONG_FILES)
def test_a_wrong_file_is_refused_by_every_reader(tmp_path, out, kind):
    content, tensor, named = WRONG_FILES[kind]
    source = tmp_path / "in.safetensors"
    source.write_bytes(content)
    code = ErrorCode.INVALID_TENSOR if kind == "overflow" else ErrorCode.INVALID_FILE
    for read in [loadquant.plan, loadquant.inspect]:
        with refused(code, source, *named, tensor=tensor):
            read(source)
    assert_mentions(refusal("convert", source, out, *FP8), source, *named)
    assert list(tmp_path.iterdir()) == [source]


def test_each_kind_of_failed_download_has_its_own_message(tmp_path):
    source, messages = tmp_path / "in.safetensors", {}
    for kind in [
        "noise",
        "empty",
        "reserved, never filled",
        "cut in the length",
        "cut in the header",
        "cut in the data",
    ]:
        source.write_bytes(WRONG_FILES[kind][0])
        with refused(ErrorCode.INVALID_FILE) as caught:
            loadquant.plan(source)
        messages.setdefault(without_numbers(caught.value), []).append(kind)
    assert [len(kinds) for kinds in messages.values()] == [1, 1, 1, 3]


def test_a_pipe_or_an_empty_folder_is_refused(tmp_path):
    with refused(ErrorCode.INVALID_FILE, tmp_path, ".safetensors"):
        loadquant.plan(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    # The command has a timeout, in case it opens the pipe and waits.
    assert_mentions(refusal("plan", tmp_path / "pipe"), tmp_path / "pipe")


def test_limit_on_header_size(tmp_path):
    source = tmp_path / "in.safetensors"
    source.write_bytes(struct.pack("<Q", 2**36) + b"{")
    os.truncate(source, 2**36 + 8)
    assert_mentions(refusal("plan", source), source, 2**36, 100_000_000)


@pytest.mark.integration
def test_limit_on_tensor_count(tmp_path):
    source = tmp_path / "in.safetensors"
    empty = json.dumps(entry([0], 0, 0), separators=",:")
    source.write_bytes(framed("{" + ",".join(f'"{number}":{empty}' for number in range(1_000_001)) + "}"))
    assert_mentions(refusal("plan", source), source, 1_000_000)
    source.unlink()


def test_deep_json_is_refused_wherever_it_is_read(index, tmp_path):
    """Through the command, where a stack overflow is an exit status and does not end the test run."""
    deep = "[" * 100_000 + "]" * 100_000
    source, recipe, config = tmp_path / "in.safetensors", tmp_path / "recipe.json", index.with_name("config.json")
    source.write_bytes(framed(f'{{"__metadata__": {{"a": {deep}}}}}'))
    assert_mentions(refusal("plan", source), source)
    recipe.write_text(f'{{"version": 1, "name": "deep", "layers": [{{"match": {deep}}}]}}')
    assert_mentions(refusal("plan", index, "--recipe", recipe), recipe)
    config.write_text(f'{{"a": {deep}}}')
    assert_mentions(refusal("plan", index), config)
    config.unlink()
    index.write_text(f'{{"weight_map": {deep}}}')
    assert_mentions(refusal("plan", index), index)


def test_a_model_larger_than_the_address_space_is_planned(tmp_path):
    shapes = {f"blocks.{block}.mlp.weight": [32768, 32768] for block in range(31)}
    arguments = command_line("plan", save_zeros(tmp_path / "in.safetensors", shapes), *FP8, "--backend=cpu", "--json")
    limited = subprocess.check_output(["prlimit", f"--as={2**30}", *arguments, "--target", "sm_120"])
    assert json.loads(limited)["bytes_before"] == 31 * 2**31


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["comfy", "compressed-tensors"])
def test_many_small_tensors_take_at_most_1500_bytes_each(tmp_path, dialect):
    count = 30_000
    shapes = {f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.up_proj.weight": [16, 32] for n in range(count)}
    source = save_zeros(tmp_path / "model.safetensors", shapes)
    (tmp_path / "config.json").write_text("{}")
    options = [
        "--recipe=all-linear",
        "--format=nvfp4",
        "--dialect",
        dialect,
        "--backend=cpu",
        "--target=none",
        "--threads=1",
    ]
    cap = ["prlimit", f"--data={2**23 + 1500 * count}"]
    done = subprocess.run([*cap, *command_line("convert", source, tmp_path / "out", *options)], capture_output=True)
    assert done.returncode == 0, done.stderr[-300:]
    assert_mentions(done.stdout.decode(), count)


def test_rows_too_wide_for_bounded_memory_are_refused(tmp_path, out):
    source = save_zeros(tmp_path / "in.safetensors", {"a.weight": [32, 2**24]})
    with refused(ErrorCode.UNSUPPORTED, 2**24, tensor="a.weight"):
        loadquant.convert(source, out, recipe="all-linear", format="mxfp8", backend="cpu")
    assert list(tmp_path.iterdir()) == [source]


# A child's peak starts at its parent's, so a parent without torch does the measuring.
PEAK_KIB = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


@pytest.mark.parametrize(
    ("rows", "limit_mib"),
    [pytest.param(8192, 64, marks=pytest.mark.integration), pytest.param(65536, 512, marks=pytest.mark.slow)],
)
def test_peak_memory_is_less_than_one_large_tensor(tmp_path, out, rows, limit_mib):
    source = save_zeros(tmp_path / "in.safetensors", {"blocks.0.mlp.weight": [rows, 16384]})
    # Each thread has its own buffers, so only the larger limit holds for any number of cores.
    options = ["--format=nvfp4", "--scales=absmax", "--backend=cpu", *["--threads=2"] * (limit_mib < 512)]
    arguments = command_line("convert", source, out, *options, "--json")
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", PEAK_KIB, *arguments]))
    # The output alone would not fit either.
    assert peak < limit_mib * 2**20 < out.stat().st_size
    out.unlink()
