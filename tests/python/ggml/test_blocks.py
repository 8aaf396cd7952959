"""ggml's types in memory, judged by the gguf package."""

import pytest
import torch
from made_up_profiles import inputs_for, output_error, profile_for
from real_ggml import DECODED, WRITTEN, numpy_dequantize, our_blocks, random_blocks
from refusals import refused
from tensors import SOURCE_DTYPES, assert_same_bytes, quantized, random_weight, relative_error

import loadquant
from loadquant import ErrorCode

RECORD = "loadquant.ggml.layer.weight"
# The relative error on normally distributed weights, rounded up.
ERRORS = {"q8_0": 0.0055, "q6_k": 0.0175, "q5_k": 0.036, "q4_k": 0.072, "q4_0": 0.084, "mxfp4": 0.115, "nvfp4": 0.084}
ERRORS |= {"q5_1": 0.035, "q5_0": 0.042, "q4_1": 0.072, "iq4_nl": 0.075, "iq4_xs": 0.076, "q3_k": 0.148, "q2_k": 0.265}


@pytest.mark.parametrize("format", WRITTEN)
def test_a_plan_lq_encode_and_any_number_of_threads_agree(format):
    for dtype in SOURCE_DTYPES:
        # Threads share the work in bands of 2**20 values, and one dtype is enough to span two.
        weight = random_weight(1100 if dtype == torch.bfloat16 else 100, 1024, dtype=dtype)
        assert_same_bytes(
            our_blocks(format.upper(), weight, threads=3), quantized(weight, format, threads=1)["layer.weight"]
        )
    absmax = quantized(weight, format, scales="absmax")["layer.weight"]
    assert_same_bytes(our_blocks(format, weight, absmax=True), absmax)
    plain, searched = (
        relative_error(numpy_dequantize(format, it), weight) for it in (absmax, our_blocks(format, weight))
    )
    assert (plain == searched) if format == "q8_0" else (1.025 < plain / searched < (1.3 if format == "q2_k" else 1.18))


@pytest.mark.parametrize("format", WRITTEN)
@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e6])
def test_what_no_scale_can_hold_is_an_error(format, value):
    weight = random_weight(9, 256)
    weight[8, 255] = value
    with refused(ErrorCode.NON_FINITE, tensor="layer.weight"):
        quantized(weight, format)


@pytest.mark.parametrize("format", ["q5_1", "q4_1"])
def test_a_block_minimum_must_fit_f16(format):
    weight = random_weight(2, 32, dtype=torch.float32, scale=2e4).clamp(-65000, 65000)
    weight[:, :2] = torch.tensor([-65000.0, 65000.0])
    assert relative_error(numpy_dequantize(format, our_blocks(format, weight)), weight) < 0.13
    with refused(ErrorCode.NON_FINITE):
        our_blocks(format, 1.1 * weight)


@pytest.mark.parametrize("name", DECODED)
def test_any_bytes_decode_as_in_the_gguf_package(name):
    blocks = random_blocks(name, (3, 100, 768))
    state, metadata = {"layer.weight": blocks}, {RECORD: name}
    assert loadquant.dequantize_state_dict(state, "f32", metadata=metadata).converted == 1
    assert torch.equal(state["layer.weight"], numpy_dequantize(name, blocks))
    assert metadata == {}


@pytest.mark.parametrize("format", [*WRITTEN, "mxfp4", "nvfp4"])
def test_stacked_experts_are_written_and_read_back(format):
    experts = random_weight(3, 40, 256) * torch.tensor([1, 30, 0.1]).bfloat16()[:, None, None]
    state = {"blk.0.ffn_up_exps.weight": experts, "blk.0.attn_norm.weight": torch.ones(256)}
    metadata = {}
    report = loadquant.quantize_state_dict(state, format=format, dialect="ggml", metadata=metadata)
    assert (report["recipe"], metadata) == ("llama-cpp", {"loadquant.ggml.blk.0.ffn_up_exps.weight": format})
    theirs = numpy_dequantize(format, state["blk.0.ffn_up_exps.weight"])
    theirs *= state.get("blk.0.ffn_up_exps.scale", torch.ones(3))[:, None, None]
    assert max(map(relative_error, theirs, experts)) < ERRORS[format]
    for known in [metadata, None]:
        assert loadquant.quantize_state_dict(dict(state), format=format, dialect="ggml", metadata=known).converted == 0
    loadquant.dequantize_state_dict(state, "f32", metadata=metadata)
    assert torch.equal(state["blk.0.ffn_up_exps.weight"], theirs) and len(state) == 2


def test_blocks_without_their_record_are_left_whole_and_a_false_record_is_refused():
    state = quantized(random_weight(8, 256), "q8_0")
    report = loadquant.dequantize_state_dict(state)
    assert (report.converted, report.warning_codes) == (0, ["foreign-format"])
    with refused(ErrorCode.INVALID_TENSOR, "q4_k", tensor="layer.weight"):
        loadquant.dequantize_state_dict(state, metadata={RECORD: "q4_k"})
    state["b.weight"] = random_weight(8, 256)
    options = {"metadata": {RECORD: "q8_0"}, "recipe": "all-linear", "format": "int8"}
    with refused(ErrorCode.UNSUPPORTED, "q8_0", "requantize", tensor="layer.weight"):
        loadquant.plan(state, **options)
    assert loadquant.plan(state, requantize=True, **options).converted == 2


def test_a_merge_reaches_blocks_and_leaves_no_false_record():
    weight, metadata = random_weight(16, 256), {}
    state = quantized(weight, "q8_0", metadata=metadata)
    merge = {"layer.weight": lambda values: 2 * values}
    loadquant.quantize_state_dict(state, metadata=metadata, recipe="all-linear", format="nvfp4", merge=merge)
    assert metadata == {}
    loadquant.dequantize_state_dict(state)
    assert relative_error(state["layer.weight"], 2 * weight) < 0.1


@pytest.mark.parametrize("format", WRITTEN)
def test_a_profile_beats_its_diagonal_which_beats_nothing(tmp_path, format):
    weight = random_weight(70, 512)
    profile = profile_for(tmp_path / "profile", {"layer.weight": weight})
    calibrated, plain = quantized(weight, format, profile=profile)["layer.weight"], our_blocks(format, weight)
    weighted = our_blocks(format, weight, inputs_for(512).square().mean(0))
    errors = [output_error(numpy_dequantize(format, blocks), weight) for blocks in (calibrated, weighted, plain)]
    assert errors[0] < 0.6 * errors[1] and errors[1] <= errors[2]
