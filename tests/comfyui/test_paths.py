"""Where the nodes write."""

from pathlib import Path

import folder_paths
import nodes
import pytest
from graph import load, run, save_quantized
from small_models import checkpoint, saved, wan

import loadquant


@pytest.fixture
def output(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    return tmp_path / "output"


def test_saving_replaces_no_file(output):
    for format in ("int8", "fp8"):
        run("LoadquantSave", filename_prefix="models/", model=load(saved(wan), format=format))
    assert len({file.read_bytes() for file in output.rglob("*.safetensors")}) == 2


@pytest.mark.parametrize(
    ("prefix", "start"),
    [
        *[(prefix, "loadquant/model_") for prefix in ("loadquant/model", "", " ", "./")],
        *[(prefix, "mine_") for prefix in ("mine", "diffusion_models/mine", "checkpoints/mine")],
    ],
)
def test_the_stock_loader_lists_a_saved_model(prefix, start):
    assert save_quantized("diffusion_models", prefix, model=load(saved(wan), format="int8")).startswith(start)


@pytest.mark.slow
def test_the_stock_loader_lists_a_saved_checkpoint(small_text_encoders):
    model, clip, *_ = run("LoadquantCheckpointLoader", ckpt_name=saved(checkpoint, "checkpoints"), format="int8")
    assert save_quantized("checkpoints", "mine", model=model, clip=clip).startswith("mine_checkpoint_")


@pytest.mark.parametrize("prefix", ["../outside", "/", "~"])
def test_a_prefix_outside_the_output_folder_is_refused(output, prefix):
    with pytest.raises(loadquant.LoadquantError, match="filename_prefix"):
        run("LoadquantSave", filename_prefix=prefix, model=load(saved(wan), format="int8"))
    assert not list(output.parent.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("format", "outcome", "warnings"), [("int8", "saved", []), ("auto", "saved-unquantized", ["no-format"])]
)
def test_the_report_says_whether_the_file_is_quantized(output, format, outcome, warnings):
    (report,) = run("LoadquantSave", filename_prefix="model", model=load(saved(wan), format=format))
    assert (report.outcomes, report.warnings) == ([outcome], warnings)


def test_comfyui_repeats_a_save_only_when_its_file_is_gone(output):
    state, model = nodes.NODE_CLASS_MAPPINGS["LoadquantSave"].IS_CHANGED, load(saved(wan), format="int8")
    for _ in range(2):
        before = state("gone")
        (report,) = run("LoadquantSave", filename_prefix="gone", model=model)
        assert state("gone") == before
        (output / report.cards[0]["file"]).unlink()
        assert state("gone") != before


def test_a_tilde_is_the_home_folder(output):
    model = load(saved(wan), format="int8")
    run("LoadquantSave", filename_prefix="~/output/model", model=model)
    assert [file.name for file in output.rglob("*.safetensors")] == ["model_00001_.safetensors"]
    with pytest.raises(loadquant.LoadquantError):
        run("LoadquantRecord", name="~/profile", model=model)
    assert not list(Path(folder_paths.models_dir).rglob("~"))
