"""The format svdquant. comfy-kitchen decodes and multiplies what the library has encoded."""

import kitchen
import pytest
import torch
from checkpoints import answer
from made_up_profiles import LIMITED, entry_of, inputs_for, uneven_inputs, write_entries, write_profile
from made_up_timings import AMPERE, BLACKWELL, NOTHING_FASTER
from real_ggml import encode
from refusals import refused
from tensors import (
    SOURCE_DTYPES,
    assert_same_state,
    assert_untouched,
    chosen,
    decisions,
    layout,
    random_weight,
    relative_error,
)
from two_paths import convert_both_ways, read, save

import loadquant
from loadquant import ErrorCode

ROWS, WIDTH, KEY = 600, 512, "layer.weight"
WEIGHT = random_weight(ROWS, WIDTH)
TOKENS = uneven_inputs(WIDTH, seed=1)[:128]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    path = write_profile(tmp_path_factory.mktemp("profile") / "p", {KEY: uneven_inputs(WIDTH)}, metadata=LIMITED)
    return {"recipe": "all-linear", "target": "none", "format": "svdquant", "profile": path}


def quantized(options, weight=WEIGHT, **more):
    state = {KEY: weight}
    assert loadquant.quantize_state_dict(state, **options | more).converted == 1
    return state


def output_error(state, weight=WEIGHT):
    output = torch.nn.functional.linear(TOKENS, kitchen.svdquant_tensor(state, "layer"))
    return relative_error(output, TOKENS.double() @ weight.double().T)


def decoded(state):
    state = dict(state)
    loadquant.quantize_state_dict(state, format="f32")
    assert list(state) == [KEY]
    return state[KEY]


@pytest.mark.parametrize("dtype", SOURCE_DTYPES)
def test_the_layout_is_comfy_kitchens_in_memory_and_in_a_file(options, dtype):
    state, report = convert_both_ways({KEY: WEIGHT.to(dtype)}, **options)
    assert kitchen.marker(state, "layer") == {"format": "svdquant_w4a4"}
    del state["layer.comfy_quant"]
    assert layout(state) == {
        KEY: (torch.int8, (ROWS, WIDTH // 2)),
        f"{KEY}_scale": (torch.bfloat16, (WIDTH // 64, ROWS)),
        f"{KEY}_smooth_factor": (torch.bfloat16, (WIDTH,)),
        f"{KEY}_proj_down": (torch.bfloat16, (WIDTH, 32)),
        f"{KEY}_proj_up": (torch.bfloat16, (ROWS, 32)),
    }
    assert "needs-loadquant-nodes" in report.warning_codes and report.profile["smoothed"] == 1


def test_our_decoder_and_the_report_agree_with_comfy_kitchen(options):
    state = {KEY: WEIGHT}
    report, theirs = loadquant.quantize_state_dict(state, **options), kitchen.decode(state, "layer")
    assert relative_error(decoded(state), theirs) < 1e-6
    assert report.error["typical"] == pytest.approx(relative_error(theirs, WEIGHT), rel=0.1)


def test_it_has_a_fraction_of_the_error_of_int4_convrot_and_a_higher_rank_has_less(options):
    other = quantized(options, format="int4-convrot")
    output = kitchen.ck.convrot_w4a4_linear(TOKENS, other[KEY], other[f"{KEY}_scale"], None, convrot_groupsize=256)
    errors = [output_error(quantized(options, rank=rank)) for rank in (1, 16, 32, 128)]
    assert errors == sorted(errors, reverse=True)
    assert errors[2] < 0.2 * relative_error(output, TOKENS @ WEIGHT.float().T)


def test_the_branch_finds_directions_that_no_large_column_reveals(options, tmp_path):
    left, right = (random_weight(size, 8, dtype=torch.float32, scale=1, seed=size) for size in (ROWS, WIDTH))
    weight = left @ right.T
    # The search starts from these columns, because they are the largest. They share no direction with the others.
    weight[:, :64] = random_weight(ROWS, 1, dtype=torch.float32, scale=10, seed=3)
    profile = write_profile(tmp_path / "p", {KEY: inputs_for(WIDTH)})
    assert relative_error(decoded(quantized(options, weight, profile=profile)), weight) < 1e-3


def test_the_bytes_depend_on_neither_the_threads_nor_the_strides(options):
    expected = quantized(options, threads=1)
    assert_same_state(quantized(options, threads=3), expected)
    assert_same_state(quantized(options, WEIGHT.T.contiguous().T), expected)


@pytest.mark.parametrize("factor", [0, 1e-20, 1e-6, 1e4, 1e12])
def test_weights_of_any_size(options, factor):
    weight = WEIGHT.float() * factor
    state = quantized(options, weight)
    assert output_error(state, weight) < 0.04 if factor else not decoded(state).any()


def test_zero_rows_zero_columns_and_an_outlier(options):
    weight = WEIGHT.clone()
    weight[::3], weight[:, 64:200], weight[1, 1] = 0, 0, 6e4
    values = decoded(quantized(options, weight))
    values[1], weight[1] = 0, 0
    assert relative_error(values, weight) < 0.2


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_value_that_cannot_be_stored_is_refused(options, value):
    state = {KEY: WEIGHT.index_put((torch.tensor(ROWS - 1), torch.tensor(5)), torch.tensor(value).bfloat16())}
    before = dict(state)
    with refused(ErrorCode.NON_FINITE, tensor=KEY):
        loadquant.quantize_state_dict(state, **options)
    assert_untouched(state, before)


def test_it_needs_a_profile(options):
    with refused(ErrorCode.INVALID_OPTIONS, "svdquant", "profile"):
        quantized(options, profile=None)
    with refused(ErrorCode.UNSUPPORTED, "svdquant"):
        encode("svdquant", WEIGHT)


def test_a_plan_can_be_made_before_the_profile_but_does_not_run(options):
    pending = options | {"profile": None, "profile_pending": True}
    assert loadquant.plan({KEY: WEIGHT}, **pending).bytes_after == loadquant.plan({KEY: WEIGHT}, **options).bytes_after
    with refused(ErrorCode.INVALID_OPTIONS, "profile_pending", tensor=KEY):
        quantized(pending)


def test_layers_that_cannot_have_it_are_left_unquantized(options, tmp_path):
    shapes = {"a": (256, 256), "b": (256, 256), "c": (256, 256), "narrow": (256, 96), "small": (32, 256)}
    state = {f"{name}.weight": random_weight(*shape) for name, shape in shapes.items()}
    entries = {key: entry_of(inputs_for(weight.shape[1])) for key, weight in state.items() if key != "c.weight"}
    report = loadquant.plan(state, **options | {"profile": write_entries(tmp_path / "p", entries)})
    codes = [row["code"] for row in decisions(report).values()]
    assert codes == ["selected", "selected", "not-recorded", "unsupported-shape", "unsupported-shape"]
    assert "not-in-profile" in report.warning_codes


@pytest.mark.parametrize("change", [{"rank": 0}, {"rank": 257}, {"rank": 1.5}, {"rank": 32, "format": "w4a8"}])
def test_an_invalid_rank_is_refused(options, change):
    with refused(ErrorCode.INVALID_OPTIONS, "rank"):
        quantized(options, **change)


@pytest.mark.parametrize("engine", ["comfyui", "comfyui-0.38", "vllm", "llama.cpp"])
def test_an_engine_that_cannot_load_it_is_refused(options, engine):
    with refused(ErrorCode.UNSUPPORTED, "svdquant"):
        quantized(options, engine=engine)


@pytest.mark.parametrize("source", ["svdquant", "nvfp4"])
def test_requantizing_equals_decoding_first(options, source):
    """Both sides are smoothed, so the source's factors and branch must be combined with the target's."""
    state, target = quantized(options, format=source, smooth=True), {"svdquant": "nvfp4", "nvfp4": "svdquant"}[source]
    expected = decoded(quantized(options, decoded(state), format=target, smooth=True))
    loadquant.quantize_state_dict(state, **options | {"format": target, "requantize": True, "smooth": True})
    assert relative_error(decoded(state), expected) < 0.02


def test_requantizing_changes_only_another_rank(options):
    for rank, expected in (None, 16), (16, 16), (48, 48):
        state = quantized(options, rank=16)
        report = loadquant.quantize_state_dict(state, requantize=True, rank=rank, **options)
        assert (state[f"{KEY}_proj_up"].shape[1], report.converted) == (expected, expected != 16)


def test_a_result_that_keeps_such_a_layer_needs_the_nodes_too(options):
    state = quantized(options) | {"other.weight": WEIGHT}
    assert "needs-loadquant-nodes" in loadquant.plan(state, recipe="all-linear", format="int8").warning_codes


def test_a_merge_changes_the_whole_weight(options):
    state, change = quantized(options), random_weight(ROWS, WIDTH, dtype=torch.float32, seed=4)
    expected = decoded(state) + change
    loadquant.quantize_state_dict(state, merge={KEY: lambda weight: weight + change}, **options)
    assert output_error(state, expected) < 0.04


@pytest.mark.parametrize("suffix", ["_scale", "_smooth_factor", "_proj_down", "_proj_up"])
def test_a_damaged_layer_is_found(options, tmp_path, suffix):
    state, key = quantized(options), KEY + suffix
    for damaged in (state[key][1:], None):
        with refused(ErrorCode.INVALID_TENSOR, tensor=KEY):
            decoded({name: part for name, part in (state | {key: damaged}).items() if part is not None})
    for value in [torch.nan, *[0] * ("proj" not in suffix)]:
        damaged = state[key].clone()
        damaged.view(-1)[-2] = value
        assert loadquant.inspect(save(state | {key: damaged}, tmp_path / f"{value}.safetensors")).faults


def test_a_variant_with_shifted_inputs_is_not_decoded(options):
    marker = kitchen.marker_tensor({"format": "svdquant_w4a4", "act_unsigned": True})
    report = loadquant.plan(quantized(options) | {"layer.comfy_quant": marker}, format="bf16")
    assert decisions(report)[KEY]["code"] == "foreign-format"


@pytest.mark.parametrize(("timings", "is_mentioned"), [(AMPERE, True), (BLACKWELL, False), (NOTHING_FASTER, False)])
def test_auto_never_chooses_it_and_mentions_it_where_it_is_much_faster(options, timings, is_mentioned):
    measured = {name: timing for name, timing in timings.items() if name != "nvfp4"}
    report = loadquant.plan({KEY: WEIGHT}, **options | {"format": "auto"}, budget="30%", measured=measured)
    assert chosen(report) == {KEY: "w4a8"}
    assert ("faster-format" in report.note_codes) == is_mentioned


def test_the_table_has_its_true_size(options, tmp_path):
    entry = {"energy": torch.ones(4096), "directions": torch.zeros(4096, 1), "amax": torch.tensor(4.0)}
    profile = write_entries(tmp_path / "p", {KEY: entry | {"tokens": torch.tensor(4096)}})
    state = {KEY: torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")}
    report = loadquant.plan(state, **options | {"profile": profile})
    (row,) = (row for row in loadquant.formats() if row["needs_profile"])
    assert report.bytes_after / report.bytes_before == pytest.approx(row["size"], rel=1e-4)


def test_the_command(options, tmp_path):
    source, output = save({KEY: WEIGHT}, tmp_path / "in.safetensors"), tmp_path / "out.safetensors"
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    assert answer("convert", source, output, *flags, "--rank", 16)["converted"] == 1
    assert_same_state(read(output)[0], quantized(options, rank=16))
    assert loadquant.inspect(output, against=source).faults == []
