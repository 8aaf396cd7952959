"""A bad recipe or option is an error that helps, and nothing is converted."""

import json

import manifests
import pytest
from refusals import assert_suggests, refused
from tensors import assert_untouched, chosen, random_weight

import loadquant
from loadquant import ErrorCode


@pytest.fixture(scope="module")
def h3_recipe():
    return loadquant.recipes("minimax-h3")


def assert_refused(code, *named, **options):
    """Returns the message."""
    before = {"layer.weight": random_weight(32, 32)}
    state = dict(before)
    with refused(code, *named) as caught:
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
        message = assert_refused(
            ErrorCode.INVALID_RECIPE, typo, "mine.json", recipe=saved(json.dumps(recipe), tmp_path)
        )
        assert_suggests(message, key, "cast_rest")


def test_newer_version_is_refused(h3_recipe, tmp_path):
    assert_refused(ErrorCode.INVALID_RECIPE, 99, recipe=saved(json.dumps(h3_recipe | {"version": 99}), tmp_path))


@pytest.mark.parametrize("text", ["", "{", "[]", "{}"])
def test_malformed_recipe_names_its_file(text, tmp_path):
    assert_refused(ErrorCode.INVALID_RECIPE, "mine.json", recipe=saved(text, tmp_path))


def test_missing_recipe_names_its_file(tmp_path):
    assert_refused(ErrorCode.INVALID_RECIPE, "absent.json", recipe=str(tmp_path / "absent.json"))


@pytest.mark.parametrize(
    ("options", "code", "typo", "near", "far"),
    [
        ({"recipe": "minimx-h3"}, ErrorCode.INVALID_RECIPE, "minimx-h3", "minimax-h3", "flux1"),
        ({"format": "mxpf8"}, ErrorCode.INVALID_OPTIONS, "mxpf8", "mxfp8", "nvfp4"),
        ({"keep_frist": 1}, ErrorCode.INVALID_OPTIONS, "keep_frist", "keep_first", "keep_last"),
    ],
)
def test_misspelt_option_suggests_the_near_one(options, code, typo, near, far):
    assert_suggests(assert_refused(code, typo, **options), near, far)


def test_unknown_target_is_named():
    assert_refused(ErrorCode.INVALID_OPTIONS, "toaster", target="toaster")


def test_a_recipe_cannot_drop_what_a_layer_needs():
    state = {"a.weight": random_weight(32, 32), "a.pre_quant_scale": random_weight(32)}
    recipe = {"version": 1, "format": "fp8", "layers": [{"match": "*"}], "drop": "*.pre_quant_scale"}
    with refused(ErrorCode.INVALID_RECIPE, tensor="a.pre_quant_scale"):
        loadquant.quantize_state_dict(state, recipe=recipe, target="none")
    assert list(state) == ["a.weight", "a.pre_quant_scale"]


def test_a_bad_pattern_names_its_recipe(tmp_path):
    recipe = saved('{"version": 1, "layers": [{"match": "a{"}]}', tmp_path)
    assert_refused(ErrorCode.INVALID_OPTIONS, "mine", "a{", recipe=recipe)
