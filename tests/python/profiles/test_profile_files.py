"""A profile is matched under any prefix, and refused before any work if it is damaged or of another model."""

import json

import pytest
import torch
from made_up_profiles import inputs_for, profile_for
from tensors import assert_same_state, assert_untouched, decisions, random_weight
from two_paths import read, save

import loadquant
from loadquant import ErrorCode

FIRST, NORM = "blocks.0.attn.q.weight", "blocks.0.norm.weight"
OPTIONS = {"recipe": "all-linear", "format": "nvfp4"}


def model(prefix="", blocks=3, width=64, seed=0):
    state = {NORM: 1 + random_weight(64, scale=0.2, seed=seed)}
    for block in range(blocks):
        state[f"blocks.{block}.attn.q.weight"] = random_weight(32, 64, seed=seed + block)
        state[f"blocks.{block}.mlp.down.weight"] = random_weight(32, width, seed=seed + block + 50)
    return {prefix + key: tensor for key, tensor in state.items()}


def converted(state, profile):
    state = dict(state)
    return state, loadquant.quantize_state_dict(state, profile=profile, **OPTIONS)


def assert_refused(state, profile, words, code):
    before = dict(state)
    with pytest.raises(loadquant.LoadquantError, match=words) as refusal:
        loadquant.quantize_state_dict(state, profile=profile, **OPTIONS)
    assert refusal.value.code == code and profile.name in str(refusal.value)
    assert_untouched(state, before)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my profile é.safetensors"


@pytest.mark.parametrize("recorded", ["", "_orig_mod.", "model.diffusion_model.", "stages.1."])
@pytest.mark.parametrize("stored", ["", "model.", "pipe.transformer.inner."])
def test_any_prefix_gives_the_same_bytes(recorded, stored, path):
    expected, _ = converted(model(), profile_for(path, model()))
    state, report = converted(model(stored), profile_for(path, model(recorded)))
    assert report.profile == {"guided": 6, "lacking": 0, "tokens": 2048}
    assert_same_state({key.removeprefix(stored): tensor for key, tensor in state.items()}, expected)


def test_a_layer_that_it_lacks_is_rounded_plainly_and_counted(path):
    profile_for(path, {key: weight for key, weight in model().items() if key != FIRST})
    (state, report), (plain, _) = converted(model(), path), converted(model(), None)
    assert [key for key in model() if key != NORM and torch.equal(state[key], plain[key])] == [FIRST]
    assert (report.profile["guided"], report.profile["lacking"]) == (5, 1)
    assert any("lacks" in warning and FIRST in warning for warning in report.warnings)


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


def landmark(state, prefix=""):
    return {f"landmark/{prefix}{NORM}": state[prefix + NORM][:32].float()}


@pytest.mark.parametrize("has_landmark", [False, True])
def test_a_tower_that_is_left_over_guides_no_other(has_landmark, path):
    recorded = model("main.", blocks=4) | model("refiner.", blocks=1, seed=3)
    profile_for(path, recorded, changes=landmark(recorded, "refiner.") if has_landmark else {})
    _, report = converted(model("main.", blocks=4) | model("control.", blocks=1, seed=7), path)
    assert (report.profile["guided"], report.profile["lacking"]) == (8, 2)


@pytest.mark.parametrize(("recorded", "has_landmark"), [("encoder.", False), ("model.encoder.", False), ("", True)])
def test_equal_towers_are_told_apart_by_name_or_by_value(recorded, has_landmark, path):
    profile_for(path, model(recorded), changes=landmark(model(recorded), recorded) if has_landmark else {})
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
    with pytest.raises(loadquant.LoadquantError, match="it is a profile"):
        loadquant.convert(path.parent, path, overwrite=True, profile=path, **OPTIONS)


def test_shared_entries(path):
    keys = [key for key in model() if key != NORM]
    expected, _ = converted(model(), profile_for(path, model()))
    profile_for(
        path, {FIRST: model()[FIRST]}, metadata={"loadquant.profile.shared": json.dumps(dict.fromkeys(keys, FIRST))}
    )
    assert_same_state(converted(model(), path)[0], expected)


OTHER_MODELS = {
    "none of its layers": {"encoder.fc.weight": random_weight(32, 64)},
    "has 64 columns, but 128": model(width=128),
    "only 1 of its 6": {FIRST: model()[FIRST]} | {f"other.{n}.weight": random_weight(32, 64) for n in range(5)},
    "just as well": model("a.") | model("b."),
}


@pytest.mark.parametrize("words", OTHER_MODELS)
def test_a_profile_of_another_model_is_refused(words, path):
    assert_refused(model(), profile_for(path, OTHER_MODELS[words]), words, ErrorCode.INVALID_OPTIONS)


def test_landmarks_tell_another_training_from_a_fine_tune(path):
    profile_for(path, model(), changes=landmark(model()))
    assert_refused(model(seed=7), path, "has other values", ErrorCode.INVALID_OPTIONS)
    tuned = {key: tensor + random_weight(*tensor.shape, scale=0.03, seed=9) for key, tensor in model().items()}
    assert converted(tuned, path)[1].notes == []
    assert "no landmark" in converted(tuned, profile_for(path, model()))[1].notes[0]


def spoiled(value, *shape):
    tensor = torch.zeros(shape)
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("kind", "tensor", "words"),
    [
        ("energy", spoiled(torch.nan, 64), "NaN"),
        ("energy", spoiled(-1, 64), "negative"),
        ("energy", torch.ones(64, 1), "vector"),
        ("energy", torch.ones(64, dtype=torch.int32), "F32"),
        ("energy", None, "no part of a whole entry"),
        ("directions", spoiled(torch.inf, 64, 8).half(), "infinity"),
        ("directions", spoiled(2, 64, 8), "longer than 1"),
        ("directions", torch.zeros(64, 33), "1 to 32 columns"),
        ("directions", torch.zeros(63, 8), "64 rows"),
        ("directions", None, "no directions"),
        ("rotated_directions", spoiled(torch.nan, 64, 8), "NaN"),
        ("amax", torch.tensor(torch.inf), "infinity"),
        ("amax", torch.tensor(-1.0), "magnitude"),
        ("amax", torch.zeros(0), "magnitude"),
        ("tokens", torch.tensor(0), "positive"),
        ("tokens", torch.tensor(5.0), "I64"),
        ("landmark", torch.zeros(3), "no landmark"),
        ("surprise", torch.zeros(3), "no part"),
    ],
)
def test_a_damaged_entry_is_named(kind, tensor, words, path):
    last = "blocks.2.mlp.down.weight"
    profile_for(path, model(), changes={f"{kind}/{last}": tensor})
    assert_refused(model(), path, f"{last}.*{words}", ErrorCode.INVALID_FILE)
    assert words in loadquant.inspect(path).faults[0]["message"]


@pytest.mark.parametrize(
    ("metadata", "words", "code"),
    [
        ({"loadquant.profile": "2"}, "version '2'", ErrorCode.UNSUPPORTED),
        ({"loadquant.profile.shared": "[]"}, "damaged", ErrorCode.INVALID_FILE),
        ({"loadquant.profile.shared": '{"a": "b"}'}, "no entry 'b'", ErrorCode.INVALID_FILE),
        ({"loadquant.profile.crc32": "1"}, "crc32", ErrorCode.INVALID_FILE),
    ],
)
def test_its_metadata_is_checked(metadata, words, code, path):
    assert_refused(model(), profile_for(path, model(), metadata=metadata), words, code)


def test_what_is_no_profile(path):
    assert_refused(model(), path, "cannot read it", ErrorCode.IO)
    assert_refused(model(), save(model(), path), "no profile", ErrorCode.INVALID_FILE)
    path.write_bytes(profile_for(path, model()).read_bytes()[:-1])
    assert_refused(model(), path, "cut off", ErrorCode.INVALID_FILE)


def test_too_few_tokens_is_a_warning(path):
    few = {f"tokens/{key}": torch.tensor(100) for key in model() if key != NORM}
    assert any(
        "too few tokens: 100" in line
        for line in converted(model(), profile_for(path, model(), changes=few))[1].warnings
    )
    # As for a layer that gets only the time step.
    profile_for(path, model(), changes={f"tokens/{FIRST}": torch.tensor(20)})
    assert not any("too few" in line for line in converted(model(), path)[1].warnings)
    assert loadquant.inspect(path).profile == {"layers": 6, "tokens": len(inputs_for(64))}


def test_a_model_beside_its_compiled_twin_shares_its_profile(path):
    _, report = converted(model() | model("_orig_mod."), profile_for(path, model()))
    assert report.profile["guided"] == 12
