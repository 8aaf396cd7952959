"""How a budget uses a profile to choose the layers that it lowers."""

import json

import pytest
import torch
from made_up_profiles import entry_of, inputs_for, profile_for, usual_entry, write_entries
from refusals import refused
from tensors import chosen, random_weight

import loadquant
from loadquant import ErrorCode

KEYS = [f"blocks.{block}.mlp.fc1.weight" for block in range(4)]
STATE = {key: random_weight(256, 256, seed=seed) for seed, key in enumerate(KEYS)}
FIELD = "loadquant.profile.sensitivity"


def unquantized(profile, state=STATE):
    """The budget leaves room for one layer in BF16."""
    report = loadquant.plan(state, recipe="all-linear", format="int8", target="none", budget="65%", profile=profile)
    return sorted(set(state) - set(chosen(report)))


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_the_most_sensitive_layer_is_lowered_last(tmp_path, key, prefix):
    measured = {prefix + other: 5e-9 if other == key else 1e-9 for other in KEYS}
    state = {prefix + key: weight for key, weight in STATE.items()}
    assert unquantized(profile_for(tmp_path / "p", state, metadata={FIELD: json.dumps(measured)})) == [key]


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_a_layer_that_was_not_measured_counts_as_a_typical_one(tmp_path, scale):
    measured = dict(zip(KEYS[1:], [scale * 100, scale, scale / 100]))
    assert unquantized(profile_for(tmp_path / "p", STATE, metadata={FIELD: json.dumps(measured)})) == [KEYS[1]]


@pytest.mark.parametrize("key", KEYS)
def test_without_a_measurement_the_layer_that_calibration_helps_least_is_lowered_last(tmp_path, key):
    entries = dict.fromkeys(KEYS, usual_entry(256)) | {key: entry_of(torch.randn_like(inputs_for(256)))}
    assert unquantized(write_entries(tmp_path / "p", entries)) == [key]


@pytest.mark.parametrize("text", ["[1]", '{"a": -1}', '{"a": 1e300}', '{"a": NaN}'])
def test_a_damaged_sensitivity_is_refused(tmp_path, text):
    with refused(ErrorCode.INVALID_FILE, FIELD):
        unquantized(profile_for(tmp_path / "p", STATE, metadata={FIELD: text}))
