"""The option `measured`. All the timings here are made up."""

import made_up_timings as made_up
import pytest
import torch
from made_up_profiles import profile_for
from refusals import refused

import loadquant
from loadquant import ErrorCode

H3_FORMATS = ["mxfp8", "int8-convrot", "nvfp4", "int4-convrot"]
OWN_CHOICE = {"version": 1, "name": "minimax-h3", "formats": H3_FORMATS, "layers": [{"match": "*"}]}


def formats(timings, width=512, **options):
    state = {"fc.weight": torch.empty(512, width, dtype=torch.bfloat16)}
    options = {"recipe": "all-linear", "loadable": list(timings), "target": "none", **options}
    return loadquant.plan(state, measured=made_up.working(timings), **options).layers[0]["format"]


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [
        ({"mxfp8": 2.0, "int8-convrot": 1.81}, "int8-convrot"),
        ({"mxfp8": 2.0, "int8-convrot": 1.79}, "mxfp8"),
        ({"fp8": 2.0, "mxfp8": 1.9}, "mxfp8"),
        ({"fp8": 1.1, "int8-convrot": 1.0}, None),
        ({"fp8": 2.0, "mxfp8": 1.1}, "mxfp8"),
        ({"int8": 2.2, "int8-convrot": 2.0}, "int8-convrot"),
        ({"int8": 2.2, "int8-convrot": 1.06, "fp8": 1.3}, "int8-convrot"),
        ({"int8": 2.5}, None),
        ({"int8-convrot": 1.04}, None),
        ({"nvfp4": 4.0, "int4-convrot": 4.0}, None),
    ],
)
def test_auto_takes_the_most_accurate_within_a_tenth_of_the_fastest(speeds, expected):
    for target in ("none", "sm_86", "sm_120"):
        assert formats(made_up.timings(speeds), target=target) == expected


@pytest.mark.parametrize(
    ("timings", "expected"),
    [
        (made_up.timings({"mxfp8": 1.2, "int8-convrot": 2.0}), "mxfp8"),
        (made_up.timings({"mxfp8": 0.99, "int8-convrot": 2.0}), "int8-convrot"),
        (made_up.timings({"int8-convrot": 2.0}, failures=["mxfp8"]), "int8-convrot"),
        (made_up.timings({"int8": 2.0}, failures=["int8-convrot"]), "int8"),
    ],
)
def test_a_recipes_first_choice_holds_where_it_works_and_is_faster(timings, expected):
    assert formats(timings, recipe=OWN_CHOICE) == expected


def test_auto_takes_fp8_only_where_the_activations_get_a_scale():
    assert formats(made_up.ADA_WITH_CUDA_12) is None
    assert formats(made_up.ADA_WITH_CUDA_12, budget="300kB") == "int8-convrot"
    # comfy-kitchen's own caller scales them as they come.
    assert formats(made_up.ADA_WITH_CUDA_12, loadable="comfy-kitchen") == "fp8"


def test_auto_takes_fp8_for_just_the_layers_that_a_profile_gives_a_scale(tmp_path):
    state = {f"{name}.weight": torch.zeros(32, 64, dtype=torch.bfloat16) for name in "abcd"}
    profile = profile_for(tmp_path / "profile.safetensors", {key: state[key] for key in list(state)[:3]})
    timings = made_up.timings({"fp8": 2.0, "int8-convrot": 1.2})
    report = loadquant.plan(state, recipe="all-linear", measured=timings, loadable=list(timings), profile=profile)
    assert [layer["format"] for layer in report.layers] == ["fp8", "fp8", "fp8", "int8-convrot"]
    assert "activations-clipped" not in report.warning_codes


def test_a_users_recipe_gets_no_format_that_it_does_not_list():
    assert formats(made_up.ADA_WITH_CUDA_12, recipe={**OWN_CHOICE, "formats": ["int8-convrot"]}) is None


@pytest.mark.parametrize(
    ("timings", "expected"),
    [
        (made_up.AMPERE, "w4a8"),
        (made_up.BLACKWELL, "nvfp4"),
        (made_up.NOTHING_FASTER, "w4a8"),
        (made_up.timings({"int4-convrot": 3}, failures=["w4a8"]), "int4-convrot"),
        (made_up.timings({}, failures=["w4a8", "nvfp4", "int4-convrot"]), "w5a8"),
    ],
)
def test_a_budget_goes_down_through_the_formats_that_work(timings, expected):
    assert formats(timings, budget="1B") == expected


def test_an_unsupported_shape_takes_only_a_format_that_is_faster():
    assert formats(made_up.BLACKWELL, width=264) == "int8"
    assert formats(made_up.timings({"mxfp8": 2}), width=264) is None


@pytest.mark.parametrize(
    "measured",
    [{"fp9": {"speed": 1, "error": 0}}, {"fp8": {"speed": 1}}, {"fp8": {"speed": 1, "error": -1}}, {"fp8": 2}, ["fp8"]],
)
def test_a_malformed_value_is_refused_by_name(measured):
    with refused(ErrorCode.INVALID_OPTIONS, "measured"):
        loadquant.plan({}, measured=measured)
