"""Where the nodes write."""

from pathlib import Path

import folder_paths
import pytest
from graph import load, run
from small_models import saved, wan

import loadquant


@pytest.fixture
def output(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    return tmp_path / "output"


def test_saving_replaces_no_file(output):
    """For a prefix that ends in a slash, ComfyUI's counter is always 1."""
    for format in ("int8", "fp8"):
        run("LoadquantSave", filename_prefix="models/", model=load(saved(wan), format=format))
    assert len({file.read_bytes() for file in output.iterdir()}) == 2


def test_a_tilde_is_the_home_folder(output):
    model = load(saved(wan), format="int8")
    run("LoadquantSave", filename_prefix="~/output/model", model=model)
    assert [file.name for file in output.iterdir()] == ["model_00001_.safetensors"]
    with pytest.raises(loadquant.LoadquantError):
        run("LoadquantRecord", name="~/profile", model=model)
    assert not list(Path(folder_paths.models_dir).rglob("~"))
