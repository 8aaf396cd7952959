"""ggml's types in memory, judged by the real ggml and by the gguf package."""

import gguf
import pytest
import torch
from made_up_profiles import inputs_for, output_error, profile_for
from real_ggml import WRITTEN, Type, dequantize, empty_blocks, our_blocks, quantize, squared_error
from tensors import SOURCE_DTYPES, assert_same_bytes, chosen, decisions, quantized, random_weight, relative_error

import loadquant
from loadquant import ErrorCode, LoadquantError

DECODED = [*WRITTEN, "q5_1", "q5_0", "q4_1", "q3_k", "q2_k", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4"]
RECORD = "loadquant.ggml.layer.weight"


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("format", WRITTEN)
def test_the_error_on_real_weights_is_no_higher_than_ggmls(real_weights, format, is_weighted):
    weights = [weight[:96].bfloat16() for weight in real_weights.values() if weight.shape[1] % 256 == 0]
    assert len(weights) == 8
    for weight in weights:
        importance = random_weight(weight.shape[1], dtype=torch.float32, scale=1.5).exp() if is_weighted else None
        both = our_blocks(format, weight, importance), quantize(format, weight.float(), importance)
        ours, theirs = (squared_error(format, blocks, weight, importance) for blocks in both)
        assert ours < theirs


def awkward_rows():
    noise = random_weight(16, 512, dtype=torch.float32, scale=1)
    spike = noise.clone()
    spike[:, ::100] *= 300
    ternary, sparse = noise.round().clamp(-1, 1), noise * (noise.abs() > 2)
    signed = {"positive": noise.abs(), "negative": -noise.abs(), "near one": 1 + noise / 50}
    constant = {"zeros": noise * 0, "ones": noise * 0 + 1, "minus ones": noise * 0 - 1}
    scaled = {"tiny": noise * 1e-5, "vanishing": noise * 1e-38, "huge": noise * 2e4}
    return {"spike": spike, "ternary": ternary, "sparse": sparse, **signed, **constant, **scaled}


@pytest.mark.parametrize("name", awkward_rows())
@pytest.mark.parametrize("format", WRITTEN)
def test_awkward_values_fare_about_as_in_ggml(format, name):
    weight = awkward_rows()[name]
    one_column, one_run = torch.zeros(512), torch.zeros(512)
    one_column[7], one_run[32:64] = 1e30, 1e-30
    for importance in [None, torch.zeros(512), one_column, one_run]:
        # Whatever is said to matter, nothing else may be lost.
        assert dequantize(format, our_blocks(format, weight, importance)).isfinite().all()
    ours, theirs = (
        squared_error(format, blocks, weight) for blocks in (our_blocks(format, weight), quantize(format, weight))
    )
    assert ours <= 1.2 * theirs + 1e-4 * float(weight.double().square().sum())


@pytest.mark.parametrize("format", WRITTEN)
def test_a_plan_lq_encode_and_any_number_of_threads_agree(format):
    for dtype in SOURCE_DTYPES:
        weight = random_weight(2200, 1024, dtype=dtype)
        assert_same_bytes(
            our_blocks(format.upper(), weight, threads=3), quantized(weight, format, threads=1)["layer.weight"]
        )
    absmax = quantized(weight, format, scales="absmax")["layer.weight"]
    assert_same_bytes(our_blocks(format, weight, absmax=True), absmax)
    ratio = squared_error(format, absmax, weight) / squared_error(format, our_blocks(format, weight), weight)
    assert ratio == 1 if format == "q8_0" else 1.05 < ratio < 1.4


@pytest.mark.parametrize("format", WRITTEN)
@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e6])
def test_what_no_scale_can_hold_is_an_error(format, value):
    weight = random_weight(9, 256)
    weight[8, 255] = value
    with pytest.raises(LoadquantError, match=r"layer\.weight") as caught:
        quantized(weight, format)
    assert caught.value.code == ErrorCode.NON_FINITE


@pytest.mark.parametrize("name", DECODED)
def test_any_bytes_decode_as_in_ggml(name):
    noise = torch.randint(256, empty_blocks(name, (600, 512)).shape, generator=torch.Generator().manual_seed(0)).byte()
    blocks = noise.reshape(-1, gguf.GGML_QUANT_SIZES[Type[name.upper()]][1])
    blocks = blocks[dequantize(name, blocks).isfinite().all(1)][:900].reshape(3, 100, -1)
    state, metadata = {"layer.weight": blocks}, {RECORD: name}
    assert loadquant.dequantize_state_dict(state, "f32", metadata=metadata).converted == 1
    assert torch.equal(state["layer.weight"], dequantize(name, blocks))
    assert metadata == {}


@pytest.mark.parametrize("format", [*WRITTEN, "mxfp4", "nvfp4"])
def test_banks_are_written_and_read_back(format):
    bank = random_weight(3, 40, 256) * torch.tensor([1, 30, 0.1]).bfloat16()[:, None, None]
    state = {"blk.0.ffn_up_exps.weight": bank, "blk.0.attn_norm.weight": torch.ones(256)}
    metadata = {}
    report = loadquant.quantize_state_dict(state, format=format, dialect="ggml", metadata=metadata)
    assert (report["recipe"], metadata) == ("llama-cpp", {"loadquant.ggml.blk.0.ffn_up_exps.weight": format})
    theirs = dequantize(format, state["blk.0.ffn_up_exps.weight"])
    theirs *= state.get("blk.0.ffn_up_exps.scale", torch.ones(3))[:, None, None]
    assert max(map(relative_error, theirs, bank)) < 0.13
    for known in [metadata, None]:
        assert loadquant.quantize_state_dict(dict(state), format=format, dialect="ggml", metadata=known).converted == 0
    loadquant.dequantize_state_dict(state, "f32", metadata=metadata)
    assert torch.equal(state["blk.0.ffn_up_exps.weight"], theirs) and len(state) == 2


def test_blocks_without_their_record_are_left_whole_and_a_false_record_is_refused():
    state = quantized(random_weight(8, 256), "q8_0")
    report = loadquant.dequantize_state_dict(state)
    assert report.converted == 0 and "ggml's blocks" in report.warnings[0]
    with pytest.raises(LoadquantError, match=r"layer\.weight.*calls it 'q4_k'"):
        loadquant.dequantize_state_dict(state, metadata={RECORD: "q4_k"})
    with pytest.raises(LoadquantError, match=r"already q8_0.*set requantize"):
        loadquant.plan(
            state | {"b.weight": random_weight(8, 256)}, metadata={RECORD: "q8_0"}, recipe="all-linear", format="int8"
        )


def test_a_merge_reaches_blocks_and_leaves_no_false_record():
    weight, metadata = random_weight(16, 256), {}
    state = quantized(weight, "q8_0", metadata=metadata)
    merge = {"layer.weight": lambda values: 2 * values}
    loadquant.quantize_state_dict(state, metadata=metadata, recipe="all-linear", format="nvfp4", merge=merge)
    assert metadata == {}
    loadquant.dequantize_state_dict(state)
    assert relative_error(state["layer.weight"], 2 * weight) < 0.1


def test_a_misfit_takes_the_next_type():
    state = {f"{width}.weight": random_weight(8, width) for width in (256, 96, 48)}
    for format, next_type in {"q4_k": "q4_0", "q5_k": "q8_0", "q6_k": "q8_0"}.items():
        report = loadquant.plan(state, recipe="all-linear", format=format)
        assert chosen(report) == {"256.weight": format, "96.weight": next_type}
    assert list(chosen(loadquant.plan(state, recipe="all-linear", format="q4_k", loadable=["q4_k"]))) == ["256.weight"]


@pytest.mark.parametrize("format", WRITTEN)
def test_a_profile_beats_its_diagonal_which_beats_nothing(tmp_path, format):
    weight = random_weight(70, 512)
    profile = profile_for(tmp_path / "profile", {"layer.weight": weight})
    guided, plain = quantized(weight, format, profile=profile)["layer.weight"], our_blocks(format, weight)
    weighted = our_blocks(format, weight, inputs_for(512).square().mean(0))
    errors = [output_error(dequantize(format, blocks), weight) for blocks in (guided, weighted, plain)]
    assert errors[0] < 0.6 * errors[1] and errors[1] <= errors[2]


def llama_cpp_model():
    layers = ["attn_q", "attn_v", "ffn_down", "ffn_gate_inp", "ssm_conv1d"]
    names = ["token_embd", "output", *(f"blk.0.{layer}" for layer in layers)]
    return {f"{name}.weight": random_weight(32, 256) for name in names}


@pytest.mark.parametrize(
    ("options", "tables", "query", "others"),
    [
        ({"format": "q4_k"}, "q6_k", "q4_k", "q4_k"),
        ({"format": "q8_0"}, "q8_0", "q8_0", "q8_0"),
        ({"recipe": "llama-cpp-mixed"}, "q6_k", "q4_k", "q6_k"),
        # A caller that asks for FP4 blocks may know no others.
        ({"format": "mxfp4", "dialect": "ggml"}, None, "mxfp4", "mxfp4"),
    ],
)
def test_llama_cpps_names(options, tables, query, others):
    formats = [row["format"] for row in decisions(loadquant.plan(llama_cpp_model(), **options)).values()]
    assert formats == [tables, tables, query, others, others, None, None]


@pytest.mark.parametrize(("own", "rest"), [("q8_0", "q4_k"), ("int8", "nvfp4"), ("int8", "auto")])
def test_a_rule_has_its_own_format(own, rest):
    recipe = {"version": 1, "layers": [{"match": "a", "format": own}, {"match": "b"}]}
    state = {name: random_weight(32, 256) for name in ("a.weight", "b.weight")}
    report = loadquant.quantize_state_dict(state, recipe=recipe, format=rest, target="none")
    assert chosen(report) == {"a.weight": own} | ({} if rest == "auto" else {"b.weight": rest})
    assert not any("nothing is converted" in note for note in report.notes)


def test_going_back_to_floats_ignores_the_rules_formats():
    recipe = {"version": 1, "layers": [{"match": "a", "format": "q4_k"}, {"match": "b", "format": "int8"}]}
    state = {name: random_weight(32, 256) for name in ("a.weight", "b.weight")}
    loadquant.quantize_state_dict(state, recipe="all-linear", format="int8", target="none")
    loadquant.quantize_state_dict(state, recipe=recipe, format="bf16")
    assert {name: weight.dtype for name, weight in state.items()} == dict.fromkeys(
        ["a.weight", "b.weight"], torch.bfloat16
    )


@pytest.mark.parametrize(
    ("own", "options", "cause"),
    [
        ("int8", {"format": "q4_k"}, "both q4_k and int8"),
        ("q4_k", {"format": "mxfp8"}, "both q4_k and mxfp8"),
        ("int8", {"format": "q4_k", "dialect": "ggml"}, "no consumer loads int8 in the ggml dialect"),
        ("int8", {"format": "mxfp8", "dialect": "compressed-tensors"}, "one for all layers"),
        ("bf16", {}, "a rule's format is a quantized one"),
        ("Q4_K_M", {}, "llama-cpp-mixed"),
    ],
)
def test_a_rules_format_must_suit_the_dialect(own, options, cause):
    with pytest.raises(LoadquantError, match=cause):
        loadquant.plan(llama_cpp_model(), recipe={"version": 1, "layers": [{"match": "*", "format": own}]}, **options)
