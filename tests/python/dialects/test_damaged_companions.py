"""Whatever befalls the tensors beside a quantized weight, the result is right, or whole, or an error."""

import random

import kitchen
import pytest
import torch
from other_tools import DECODED, WEIGHT, scaled
from sweeps import sampled
from tensors import ANY_MATRIX, random_weight, relative_error

import loadquant

OTHER = {"other.weight": random_weight(32, 64)}
# Other tools' names, and names that no tool has. None gives the tensor another meaning that is valid.
NAMES = ["weight_scale", "weight_scale_inv", "scale_weight", "scale", "scales", "weight._scale", "weight.absmax"]
NAMES += ["weight_scale_2", "weight_global_scale", "input_scale", "factor", "s", "quantizer.step", "bias_2"]


def legacy():
    codes, scale = scaled(WEIGHT, (0, 1))
    state = {"layer.weight": codes, "layer.scale_weight": scale.reshape(()), "scaled_fp8": torch.empty(0)}
    return state, codes.float() * scale


def marked(format):
    state = kitchen.encode("layer", WEIGHT, format)
    return state, kitchen.decode(state, "layer")


def engine(dialect, format):
    state = {"layer.weight": WEIGHT}
    config = loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, dialect=dialect, format=format).config
    return state, WEIGHT, config


SOURCES = (
    DECODED | {"legacy": legacy} | {format: lambda format=format: marked(format) for format in kitchen.ALL_FORMATS}
)
SOURCES |= {
    f"{dialect} {format}": lambda dialect=dialect, format=format: engine(dialect, format)
    for dialect in ("compressed-tensors", "modelopt")
    for format in ("fp8-channel", "fp8-block", "mxfp8", "nvfp4", "int8")
}


def reshaped(tensor, rng):
    """Each of these changes which side a scale is on, or how many there are. None moves one to another's place."""
    flat = tensor.reshape(-1)
    half = flat[: max(len(flat) // 2, 2)]  # One scale for all would be a sound layer with other values.
    shapes = [flat, flat[None], flat[:, None], flat[None, :, None], half, flat.repeat(2), flat[:0], tensor[None]]
    return rng.choice(shapes).clone()


def damage(state, rng):
    weight = max(state, key=lambda name: state[name].nbytes)
    companions = [name for name in state if name != weight]
    state, story = dict(state), []
    for name in rng.sample(companions, rng.randint(1, len(companions))):
        tensor, action = state.pop(name), rng.choice(["rename", "move", "reshape", "remove"])
        if action == "reshape":
            state[name] = reshaped(tensor, rng)
            action += f" to {list(state[name].shape)}"
        elif action != "remove":
            new = rng.choice([f"layer.{end}" for end in NAMES if f"layer.{end}" not in (*companions, *state)])
            new = new if action == "rename" else new.replace("layer.", rng.choice(["layer_", "elsewhere.", ""]), 1)
            state[new] = tensor
            action += f" to {new}"
        story.append(f"{name}: {action}")
    return state, weight, story


def is_kept(name, before, after):
    """Small FP8 scales under a name outside their layer look like any cast parameter, and are widened with no loss."""
    may_be_widened = not name.startswith("layer.") and before.dtype == torch.float8_e4m3fn and after is not None
    return after is before or (may_be_widened and torch.equal(after, before.bfloat16()))


def outcome(damaged, weight, values, **options):
    state = damaged | OTHER
    try:
        report = loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, requantize=True, **options)
    except loadquant.LoadquantError as error:
        assert error.code != loadquant.ErrorCode.INTERNAL, str(error)
        is_untouched = state.keys() == (damaged | OTHER).keys() and all(state[key] is damaged[key] for key in damaged)
        return "error" if is_untouched else "changed before an error"
    if state.get(weight) is damaged[weight]:
        if not all(is_kept(name, tensor, state.get(name)) for name, tensor in damaged.items()):
            return "stripped"
        # Quantizing the other layer gives "unknown-model", whatever becomes of this one.
        return "whole" if set(report.warning_codes) - {"unknown-model"} else "left in silence"
    result = state.get("layer.weight", state.get(weight))
    result = result if result.dtype == torch.bfloat16 else kitchen.decode(state, "layer")
    return "right" if result.shape == values.shape and relative_error(result, values) < 0.12 else "wrong"


@pytest.mark.parametrize("rounds", sampled([8, 150], [8]))
@pytest.mark.parametrize("kind", SOURCES)
def test_the_result_is_right_or_whole_or_an_error(kind, rounds):
    source, values, *config = SOURCES[kind]()
    options = {"source_config": config[0]} if config else {}
    assert (
        outcome(source, max(source, key=lambda name: source[name].nbytes), values, format="bf16", **options) == "right"
    )
    rng = random.Random(kind)
    for _ in range(rounds):
        damaged, weight, story = damage(source, rng)
        format = rng.choice(["bf16", "fp8-e5m2" if kind == "int8" else "int8"])
        result = outcome(damaged, weight, values, format=format, **options)
        assert result in ("right", "whole", "error"), f"{result}, to {format}, after {story}"
