"""The option `failing_shapes`, and the shapes on which a kernel is known to fail."""

import made_up_timings as made_up
import pytest
import torch
from refusals import refused
from tensors import ANY_MATRIX

import loadquant
from loadquant import ErrorCode

STATE = {"wide.weight": torch.empty(256, 512).bfloat16(), "tall.weight": torch.empty(512, 256).bfloat16()}
TIMINGS = made_up.timings({"mxfp8": 2.5, "int8-convrot": 2.0})
MEASURED = {"measured": TIMINGS, "loadable": list(TIMINGS)}


@pytest.mark.parametrize(
    ("options", "failing", "expected"),
    [
        ({"format": "w4a8"}, "w4a8", (None, "no-kernel")),
        (MEASURED, "mxfp8", ("int8-convrot", "fallback")),
        ({"budget": "1B", "loadable": "comfyui-0.38"}, "w4a8", ("int4-convrot", "lowered-for-budget")),
    ],
)
def test_only_the_failing_shape_loses_the_format(options, failing, expected):
    shapes = {failing: [(256, 512)]}
    wide, tall = loadquant.plan(STATE, recipe=ANY_MATRIX, target="sm_86", failing_shapes=shapes, **options).layers
    assert (wide["format"], wide["code"]) == expected
    assert tall["format"] == failing


@pytest.mark.parametrize("shapes", [{"fp9": []}, {"fp8": [256, 512]}, {"fp8": [[256]]}])
def test_a_malformed_value_is_refused_by_name(shapes):
    with refused(ErrorCode.INVALID_OPTIONS, "failing_shapes"):
        loadquant.plan({}, failing_shapes=shapes)


@pytest.mark.parametrize(
    ("options", "shape", "is_converted"),
    [
        ({"format": "int8"}, (258, 256), False),
        ({"format": "w4a8"}, (256, 320), False),
        ({"format": "w4a8", "loadable": "comfyui-0.33"}, (256, 320), False),
        ({"format": "w4a8", "loadable": "comfyui-0.38"}, (256, 320), True),
    ],
)
def test_a_named_format_leaves_a_layer_on_which_comfyui_is_known_to_raise(options, shape, is_converted):
    state = {"blocks.0.fc.weight": torch.empty(shape, dtype=torch.bfloat16)}
    (layer,) = loadquant.plan(state, target="sm_86", **options).layers
    assert layer["code"] == ("forced" if is_converted else "no-kernel")
