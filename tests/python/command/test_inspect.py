"""`inspect`: a file's census, its faults, and how it differs from its source."""

import json

import kitchen
import pytest
import torch
from checkpoints import LAYERS, answer, run, save
from refusals import assert_mentions, refused
from tensors import random_weight, relative_error

import loadquant
from loadquant import ErrorCode

pytestmark = pytest.mark.usefixtures("command")

LAYER = LAYERS[0]


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source.safetensors")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


def encoded(format, layer=LAYER, **changes):
    """comfy-kitchen's layer, with some entries replaced or, for None, dropped."""
    state = kitchen.encode(layer, random_weight(256, 256), format)
    state |= {f"{layer}.{suffix}": tensor for suffix, tensor in changes.items()}
    return {name: tensor for name, tensor in state.items() if tensor is not None}


def faults_of(path, against=None):
    return [(fault["name"], fault["code"]) for fault in loadquant.inspect(path, against).faults]


def test_census_and_errors_against_the_source(tmp_path, out):
    original = {
        f"blocks.{seed}.mlp.weight": random_weight(256, 256, seed=seed) for seed in range(len(kitchen.ALL_FORMATS))
    }
    state, expected = {"norm.weight": torch.ones(256)}, []
    for (name, weight), format in zip(original.items(), kitchen.ALL_FORMATS):
        layer = name.removesuffix(".weight")
        state |= kitchen.encode(layer, weight, format)
        expected.append((relative_error(kitchen.decode(state, layer), weight), name, format))
    census = answer("inspect", save(out, state), "--against", save(tmp_path / "in.safetensors", original))

    assert census["formats"] == dict.fromkeys(kitchen.ALL_FORMATS, 1)
    assert (census["tensors"], census["bytes"]) == (len(state), sum(tensor.nbytes for tensor in state.values()))
    assert census["dtypes"]["F8_E5M2"] == {"tensors": 1, "bytes": 256 * 256}
    assert census["faults"] == []
    worst_first = [(pytest.approx(error, rel=1e-4), *rest) for error, *rest in sorted(expected, reverse=True)]
    assert [(row["error"], row["name"], row["format"]) for row in census["errors"]] == worst_first
    assert_mentions(run("inspect", out).stdout, len(original), len(state), *kitchen.ALL_FORMATS, "F8_E5M2")


def test_against_finds_swapped_nibbles_and_a_wrong_source(source, out, tmp_path):
    codes = encoded("nvfp4")[f"{LAYER}.weight"]
    save(out, encoded("nvfp4", weight=codes << 4 | codes >> 4))
    run("inspect", out)
    fault = answer("inspect", out, "--against", source, status=1)["faults"][0]
    assert (fault["name"], fault["code"]) == (f"{LAYER}.weight", "differs-from-source")
    assert_mentions(run("inspect", out, "--against", source, status=1).stdout, fault["name"], fault["message"])
    other = save(tmp_path / "other.safetensors", {"other.weight": torch.ones(4, 4)})
    with refused(ErrorCode.INVALID_FILE, other):
        loadquant.inspect(out, other)


def marked(format, fields, **changes):
    return encoded(format, comfy_quant=kitchen.marker_tensor(fields), **changes)


def filled(byte):
    return torch.full((256, 8), byte, dtype=torch.uint8)


def with_first_byte(format, suffix, byte):
    state = encoded(format)
    state[f"{LAYER}.{suffix}"].view(torch.uint8)[0, 0] = byte
    return state


ROTATED = {"format": "int8_tensorwise", "convrot": True}
H3_KEYS = {f"{name}_patch_proj.weight": torch.ones(4, 4) for name in ("video", "audio")}
EXPERTS = {"weight": torch.ones(2, 256, 256, dtype=torch.int8), "weight_scale": torch.ones(2, 256, 1)}
# A state dict, the header's markers, and the code of the first fault.
FAULTS = {
    "no marker": (encoded("fp8", comfy_quant=None), None, "scales-ignored"),
    "unidentified": (encoded("nvfp4", comfy_quant=None), None, "unknown-layout"),
    "no format": (marked("int8-convrot", {"convrot": True}), None, "invalid-marker"),
    "empty marker": (encoded("fp8", comfy_quant=torch.empty(0, dtype=torch.uint8)), None, "invalid-marker"),
    "zero marker": (encoded("fp8", comfy_quant=torch.zeros(9, dtype=torch.uint8)), None, "invalid-marker"),
    "marker not json": (encoded("fp8", comfy_quant=torch.ones(9, dtype=torch.uint8)), None, "invalid-marker"),
    "no scale": (encoded("mxfp8", weight_scale=None), None, "invalid-layer"),
    "no second scale": (encoded("nvfp4", weight_scale_2=None), None, "invalid-layer"),
    "wrong marker": (marked("int8", {"format": "nvfp4"}), None, "invalid-layer"),
    "marked floats": (encoded("fp8", weight=random_weight(256, 256)), None, "unknown-layout"),
    "marker alone": (encoded("fp8", weight=None, weight_scale=None), None, "stray-marker"),
    "wrong group": (marked("int8-convrot", ROTATED | {"convrot_groupsize": 100}), None, "invalid-layer"),
    "wrong height": (marked("mxfp8", {"format": "mxfp8", "orig_shape": [17, 256]}), None, "invalid-layer"),
    "flat row scales": (encoded("int8", weight_scale=torch.ones(256)), None, "engine-cannot-load"),
    "infinite scale": (encoded("fp8", weight_scale=torch.tensor(torch.inf)), None, "invalid-scale"),
    "nan block scale": (encoded("mxfp8", weight_scale=filled(0xFF)), None, "invalid-scale"),
    "nan e4m3 scale": (with_first_byte("nvfp4", "weight_scale", 0x7F), None, "invalid-scale"),
    "legacy, no flag": (
        encoded("fp8", comfy_quant=None, weight_scale=None, scale_weight=torch.tensor(1.0)),
        None,
        "scales-ignored",
    ),
    "rotated experts": (marked("int8", ROTATED, **EXPERTS), None, "engine-cannot-load"),
    "block embedding": (encoded("mxfp8", "model.embed_tokens"), None, "engine-cannot-load"),
    "packed for detection": (encoded("nvfp4", "condition_proj") | H3_KEYS, None, "shape-changed"),
    "diffusers' names": (encoded("fp8", "single_transformer_blocks.0.attn.to_q"), None, "diffusers-names"),
    "stale header": (encoded("fp8"), {LAYER: {"format": "float8_e5m2"}}, "invalid-marker"),
    "header for no layer": (encoded("fp8"), {"gone": {"format": "nvfp4"}}, "stray-marker"),
    "nan code": (with_first_byte("fp8", "weight", 0x7F), None, "non-finite"),
    "nan code in a block": (with_first_byte("mxfp8", "weight", 0xFF), None, "non-finite"),
    "zero scale": (encoded("fp8", weight_scale=torch.tensor(0.0)), None, "invalid-scale"),
    "zero row scale": (encoded("int8", weight_scale=torch.arange(256.0)[:, None]), None, "invalid-scale"),
    "zero second scale": (encoded("nvfp4", weight_scale_2=torch.tensor(0.0)), None, "invalid-scale"),
    "zero block scales": (encoded("mxfp8", weight_scale=filled(0)), None, "invalid-scale"),
    "nan input scale": (encoded("fp8", input_scale=torch.tensor(torch.nan)), None, "invalid-scale"),
    "zero input scale": (encoded("fp8", input_scale=torch.tensor(0.0)), None, "invalid-scale"),
    "nan bias": (encoded("fp8", bias=torch.full((256,), torch.nan)), None, "non-finite"),
    "int8 alone": (encoded("int8", comfy_quant=None, weight_scale=None), None, "unknown-layout"),
    "fp8 that lost its scale": (encoded("fp8", comfy_quant=None, weight_scale=None), None, "unknown-layout"),
    "unknown format": (marked("int8", {"format": "int8_blockwise"}), None, "unloadable-format"),
    "lora": (encoded("fp8", "fc.lora_A") | encoded("fp8", "fc.lora_B"), None, "quantized-lora"),
    "overflow": (encoded("fp8", weight_scale=torch.tensor(1e37)), None, "non-finite"),
}


# What the message must name, where the code leaves the cause open.
NAMED = {
    "no scale": [f"{LAYER}.weight_scale"],
    "no second scale": [f"{LAYER}.weight_scale_2"],
    "wrong group": ["convrot_groupsize"],
    "wrong height": ["orig_shape"],
    "legacy, no flag": ["scaled_fp8"],
    "unknown format": ["int8_blockwise"],
}


@pytest.mark.parametrize("kind", FAULTS)
def test_inspect_names_each_fault(out, kind):
    state, markers, code = FAULTS[kind]
    save(out, state, markers and {"_quantization_metadata": json.dumps({"layers": markers})})
    fault = loadquant.inspect(out).faults[0]
    assert fault["code"] == code
    assert fault["name"].startswith(next(iter(markers or state)).rsplit(".", 1)[0])
    assert_mentions(fault["message"], *NAMED.get(kind, []))


@pytest.mark.parametrize(
    "kinds",
    [
        ["no format", "empty marker", "zero marker", "marker not json"],
        ["infinite scale", "zero scale", "zero block scales", "zero input scale"],
        ["flat row scales", "rotated experts", "block embedding"],
        ["unidentified", "marked floats", "int8 alone", "fp8 that lost its scale"],
    ],
    ids=lambda kinds: FAULTS[kinds[0]][2],
)
def test_causes_that_share_a_code_have_their_own_messages(out, kinds):
    messages = {loadquant.inspect(save(out, FAULTS[kind][0])).faults[0]["message"] for kind in kinds}
    assert len(messages) == len(kinds)


def test_a_zero_scale_over_a_zero_row_is_no_fault(out):
    state = encoded("int8")
    state[f"{LAYER}.weight"][5], state[f"{LAYER}.weight_scale"][5] = 0, 0
    assert faults_of(save(out, state)) == []


@pytest.mark.parametrize("value", [0, 1])
def test_a_zero_scale_is_a_fault_unless_its_tile_is_zero(out, value):
    codes, scales = torch.ones(256, 384), torch.ones(2, 3)
    codes[128:, 128:256], scales[1, 1] = value, 0
    state = {f"{LAYER}.weight": codes.to(torch.float8_e4m3fn), f"{LAYER}.weight_scale_inv": scales}
    assert ((f"{LAYER}.weight", "invalid-scale") in faults_of(save(out, state))) == bool(value)


WHOLE = {f"{layer}.weight": random_weight(256, 256) for layer in LAYERS[:2]}
WHOLE |= {f"{LAYER}.bias": random_weight(256), "norm.weight": torch.ones(256), "ids": torch.arange(9)}
# What is changed in a sound result, or for None removed; and the code of the first fault.
DIFFERENCES = {
    "missing layer": (f"{LAYERS[1]}.weight", None, "missing-tensor"),
    "missing bias": (f"{LAYER}.bias", None, "missing-tensor"),
    "nan bias": (f"{LAYER}.bias", torch.full((256,), torch.nan), "non-finite"),
    "zeroed norm": ("norm.weight", torch.zeros(256), "differs-from-source"),
    "zeroed layer": (f"{LAYERS[1]}.weight", torch.zeros(256, 256), "differs-from-source"),
    "changed integers": ("ids", torch.arange(1, 10), "differs-from-source"),
    "other shape": ("norm.weight", torch.ones(128), "not-in-source"),
}


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_against_finds_what_is_lost_or_spoiled(kind, out, tmp_path):
    source, sound = save(tmp_path / "in.safetensors", WHOLE), WHOLE | encoded("fp8")
    assert faults_of(save(out, sound), source) == []
    name, tensor, code = DIFFERENCES[kind]
    save(out, {key: value for key, value in (sound | {name: tensor}).items() if value is not None})
    faults = faults_of(out, source)
    assert faults[0] == (name, code)
    assert {faulty for faulty, _ in faults} == {name}
