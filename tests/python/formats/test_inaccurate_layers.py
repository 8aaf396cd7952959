"""An inaccurate layer gets another format or is not quantized, in memory, in files and under a budget."""

import comfy_kitchen as ck
import kitchen
import made_up_timings as made_up
import pytest
import torch
from real_ggml import WRITTEN, read_gguf
from refusals import refused
from tensors import ANY_MATRIX, assert_same_bytes, chosen, decisions, quantized, random_weight, relative_error
from two_paths import convert_both_ways, save

import loadquant
from loadquant import ErrorCode

ALL = {"recipe": ANY_MATRIX}
KEYS = [f"blocks.{number}.fc.weight" for number in range(5)]
BAD = KEYS[2]


def model(bad=BAD, outlier=6e4, keys=KEYS):
    state = {key: random_weight(64, 256, seed=seed) for seed, key in enumerate(keys)}
    state[bad][3, 200] = outlier
    return state


@pytest.mark.parametrize("bad", [KEYS[0], KEYS[-1]])
@pytest.mark.parametrize(
    "options", [{"format": "nvfp4"}, {"format": "fp8"}, {"format": "fp8", "dialect": "comfy-legacy"}]
)
def test_a_named_format_leaves_the_layer_in_floats(options, bad):
    source = model(bad)
    state, report = convert_both_ways(source, **options, **ALL)
    assert state[bad] is source[bad] and decisions(report)[bad]["code"] == "inaccurate"
    assert (report.converted, report["work"]["cpu_layers"], report.warning_codes[0]) == (4, 4, "inaccurate")
    assert report.error["worst"] < 0.1


@pytest.mark.parametrize(("outlier", "is_converted"), [(1e3, True), (4e3, False)])
def test_the_limit_is_a_few_times_the_formats_own_error(outlier, is_converted):
    report = loadquant.quantize_state_dict(model(outlier=outlier), format="fp8", **ALL)
    assert (BAD in chosen(report)) == is_converted


@pytest.mark.parametrize("first", [0, 320, 644])
def test_outliers_in_a_third_of_the_rows_make_a_layer_inaccurate(first):
    weight = random_weight(1024, 256)
    weight[first : first + 380, 5] = 100
    assert decisions(loadquant.quantize_state_dict({BAD: weight}, format="int8", **ALL))[BAD]["code"] == "inaccurate"


@pytest.mark.parametrize("rows", [96, 768])
@pytest.mark.parametrize("part", range(3))
def test_a_fused_layer_with_one_tiny_part_is_inaccurate(rows, part):
    weight = random_weight(rows, 256)
    weight.view(3, -1)[part] *= 1e-6
    assert decisions(loadquant.quantize_state_dict({BAD: weight}, format="q8_0", **ALL))[BAD]["code"] == "inaccurate"


@pytest.mark.parametrize("dead", [*(slice(head * 128, head * 128 + 128) for head in range(8)), slice(0, None, 16)])
def test_a_dead_head_or_one_dead_row_in_each_head_is_tolerated(dead):
    weight = random_weight(1024, 64)
    weight[dead] *= 1e-6
    report = loadquant.quantize_state_dict({BAD: weight}, format="q8_0", **ALL)
    assert report.converted == 1 and report.error["worst"] < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("format", "limit"), [("nvfp4", 0.09), ("fp8", 0.029), ("fp8-e5m2", 0.06)])
def test_small_weights_keep_the_usual_error_where_comfyui_computes_in_f16(format, limit, dtype):
    values = random_weight(32, 256, dtype=torch.float32)
    for largest in 1e-2, 3e-3, 1e-3, 1e-4, 2e-5:
        state = quantized(source := (values * (largest / values.abs().max())).to(dtype), format)
        codes, scale = state["layer.weight"], state["layer.weight_scale"]
        if format == "nvfp4":
            decoded = ck.dequantize_nvfp4(codes, state["layer.weight_scale_2"], scale, torch.float16)
        else:
            decoded = ck.dequantize_per_tensor_fp8(codes, scale, torch.float16)
        assert relative_error(decoded, source) < limit, largest


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_weights_too_small_for_the_least_tensor_scale_stay_in_floats(format):
    report = loadquant.quantize_state_dict({BAD: random_weight(32, 256, scale=1e-9)}, format=format, **ALL)
    assert decisions(report)[BAD]["code"] == "inaccurate"


def test_auto_takes_the_next_format():
    timings = made_up.timings({"fp8": 2.5, "mxfp8": 2.0})
    recipe = {**ANY_MATRIX, "formats": ["fp8", "mxfp8"]}
    state, report = convert_both_ways(source := model(), recipe=recipe, measured=timings, loadable=list(timings))
    assert chosen(report) == dict.fromkeys(KEYS, "fp8") | {BAD: "mxfp8"}
    assert relative_error(kitchen.decode(state, "blocks.2.fc")[4:], source[BAD][4:]) < 0.03


def test_other_layers_make_up_for_it_under_a_budget():
    # The budget takes the middle three layers to 4 bits, and the first of them is converted before the inaccurate one.
    options = {"target": "sm_120", "loadable": ["nvfp4"], "budget": "103kB", **ALL}
    assert list(chosen(loadquant.plan(model(), **options))) == KEYS[1:4]
    _, report = convert_both_ways(model(), **options)
    assert list(chosen(report)) == [KEYS[0], KEYS[1], KEYS[3]] and report.bytes_after <= 103_000
    # This caller vouches only for the layers of the first plan.
    report = loadquant.quantize_state_dict(model(), checked=True, **options)
    assert list(chosen(report)) == [KEYS[1], KEYS[3]] and "over-budget" in report.warning_codes


@pytest.mark.parametrize("scale", [1e-5, 2e-6, 2e-8])
@pytest.mark.parametrize("format", [format for format in WRITTEN if format != "mxfp4"])
def test_tiny_weights_keep_the_usual_error_of_a_ggml_type(format, scale, tmp_path):
    state = {"tiny.weight": random_weight(8, 256, scale=scale), "usual.weight": random_weight(8, 256)}
    source, output = save(state, tmp_path / "in.safetensors"), tmp_path / "out.gguf"
    report = loadquant.convert(source, output, format=format, **ALL)
    tiny, usual = (relative_error(read_gguf(output)[0][key][1], weight) for key, weight in state.items())
    assert chosen(report)["usual.weight"] == format and tiny < 4 * usual


def test_layers_that_an_engine_fuses_stay_together():
    keys = [f"model.layers.0.self_attn.{name}_proj.weight" for name in "koqv"]
    _, report = convert_both_ways(model(keys[2], keys=keys), format="nvfp4", dialect="compressed-tensors", **ALL)
    assert list(chosen(report)) == [keys[1]] and "vLLM" in report.engines


def test_the_recipe_still_renames_and_casts_a_layer_that_stays():
    keys = ["a.fc", "b.fc", "c.fc"]
    recipe = {"version": 1, "layers": [{"match": "*", "bare": True}], "append_weight": "*.fc", "cast_rest": "bf16"}
    for dtype in (torch.bfloat16, torch.float32):
        source = {key: weight.to(dtype) for key, weight in model("b.fc", keys=keys).items()}
        state, _ = convert_both_ways(source, format="fp8", recipe=recipe)
        assert_same_bytes(state["b.fc.weight"], source["b.fc"].bfloat16())


def test_merge_and_transform_apply_once_to_a_layer_that_stays():
    state, seen = model(), []
    loadquant.quantize_state_dict(state, format="mxfp8", include=KEYS[3], **ALL)
    merge = dict.fromkeys([BAD, KEYS[3]], lambda weight: weight * 2)

    def transform(name, weight):
        seen.append(name)
        return weight * 4

    loadquant.quantize_state_dict(state, format="fp8", merge=merge, transform=transform, **ALL)
    assert (seen, merge) == (KEYS, {})
    assert_same_bytes(state[BAD], model()[BAD] * 8)
    assert relative_error(kitchen.decode(state, "blocks.3.fc"), model()[KEYS[3]] * 8) < 0.05


def test_requantizing_goes_on_without_rounding_a_layer_again():
    source = model()
    loadquant.quantize_state_dict(source, format="mxfp8", **ALL)
    state, report = convert_both_ways(source, format="nvfp4", requantize=True, **ALL)
    assert state[BAD] is source[BAD] and report["work"]["cpu_layers"] == report.converted == 4


def test_a_rank_refuses_since_the_others_would_keep_their_plan():
    state = model()
    with refused(ErrorCode.INACCURATE, tensor=BAD):
        loadquant.quantize_state_dict(state, format="fp8", reduce_amax=lambda *_: None, **ALL)
    assert_same_bytes(state[BAD], model()[BAD])
