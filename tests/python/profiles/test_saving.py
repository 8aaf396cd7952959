"""Saving a profile loses no file and no run, and the recorded object serves as its own path."""

import copy
import gc
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from made_up_profiles import inputs_for
from refusals import refused
from tensors import assert_same_state, quantized, random_weight

import loadquant
from loadquant import ErrorCode

WIDTH, TOKENS = 64, 2048
WEIGHT = random_weight(16, WIDTH)


def recorded(**options):
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(WIDTH, 16, bias=False)})
    model.layer.weight.data = WEIGHT.float()
    with loadquant.record(model, **options) as profile:
        model.layer(inputs_for(WIDTH))
    return profile, model


def tokens(profile):
    return loadquant.inspect(profile).profile["tokens"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "profile.safetensors"


@pytest.mark.parametrize("data", [b"GGUF\3\0\0\0" + bytes(64), b"PK\3\4", b'{"model_type": "llama"}', bytes(64)])
def test_another_kind_of_file_is_not_replaced(data, path):
    adding, _ = recorded(add_to=path)
    path.write_bytes(data)
    for profile in (recorded()[0], adding):
        with refused(ErrorCode.INVALID_ARGUMENT, path.name):
            profile.save(path)
    assert path.read_bytes() == data


def test_missing_folders_are_made(tmp_path):
    first, second = tmp_path / "a" / "b" / "profile", tmp_path / "c" / "profile"
    recorded()[0].save(first)
    recorded(add_to=second)[0].save(second)
    assert tokens(first) == tokens(second) == TOKENS
    with refused(ErrorCode.IO):
        recorded()[0].save(first / "profile")


def test_a_pipe_is_not_replaced(path):
    os.mkfifo(path)
    with refused(ErrorCode.INVALID_ARGUMENT, path.name):
        recorded()[0].save(path)
    assert path.is_fifo()


@pytest.mark.parametrize("kept", [0, -100])
def test_an_empty_file_or_a_truncated_profile_is_replaced(kept, path):
    profile, _ = recorded()
    profile.save(path)
    path.write_bytes(path.read_bytes()[:kept])
    profile.save(path)
    assert tokens(path) == TOKENS


def test_a_link_is_followed_and_the_file_has_the_usual_mode(path):
    (link := path.with_name("link")).symlink_to(path.name)
    for _ in range(2):
        recorded(add_to=link)[0].save(link)
    (usual := path.with_name("usual")).touch()
    assert link.is_symlink() and tokens(path) == 2 * TOKENS
    assert path.stat().st_mode == usual.stat().st_mode


def test_the_home_folder_is_expanded(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    recorded()[0].save(f"~/{path.name}")
    recorded(add_to=f"~/{path.name}")[0].save(path)
    assert tokens(path) == 2 * TOKENS


@pytest.mark.parametrize("earlier", [0, 1])
def test_recordings_that_add_to_one_file_at_once_are_all_kept(earlier, path):
    if earlier:
        recorded()[0].save(path)
    profiles = [recorded(add_to=path)[0] for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda profile: profile.save(path), profiles))
    assert tokens(path) == (earlier + 4) * TOKENS


def test_saving_again_adds_only_the_new_runs(path):
    profile, model = recorded(add_to=path)
    profile.save(path)
    recorded(add_to=path)[0].save(path)
    profile.save(path)
    assert tokens(path) == 2 * TOKENS
    with profile:
        model.layer(inputs_for(WIDTH))
    profile.save(path)
    assert tokens(path) == tokens(profile) == 3 * TOKENS


def test_a_mistyped_add_to_does_not_cost_the_earlier_runs(path):
    recorded()[0].save(path)
    with refused(ErrorCode.IO, "typo"):
        recorded(add_to=path.with_name("typo"))[0].save(path)


def test_the_object_and_its_copies_serve_as_the_path_does(path):
    profile, model = recorded()
    profile.save(path)
    expected = quantized(WEIGHT, "nvfp4", profile=path)
    assert_same_state(quantized(WEIGHT, "nvfp4", profile=profile), expected)
    copies = [copy.deepcopy(profile), pickle.loads(pickle.dumps(profile))]
    assert tokens(recorded(add_to=profile)[0]) == 2 * TOKENS

    # The copies keep neither the model nor the original's file.
    temporary, alive = os.fspath(profile), weakref.ref(model)
    del profile, model
    if alive() is not None:
        gc.collect()
    assert alive() is None and not os.path.exists(temporary)
    for twin in [*copies, copy.deepcopy(copies[0])]:
        assert_same_state(quantized(WEIGHT, "nvfp4", profile=twin), expected)


@pytest.mark.integration
def test_the_object_serves_in_from_pretrained(tmp_path):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=64, **sizes))
    model.save_pretrained(tmp_path)
    with loadquant.record(model) as profile:
        model(torch.arange(64)[None])
    config = loadquant.LoadquantConfig("int8", recipe="all-linear", profile=profile)
    for each in (config, pickle.loads(pickle.dumps(config))):
        loaded = transformers.LlamaModel.from_pretrained(tmp_path, quantization_config=each)
        assert loaded.loadquant_report.profile == {"guided": 7, "lacking": 0, "smoothed": 7, "tokens": 64}
