"""A budget goes down through the widths that `loadable` allows."""

import re

import kitchen
import manifests
import pytest
import torch
from refusals import assert_mentions, occurrences, refused
from tensors import chosen, decisions

import loadquant
from loadquant import ErrorCode

WAN = manifests.load("wan22_t2v_14b").state_dict()
# Its first four blocks are planned in half the time.
SHORT_WAN = {name: tensor for name, tensor in WAN.items() if not re.match(r"blocks\.([4-9]|\d\d)", name)}
NEWEST = "comfyui-0.38"
TABLES = {"qwen3_4b": "model.embed_tokens.weight", "gemma3_12b": "model.embed_tokens.weight", "t5xxl": "shared.weight"}


def formats(state_dict, **options):
    return set(chosen(loadquant.plan(state_dict, **options)).values())


def warning(report, code):
    return report.warnings[report.warning_codes.index(code)]


@pytest.mark.parametrize(("target", "eight", "four"), [("sm_120", "mxfp8", "nvfp4"), ("sm_86", "int8-convrot", "w4a8")])
def test_a_budget_lowers_no_more_than_it_must(target, eight, four):
    largest_saving = 13824 * 5120
    for budget, expected in [(30e9, set()), (25e9, {eight}), (12e9, {eight, four})]:
        report = loadquant.plan(WAN, target=target, budget=int(budget))
        assert set(chosen(report).values()) == expected
        assert report.bytes_after <= budget
        assert not expected or report.bytes_after > budget - largest_saving
        assert "within-budget" in report.note_codes
    assert report.converted == 400


def test_a_budget_starts_with_the_middle_blocks_of_the_first_rule():
    report = loadquant.plan(WAN, target="sm_86", budget="28.05GB")
    assert set(chosen(report)) == {f"blocks.{block}.ffn.{n}.weight" for block in range(18, 22) for n in (0, 2)}


def test_if_nothing_fits_the_plan_is_the_smallest():
    smallest = loadquant.plan(WAN, target="sm_120", format="nvfp4")
    report = loadquant.plan(WAN, target="sm_120", budget=smallest.bytes_after - 2 * 10**9)
    assert chosen(report) == chosen(smallest)
    assert report.warning_codes == ["over-budget"]
    assert_mentions(report.warnings[0], smallest.bytes_after, "2.0 GB")
    assert loadquant.plan(WAN, target="sm_120", budget=smallest.bytes_after).warnings == []


@pytest.mark.parametrize(
    "edit",
    [{"cast_rest": "bf16"}, {"cast_rest": "f32"}, {"drop": "table"}, {"attach": {"words": "words.txt"}}],
    ids=str,
)
def test_a_budget_counts_what_the_recipe_drops_casts_and_attaches(edit, tmp_path):
    (tmp_path / "words.txt").write_bytes(bytes(100_000))
    state_dict = {f"blocks.{block}.fc.weight": torch.ones(256, 256, dtype=torch.float16) for block in range(8)}
    state_dict["table"] = torch.ones(300, 256)
    options = {
        "recipe": {"version": 1, "layers": [{"match": "blocks.*"}], **edit},
        "target": "sm_120",
        "folder": tmp_path,
    }
    untouched = sum(tensor.nbytes for tensor in state_dict.values())
    assert loadquant.plan(state_dict, budget=untouched, **options).converted == 0
    for budget in (untouched - 1, 1_000_000, 800_000):
        report = loadquant.plan(state_dict, budget=budget, **options)
        assert report.bytes_after <= budget and report.converted > 0
        # It has lowered no more than it must: that very size gives the same plan.
        assert chosen(loadquant.plan(state_dict, budget=report.bytes_after, **options)) == chosen(report)
    smallest = loadquant.plan(state_dict, budget="1B", **options)
    assert_mentions(warning(smallest, "over-budget"), smallest.bytes_after)


def test_a_budget_counts_layers_that_must_go_back_to_bf16():
    state_dict, metadata = {f"blocks.{block}.fc.weight": torch.ones(256, 256) for block in range(8)}, {}
    options = {"recipe": "all-linear", "target": "sm_120", "metadata": metadata}
    loadquant.quantize_state_dict(state_dict, format="fp8-channel", dialect="modelopt", **options)
    report = loadquant.quantize_state_dict(state_dict, requantize=True, budget=800_000, **options)
    assert set(chosen(report).values()) == {"mxfp8", "bf16"}
    assert sum(tensor.nbytes for tensor in state_dict.values()) <= 800_000


def test_a_looser_budget_decodes_them_too():
    state_dict, metadata = {f"blocks.{block}.fc.weight": torch.ones(256, 256) for block in range(8)}, {}
    options = {"recipe": "all-linear", "target": "sm_120", "metadata": metadata}
    loadquant.quantize_state_dict(state_dict, format="fp8-channel", dialect="modelopt", **options)
    assert formats(state_dict, requantize=True, budget="1GB", **options) == {"bf16"}


@pytest.mark.parametrize(
    ("target", "loadable", "widest_first"),
    [
        ("sm_86", NEWEST, ["int8-convrot", "w6a8", "w4a8"]),
        ("sm_86", [NEWEST, "w5a8", "w3a8"], ["int8-convrot", "w6a8", "w5a8", "w4a8"]),
        ("sm_90", "comfyui-0.33", ["int8-convrot", "w4a8"]),
        ("sm_86", "comfyui-0.30", ["int8-convrot", "int4-convrot"]),
        ("sm_86", None, ["int8-convrot", "w4a8"]),
        ("sm_120", NEWEST, ["mxfp8", "w6a8", "nvfp4"]),
        ("sm_103", NEWEST, ["mxfp8", "nvfp4"]),
    ],
)
def test_the_whole_model_takes_one_width_before_any_layer_takes_the_next(target, loadable, widest_first):
    seen, whole = [], loadquant.plan(SHORT_WAN, target=target, loadable=loadable).bytes_after
    for percent in range(100, 55, -5):
        steps = sorted(
            map(widest_first.index, formats(SHORT_WAN, target=target, loadable=loadable, budget=whole * percent // 100))
        )
        assert steps[-1] - steps[0] <= 1, percent
        seen += steps
    assert set(seen) == set(range(len(widest_first)))


@pytest.mark.parametrize("model", ["flux2_dev", "sdxl_unet", "qwen3_4b"])
@pytest.mark.parametrize("loadable", [None, kitchen.ALL_FORMATS], ids=["unlisted", "listed"])
def test_a_tighter_budget_never_gives_a_larger_model(model, loadable):
    state_dict, sizes = manifests.load(model).state_dict(), []
    whole = sum(tensor.nbytes for tensor in state_dict.values())
    for budget in range(whole, 0, -whole // 14):
        report = loadquant.plan(state_dict, target="sm_86", loadable=loadable, budget=budget)
        assert (report.bytes_after > budget) == (report.warning_codes[:1] == ["over-budget"])
        sizes.append(report.bytes_after)
    assert sizes == sorted(sizes, reverse=True) and sizes[-1] < 0.5 * whole


def test_w3a8_is_for_whoever_asks():
    recipe = {"version": 1, "layers": [{"match": "blocks.*"}]}
    options = {"target": "sm_86", "budget": "1B"}
    assert formats(SHORT_WAN, recipe=recipe | {"formats": ["int8-convrot", "w4a8", "w3a8"]}, **options) == {"w3a8"}
    assert formats(SHORT_WAN, format="w3a8", **options) == {"w3a8"}
    assert formats(SHORT_WAN, recipe=recipe | {"formats": ["int8-convrot"]}, loadable=NEWEST, **options) == {
        "int8-convrot"
    }


def test_with_no_budget_a_newer_loader_changes_nothing():
    assert formats(SHORT_WAN, target="sm_86", loadable=kitchen.ALL_FORMATS) == {"int8-convrot"}
    assert formats(SHORT_WAN, target="sm_86", loadable=["w6a8", "int4-convrot"]) == {"w6a8"}


def test_a_budget_that_has_no_format_says_that_it_is_missed():
    assert loadquant.plan(WAN, target="none", budget="1GiB").warning_codes == ["over-budget"]


@pytest.mark.parametrize(
    "loadable",
    [
        "comfyui-0.31",
        " ComfyUI 0.31.2",
        ["comfyui_v0.31.0"],
        "v0.33.0",
        "w4a8, int8-convrot",
        ["comfyui-0.3.75", "w4a8"],
    ],
)
def test_loadable_as_people_type_it(loadable):
    assert formats(SHORT_WAN, target="sm_86", loadable=loadable, budget="1B") == {"w4a8"}


@pytest.mark.parametrize("loadable", ["comfyui", "comfyui-latest", "w8a8"])
def test_an_ambiguous_loadable_is_refused(loadable):
    with refused(ErrorCode.INVALID_OPTIONS, "loadable", loadable):
        loadquant.plan(SHORT_WAN, target="sm_86", loadable=loadable)


def test_loadable_names_one_release_at_most():
    with refused(ErrorCode.INVALID_OPTIONS, "loadable"):
        loadquant.plan(SHORT_WAN, target="sm_86", loadable=["comfyui-0.30", NEWEST])


@pytest.mark.parametrize(
    ("loadable", "format"),
    [("0.30.2", "w4a8"), ("comfyui-0.30", "w4a8"), ("comfyui-0.3.75", "nvfp4"), ("comfyui-1.0", "w5a8")],
)
def test_a_format_that_the_release_lacks_is_refused(loadable, format):
    with refused(ErrorCode.UNSUPPORTED, format):
        loadquant.plan(SHORT_WAN, target="sm_86", loadable=loadable, format=format)


@pytest.mark.parametrize(("format", "named"), [("w6a8", ["0.38"]), ("w5a8", []), ("w3a8", [])])
def test_a_width_that_needs_a_newer_comfyui_says_so(format, named):
    report = loadquant.plan(SHORT_WAN, target="sm_86", format=format)
    assert report.warning_codes == ["needs-newer-comfyui"]
    assert_mentions(report.warnings[0], format, *named)
    assert loadquant.plan(SHORT_WAN, target="sm_86", format=format, loadable=format).warnings == []


@pytest.mark.parametrize("model", TABLES)
def test_an_embedding_goes_to_int8_before_any_layer_goes_below(model):
    state_dict, table = manifests.load(model).state_dict(), TABLES[model]
    eight = loadquant.plan(state_dict, target="sm_86", loadable=NEWEST)
    assert table not in chosen(eight)
    # The embedding saves a byte for each value, less four for each row's scale and a few for its marker.
    budget = eight.bytes_after - state_dict[table].numel() + 4 * len(state_dict[table]) + 1000
    report = loadquant.plan(state_dict, target="sm_86", loadable=NEWEST, budget=budget, checked=True)
    assert chosen(report) == chosen(eight) | {table: "int8-convrot"}
    assert report.warnings == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "int8-convrot"),
        ({"format": "w4a8"}, "int8-convrot"),
        ({"loadable": ["int8", "nvfp4"]}, "int8"),
        ({"format": "nvfp4", "loadable": NEWEST}, "int8-convrot"),
        ({"recipe": "llama"}, "int8-convrot"),
        ({"measured": {"int8": {"speed": 2, "error": 0.01}}}, "int8"),
        ({"format": "nvfp4"}, "int8-convrot"),
        ({"loadable": ["fp8", "nvfp4"]}, None),
        ({"loadable": "comfyui-0.29"}, None),
        ({"exclude": "*embed_tokens"}, None),
        ({"recipe": {"version": 1, "layers": [{"match": "model.layers.*"}]}}, None),
    ],
    ids=str,
)
def test_who_gets_an_embedding(options, expected):
    state_dict = manifests.load("qwen3_4b").state_dict()
    report = loadquant.plan(state_dict, target="sm_86", budget="1B", checked=True, **options)
    assert decisions(report)[TABLES["qwen3_4b"]]["format"] == expected


@pytest.mark.parametrize(("include", "expected"), [([], None), ("model.layers", None), ("*", "int8-convrot")])
def test_a_stock_comfyui_gets_a_quantized_embedding_only_on_request(include, expected):
    """Its LoRA node would skip the embedding."""
    report = loadquant.plan(manifests.load("qwen3_4b").state_dict(), target="sm_86", budget="1B", include=include)
    assert decisions(report)[TABLES["qwen3_4b"]]["format"] == expected
    assert ("embedding-ignores-lora" in report.note_codes) == bool(expected)


@pytest.mark.parametrize(
    ("options", "advised"),
    [
        ({"loadable": NEWEST}, ["int4-convrot"]),
        ({"loadable": [NEWEST, "w3a8"]}, ["int4-convrot", "w3a8"]),
        ({"format": "int8"}, ["auto"]),
        ({"recipe": {"version": 1, "format": "int8", "layers": [{"match": "*"}]}}, []),
    ],
)
def test_a_miss_advises_only_what_would_help(options, advised):
    advice = warning(loadquant.plan(SHORT_WAN, target="sm_86", budget="1B", **options), "over-budget")
    assert [value for value in ["auto", "int4-convrot", "w3a8"] if occurrences(advice, value)] == advised


def test_a_loader_with_no_fast_format_is_named_as_the_cause():
    report = loadquant.plan(SHORT_WAN, target="sm_86", loadable="comfyui-0.26")
    assert report.note_codes == ["no-format"]
    assert_mentions(report.notes[0], "loadable", "sm_86", "fp8")


def test_a_budget_counts_the_legacy_flag():
    options = {"target": "sm_89", "dialect": "comfy-legacy", "format": "fp8"}
    size = loadquant.plan(WAN, budget="20GB", **options).bytes_after
    assert loadquant.plan(WAN, budget=size - 1, **options).bytes_after < size


@pytest.mark.parametrize(
    ("options", "requantized"),
    [({"budget": "1GB"}, "bf16"), ({"exclude": "*"}, "bf16"), ({"target": "none"}, "bf16"), ({}, "int8-convrot")],
    ids=str,
)
def test_no_layer_stays_in_a_format_that_the_loader_lacks_unsaid(options, requantized):
    source = kitchen.encode("blocks.0.fc", torch.ones(256, 256), "w6a8")
    options = {"recipe": "all-linear", "target": "sm_86", "loadable": "comfyui-0.33"} | options
    assert_mentions(warning(loadquant.plan(source, **options), "unloadable-format"), "blocks.0.fc.weight", "w6a8")
    assert formats(source, requantize=True, **options) == {requantized}


@pytest.mark.parametrize("share", ["60%", " 60 % ", "60.0%"])
def test_a_share_is_of_the_sources_size(share):
    whole = sum(tensor.nbytes for tensor in SHORT_WAN.values())
    expected = chosen(loadquant.plan(SHORT_WAN, target="sm_86", budget=whole * 6 // 10))
    assert chosen(loadquant.plan(SHORT_WAN, target="sm_86", budget=share)) == expected != {}


@pytest.mark.parametrize("share", ["0%", "-5%", "101%", "%", "nan%"])
def test_an_impossible_share_is_refused(share):
    with refused(ErrorCode.INVALID_OPTIONS, share):
        loadquant.plan(SHORT_WAN, target="sm_86", budget=share)


@pytest.mark.parametrize(("budget", "hint"), [(12, "12GB"), ("12", "12GB"), (7.5, "7.5GB"), (12000, "12000MB")])
def test_a_number_too_small_to_be_bytes_is_refused_with_a_unit(budget, hint):
    with refused(ErrorCode.INVALID_OPTIONS, hint):
        loadquant.plan(SHORT_WAN, target="sm_86", budget=budget)


@pytest.mark.parametrize("target", ["none", "sm_70"])
@pytest.mark.parametrize(("share", "narrowest"), [(0.8, "int8-convrot"), (0.5, "w6a8")])
def test_a_budget_is_met_where_no_format_has_a_kernel(target, share, narrowest):
    state = {f"blocks.{number}.fc.weight": torch.empty(256, 256, dtype=torch.bfloat16) for number in range(4)}
    budget = share * 4 * 256 * 256 * 2 + 0.5
    report = loadquant.plan(state, recipe="all-linear", target=target, loadable="comfy-kitchen", budget=budget)
    assert report.bytes_after <= budget
    assert narrowest in chosen(report).values() and set(chosen(report).values()) <= {"int8-convrot", narrowest}


@pytest.mark.parametrize("budget", ["12B", "1.5B", "405 b"])
def test_a_parameter_count_is_not_taken_for_bytes(budget):
    with refused(ErrorCode.INVALID_OPTIONS, budget):
        loadquant.plan(SHORT_WAN, target="sm_86", budget=budget)


def test_a_large_last_step_gives_its_spare_room_back():
    sides = {f"blocks.{block}.fc.weight": 256 for block in range(1, 9)} | {"blocks.0.fc.weight": 2048}
    state = {key: torch.empty(rows, 256, dtype=torch.bfloat16, device="meta") for key, rows in sides.items()}
    budgets = range(1_100_000, 2_100_000, 30_000)
    options = {"recipe": "all-linear", "format": "int8", "target": "none"}
    sizes = [loadquant.plan(state, budget=budget, **options).bytes_after for budget in budgets]
    assert sizes == sorted(sizes)
    assert all(budget - 256 * 256 < size <= budget for budget, size in zip(budgets, sizes))
