"""A leading `~` is the home folder in every path."""

import json
import pathlib

import pytest
from checkpoints import FP8, LAYERS, answer, save, small_model
from safetensors.torch import load_file

import loadquant


@pytest.fixture
def home(tmp_path, monkeypatch):
    """It holds a model. The working folder is another, and must stay empty."""
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir()
    work.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(work)
    save(home / "in.safetensors")
    yield home
    assert list(work.iterdir()) == []


@pytest.mark.parametrize("as_path", [str, pathlib.Path, str.encode])
def test_python_arguments(home, as_path):
    source, out = as_path("~/in.safetensors"), as_path("~/out.gguf")
    assert loadquant.plan(source, format="q8_0").converted == loadquant.convert(source, out).converted == len(LAYERS)
    assert len(loadquant.inspect(out, against=source)["errors"]) == len(LAYERS)
    assert loadquant.read_gguf(out).tensors.keys() == small_model().keys()
    assert loadquant.model_files(source)["files"] == [str(home / "in.safetensors")]


def test_python_options(home):
    class Recorded:
        def __fspath__(self):
            return "~/missing.safetensors"

    (home / "notes").mkdir()
    (home / "notes/a.txt").write_text("a")
    (home / "recipe.json").write_text(json.dumps(loadquant.recipes("all-linear") | {"attach": {"note": "a.txt"}}))
    loadquant.convert("~/in.safetensors", "~/out.safetensors", format="fp8", recipe="~/recipe.json", folder="~/notes")
    assert load_file(home / "out.safetensors")["note"].tolist() == [ord("a")]
    with pytest.raises(loadquant.LoadquantError, match=str(home / "missing.safetensors")):
        loadquant.plan("~/in.safetensors", format="fp8", profile=Recorded())


def test_the_command(home, command):
    (home / "recipe.json").write_text(json.dumps(loadquant.recipes("all-linear")))
    answer("convert", "~/in.safetensors", "~/out.safetensors", *FP8, "--recipe=~/recipe.json")
    assert len(answer("inspect", "~/out.safetensors", "--against=~/in.safetensors")["errors"]) == len(LAYERS)
