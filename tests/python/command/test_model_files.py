"""`model_files`: from any part of a sharded model to all of it."""

import json
from pathlib import Path

import pytest
import torch
from refusals import refused
from safetensors.torch import save_file

import loadquant
from loadquant import ErrorCode

NAMINGS = {
    "transformers": ("model-{:05}-of-00003.safetensors", "model.safetensors.index.json"),
    "diffusers": (
        "diffusion_pytorch_model-{:05}-of-00003.safetensors",
        "diffusion_pytorch_model.safetensors.index.json",
    ),
    "variant": ("model.fp16-{:05}-of-00003.safetensors", "model.safetensors.index.fp16.json"),
    "older variant": ("model-{:05}-of-00003.bf16.safetensors", "model.safetensors.bf16.index.json"),
}


def write(folder, pattern, index):
    files = [folder / pattern.format(number) for number in (1, 2, 3)]
    for number, file in enumerate(files):
        save_file({f"layer{number}": torch.zeros(2)}, file, {"format": "pt", f"only in {number}": "yes"})
    (folder / index).write_text(json.dumps({"weight_map": {f"layer{n}": file.name for n, file in enumerate(files)}}))
    return files


def files_of(path):
    return list(map(Path, loadquant.model_files(path).files))


@pytest.mark.parametrize("naming", NAMINGS)
def test_any_shard_or_the_index_gives_all_with_other_models_beside_them(tmp_path, naming):
    files = {name: write(tmp_path, *names) for name, names in NAMINGS.items()}[naming]
    index = tmp_path / NAMINGS[naming][1]
    assert all(files_of(path) == files for path in (index, *files))
    assert len(loadquant.model_files(index).metadata) == 4
    index.unlink()
    assert all(files_of(path) == files for path in files)


def test_an_index_joins_files_of_any_name(tmp_path):
    files = write(tmp_path, "part {}.safetensors", "mine.safetensors.index.json")
    assert files_of(files[1]) == files


@pytest.mark.parametrize(
    "name",
    [
        "a.ckpt",
        "a.sft",
        "best-of-2.safetensors",
        "a-00001-of-00001.safetensors",
        "a-of-.b.safetensors",
        "wan-1-of-2.safetensors",
        "model-00004-of-00003.safetensors",
    ],
)
def test_a_file_that_stands_alone_may_be_of_any_kind(tmp_path, name):
    write(tmp_path, *NAMINGS["transformers"])
    (tmp_path / "broken.safetensors.index.json").write_text("{")
    assert loadquant.model_files(tmp_path / name).to_dict() == {"files": [str(tmp_path / name)], "metadata": None}


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_or_repeated_shard_is_named(tmp_path, has_index):
    files = write(tmp_path, *NAMINGS["transformers"])
    if not has_index:
        (tmp_path / NAMINGS["transformers"][1]).unlink()
    files[2].write_bytes(files[1].read_bytes())
    with refused(ErrorCode.INVALID_FILE, files[1], files[2], tensor="layer1"):
        files_of(files[0])
    files[2].unlink()
    with refused(ErrorCode.INVALID_FILE, files[2]):
        files_of(files[0])
