"""The summary of a report: its speed, its expected quality, and what stays in floats."""

import pytest
import torch
from checkpoints import run, save
from refusals import assert_mentions, refused
from tensors import random_weight

import loadquant

FORMATS = {row["name"]: row for row in loadquant.formats() if not row["is_float"]}


def model(embedding_rows=16):
    state = {f"blocks.{block}.fc.weight": random_weight(256, 256, seed=block) for block in range(4)}
    return state | {"embed_tokens.weight": random_weight(embedding_rows, 256)}


def test_the_text_is_the_summary_and_then_the_warnings():
    report = loadquant.plan(model(), target="sm_120", budget="1B")
    assert report.warning_codes == ["over-budget", "unknown-model"]
    parts = [report.summary[key] for key in ["result", "speed", "quality", "unquantized"]] + report.warnings
    lines = str(report).splitlines()
    assert all(line.endswith(part) for line, part in zip(lines, parts)) and len(parts) <= len(lines) <= 8


def test_the_layers_are_listed_on_request(tmp_path):
    path = save(tmp_path / "model.safetensors", model())
    short, long = (run("plan", path, "--format", "int8", *flags).stdout for flags in ([], ["--verbose"]))
    assert long.startswith(short) and "blocks.{0-3}.fc.weight" in long and "fc.weight" not in short


def test_a_plan_does_not_claim_to_have_converted():
    planned, done = loadquant.plan(model(), format="int8"), loadquant.quantize_state_dict(model(), format="int8")
    assert (planned.summary["result"].split()[0], done.summary["result"].split()[0]) == ("Would", "Quantized")


def test_the_first_line_says_why_nothing_is_quantized():
    report = loadquant.plan(model(), target="sm_86", budget="1GB")
    assert report.summary["result"].endswith(report.notes[report.note_codes.index("within-budget")])
    assert (report.expected_quality, report.speedup, report.summary["quality"]) == (None, None, None)


@pytest.mark.parametrize(("speed", "shown"), [(1.6, "1.6x faster"), (1.02, "the same"), (0.25, "4.0x slower")])
def test_a_measured_speed_is_given_as_a_factor(speed, shown):
    report = loadquant.plan(model(), format="int8", measured={"int8": {"speed": speed, "error": 0.01}})
    assert report.speedup == pytest.approx(speed) and shown in report.summary["speed"]


def test_the_speedup_of_a_mix_is_that_of_its_total_time():
    measured = {"int8-convrot": {"speed": 2, "error": 0.01}, "w4a8": {"speed": 4, "error": 0.07}}
    report = loadquant.plan(model(), measured=measured, budget="43%")
    formats = [layer["format"] for layer in report.layers if layer["format"]]
    assert len(set(formats)) == 2
    assert report.speedup == pytest.approx(len(formats) / sum(1 / measured[format]["speed"] for format in formats))
    assert loadquant.plan(model(), measured=measured, weight_only=True).speedup is None


def test_the_expected_quality_falls_with_the_budget():
    budgets = ["60%", "43%", "37%", "1B"]
    qualities = [
        loadquant.plan(model(), engine="pytorch", target="sm_86", budget=it).expected_quality for it in budgets
    ]
    assert qualities == ["near-lossless", "high", "medium", "reduced"]


def test_the_quality_counts_the_error_of_a_quantized_input():
    state = model()
    loadquant.quantize_state_dict(state, format="w4a8")
    assert loadquant.plan(state, format="int8", requantize=True).expected_quality == "reduced"


@pytest.mark.parametrize(("outlier", "quality"), [(1, "near-lossless"), (50, "medium"), (1e4, "low")])
def test_the_quality_follows_a_measured_error_that_is_unusual(outlier, quality):
    state = model()
    for weight in state.values():
        weight[:, 0] = outlier * weight.std()
    assert loadquant.quantize_state_dict(state, format="int8", allow_inaccurate=True).expected_quality == quality


def test_the_first_line_counts_the_layers_of_each_format():
    state = model() | {"blocks.4.fc.weight": random_weight(256, 288)}
    report = loadquant.plan(state, format="q4_k")
    assert "4 layers to q4_k and 1 to q5_0" in report.summary["result"] and "unsupported-shape" in report.note_codes


@pytest.mark.parametrize(("speed", "expected"), [(0.8, "mxfp8"), (0.06, None)])
def test_a_slow_result_names_a_format_that_is_much_faster(speed, expected):
    measured = {"int8-convrot": {"speed": 0.04, "error": 0.01}, "mxfp8": {"speed": speed, "error": 0.04}}
    assert loadquant.plan(model(), measured=measured, budget="60%").faster_format == expected


def test_a_large_8_bit_embedding_does_not_flatter_the_quality():
    state = {"token_embd.weight": random_weight(4096, 256), "blk.0.attn_q.weight": random_weight(256, 256)}
    assert loadquant.plan(state, recipe="llama-cpp", format="q4_k").expected_quality == "reduced"


@pytest.mark.parametrize(
    ("card", "sm"),
    [("H100", "sm_90"), ("a100-80gb", "sm_80"), ("NVIDIA GeForce RTX 4070 Ti", "sm_89"), ("rtx5090", "sm_120")],
)
def test_a_target_may_be_a_common_card(card, sm):
    assert loadquant.plan(model(), target=card).target == sm


@pytest.mark.parametrize("card", ["RTX 4000", "RTX 5000", "A1000"])
def test_a_workstation_card_is_not_taken_for_another(card):
    with refused(loadquant.ErrorCode.INVALID_OPTIONS):
        loadquant.plan(model(), target=card)


def test_a_size_given_as_the_format_points_to_the_budget():
    with refused(loadquant.ErrorCode.INVALID_OPTIONS, "8GB", "budget"):
        loadquant.plan(model(), format="8GB")


@pytest.mark.parametrize("format", [name for name, row in FORMATS.items() if not row["needs_profile"]])
def test_the_table_has_the_true_size_and_error(format):
    row, state = FORMATS[format], {"blocks.0.fc.weight": torch.randn(128, 4096, generator=torch.manual_seed(0))}
    report = loadquant.quantize_state_dict(state, format=format, dialect=row["dialects"][0], recipe="all-linear")
    assert report.error["typical"] == pytest.approx(row["typical_error"], rel=0.15)
    assert 2 * report.bytes_after / report.bytes_before == pytest.approx(row["size"], rel=0.01)
    assert report.expected_quality == row["quality"]


@pytest.mark.parametrize(("embedding_rows", "is_warned"), [(1024, False), (8192, True)])
def test_a_model_that_hardly_shrinks_gets_a_warning(embedding_rows, is_warned):
    report = loadquant.plan(model(embedding_rows), target="sm_86")
    assert ("mostly-unquantized" in report.warning_codes) == is_warned
    assert "mostly-unquantized" not in loadquant.plan(model(), target="sm_86", include="blocks.0").warning_codes


@pytest.mark.parametrize(("rows", "is_warned"), [(1, False), (256, True)])
def test_unsupported_shapes_are_a_warning_only_if_they_matter(rows, is_warned):
    state = model() | {"blocks.0.odd.weight": random_weight(rows, 260)}
    report = loadquant.plan(state, format="mxfp8", recipe="all-linear")
    assert report.kept["unsupported-shape"] == rows * 520
    assert ("unsupported-shape" in report.warning_codes) == is_warned


@pytest.mark.parametrize("name", ["int4", "fp4", "NF4", "4bit", "Q4_K_XL", "w4a4"])
@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("comfyui", {"w4a8", "nvfp4", "int4-convrot"}),
        ("comfyui-0.18", {"nvfp4"}),
        ("vllm", {"nvfp4", "w4a16", "mxfp4"}),
        ("sglang", {"nvfp4", "w4a16"}),
    ],
)
def test_a_name_that_gives_only_a_width_lists_the_engines_formats(name, engine, expected):
    with pytest.raises(loadquant.LoadquantError) as caught:
        loadquant.plan(model(), format=name, engine=engine)
    assert caught.value.code == loadquant.ErrorCode.INVALID_OPTIONS
    assert_mentions(str(caught.value), name)
    assert set(str(caught.value).rpartition(": ")[2].partition(". ")[0].split(", ")) == expected
