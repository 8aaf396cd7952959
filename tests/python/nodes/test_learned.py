"""The rule by which learning stops, and the folder of learned profiles."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from node_package import node_module
from tensors import random_weight

import loadquant

progress, learned, learner = map(node_module, ("progress", "learned", "learner"))
MODEL = learned.Model("0123456789abcdef" * 2, "Diffusion model", "model.safetensors", False)


def recorded(scale=1):
    layer = torch.nn.Linear(32, 1)
    sampler = loadquant.integration.RunSampler(torch.nn.Sequential(layer), 64, lambda _: 0)
    with sampler.watching(64):
        layer(random_weight(64, 32).float() * scale)
    return sampler


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 5, 8, 20, 50])
def test_the_runs_cover_the_steps_from_first_to_last(steps):
    runs = [progress.steps_to_record(steps, run) for run in range(progress.RUNS)]
    assert all(len(set(run)) == min(steps, progress.STEPS_PER_RUN) for run in runs)
    covered = {step for run in runs for step in run}
    assert (min(covered), max(covered)) == (0, steps - 1) and len(covered) >= min(steps, 28)


@pytest.mark.parametrize(("tokens", "prompts"), [(1, 24), (100, 11), (2000, 8)])
def test_a_text_encoder_needs_several_prompts_and_stops_even_if_they_are_short(tokens, prompts):
    state = progress.Progress(is_text_encoder=True)
    while state.needs(prompt := str(len(state.prompts))):
        state = state.plus(prompt, tokens)
        assert not state.needs(prompt)
    assert len(state.prompts) == prompts and state.is_finished


def test_padding_and_weights_do_not_make_a_prompt():
    def tokenized(words, weight=1.0):
        return {"l": [[(word, weight) for word in words[:2]]], "t5": [[(word, weight) for word in words + [0] * 200]]}

    assert progress.count_tokens({**tokenized([5, 6, 7]), "metadata": {"seed": 1}}) == 4
    digests = [progress.digest(it) for it in (tokenized([5, 6]), tokenized([5, 6], 1.2), tokenized([5, 7]))]
    assert digests[0] == digests[1] != digests[2]


def test_several_processes_add_to_one_profile_until_it_is_finished(tmp_path):
    runs = [recorded().finish() for _ in range(progress.RUNS + 3)]
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda number: learned.Store(tmp_path).add(MODEL, runs[number], str(number), 0), range(len(runs)))
        )
    assert learned.Store(tmp_path).finished() == {MODEL.id}
    assert loadquant.inspect(tmp_path / f"{MODEL.id}.safetensors").profile["tokens"] == 64 * progress.RUNS


def test_forgetting_deletes_nothing_but_a_learned_profile_and_not_during_a_load(tmp_path, monkeypatch):
    monkeypatch.setattr(learned, "SHORT_WAIT_SECONDS", 0.01)
    store = learned.Store(tmp_path / "learned")
    store.add(MODEL, recorded().finish(), "a prompt", 0)
    others = [tmp_path / "model.safetensors", store.folder / "model.safetensors", store.folder / "notes.json"]
    for path in others:
        path.write_text("{}")
    for id in ("../model", "model", str(tmp_path / "model"), "*", f"{MODEL.id}/../model", ""):
        with pytest.raises(ValueError):
            store.forget(id)
    with store.offered(MODEL.id, None, None), pytest.raises(TimeoutError):
        store.forget(MODEL.id)
    assert len(store.all()) == 1
    store.forget(MODEL.id)
    assert store.all() == [] and all(map(Path.exists, others))


def test_few_runs_wait_to_be_saved_and_forgetting_drops_them(tmp_path):
    ours, release = learner.Learner(lambda: learned.Store(tmp_path), lambda: None), threading.Event()
    ours._saver.submit(release.wait, 60)
    for number in range(learner.MAX_UNSAVED):
        assert ours.begin(MODEL, str(number)) == number
        ours.end(MODEL, recorded(), str(number))
    assert ours.begin(MODEL, "another") is None and ours.describe()[0]["is_saving"]
    threading.Timer(0.05, release.set).start()
    ours.forget(MODEL.id)
    assert [(it["code"], it["runs"]) for it in ours.describe()] == [("forgotten", 0)]
    assert ours.begin(MODEL, "another") == 0


def test_a_model_that_computes_only_nan_is_not_recorded_for_ever(tmp_path):
    ours = learner.Learner(lambda: learned.Store(tmp_path), lambda: None)
    ours.end(MODEL, recorded(torch.nan), "a prompt")
    ours.wait()
    assert not ours.is_learning(MODEL) and learned.Store(tmp_path).all() == []
