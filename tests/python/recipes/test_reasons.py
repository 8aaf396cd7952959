"""Each rule that keeps a layer in floats keeps only that layer, and the report has its code."""

import pytest
import torch
from tensors import decisions

import loadquant

OTHER = "other.weight"


def plan(shapes, rule=None, **options):
    state = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
    recipe = {"version": 1, "layers": [{"match": "*"} | (rule or {})]}
    return decisions(loadquant.plan(state, recipe=recipe, target="none", **options))


@pytest.mark.parametrize(
    ("name", "rule", "options", "code"),
    [
        ("fc.weight", {"match": "other"}, {}, "not-in-recipe"),
        ("fc.weight", {"except": "fc"}, {}, "skipped-by-recipe"),
        ("fc.table", {}, {}, "not-a-layer"),
        ("fc.weight", {"min_elements": 64 * 128 + 1}, {}, "too-small"),
        ("fc.weight", {"min_short_side": 65}, {}, "too-small"),
        ("fc.weight", {"min_long_side": 129}, {}, "too-small"),
        ("fc.weight", {}, {"exclude": ["fc"]}, "excluded"),
        ("fc.weight", {}, {"include": ["other"]}, "not-included"),
        ("fc.weight", {}, {"held": {"fc.weight": "it is tied"}}, "held"),
    ],
)
def test_a_kept_layer_has_the_code_of_its_cause(name, rule, options, code):
    layers = plan({name: (64, 128), OTHER: (256, 256)}, rule, format="int8", **options)
    assert (layers[name]["format"], layers[name]["code"]) == (None, code)
    assert (layers[OTHER]["format"], layers[OTHER]["code"]) == ("int8", "selected")


def test_a_layer_of_exactly_the_least_size_is_converted():
    rule = {"min_elements": 64 * 128, "min_short_side": 64, "min_long_side": 128}
    assert plan({"fc.weight": (64, 128)}, rule, format="int8")["fc.weight"]["format"] == "int8"


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_layers_that_an_engine_fuses_stay_in_floats_if_one_has_an_unsupported_shape(dialect):
    shapes = {f"model.layers.{block}.self_attn.{name}_proj.weight": (256, 256) for block in range(2) for name in "qkvo"}
    shapes["model.layers.0.self_attn.k_proj.weight"] = (256, 200)
    codes = {name: layer["code"] for name, layer in plan(shapes, format="nvfp4", dialect=dialect).items()}
    fused = "fused-with-kept-layer"
    assert [codes[name] for name in shapes] == [fused, "unsupported-shape", fused, *["selected"] * 5]
