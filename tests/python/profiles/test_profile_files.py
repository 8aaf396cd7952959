"""A profile is matched under any prefix, and refused before any work if it is damaged or of another model."""

import json
import os

import pytest
import torch
from made_up_profiles import inputs_for, profile_for
from refusals import refused
from tensors import ANY_MATRIX, assert_same_state, assert_untouched, decisions, message_for, random_weight
from two_paths import read, save

import loadquant
from loadquant import ErrorCode

FIRST, NORM = "blocks.0.attn.q.weight", "blocks.0.norm.weight"
OPTIONS = {"recipe": ANY_MATRIX, "format": "nvfp4"}


def model(prefix="", blocks=3, width=64, seed=0):
    state = {NORM: 1 + random_weight(64, scale=0.2, seed=seed)}
    for block in range(blocks):
        state[f"blocks.{block}.attn.q.weight"] = random_weight(32, 64, seed=seed + block)
        state[f"blocks.{block}.mlp.down.weight"] = random_weight(32, width, seed=seed + block + 50)
    return {prefix + key: tensor for key, tensor in state.items()}


def converted(state, profile):
    state = dict(state)
    return state, loadquant.quantize_state_dict(state, profile=profile, **OPTIONS)


def assert_refused(state, profile, code, *data):
    before = dict(state)
    with refused(code, profile.name, *data):
        loadquant.quantize_state_dict(state, profile=profile, **OPTIONS)
    assert_untouched(state, before)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my profile é.safetensors"


@pytest.mark.parametrize("recorded", ["", "_orig_mod.", "model.diffusion_model.", "stages.1."])
@pytest.mark.parametrize("stored", ["", "model.", "pipe.transformer.inner."])
def test_any_prefix_gives_the_same_bytes(recorded, stored, path):
    expected, _ = converted(model(), profile_for(path, model()))
    state, report = converted(model(stored), profile_for(path, model(recorded)))
    assert report.profile == {"guided": 6, "lacking": 0, "smoothed": 0, "tokens": 2048}
    assert_same_state({key.removeprefix(stored): tensor for key, tensor in state.items()}, expected)


def test_a_layer_that_it_lacks_is_rounded_plainly_and_counted(path):
    profile_for(path, {key: weight for key, weight in model().items() if key != FIRST})
    (state, report), (plain, _) = converted(model(), path), converted(model(), None)
    assert [key for key in model() if key != NORM and torch.equal(state[key], plain[key])] == [FIRST]
    assert (report.profile["guided"], report.profile["lacking"]) == (5, 1)
    assert FIRST in message_for(report, "not-in-profile")


def test_one_block_is_not_taken_for_another(path):
    block = {key: weight for key, weight in model().items() if key.startswith("blocks.1.")}
    _, report = converted(model(), profile_for(path, block))
    assert {key for key, row in decisions(report).items() if "output_error" in row} == set(block)
    assert converted(block, profile_for(path, model()))[1].profile["guided"] == 2


def test_a_profile_of_two_models_serves_each(path):
    profile_for(path, model("small.") | model("large.", width=128))
    for width in (64, 128):
        assert converted(model(width=width), path)[1].profile["guided"] == 6


def test_each_tower_may_have_its_own_prefix(path):
    """As transformers saves LLaVA and Gemma 3."""
    profile_for(path, model("model.language_model.") | model("model.vision_tower.", width=128))
    assert (
        converted(model("language_model.model.") | model("vision_tower.", width=128), path)[1].profile["guided"] == 12
    )


def fingerprint(state, prefix=""):
    return {f"landmark/{prefix}{NORM}": state[prefix + NORM][:32].float()}


@pytest.mark.parametrize("has_fingerprint", [False, True])
def test_a_tower_that_is_left_over_calibrates_no_other(has_fingerprint, path):
    recorded = model("main.", blocks=4) | model("refiner.", blocks=1, seed=3)
    profile_for(path, recorded, changes=fingerprint(recorded, "refiner.") if has_fingerprint else {})
    _, report = converted(model("main.", blocks=4) | model("control.", blocks=1, seed=7), path)
    assert (report.profile["guided"], report.profile["lacking"]) == (8, 2)


@pytest.mark.parametrize(("recorded", "has_fingerprint"), [("encoder.", False), ("model.encoder.", False), ("", True)])
def test_equal_towers_are_told_apart_by_name_or_by_value(recorded, has_fingerprint, path):
    profile_for(path, model(recorded), changes=fingerprint(model(recorded), recorded) if has_fingerprint else {})
    _, report = converted(model("decoder.", seed=7) | model("encoder."), path)
    assert {key.partition(".")[0] for key, row in decisions(report).items() if "output_error" in row} == {"encoder"}


def test_wrappers_inside_a_key_are_ignored(path):
    wrapped = {key.replace(".attn.q.", "._orig_mod.attn.q.base_layer."): weight for key, weight in model().items()}
    assert converted(model(), profile_for(path, wrapped))[1].profile["guided"] == 6
    assert converted(wrapped, profile_for(path, model()))[1].profile["guided"] == 6


def test_a_profile_in_the_models_folder_is_neither_converted_nor_replaced(path):
    save(model(), path.with_name("diffusion_pytorch_model.safetensors"))
    output = path.parent / "out" / "model.safetensors"
    loadquant.convert(path.parent, output, profile=profile_for(path, model()), **OPTIONS)
    assert_same_state(read(output)[0], converted(model(), path)[0])
    before = path.read_bytes()
    with refused(ErrorCode.INVALID_ARGUMENT, path.name):
        loadquant.convert(path.parent, path, overwrite=True, profile=path, **OPTIONS)
    assert path.read_bytes() == before


def test_shared_entries(path):
    keys = [key for key in model() if key != NORM]
    expected, _ = converted(model(), profile_for(path, model()))
    profile_for(
        path, {FIRST: model()[FIRST]}, metadata={"loadquant.profile.shared": json.dumps(dict.fromkeys(keys, FIRST))}
    )
    assert_same_state(converted(model(), path)[0], expected)


UNRELATED = {f"other.{number}.weight": random_weight(32, 64) for number in range(5)}
# Each with the data that its error must name.
OTHER_MODELS = {
    "no layer in common": ({"encoder.fc.weight": random_weight(32, 64)}, ["encoder.fc.weight"]),
    "another width": (model(width=128), ["mlp.down.weight", "64", "128"]),
    "one layer in common": ({FIRST: model()[FIRST]} | UNRELATED, ["other.0.weight"]),
    "two equal towers": (model("tower_a.") | model("tower_b."), ["tower_a.", "tower_b."]),
}


@pytest.mark.parametrize("case", OTHER_MODELS)
def test_a_profile_of_another_model_is_refused(case, path):
    other, data = OTHER_MODELS[case]
    assert_refused(model(), profile_for(path, other), ErrorCode.INVALID_OPTIONS, *data)


def test_fingerprints_tell_another_training_from_a_fine_tune(path):
    profile_for(path, model(), changes=fingerprint(model()))
    assert_refused(model(seed=7), path, ErrorCode.INVALID_OPTIONS, NORM)
    tuned = {key: tensor + random_weight(*tensor.shape, scale=0.03, seed=9) for key, tensor in model().items()}
    assert converted(tuned, path)[1].note_codes == ["smoothing-available"]
    assert "profile-unconfirmed" in converted(tuned, profile_for(path, model()))[1].note_codes


def spoiled(value, *shape):
    tensor = torch.zeros(shape)
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("kind", "tensor"),
    [
        ("energy", spoiled(torch.nan, 64)),
        ("energy", spoiled(-1, 64)),
        ("energy", torch.ones(64, 1)),
        ("energy", torch.ones(64, dtype=torch.int32)),
        ("energy", None),
        ("directions", spoiled(torch.inf, 64, 8).half()),
        ("directions", spoiled(2, 64, 8)),
        ("directions", torch.zeros(64, 33)),
        ("directions", torch.zeros(63, 8)),
        ("directions", None),
        ("rotated_directions", spoiled(torch.nan, 64, 8)),
        ("amax", torch.tensor(torch.inf)),
        ("amax", torch.tensor(-1.0)),
        ("amax", torch.zeros(0)),
        ("amax", torch.tensor(0.0)),
        ("tokens", torch.tensor(0)),
        ("tokens", torch.tensor(5.0)),
        ("landmark", torch.zeros(3)),
        ("surprise", torch.zeros(3)),
    ],
)
def test_a_damaged_entry_is_named(kind, tensor, path):
    last = "blocks.2.mlp.down.weight"
    profile_for(path, model(), changes={f"{kind}/{last}": tensor})
    # A tensor that is missing shows in another one of its entry.
    named = last if tensor is None else f"{kind}/{last}"
    assert_refused(model(), path, ErrorCode.INVALID_FILE, named)
    [fault] = loadquant.inspect(path).faults
    assert fault["code"] == "invalid-profile" and named in fault["message"]


@pytest.mark.parametrize(
    ("metadata", "code", "named"),
    [
        ({"loadquant.profile": "2.71"}, ErrorCode.UNSUPPORTED, "2.71"),
        ({"loadquant.profile.shared": "[]"}, ErrorCode.INVALID_FILE, "loadquant.profile.shared"),
        ({"loadquant.profile.shared": '{"a": "absent.weight"}'}, ErrorCode.INVALID_FILE, "absent.weight"),
        ({"loadquant.profile.crc32": "1"}, ErrorCode.INVALID_FILE, "loadquant.profile.crc32"),
    ],
)
def test_its_metadata_is_checked(metadata, code, named, path):
    assert_refused(model(), profile_for(path, model(), metadata=metadata), code, named)


def test_what_is_no_profile(path):
    assert_refused(model(), path, ErrorCode.IO)
    assert_refused(model(), save(model(), path), ErrorCode.INVALID_FILE, "loadquant.profile")
    path.write_bytes(profile_for(path, model()).read_bytes()[:-1])
    assert_refused(model(), path, ErrorCode.INVALID_FILE)


def test_a_download_whose_second_half_is_zeros(path):
    data = profile_for(path, model()).read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert_refused(model(), path, ErrorCode.INVALID_FILE, f"energy/{FIRST}")


def test_a_profile_that_was_checked_is_checked_again_once_it_changes(path):
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64))
    with loadquant.record(layers) as profile:
        layers(inputs_for(64))
    profile.save(path)
    # The checks of a file that was just written are never remembered.
    os.utime(path, (1e9, 1e9))
    state = layers.state_dict()
    assert_same_state(converted(state, path)[0], converted(state, path)[0])
    data = path.read_bytes()
    damaged = path.with_name("damaged")
    damaged.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(damaged, (1e9, 1e9))
    damaged.replace(path)
    assert_refused(state, path, ErrorCode.INVALID_FILE, "checksum")


def test_too_few_tokens_is_a_warning(path):
    few = {f"tokens/{key}": torch.tensor(100) for key in model() if key != NORM}
    assert "100" in message_for(converted(model(), profile_for(path, model(), changes=few))[1], "too-few-tokens")
    # As for a layer that gets only the time step.
    profile_for(path, model(), changes={f"tokens/{FIRST}": torch.tensor(20)})
    assert "too-few-tokens" not in converted(model(), path)[1].warning_codes
    assert loadquant.inspect(path).profile == {"layers": 6, "tokens": len(inputs_for(64))}


def test_a_model_beside_its_compiled_copy_shares_its_profile(path):
    _, report = converted(model() | model("_orig_mod."), profile_for(path, model()))
    assert report.profile["guided"] == 12
