"""What each release offered still holds. Nothing in a release's folder is ever edited to pass."""

import json
from pathlib import Path

import pytest
import surface
from safetensors.torch import load_file
from tensors import assert_same_state, relative_error
from two_paths import read

import loadquant

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
FILES = [path for release in RELEASES for path in sorted(release.glob("files/*_*"))]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def released(release, part):
    return json.loads((release / "surface.json").read_text())[part]


@each_release
def test_python_calls_still_bind(release):
    then, now = released(release, "python"), surface.python_surface()
    for name, old in then["functions"].items():
        new = now["functions"][name]
        positional = [parameter for parameter in old if "POSITIONAL" in parameter]
        assert new[: len(positional)] == positional and set(old) <= set(new), name
        assert all(" = " in parameter for parameter in set(new) - set(old)), f"{name} has a new required parameter"
    for name, members in then["classes"].items():
        assert set(members) <= set(now["classes"][name]), name
    assert then["codes"].items() <= now["codes"].items()


@each_release
def test_commands_keep_their_arguments_and_flags(release):
    now = surface.command_surface()
    for name, old in released(release, "commands").items():
        assert now[name]["arguments"] == old["arguments"] and set(old["flags"]) <= set(now[name]["flags"]), name


@each_release
def test_answers_keep_their_keys_and_recipes_their_names(release):
    now = surface.answer_keys(release / "files/source")
    for name, keys in released(release, "keys").items():
        assert set(keys) <= set(now[name]), name
    assert set(released(release, "recipes")) <= {recipe["name"] for recipe in loadquant.recipes()}


def test_the_first_release_has_a_file_in_every_dialect():
    assert {path.name.split("_")[0] for path in FILES if "0.1.0" in path.parts} == set(surface.LAYOUTS)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_same_options_give_the_same_bytes(path, tmp_path):
    state, metadata = read(surface.convert(path.parent / "source", tmp_path / "out", *path.stem.split("_")))
    stored_state, stored_metadata = read(path / "model.safetensors" if path.is_dir() else path)
    assert_same_state(state, stored_state)
    assert stored_metadata.items() <= metadata.items()


@pytest.mark.parametrize("path", [path for path in FILES if "ggml" not in path.name], ids=lambda path: path.stem)
def test_a_stored_file_opens_whole(path, tmp_path):
    source = load_file(path.parent / "source/model.safetensors")
    assert loadquant.inspect(path, against=path.parent / "source").faults == []
    loadquant.convert(path, tmp_path / "out.safetensors", format="bf16")
    # In memory there is no config, so the header's own record has to do.
    state, metadata = read(path / "model.safetensors" if path.is_dir() else path)
    loadquant.dequantize_state_dict(state, metadata=metadata)
    assert_same_state(state, load_file(tmp_path / "out.safetensors"))
    assert sorted(state) == sorted(source) and metadata["kept"] == "yes"
    assert relative_error(state["fc.weight"], source["fc.weight"]) < (0.13 if "4" in path.stem else 0.06)


@pytest.mark.parametrize("path", [path for path in FILES if "ggml" in path.name], ids=lambda path: path.stem)
def test_stored_ggml_blocks_pass_through_a_second_call(path):
    state = load_file(path)
    loadquant.quantize_state_dict(state, recipe="all-linear", dialect="ggml", format=path.stem.split("_")[1])
    assert_same_state(state, load_file(path))
