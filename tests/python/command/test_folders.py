"""A model's folder arrives whole, or the report lists what is left out; and no file is ever lost."""

import json
import math
import os
import subprocess

import pytest
import torch
from checkpoints import FP8, LAYERS, answer, command_line, run, save, save_shards, small_model, snapshot
from refusals import assert_mentions, refused
from safetensors.torch import load_file
from tensors import random_weight

import loadquant
from loadquant import ErrorCode

pytestmark = pytest.mark.usefixtures("command")

ENGINE = ["--format", "fp8-channel", "--dialect", "compressed-tensors"]
WRITTEN = {"config.json", "model.safetensors", "model.safetensors.index.json"}


@pytest.fixture
def model(tmp_path):
    state = list(small_model().items())
    save_shards(tmp_path / "model", [dict(state[:2]), dict(state[2:])])
    write(tmp_path / "model", {"config.json": '{"model_type": "llama"}', "tokenizer.json": "{}"})
    return tmp_path / "model"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def convert_to_folder(source, output, **options):
    return loadquant.convert(source, output, format="fp8-channel", dialect="compressed-tensors", **options)


def files_in(folder):
    return {str(path.relative_to(folder)): data for path, data in snapshot(folder).items() if data is not False}


@pytest.mark.parametrize("shard", ["model-00001-of-00002.safetensors", "part-a.safetensors"])
def test_one_shard_is_not_taken_for_the_model(model, tmp_path, out, shard):
    index, first = model / "model.safetensors.index.json", "model-00001-of-00002.safetensors"
    index.write_text(index.read_text().replace(first, shard))
    shard, file = (model / first).rename(model / shard), out.with_suffix(".safetensors")
    before = snapshot(tmp_path)
    for output, recipe in [(out, "auto"), (out, "generic"), (file, "auto")]:
        with refused(ErrorCode.INVALID_ARGUMENT, shard) as caught:
            convert_to_folder(shard, output, recipe=recipe)
        assert_mentions(str(caught.value).replace(str(shard), ""), model)
    assert snapshot(tmp_path) == before
    assert loadquant.plan(shard, format="fp8").warning_codes[0] == "one-shard"

    report = loadquant.convert(shard, file, format="fp8", recipe="generic")
    assert (report.converted, report.warning_codes[0]) == (2, "one-shard")


def test_a_file_beside_another_models_index_is_no_shard(model, out):
    assert answer("convert", save(model / "whole.safetensors"), out.with_suffix(".safetensors"), *FP8)["converted"] == 3


def test_every_file_is_carried_over_or_listed(model, out):
    carried = ["speaker.pt", "code/modeling.py", "2_Dense/pytorch_model.bin", "original/params.json", "é [1].txt"]
    copies = ["pytorch_model.bin", "original/consolidated.00.pth", "model.gguf", "optimizer.pt", ".gitattributes"]
    write(model, {name: name for name in [*carried, *copies, ".git/HEAD"]})
    write(model, {"checkpoint-5/config.json": '{"model_type": "llama"}', "vocoder/config.json": '{"model_type": "b"}'})
    save(model / "mtp.safetensors", {"mtp.fc.weight": random_weight(8, 8)})
    save(model / "earlier.safetensors")
    save(model / "original/w.safetensors")
    save(model / "vocoder/model.safetensors")
    carried.append("vocoder/model.safetensors")
    copies.append("original/w.safetensors")
    (model / "gone.txt").symlink_to("nowhere")
    (model / "code/up").symlink_to("..")
    os.mkfifo(model / "pipe")

    report = convert_to_folder(model, out)
    arrived = files_in(out)
    assert set(arrived) == WRITTEN | {*carried, "tokenizer.json", "mtp.safetensors", "vocoder/config.json"}
    assert all(arrived[name] == (model / name).read_bytes() for name in set(arrived) - WRITTEN)
    left_out = {*copies, ".git", "checkpoint-5", "earlier.safetensors", "gone.txt", "code/up", "pipe"}
    assert {file["name"] for file in report.left_out} == left_out
    assert_mentions(report, *left_out)
    assert_mentions(report.warnings[report.warning_codes.index("unlisted-weights")], "mtp.safetensors")


def test_an_output_file_lists_the_tensors_that_it_lacks(model, out):
    save(model / "mtp.safetensors", {"mtp.fc.weight": random_weight(8, 8)})
    report = answer("convert", model, out.with_suffix(".safetensors"), *FP8)
    assert [file["name"] for file in report["left_out"]] == ["mtp.safetensors"]


def test_the_folders_beside_a_single_file_are_listed_and_not_copied(tmp_path, out):
    write(tmp_path, {"config.json": "{}", "photos/cat.png": "mine"})
    report = answer("convert", save(tmp_path / "weights.safetensors"), out, *ENGINE)
    assert set(files_in(out)) == WRITTEN and [file["name"] for file in report["left_out"]] == ["photos"]


@pytest.mark.parametrize("config", ["{}", '{"model_type": "llama"}'])
def test_outputs_inside_the_models_folder_are_not_copied_into_each_other(model, config):
    write(model, {"config.json": config})
    for name in ["first", "second", "second"]:
        run("convert", ".", name, *ENGINE, "--overwrite", cwd=model)
    assert set(files_in(model / "second")) == WRITTEN | {"tokenizer.json"}


@pytest.mark.integration
def test_a_folder_that_is_far_too_full_is_refused(model, out):
    for number in range(10_001):
        (model / str(number)).touch()
    with refused(ErrorCode.INVALID_FILE, model, 10_000):
        convert_to_folder(model, out)


@pytest.mark.parametrize("other_file", ["notes.txt", "photos/cat.png", "adapter_model.safetensors"])
def test_overwrite_refuses_a_folder_with_a_file_that_it_would_not_write(model, tmp_path, out, other_file):
    save_shards(out, [small_model(), {"other": torch.ones(1)}])
    write(out, {other_file: "mine"})
    before = snapshot(tmp_path)
    with refused(ErrorCode.IO, out, other_file.split("/")[0]):
        convert_to_folder(model, out, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_overwrite_keeps_a_private_result_private(model, tmp_path, name):
    run("convert", model, out := tmp_path / name, *ENGINE)
    files = list(out.iterdir()) if out.is_dir() else [out]
    for path in files:
        path.chmod(0o600)
    run("convert", model, out, *ENGINE, "--overwrite")
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}


def test_overwrite_replaces_all_of_an_earlier_result_and_keeps_what_is_hidden(model, out):
    write(model, {"code/modeling.py": "old"})
    run("convert", model, out, "--format=nvfp4", "--dialect=modelopt")
    write(model, {"code/modeling.py": "new"})
    write(out, {".git/HEAD": "mine", "code/.notes": "mine", "model-00001-of-00002.safetensors": "stale"})
    run("convert", model, out, *ENGINE, "--overwrite")
    files = files_in(out)
    assert set(files) == WRITTEN | {"tokenizer.json", "code/modeling.py", ".git/HEAD", "code/.notes"}
    assert files["code/modeling.py"] == b"new" and answer("inspect", out)["formats"] == {"fp8-channel": 3}


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("config.json", ErrorCode.INVALID_ARGUMENT),
        ("tokenizer.json", ErrorCode.INVALID_ARGUMENT),
        ("mtp.safetensors", ErrorCode.INVALID_ARGUMENT),
        ("../notes.txt", ErrorCode.IO),
        ("../link.sft", ErrorCode.IO),
    ],
)
def test_an_output_file_replaces_no_file_of_the_input_and_no_other_kind(model, tmp_path, name, code):
    save(model / "mtp.safetensors", {"mtp.fc.weight": random_weight(8, 8)})
    write(tmp_path, {"notes.txt": "mine"})
    (tmp_path / "link.sft").symlink_to(model / "tokenizer.json")
    before = snapshot(tmp_path)
    with refused(code, model / name):
        loadquant.convert(model, model / name, format="fp8", engine="comfyui", overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["fp8.safetensors", "fp8"])
def test_an_earlier_output_in_the_models_folder_is_replaced(model, name):
    for format in ["fp8", "int8"]:
        run("convert", model, model / name, "--engine", "comfyui", "--format", format, "--overwrite")
    assert answer("inspect", model / name)["formats"] == {"int8": 3}


@pytest.mark.parametrize("state", [small_model(), {"linear.weight": torch.ones(4, 4)}], ids=["checkpoint", "part"])
def test_a_subfolder_of_the_input_is_not_replaced(model, tmp_path, state):
    write(model, {"2_Dense/config.json": "{}"})
    save(model / "2_Dense/model.safetensors", state)
    before = snapshot(tmp_path)
    for overwrite in [False, True]:
        with refused(ErrorCode.INVALID_ARGUMENT, model / "2_Dense"):
            convert_to_folder(model, model / "2_Dense", overwrite=overwrite)
    assert snapshot(tmp_path) == before


def test_a_folder_that_the_inputs_links_lead_into_is_not_replaced(model, tmp_path, out):
    out.mkdir()
    (model / "tokenizer.json").rename(out / "tokenizer.json")
    (model / "tokenizer.json").symlink_to(out / "tokenizer.json")
    with refused(ErrorCode.INVALID_ARGUMENT, out):
        convert_to_folder(model, out, overwrite=True)


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize(("name", "options"), [("out", ENGINE), ("out.safetensors", FP8)])
def test_a_link_is_written_through(model, tmp_path, name, options, exists):
    link, place = tmp_path / name, tmp_path / "disk" / name
    link.symlink_to(f"disk/{name}")
    if exists:
        run("convert", model, place, *options, "--keep-last=2")
    run("convert", model, f"{link}/" if name == "out" else link, *options, *["--overwrite"] * exists)
    assert link.is_symlink() and sum(answer("inspect", place)["formats"].values()) == 3
    assert list(place.parent.iterdir()) == [place]


def test_a_loop_of_links_is_refused(model, out):
    out.symlink_to(out.name)
    with refused(ErrorCode.INVALID_ARGUMENT, out):
        convert_to_folder(model, out)


def test_an_empty_mount_point_is_filled(model, out):
    out.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", out], capture_output=True, text=True)
    if mount.returncode:
        pytest.skip(f"a small disk cannot be mounted: {mount.stderr.strip()}")
    try:
        (out / "lost+found").mkdir()
        run("convert", model, out, *ENGINE)
        run("convert", model, out, *ENGINE, "--overwrite")
        assert {path.name for path in out.iterdir()} == WRITTEN | {"tokenizer.json", "lost+found"}
    finally:
        subprocess.run(["umount", out], check=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_written_back_as_python_wrote_it(model, out, encoding):
    config = {"limits": [0.0, math.inf, -math.inf], "seed": 2**70, "tiny": 1e-320, 'é"': {"Infinity": "Infinity"}}
    (model / "config.json").write_text(json.dumps(config | {"odd": math.nan}, indent=2), encoding=encoding)
    assert answer("plan", model, *ENGINE)["converted"] == 3
    report = answer("convert", model, out, *ENGINE)
    written = json.loads((out / "config.json").read_text())
    assert math.isnan(written.pop("odd")) and written == config | {"quantization_config": report["config"]}
    state = load_file(out / "model.safetensors")
    assert loadquant.dequantize_state_dict(state, source_config=written).converted == 3


def test_a_pipeline_is_told_for_what_it_is(tmp_path):
    write(tmp_path, {"model_index.json": "{}", "scheduler/scheduler_config.json": "{}"})
    for part in ["transformer", "vae"]:
        save_shards(tmp_path / part, [small_model()])
    for given in [tmp_path, tmp_path / "model_index.json"]:
        with refused(ErrorCode.INVALID_FILE, "diffusers", "transformer", "vae") as caught:
            loadquant.plan(given)
        assert "scheduler" not in str(caught.value)


def test_shards_and_other_files_may_outnumber_the_file_descriptors(tmp_path, out):
    weights = {f"layers.{number}.o_proj.weight": random_weight(32, 32, seed=number) for number in range(200)}
    folder = save_shards(tmp_path / "model", [dict([weight]) for weight in weights.items()]).parent
    write(folder, {"config.json": "{}"} | {f"voices/{number}.txt": str(number) for number in range(200)})
    for arguments in [("convert", folder, out, *ENGINE), ("inspect", out, "--against", folder)]:
        printed = subprocess.check_output(["prlimit", "--nofile=128", *command_line(*arguments, "--json")])
    errors = [layer["error"] for layer in json.loads(printed)["errors"]]
    assert len(errors) == 200 and max(errors) < 0.04
    assert (out / "voices/199.txt").read_text() == "199"


def test_the_config_beside_a_single_file_is_not_written_over(tmp_path, out):
    write(tmp_path / "model", {"config.json": '{"quantization_config": {"quant_method": "hqq"}}'})
    source = save(tmp_path / "model" / "weights.safetensors")
    with refused(ErrorCode.UNSUPPORTED, "hqq"):
        convert_to_folder(source, out)
    assert answer("convert", source, out.with_suffix(".safetensors"), *ENGINE)["converted"] == len(LAYERS)
