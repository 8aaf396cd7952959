"""`inspect`: a file's census, its faults, and how it differs from its source."""

import json

import kitchen
import pytest
import torch
from checkpoints import LAYERS, answer, refusal, run, save
from tensors import random_weight, relative_error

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
    text = run("inspect", out).stdout
    assert f"{len(original)} quantized layers" in text and "No faults" in text


def test_against_finds_swapped_nibbles_and_a_wrong_source(source, out, tmp_path):
    codes = encoded("nvfp4")[f"{LAYER}.weight"]
    save(out, encoded("nvfp4", weight=codes << 4 | codes >> 4))
    run("inspect", out)
    assert "does not decode to its source" in run("inspect", out, "--against", source, status=1).stdout
    other = save(tmp_path / "other.safetensors", {"other.weight": torch.ones(4, 4)})
    assert "not its source" in refusal("inspect", out, "--against", other)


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
BANK = {"weight": torch.ones(2, 256, 256, dtype=torch.int8), "weight_scale": torch.ones(2, 256, 1)}
# A state dict, the header's markers, and what `inspect` must say.
FAULTS = {
    "no marker": (encoded("fp8", comfy_quant=None), None, "no marker"),
    "unidentified": (encoded("nvfp4", comfy_quant=None), None, "shapes alone cannot tell"),
    "no format": (marked("int8-convrot", {"convrot": True}), None, 'no "format"'),
    "empty marker": (encoded("fp8", comfy_quant=torch.empty(0, dtype=torch.uint8)), None, "empty"),
    "zero marker": (encoded("fp8", comfy_quant=torch.zeros(9, dtype=torch.uint8)), None, "all zeros"),
    "marker not json": (encoded("fp8", comfy_quant=torch.ones(9, dtype=torch.uint8)), None, "not a JSON"),
    "no scale": (encoded("mxfp8", weight_scale=None), None, "is missing"),
    "no second scale": (encoded("nvfp4", weight_scale_2=None), None, "weight_scale_2' is missing"),
    "wrong marker": (marked("int8", {"format": "nvfp4"}), None, "does not fit"),
    "marked floats": (encoded("fp8", weight=random_weight(256, 256)), None, "applied already"),
    "marker alone": (encoded("fp8", weight=None, weight_scale=None), None, "no quantized weight"),
    "wrong group": (marked("int8-convrot", ROTATED | {"convrot_groupsize": 100}), None, "convrot_groupsize"),
    "wrong height": (marked("mxfp8", {"format": "mxfp8", "orig_shape": [17, 256]}), None, "orig_shape"),
    "flat row scales": (encoded("int8", weight_scale=torch.ones(256)), None, "not a column"),
    "infinite scale": (encoded("fp8", weight_scale=torch.tensor(torch.inf)), None, "NaN or an infinity"),
    "nan block scale": (encoded("mxfp8", weight_scale=filled(0xFF)), None, "NaN or an infinity"),
    "legacy, no flag": (
        encoded("fp8", comfy_quant=None, weight_scale=None, scale_weight=torch.tensor(1.0)),
        None,
        "scaled_fp8",
    ),
    "rotated bank": (marked("int8", ROTATED, **BANK), None, "rotated expert bank"),
    "block embedding": (encoded("mxfp8", "model.embed_tokens"), None, "embedding"),
    "packed for detection": (encoded("nvfp4", "condition_proj") | H3_KEYS, None, "detect the model"),
    "diffusers' names": (encoded("fp8", "single_transformer_blocks.0.attn.to_q"), None, "diffusers"),
    "stale header": (encoded("fp8"), {LAYER: {"format": "float8_e5m2"}}, "disagree"),
    "header for no layer": (encoded("fp8"), {"gone": {"format": "nvfp4"}}, "no single layer"),
    "nan code": (with_first_byte("fp8", "weight", 0x7F), None, "decodes to a NaN"),
    "nan code in a block": (with_first_byte("mxfp8", "weight", 0xFF), None, "decodes to a NaN"),
    "zero scale": (encoded("fp8", weight_scale=torch.tensor(0.0)), None, "is zero"),
    "zero row scale": (encoded("int8", weight_scale=torch.arange(256.0)[:, None]), None, "is zero"),
    "zero second scale": (encoded("nvfp4", weight_scale_2=torch.tensor(0.0)), None, "is zero"),
    "zero block scales": (encoded("mxfp8", weight_scale=filled(0)), None, "scales are zero"),
    "nan input scale": (encoded("fp8", input_scale=torch.tensor(torch.nan)), None, "input scale"),
    "zero input scale": (encoded("fp8", input_scale=torch.tensor(0.0)), None, "input scale"),
    "nan bias": (encoded("fp8", bias=torch.full((256,), torch.nan)), None, "NaN"),
    "int8 alone": (encoded("int8", comfy_quant=None, weight_scale=None), None, "no scale"),
    "fp8 that lost its scale": (encoded("fp8", comfy_quant=None, weight_scale=None), None, "scale is missing"),
    "unknown format": (marked("int8", {"format": "int8_blockwise"}), None, "int8_blockwise"),
    "lora": (encoded("fp8", "fc.lora_A") | encoded("fp8", "fc.lora_B"), None, "LoRA"),
    "overflow": (encoded("fp8", weight_scale=torch.tensor(1e37)), None, "an infinity"),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_inspect_names_each_fault(out, kind):
    state, markers, cause = FAULTS[kind]
    save(out, state, markers and {"_quantization_metadata": json.dumps({"layers": markers})})
    fault = next(fault for fault in answer("inspect", out, status=1)["faults"] if cause in fault["message"])
    assert fault["name"].startswith(next(iter(markers or state)).rsplit(".", 1)[0])
    assert f"{fault['name']}: {fault['message']}" in run("inspect", out, status=1).stdout


def test_a_zero_scale_over_a_zero_row_is_no_fault(out):
    state = encoded("int8")
    state[f"{LAYER}.weight"][5], state[f"{LAYER}.weight_scale"][5] = 0, 0
    run("inspect", save(out, state))


WHOLE = {f"{layer}.weight": random_weight(256, 256) for layer in LAYERS[:2]}
WHOLE |= {f"{LAYER}.bias": random_weight(256), "norm.weight": torch.ones(256), "ids": torch.arange(9)}
# What is changed in a sound result, or for None removed; and what `inspect` must say of it.
DIFFERENCES = {
    "missing layer": (f"{LAYERS[1]}.weight", None, "the file does not"),
    "missing bias": (f"{LAYER}.bias", None, "the file does not"),
    "nan bias": (f"{LAYER}.bias", torch.full((256,), torch.nan), "NaN"),
    "zeroed norm": ("norm.weight", torch.zeros(256), "far from its source"),
    "zeroed layer": (f"{LAYERS[1]}.weight", torch.zeros(256, 256), "far from its source"),
    "changed integers": ("ids", torch.arange(1, 10), "differs from its source"),
    "other shape": ("norm.weight", torch.ones(128), "name and shape"),
}


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_against_finds_what_is_lost_or_spoiled(kind, out, tmp_path):
    source, sound = save(tmp_path / "in.safetensors", WHOLE), WHOLE | encoded("fp8")
    run("inspect", save(out, sound), "--against", source)
    name, tensor, cause = DIFFERENCES[kind]
    save(out, {key: value for key, value in (sound | {name: tensor}).items() if value is not None})
    faults = answer("inspect", out, "--against", source, status=1)["faults"]
    assert {fault["name"] for fault in faults} == {name}
    assert cause in faults[0]["message"]
