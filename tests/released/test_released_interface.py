"""Programs that follow a release's docs still work. Nothing in a release's folder is ever edited to pass."""

import json

import pytest
import surface

import loadquant

pytestmark = pytest.mark.parametrize("release", surface.RELEASES, ids=lambda path: path.name)


def released(release, part):
    return json.loads((release / "surface.json").read_text())[part]


def test_python_calls_still_bind(release):
    then, now = released(release, "python"), surface.python_surface()
    for name, old in then["functions"].items():
        surface.assert_calls_still_bind(old, now["functions"][name])
    for name, members in then["classes"].items():
        assert set(members) <= set(now["classes"][name]), name
    assert then["codes"].items() <= now["codes"].items()


def test_commands_keep_their_arguments_and_flags(release):
    now = surface.command_surface()
    for name, old in released(release, "commands").items():
        assert now[name]["arguments"] == old["arguments"] and set(old["flags"]) <= set(now[name]["flags"]), name


def test_answers_keep_their_keys_and_recipes_their_names(release):
    now = surface.answer_keys(release / "files/source")
    for name, keys in released(release, "keys").items():
        assert set(keys) <= set(now[name]), name
    assert set(released(release, "recipes")) <= {recipe["name"] for recipe in loadquant.recipes()}
