"""A prompt's first token can be thousands of times larger than the rest. It must not spoil the rounding for those."""

from functools import cache
from pathlib import Path

import kitchen
import pytest
import torch
from made_up_profiles import inputs_for, output_error, write_profile
from tensors import ANY_MATRIX, decisions, message_for, quantized, random_weight
from two_paths import read

import loadquant

WIDTH, KEY = 256, "layer.weight"
WEIGHT = random_weight(64, WIDTH)


@cache
def prompts(length=8, outliers=1):
    """The first tokens are alike: huge in two columns, and large in the others."""
    inputs = inputs_for(WIDTH, tokens=1024).clone().reshape(-1, length, WIDTH)
    first = random_weight(WIDTH, dtype=torch.float32, scale=100, seed=7)
    first[[3, 200]] = 1e5
    inputs[:, :outliers] += first
    return inputs


def recorded(batches, **options):
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(WIDTH, 1)})
    model.layer.weight.data = WEIGHT[:1].float()
    with loadquant.record(model, **options) as profile:
        for batch in batches:
            model.layer(batch)
    return profile


def converted(profile):
    """The report, and the error on ordinary tokens over that with no profile."""
    errors = []
    for used in (None, profile):
        state = {KEY: WEIGHT}
        report = loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format="mxfp8", profile=used)
        errors.append(output_error(kitchen.decode(state, "layer"), WEIGHT))
    return report, errors[1] / errors[0]


def estimated_ratio(report):
    estimate = decisions(report)[KEY]["output_error"]
    return estimate["guided"] / estimate["plain"]


BATCHES = {
    "one batch": lambda: [prompts()],
    "prompt by prompt": prompts,
    "token by token": lambda: prompts().flatten(0, 1)[:513],
    "padded on the left": lambda: [prompts(outliers=5)],
    "padded with zeros": lambda: [torch.nn.functional.pad(prompts(), (0, 0, 0, 24))],
}


@pytest.mark.parametrize("batches", BATCHES)
def test_a_profile_of_short_prompts_helps_ordinary_tokens(batches):
    profile = recorded(BATCHES[batches]())
    report, ratio = converted(profile)
    assert ratio < 0.45 and estimated_ratio(report) == pytest.approx(ratio, rel=0.2)
    assert "oversized-tokens" not in report.warning_codes
    assert read(Path(profile))[0][f"amax/{KEY}"] >= 1e5


def test_a_layer_that_was_recorded_with_no_limit_is_rounded_plainly(tmp_path):
    stored = write_profile(tmp_path / "profile", {KEY: prompts().flatten(0, 1)})
    for profile in (stored, recorded([prompts()], add_to=stored)):
        report, ratio = converted(profile)
        assert ratio == pytest.approx(1, abs=0.01) and estimated_ratio(report) == pytest.approx(1, abs=0.01)
        assert KEY in message_for(report, "oversized-tokens")


def test_columns_that_are_large_in_every_token_still_calibrate(tmp_path):
    inputs = inputs_for(WIDTH).clone()
    inputs[:, 3] = 400
    report, _ = converted(write_profile(tmp_path / "profile", {KEY: inputs}))
    assert "oversized-tokens" not in report.warning_codes


def test_the_errors_cancel_for_an_outlier_token_that_fills_only_two_columns(tmp_path):
    """Later tokens attend to it. Its direction must be kept, although the other tokens have 48 stronger ones."""
    shared = random_weight(1024, 48, dtype=torch.float32, scale=1, seed=8)
    inputs = shared @ random_weight(48, WIDTH, dtype=torch.float32, scale=1, seed=9)
    inputs[::256, [3, 200]] = torch.tensor([1e5, 2e4])
    recorded([inputs]).save(stored := tmp_path / "profile")

    def error_on_the_first_token(profile):
        decoded = kitchen.decode(quantized(WEIGHT, "int8", profile=profile), "layer")
        return ((decoded.float() - WEIGHT.float()) @ inputs[0]).norm()

    for profile in (stored, recorded([inputs], add_to=stored)):
        assert error_on_the_first_token(profile) < 0.3 * error_on_the_first_token(None)
