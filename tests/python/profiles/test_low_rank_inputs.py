"""Inputs that span few directions, as a diffusion model's timestep does. Calibration can cancel most of their error."""

import pytest
import torch
from made_up_profiles import LIMITED, write_profile
from tensors import quantized, random_weight, relative_error

import loadquant


def normal(*shape, seed):
    return random_weight(*shape, dtype=torch.float32, scale=1, seed=seed)


def one_direction():
    return normal(2048, 1, seed=1) @ normal(1, 64, seed=2)


def correlated_outlier_columns():
    inputs = normal(2048, 256, seed=1)
    inputs[:, ::32] = 100 * normal(2048, 1, seed=2)
    return inputs


@pytest.mark.parametrize("format", ["mxfp8", "int8"])
@pytest.mark.parametrize(("make_inputs", "ratio"), [(one_direction, 0.2), (correlated_outlier_columns, 0.6)])
def test_most_of_the_error_is_cancelled(tmp_path, format, make_inputs, ratio):
    inputs, errors = make_inputs(), []
    weight = random_weight(64, inputs.shape[1])
    profile = write_profile(tmp_path / "profile", {"layer.weight": inputs}, metadata=LIMITED)
    for options in [{"profile": profile}, {}]:
        state = quantized(weight, format, **options)
        loadquant.dequantize_state_dict(state, "f32")
        errors.append(relative_error(inputs @ state["layer.weight"].T, inputs @ weight.float().T))
    assert errors[0] < ratio * errors[1]
