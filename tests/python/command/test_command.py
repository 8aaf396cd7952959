"""The command as people type it: statuses, options, outputs and progress."""

import contextlib
import json
import os
import pty
import re
import subprocess

import pytest
import torch
from checkpoints import (
    FP8,
    LAYERS,
    answer,
    command_line,
    refusal,
    run,
    save,
    save_shards,
    save_zeros,
    small_model,
    snapshot,
)
from refusals import assert_mentions, assert_suggests, refused
from safetensors.torch import load_file
from tensors import random_weight

import loadquant
from loadquant import ErrorCode

pytestmark = pytest.mark.usefixtures("command")

LAYER = LAYERS[0]
ENGINE = ["--format", "fp8-channel", "--dialect", "compressed-tensors"]


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "in.safetensors")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.fixture
def index(tmp_path):
    index = save_shards(tmp_path / "model", [small_model()])
    index.with_name("config.json").write_text('{"model_type": "llama"}')
    return index


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--target", "warp9"], "warp9"),
        (["--budget", "plenty"], "plenty"),
        (["--keep-first", "some"], "--keep-first"),
        ([*FP8, "--include", "blocks.{0"], "blocks.{0"),
    ],
)
def test_wrong_usage_exits_with_2(source, out, arguments, named):
    assert_mentions(refusal("convert", source, out, *arguments, status=2), named)
    assert not out.exists()


def test_a_typo_gets_a_suggestion(source):
    assert_suggests(refusal("plan", source, "--fromat", "fp8", status=2), "--format", "--target")
    assert_suggests(refusal("plan", source, "--format", "nvpf4", status=2), "nvfp4", "mxfp8")
    assert_suggests(refusal("recipes", "minimax-3"), "minimax-h3", "flux1")


def test_missing_arguments_exit_with_2_and_a_missing_file_with_1(source, out):
    assert_mentions(refusal(status=2), "plan", "convert", "inspect")
    assert "<OUTPUT>" in refusal("convert", source, status=2)
    assert str(out) in refusal("plan", out)
    assert str(out) in refusal("inspect", source, "--against", out, "--json")


@pytest.mark.parametrize(
    ("typed", "format"),
    [("NVFP4", "nvfp4"), ("fp8_e4m3fn", "fp8"), ("float8_e5m2", "fp8-e5m2"), ("int8_convrot", "int8-convrot")],
)
def test_formats_as_people_type_them(source, typed, format):
    assert {row["format"] for row in answer("plan", source, "--format", typed)["layers"]} == {format}


@pytest.mark.parametrize("typed", ["sm120", "SM_120", "12.0", "120"])
def test_targets_as_people_type_them(source, typed):
    assert answer("plan", source, "--target", typed)["target"] == "sm_120"


@pytest.mark.parametrize(("typed", "size"), [("12GB", 12e9), ("12 GiB", 12 * 2**30), ("7.5gb", 7.5e9), ("12e9", 12e9)])
def test_budgets_as_people_type_them(tmp_path, typed, size):
    shapes = {f"blocks.{block}.mlp.weight": [8192, 8192] for block in range(100)}
    plan = answer("plan", save_zeros(tmp_path / "in.safetensors", shapes), "--target", "sm_120", "--budget", typed)
    assert size - 8192**2 < plan["bytes_after"] <= size


def test_plan_foretells_convert(source, out, tmp_path):
    options = ["--target", "sm_86", "--keep-first", "1"]
    plan = answer("plan", source, *options)
    assert list(tmp_path.iterdir()) == [source]
    done = run("convert", source, out, *options, "--json")
    assert done.stderr == ""
    assert json.loads(done.stdout) | {"work": None, "error": None, "summary": None} == plan | {
        "work": None,
        "summary": None,
    }
    assert plan["recipe"] == "generic"
    assert [row["format"] for row in plan["layers"]] == [None, "int8-convrot", "int8-convrot"]
    assert [row["name"] for row in plan["layers"]] == [f"{layer}.weight" for layer in LAYERS]
    assert [row["code"] for row in plan["layers"]] == ["first-blocks", "selected", "selected"]
    sizes = [sum(tensor.nbytes for tensor in load_file(path).values()) for path in (source, out)]
    assert [plan["bytes_before"], plan["bytes_after"]] == sizes


def test_each_printed_recipe_is_a_working_recipe(tmp_path):
    names = [recipe["name"] for recipe in answer("recipes")]
    assert {"generic", "all-linear", "minimax-h3"} <= set(names)
    assert_mentions(run("recipes").stdout, *names)
    # The stacked experts and the tokenizer are there for the recipes that require them.
    state = small_model() | {"blocks.0.img_mlp.experts.down_proj": random_weight(2, 8, 8)}
    (tmp_path / "tokenizer.json").write_text("{}")
    copy, options = tmp_path / "copy.json", {"target": "sm_120", "folder": tmp_path}
    for name in names:
        copy.write_text(run("recipes", name).stdout)
        assert json.loads(copy.read_text()) == loadquant.recipes(name)
        built_in, copied = (loadquant.plan(state, recipe=recipe, **options).to_dict() for recipe in (name, copy))
        assert copied == built_in
    assert answer("recipes", "generic") == loadquant.recipes("generic")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ([*FP8, "--include", "attn"], "unmatched-pattern"),
        ([*FP8, "--include", "mlp", "--include", "attn"], "unmatched-pattern"),
        ([*FP8, "--exclude", "attn"], "unmatched-pattern"),
        ([*FP8, "--exclude", "mlp"], "nothing-to-convert"),
        ([*FP8, "--recipe", "minimax-h3"], "nothing-to-convert"),
        (["--target", "none"], "no-format"),
    ],
)
def test_choosing_nothing_is_reported_and_writes_nothing(source, tmp_path, arguments, code):
    plan = answer("plan", source, *arguments)
    message = dict(zip(plan["warning_codes"] + plan["note_codes"], plan["warnings"] + plan["notes"]))[code]
    if code == "unmatched-pattern":
        assert "attn" in message and arguments[-2].lstrip("-") in message
    assert message in run("plan", source, *arguments).stdout
    assert message in refusal("convert", source, tmp_path / "new" / "out.safetensors", *arguments)
    assert list(tmp_path.iterdir()) == [source]


def test_a_pattern_that_would_backtrack_for_ever(tmp_path):
    source = save(tmp_path / "in.safetensors", {f"blocks.0.{'a' * 5000}.weight": random_weight(256, 256)})
    for pattern in ["*a" * 200 + "b", "{a,aa}" * 100 + "b"]:
        assert answer("plan", source, *FP8, "--include", pattern)["converted"] == 0
    for too_large in ["*a" * 5000, "{a," * 240 + "}" * 240 + "#" * 30]:
        refusal("plan", source, *FP8, "--include", too_large, status=2)


def test_an_existing_output_needs_overwrite(source, out, tmp_path):
    out.write_bytes(b"earlier")
    assert "--overwrite" in refusal("convert", source, out, *FP8)
    assert out.read_bytes() == b"earlier"
    run("convert", source, out, *FP8, "--overwrite")
    assert f"{LAYER}.comfy_quant" in load_file(out)
    assert sorted(tmp_path.iterdir()) == [source, out]


@pytest.mark.parametrize("output", ["out.safetensors", "new/models é/out.safetensors"])
def test_missing_folders_are_made_and_the_umask_applies(source, tmp_path, output):
    run("convert", source.name, output, *FP8, cwd=tmp_path, umask=0o027)
    assert (tmp_path / output).stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("output", ["in.safetensors", "./in.safetensors", "link", "new/../in.safetensors"])
def test_the_input_is_never_the_output(source, tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(source)
    before = source.read_bytes()
    with refused(ErrorCode.INVALID_ARGUMENT, output):
        loadquant.convert(source, output, format="fp8", overwrite=True)
    assert source.read_bytes() == before


def test_no_part_of_a_sharded_input_is_the_output(index, tmp_path):
    before = snapshot(tmp_path)
    shard = next(index.parent.glob("*.safetensors"))
    file, folder = {"format": "fp8", "engine": "comfyui"}, {"format": "fp8-channel", "dialect": "compressed-tensors"}
    outputs = [(index, file), (shard, file), (index.parent, file), (index.parent, folder), (tmp_path, folder)]
    for output, options in outputs:
        with refused(ErrorCode.INVALID_ARGUMENT, output):
            loadquant.convert(index, output, overwrite=True, **options)
    assert snapshot(tmp_path) == before


def test_overwrite_replaces_a_converted_folder_and_no_other(index, tmp_path):
    out = tmp_path / "out"
    run("convert", index, out, *ENGINE)
    assert "--overwrite" in refusal("convert", index, out, *ENGINE)
    run("convert", index, out, *ENGINE, "--keep-last", "1", "--overwrite")
    assert answer("inspect", out)["formats"] == {"fp8-channel": 2}
    assert sorted(tmp_path.iterdir()) == [index.parent, out]
    (out / "photos").mkdir()
    before = snapshot(tmp_path)
    assert_mentions(refusal("convert", index, out, *ENGINE, "--overwrite"), out, "photos")
    assert snapshot(tmp_path) == before


def test_progress_is_plain_lines_in_a_log(source, out):
    lines = run("convert", source, out, *FP8).stderr.splitlines()
    percents = [int(re.search(r"(\d+)%", line)[1]) for line in lines]
    assert all(line.isprintable() for line in lines)
    assert len(percents) > 1 and percents == sorted(set(percents)) and percents[-1] == 100


def test_progress_is_a_bar_on_a_terminal(source, out):
    screen, terminal = pty.openpty()
    arguments, environment = command_line("convert", source, out, *FP8), os.environ | {"TERM": "xterm"}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that its other end has closed
            while more := os.read(screen, 4096):
                shown += more
        assert bytes(out) in process.stdout.read()
    os.close(screen)
    assert re.search(r"█.*B/s", shown.decode())
    assert shown.endswith(b"\x1b[2K"), "the bar is cleared"


def test_control_characters_in_a_name_print_as_text(tmp_path, out):
    layer = "blocks.0.\x1b[2J\r\n\x07\x9bmlp"
    source = save(tmp_path / "in.safetensors", {f"{layer}.weight": random_weight(256, 256)})
    broken = save(tmp_path / "nan.safetensors", {f"{layer}.weight": torch.full((256, 256), torch.nan)})
    for text in [
        run("convert", source, out, *FP8).stdout,
        run("inspect", out, "--against", source).stdout,
        refusal("convert", broken, out, *FP8, "--overwrite"),
    ]:
        assert r"blocks.0.\u{1b}[2J\r\n\u{7}\u{9b}mlp.weight" in text
        assert text.replace("\n", "").isprintable()
    assert answer("plan", source)["layers"][0]["name"] == f"{layer}.weight"
    assert f"{layer}.weight" in load_file(out)
