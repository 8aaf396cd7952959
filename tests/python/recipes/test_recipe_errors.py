"""A bad recipe or option is an error that helps, and nothing is converted."""

import json

import manifests
import pytest
from tensors import assert_untouched, chosen, random_weight

import loadquant


@pytest.fixture(scope="module")
def h3_recipe():
    return loadquant.recipes("minimax-h3")


def error_message(**options):
    before = {"layer.weight": random_weight(32, 32)}
    state = dict(before)
    with pytest.raises(loadquant.LoadquantError) as caught:
        loadquant.quantize_state_dict(state, **options)
    assert_untouched(state, before)
    return str(caught.value)


def saved(text, folder):
    path = folder / "mine.json"
    path.write_text(text)
    return str(path)


def test_printed_recipe_works_as_a_file(h3_recipe, tmp_path):
    state = manifests.load("minimax_h3").state_dict()
    mine = loadquant.plan(state, recipe=saved(json.dumps(h3_recipe), tmp_path), target="sm_120")
    assert mine.converted == 180
    assert chosen(mine) == chosen(loadquant.plan(state, recipe="minimax-h3", target="sm_120"))


def test_unknown_key_suggests_the_near_one(h3_recipe, tmp_path):
    for key in h3_recipe:
        typo = key[0] + key
        recipe = {typo if name == key else name: value for name, value in h3_recipe.items()}
        message = error_message(recipe=saved(json.dumps(recipe), tmp_path))
        assert typo in message and "mine.json" in message
        assert f"Did you mean '{key}'" in message


def test_newer_version_is_refused(h3_recipe, tmp_path):
    message = error_message(recipe=saved(json.dumps(h3_recipe | {"version": 99}), tmp_path))
    assert "version" in message and "99" in message


@pytest.mark.parametrize("text", ["", "{", "[]", "{}"])
def test_malformed_recipe_names_its_file(text, tmp_path):
    assert "mine.json" in error_message(recipe=saved(text, tmp_path))


def test_missing_recipe_names_its_file(tmp_path):
    assert "absent.json" in error_message(recipe=str(tmp_path / "absent.json"))


@pytest.mark.parametrize(
    ("options", "wrong", "near"),
    [
        ({"recipe": "minimx-h3"}, "minimx-h3", "minimax-h3"),
        ({"format": "mxpf8"}, "mxpf8", "mxfp8"),
        ({"keep_frist": 1}, "keep_frist", "keep_first"),
    ],
)
def test_misspelt_option_suggests_the_near_one(options, wrong, near):
    message = error_message(**options)
    assert wrong in message
    assert f"Did you mean '{near}'" in message


def test_unknown_target_is_named():
    assert "toaster" in error_message(target="toaster")


def test_a_recipe_cannot_drop_what_a_layer_needs():
    state = {"a.weight": random_weight(32, 32), "a.pre_quant_scale": random_weight(32)}
    recipe = {"version": 1, "format": "fp8", "layers": [{"match": "*"}], "drop": "*.pre_quant_scale"}
    with pytest.raises(loadquant.LoadquantError, match=r"a\.pre_quant_scale.*drops"):
        loadquant.quantize_state_dict(state, recipe=recipe, target="none")
    assert list(state) == ["a.weight", "a.pre_quant_scale"]


def test_a_bad_pattern_names_its_recipe(tmp_path):
    message = error_message(recipe=saved('{"version": 1, "layers": [{"match": "a{"}]}', tmp_path))
    assert "recipe mine" in message and "'a{'" in message
