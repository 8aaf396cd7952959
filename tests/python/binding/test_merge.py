"""`merge`: every named weight is merged once, whatever the plan does with it."""

import json
import re
import weakref
from types import MappingProxyType

import numpy as np
import pytest
import torch
from refusals import refused
from tensors import ANY_MATRIX, assert_same_state, assert_untouched, random_weight, relative_error

import loadquant
from loadquant import ErrorCode

KEYS = [f"blocks.{block}.proj.weight" for block in range(3)]
NORM = "blocks.0.norm.weight"
SHAPE = 32, 256
CHANGE = random_weight(*SHAPE, dtype=torch.float32, seed=9)
# Each source's dialect and format.
STORED = [
    *(("comfy", format) for format in ["fp8", "mxfp8", "nvfp4", "int8", "int8-convrot", "int4-convrot", "w4a8"]),
    ("comfy-legacy", "fp8"),
]


def model():
    return {key: random_weight(*SHAPE, seed=seed) for seed, key in enumerate(KEYS)} | {NORM: random_weight(256)}


def convert(state, **options):
    return loadquant.quantize_state_dict(state, **{"recipe": ANY_MATRIX, "target": "none"} | options)


def converted(state, **options):
    state = dict(state)
    convert(state, **options)
    return state


def adding(keys=KEYS):
    """Functions that write into their argument, which must not be the source."""
    return {key: lambda weight: weight.add_(CHANGE if weight.ndim == 2 else 1) for key in keys}


def merged_by_hand(state, keys=KEYS):
    return state | {key: function(state[key].float().clone()) for key, function in adding(keys).items()}


def as_bf16(state):
    return {key: value.bfloat16() if value.dtype == torch.float32 else value for key, value in state.items()}


def test_converted_weights_are_rounded_once_and_kept_ones_are_merged_too():
    source, merge = model(), adding([*KEYS, NORM])
    state = converted(source, format="int8", keep_first=1, merge=merge)
    expected = merged_by_hand(model(), [*KEYS, NORM])
    expected |= as_bf16({key: expected[key] for key in (KEYS[0], NORM)})
    assert_same_state(state, converted(expected, format="int8", keep_first=1))
    assert_same_state(source, model())
    assert merge == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_with_no_gpu_everything_is_merged_in_its_own_dtype(dtype):
    source = {key: value.to(dtype) for key, value in model().items()}
    expected = {key: value.to(dtype) for key, value in merged_by_hand(source).items()}
    assert_same_state(converted(source, merge=adding()), expected)


def test_numpy_arrays_are_merged():
    source = {key: value.half().numpy() for key, value in model().items()}
    state = converted(source, format="int8", exclude=KEYS[0])
    convert(state, format="f16", merge={key: lambda weight: weight + CHANGE.numpy() for key in KEYS})
    assert {value.dtype for value in state.values()} == {np.dtype("float16")}
    for key in KEYS:
        assert relative_error(torch.tensor(state[key]), torch.tensor(source[key]) + CHANGE) < 0.01


@pytest.mark.parametrize("scale", ["weight_scale_inv", "scale_weight"])
def test_another_tool_s_fp8_is_decoded_with_its_scale(scale):
    codes = (100 * model()[KEYS[0]]).to(torch.float8_e4m3fn)
    factors = torch.full((1, 2) if scale == "weight_scale_inv" else (), 0.01)
    state = converted({KEYS[0]: codes, f"blocks.0.proj.{scale}": factors}, merge=adding(KEYS[:1]))
    assert list(state) == KEYS[:1] and relative_error(state[KEYS[0]], codes.float() / 100 + CHANGE) < 0.01


def test_transform_gets_the_merged_weight():
    state = converted(model(), format="int8", merge=adding(), transform=lambda _, weight: 2 * weight)
    doubled = {key: 2 * merged_by_hand(model())[key] for key in KEYS}
    assert_same_state(state, converted(model() | doubled, format="int8"))


@pytest.mark.parametrize(("dialect", "stored"), STORED)
@pytest.mark.parametrize("format", ["auto", "bf16", "int8"])
def test_quantized_weights_are_decoded_with_their_scales(dialect, stored, format):
    source = converted(model(), dialect=dialect, format=stored)
    expected = merged_by_hand(converted(source, format="bf16"))
    expected = converted(expected, format="int8") if format == "int8" else as_bf16(expected)
    assert_same_state(converted(source, format=format, merge=adding()), expected)


@pytest.mark.parametrize(("dialect", "stored"), STORED)
def test_the_layers_that_are_not_named_stay_as_they_are(dialect, stored):
    source = converted(model(), dialect=dialect, format=stored)
    state = converted(source, merge=adding(KEYS[2:]))
    others = {key: value for key, value in source.items() if not key.startswith("blocks.2.")}
    assert_untouched(state, others | {KEYS[2]: state[KEYS[2]]})


def test_the_header_stops_calling_a_decoded_layer_quantized():
    source = converted(model(), format="nvfp4")
    markers = {key: json.loads(bytes(value.tolist())) for key, value in source.items() if key.endswith("comfy_quant")}
    layers = {key.removesuffix(".comfy_quant"): marker for key, marker in markers.items()}
    metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    unmarked = {key: value for key, value in source.items() if key not in markers}
    state = converted(unmarked, metadata=metadata, merge=adding(KEYS[:1]))
    assert "blocks.0" not in metadata.get("_quantization_metadata", "")
    expected = as_bf16(merged_by_hand(converted(source, format="bf16"), KEYS[:1]))
    assert_same_state(converted(state, format="bf16", metadata=metadata), expected)


def is_ignored(layer, config):
    """compressed-tensors takes each entry as a name, or after "re:" as a regular expression."""
    return any(re.match(entry[3:], layer) if entry.startswith("re:") else entry == layer for entry in config["ignore"])


def test_an_engine_layer_needs_a_new_config_and_gets_a_true_one():
    source, options = model(), {"dialect": "compressed-tensors", "format": "nvfp4"}
    config = convert(source, **options).config
    state, merge = dict(source), adding([KEYS[0] + "_packed", KEYS[1] + "_packed"])
    with refused(ErrorCode.INVALID_OPTIONS, "dialect"):
        convert(state, source_config=config, merge=merge)
    assert_untouched(state, source)
    new_config = convert(state, **options, source_config=config, keep_first=1, merge=merge).config
    assert [is_ignored(f"blocks.{block}.proj", new_config) for block in range(2)] == [True, False]
    assert KEYS[1] + "_packed" in state and merge == {}
    expected = merged_by_hand(converted(source, format="bf16", source_config=config), KEYS[:2])
    convert(state, format="bf16", source_config=new_config)
    assert all(relative_error(state[key], expected[key]) < 0.1 for key in KEYS)


@pytest.mark.parametrize("stored", ["bf16", "fp8"])
@pytest.mark.parametrize("hook", ["merge", "progress"])
@pytest.mark.parametrize("stop", range(3))
def test_a_second_call_merges_only_what_the_first_did_not(stored, hook, stop):
    source, options = converted(model(), format=stored), {"format": "int8", "exclude": KEYS[0]}
    state, merge, calls = dict(source), adding(), []

    def fail_once(result):
        calls.append(None)
        if len(calls) == stop + 1:
            raise KeyboardInterrupt
        return result

    if hook == "merge":
        merge = {key: lambda weight, add=add: fail_once(add(weight)) for key, add in merge.items()}
    progress = (lambda *_: fail_once(None)) if hook == "progress" else None
    with pytest.raises(KeyboardInterrupt):
        convert(state, **options, merge=merge, progress=progress)
    convert(state, **options, merge=merge)
    assert_same_state(state, converted(source, **options, merge=adding()))


def test_one_layer_is_in_floats_at_a_time():
    state, copies, seen = converted(model(), format="fp8"), [], []
    sources = [weakref.ref(state[key]) for key in KEYS]

    def count(weight):
        copies.append(weakref.ref(weight))
        decoded = sum(state[key].dtype == torch.bfloat16 for key in KEYS)
        seen.append((decoded, *(sum(ref() is not None for ref in refs) for refs in (copies, sources))))
        return weight

    convert(state, format="int8", merge=dict.fromkeys(KEYS, count))
    assert seen == [(1, 1, 2), (1, 1, 1), (1, 1, 0)]


def unknown_format():
    marker = torch.tensor(list(b'{"format": "a_future_one"}'), dtype=torch.uint8)
    codes = torch.ones(256, 256, dtype=torch.int8)
    return {"odd.weight": codes, "odd.weight_scale": torch.ones(()), "odd.comfy_quant": marker}


CODES = CHANGE.to(torch.float8_e4m3fn)
REFUSED = {
    "absent": ({}, ErrorCode.INVALID_ARGUMENT),
    "no tensor": ({"odd.weight": 1.0}, ErrorCode.INVALID_TENSOR),
    "integers": ({"odd.weight": torch.ones(256, dtype=torch.int32)}, ErrorCode.UNSUPPORTED),
    "meta": ({"odd.weight": torch.ones(256, 256, device="meta")}, ErrorCode.UNSUPPORTED),
    "unknown format": (unknown_format(), ErrorCode.UNSUPPORTED),
    "float scale": ({"odd.weight": CODES, "odd.weight_scale": 0.01}, ErrorCode.UNSUPPORTED),
    "a scale": ({"odd.weight": CODES, "odd.weight_scale": torch.ones(())}, ErrorCode.UNSUPPORTED),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_merged_is_refused_before_any_work(case):
    entries, code = REFUSED[case]
    key = "odd.weight_scale" if case == "a scale" else "odd.weight"
    source, merge = model() | entries, adding([*KEYS, key])
    state = dict(source)
    with refused(code, tensor=key):
        convert(state, format="int8", keep_first=1, merge=merge)
    assert_untouched(state, source)
    assert len(merge) == 4


def test_codes_in_a_float_dtype_are_not_taken_for_the_weight():
    codes = (100 * model()[KEYS[0]]).to(torch.float8_e4m3fn).bfloat16()
    state = {KEYS[0]: codes, KEYS[0] + "_scale": torch.tensor(0.01)}
    with refused(ErrorCode.UNSUPPORTED, "weight_scale", tensor=KEYS[0]):
        convert(state, format="bf16", merge=adding(KEYS[:1]))
    assert state[KEYS[0]] is codes
    assert converted({KEYS[0]: codes}, format="bf16", merge=adding(KEYS[:1]))[KEYS[0]] is not codes


@pytest.mark.parametrize("result", [None, CHANGE[:8], CHANGE.int(), CHANGE.numpy()], ids=lambda _: "")
@pytest.mark.parametrize("format", ["auto", "int8"])
def test_a_wrong_result_is_refused(result, format):
    with refused(ErrorCode.INVALID_ARGUMENT, "256", tensor=KEYS[0]):
        convert(model(), format=format, merge={KEYS[0]: lambda _: result})


def test_a_wrong_merge_argument_is_named():
    with refused(ErrorCode.INVALID_ARGUMENT, "merge", "mappingproxy"):
        convert(model(), merge=MappingProxyType(adding()))
    with refused(ErrorCode.INVALID_ARGUMENT, "merge", "Tensor", tensor=NORM):
        convert(model(), merge={NORM: CHANGE})


@pytest.mark.parametrize(
    ("beside", "function", "code"),
    [
        ({"pre_quant_scale": torch.full((64,), 2.0)}, lambda weight: weight + 1, ErrorCode.UNSUPPORTED),
        ({}, lambda weight: weight * torch.nan, ErrorCode.INVALID_TENSOR),
        ({}, lambda weight: weight + 1e6, ErrorCode.INVALID_TENSOR),
    ],
    ids=["pre_quant_scale", "NaN", "beyond F16"],
)
def test_a_merge_that_would_spoil_a_kept_weight_is_an_error(beside, function, code):
    parts = {"weight": random_weight(64, 64, dtype=torch.float16)} | beside
    source = {f"fc.{name}": part for name, part in parts.items()}
    state = dict(source)
    with refused(code, *beside, tensor="fc.weight"):
        loadquant.quantize_state_dict(state, target="none", merge={"fc.weight": function})
    assert_untouched(state, source)


@pytest.mark.parametrize("kind", [torch.Tensor.clone, lambda tensor: tensor.numpy().copy()], ids=["torch", "numpy"])
def test_a_function_that_works_in_place_does_not_write_to_a_float32_source(kind):
    original = random_weight(*SHAPE, dtype=torch.float32)
    source = {key: kind(original) for key in KEYS}
    converted(source, format="int8", keep_first=1, merge=dict.fromkeys(KEYS, lambda weight: weight.__iadd__(1)))
    assert all(torch.equal(torch.as_tensor(source[key]), original) for key in KEYS)


def test_the_float32_copy_s_memory_is_used_again_only_once_nothing_refers_to_it():
    addresses, views = [], []

    def note(weight):
        addresses.append(weight.data_ptr())
        views.append(weight.numpy()[1:] if len(addresses) == 1 else None)
        return weight

    converted(model(), format="int8", merge=dict.fromkeys(KEYS, note))
    assert addresses[0] != addresses[1] == addresses[2]
    assert torch.equal(torch.tensor(views[0]), model()[KEYS[0]][1:].float())


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_layer_keeps_its_input_scale_and_full_precision_only_in_the_format_that_it_had(format):
    marker = list(b'{"format": "float8_e4m3fn", "full_precision_matrix_mult": true}')
    settings = {"comfy_quant": torch.tensor(marker, dtype=torch.uint8), "input_scale": torch.tensor(0.1)}
    settings = {f"blocks.0.proj.{name}": tensor for name, tensor in settings.items()}
    source = converted(model(), format="fp8")
    expected = converted(source, format=format, merge=adding()) | (settings if format == "fp8" else {})
    assert_same_state(converted(source | settings, format=format, merge=adding()), expected)


def test_a_percentage_does_not_count_a_bundled_vae():
    weights = {f"model.diffusion_model.{key}": model()[key] for key in KEYS}
    source = converted(weights, format="int8")
    bundle, merge = source | {"vae.conv.weight": torch.zeros(64, 64, 3, 3)}, adding(weights)
    state = converted(bundle, recipe="all-linear", budget="80%", target="sm_120", merge=merge)
    del state["vae.conv.weight"]
    assert sum(value.nbytes for value in state.values()) <= 0.8 * sum(value.nbytes for value in source.values())


def test_the_report_has_the_size_before_decoding():
    state = converted(model(), format="int8")
    before = sum(value.nbytes for value in state.values())
    report = loadquant.quantize_state_dict(state, recipe="all-linear", format="int8", merge=adding())
    assert (report.bytes_before, report.bytes_after) == (before, sum(value.nbytes for value in state.values()))


def test_a_sparse_tensor_does_not_stop_a_merge():
    state = converted(model(), format="int8") | {"mask": torch.eye(4).to_sparse()}
    report = loadquant.quantize_state_dict(state, recipe="all-linear", format="int8", merge=adding())
    assert report.converted and "requantized" in report.note_codes


def test_a_percentage_is_of_the_size_before_decoding():
    source = converted(model(), format="int8")
    state = converted(source, budget="80%", target="sm_120", merge=adding())
    assert sum(value.nbytes for value in state.values()) <= 0.8 * sum(value.nbytes for value in source.values())
