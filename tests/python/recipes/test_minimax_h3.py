"""The minimax-h3 recipe: which layers it takes, and what it says."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import kitchen
import manifests
import pytest
import torch
from refusals import assert_mentions
from tensors import assert_untouched, chosen, decisions, random_weight

import loadquant

LINEARS = ["attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"]
BLACKWELL = {"recipe": "minimax-h3", "target": "sm_120"}
KEPT_BLOCKS = {"first-blocks", "last-blocks"}
MANY_BLOCKS = int(os.environ.get("LOADQUANT_TEST_BLOCKS", "2"))  # A real-size block is 1.3 GB.


def linears(blocks, prefix=""):
    return {f"{prefix}blocks.{block}.{linear}.weight" for block in blocks for linear in LINEARS}


def small_model(blocks=8, prefix=""):
    """H3's names, with every side cut to 64 at most."""
    state = {}
    for seed, (name, (dtype, shape)) in enumerate(manifests.load("minimax_h3").tensors.items()):
        if not name.startswith("blocks.") or int(name.split(".")[1]) < blocks:
            sides = [min(side, 64) for side in shape]
            state[prefix + name] = random_weight(*sides, dtype=manifests.DTYPES[dtype], seed=seed)
    return state


@pytest.mark.parametrize("recipe", ["minimax-h3", "auto"])
def test_plan_of_the_full_model(recipe):
    report = loadquant.plan(manifests.load("minimax_h3").state_dict(), recipe=recipe, target="sm_120")
    assert (report.recipe, report.converted) == ("minimax-h3", 180)
    assert chosen(report) == dict.fromkeys(linears(range(2, 47)), "mxfp8")
    assert (round(report.bytes_before / 1e9, 1), round(report.bytes_after / 1e9, 1)) == (66.3, 49.5)


def test_plan_explains_every_matrix():
    state = manifests.load("minimax_h3").state_dict()
    rows = decisions(loadquant.plan(state, **BLACKWELL))
    assert set(rows) == {name for name, tensor in state.items() if tensor.ndim == 2}
    assert all(row["reason"] for row in rows.values())
    codes = Counter(row["code"] for row in rows.values())
    assert codes == {"selected": 180, "first-blocks": 8, "last-blocks": 12, "not-in-recipe": len(rows) - 200}


def test_a_budget_takes_the_other_layers_last():
    state = manifests.load("minimax_h3").state_dict()
    usual = dict.fromkeys(linears(range(2, 47)), "nvfp4")
    floor = loadquant.plan(state, format="nvfp4", **BLACKWELL).bytes_after
    assert chosen(loadquant.plan(state, budget=floor, **BLACKWELL)) == usual
    beyond = chosen(loadquant.plan(state, budget=floor - 1, **BLACKWELL))
    assert [beyond[name] for name in beyond.keys() - usual.keys()] == ["mxfp8"]

    report = loadquant.plan(state, budget="20GB", **BLACKWELL)
    modulation = {f"blocks.{block}.adaln_proj.linear.weight" for block in range(50)}
    assert set(chosen(report)) == linears(range(50)) | linears(range(2), "token_refiner.") | modulation
    assert report.bytes_after <= 20e9
    assert not linears([0]) & set(chosen(loadquant.plan(state, budget="20GB", keep_first=1, **BLACKWELL)))


def test_plan_of_the_pruned_model():
    report = loadquant.plan(manifests.load("minimax_h3_pruned").state_dict(), **BLACKWELL)
    assert set(chosen(report)) == linears(range(2, 47))


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "some.wrapper."])
def test_converts_the_middle_blocks_and_nothing_else(prefix):
    before = small_model(prefix=prefix)
    state = dict(before)
    report = loadquant.quantize_state_dict(state, **BLACKWELL)
    taken = linears(range(2, 5), prefix)
    assert report.converted == 12
    assert {name for name in before if state[name] is not before[name]} == taken
    assert len(state) == len(before) + 2 * len(taken)
    for name in taken:
        kitchen.assert_layer_matches(state, name.removesuffix(".weight"), before[name], "mxfp8")
    assert report.bytes_before == sum(tensor.nbytes for tensor in before.values())
    assert report.bytes_after == sum(tensor.nbytes for tensor in state.values())


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_refiner_blocks_are_neither_taken_nor_counted(prefix):
    refiner = {name: random_weight(64, 64) for name in linears(range(12), f"{prefix}token_refiner.")}
    report = loadquant.plan(small_model(prefix=prefix) | refiner, **BLACKWELL)
    assert set(chosen(report)) == linears(range(2, 5), prefix)


def test_block_count_is_the_highest_number_plus_one():
    state = {name: random_weight(32, 32) for name in linears([1, 2, 8, 9, 11])}
    assert set(chosen(loadquant.plan(state, **BLACKWELL))) == linears([2, 8])


def test_kept_blocks_can_be_overridden():
    report = loadquant.plan(small_model(), keep_first=0, keep_last=1, **BLACKWELL)
    assert set(chosen(report)) == linears(range(7))


def test_unsuitable_layers_stay():
    unsuitable = {
        "blocks.2.mlp.fc1.weight": random_weight(64, 48),
        "blocks.2.mlp.fc2.weight": random_weight(2, 64, 64),
        "blocks.3.mlp.fc1.weight": random_weight(64, 64, dtype=torch.float64),
        "blocks.3.mlp.fc2.weight": torch.ones(64, 64, dtype=torch.int32),
        "blocks.4.mlp.fc1.weight": random_weight(64),
        **kitchen.encode("blocks.4.mlp.fc2", random_weight(64, 64), "fp8"),
    }
    state = small_model() | unsuitable
    report = loadquant.quantize_state_dict(state, **BLACKWELL)
    assert set(chosen(report)) == linears(range(2, 5)) - set(unsuitable)
    assert {name: row["code"] for name, row in decisions(report).items() if name in unsuitable} == {
        "blocks.2.mlp.fc1.weight": "unsupported-shape",
        "blocks.3.mlp.fc1.weight": "not-float",
        "blocks.3.mlp.fc2.weight": "unknown-layout",
        "blocks.4.mlp.fc2.weight": "already-quantized",
    }
    assert_untouched({name: state[name] for name in unsuitable}, unsuitable)


def test_report_gives_count_blocks_and_layers_left_for_their_width():
    state = small_model(blocks=12) | {f"blocks.{block}.mlp.fc1.weight": random_weight(64, 48) for block in (3, 4, 5)}
    report = loadquant.quantize_state_dict(state, **BLACKWELL)
    assert (report.converted, report.blocks, report.kept_for_width) == (25, [2, 8], 3)
    assert_mentions(decisions(report)["blocks.3.mlp.fc1.weight"]["reason"], 48, 32)
    assert_mentions(report.details(), "minimax-h3", 25, "mxfp8", "blocks.{3-5}.mlp.fc1.weight")


@pytest.mark.parametrize(
    ("model", "target", "note", "reasons"),
    [
        pytest.param(
            lambda: {"encoder.proj.weight": random_weight(64, 64)},
            "sm_120",
            "nothing-to-convert",
            set(),
            id="another model",
        ),
        pytest.param(dict, "sm_120", "nothing-to-convert", set(), id="empty"),
        pytest.param(lambda: small_model(blocks=5), "sm_120", "nothing-to-convert", KEPT_BLOCKS, id="too few blocks"),
        pytest.param(small_model, "none", "no-format", {*KEPT_BLOCKS, "no-format"}, id="no GPU"),
        pytest.param(small_model, "sm_61", "no-format", {*KEPT_BLOCKS, "no-format"}, id="no native format"),
    ],
)
def test_nothing_to_convert_is_no_error(model, target, note, reasons):
    before = model()
    state = dict(before)
    report = loadquant.quantize_state_dict(state, recipe="minimax-h3", target=target)
    assert (report.converted, report.note_codes[0]) == (0, note)
    assert_untouched(state, before)
    assert {layer["code"] for layer in report.layers} - {"not-in-recipe"} == reasons


def test_second_call_changes_nothing():
    state = small_model()
    assert loadquant.quantize_state_dict(state, **BLACKWELL).converted == 12
    before = dict(state)
    report = loadquant.quantize_state_dict(state, **BLACKWELL)
    assert report.converted == 0
    assert_untouched(state, before)
    assert {decisions(report)[name]["code"] for name in linears(range(2, 5))} <= {"already-quantized", "same-format"}


@pytest.mark.parametrize(
    ("target", "format"),
    [
        ("sm_75", "int8-convrot"),
        ("sm_90", "int8-convrot"),
        ("sm_100", "mxfp8"),
        ("sm_103", "mxfp8"),
        ("sm_130", "mxfp8"),
    ],
)
def test_format_follows_the_target(target, format):
    report = loadquant.plan(small_model(), recipe="minimax-h3", target=target)
    assert chosen(report) == dict.fromkeys(linears(range(2, 5)), format)


def test_explicit_format_is_obeyed_without_a_gpu():
    report = loadquant.plan(small_model(), recipe="minimax-h3", target="none", format="nvfp4")
    assert chosen(report) == dict.fromkeys(linears(range(2, 5)), "nvfp4")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
@pytest.mark.parametrize(
    "blocks", [pytest.param(1, marks=pytest.mark.slow), pytest.param(MANY_BLOCKS, marks=pytest.mark.sweep)]
)
def test_peak_memory_is_the_input_and_one_layer(blocks):
    script = Path(__file__).parents[1] / "peak_memory.py"
    result = subprocess.run([sys.executable, script, str(blocks)], stdout=subprocess.PIPE, check=True)
    used = json.loads(result.stdout)
    print(used)
    assert used["converted"] == 4 * blocks
    assert used["input"] <= used["peak"] <= used["input"] + used["largest_output"] + 64 * 2**20
