"""Of two conversions to one output, one writes it whole and the other fails."""

import fcntl

import pytest
from checkpoints import LAYERS, save
from refusals import refused

import loadquant
from loadquant import ErrorCode

FOLDER = {"dialect": "compressed-tensors", "format": "fp8-channel"}


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    save(folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


def once(action):
    """A progress callback that acts in the middle of a conversion."""
    waiting = [action]
    return lambda *_: waiting and waiting.pop()()


@pytest.mark.parametrize(("exists", "overwrite"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("out.safetensors", {"format": "fp8"}, "int8"), ("out.gguf", {"format": "q8_0"}, "q4_0"), ("out", FOLDER, "int8")],
)
def test_the_second_is_refused(model, tmp_path, name, first, second, exists, overwrite):
    out, first = tmp_path / name, first | {"recipe": "all-linear", "overwrite": overwrite}
    (link := tmp_path / f"link-{name}").symlink_to(name)
    if exists:
        loadquant.convert(model, out, **first | {"format": second})

    def compete():
        for spelling in out, link:
            with refused(ErrorCode.IO, spelling):
                loadquant.convert(model, spelling, **first | {"format": second})
        loadquant.convert(model, tmp_path / f"other-{name}", **first)

    loadquant.convert(model, out, progress=once(compete), **first)
    assert loadquant.inspect(out)["formats"] == {first["format"]: len(LAYERS)}
    assert (tmp_path / f"other-{name}").exists() and list(tmp_path.rglob(".*")) == []


def test_an_empty_folder_is_locked_too(model, tmp_path):
    (out := tmp_path / "out").mkdir()

    def compete():
        with refused(ErrorCode.IO, out):
            loadquant.convert(model, out, **FOLDER | {"format": "int8"})

    loadquant.convert(model, out, progress=once(compete), **FOLDER)
    assert loadquant.inspect(out)["formats"] == {"fp8-channel": len(LAYERS)}


def test_a_folder_that_appears_meanwhile_is_not_filled_by_two(model, tmp_path):
    out, locks = tmp_path / "out", []

    def lock_as_another_conversion():
        out.mkdir()
        locks.append((out / ".loadquant-lock").open("w"))
        fcntl.flock(locks[0], fcntl.LOCK_EX)

    with refused(ErrorCode.IO, out):
        loadquant.convert(model, out, overwrite=True, progress=once(lock_as_another_conversion), **FOLDER)
    locks[0].close()
    assert list(out.glob("[!.]*")) == []
