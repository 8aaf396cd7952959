"""GGUF files in and out, judged by the gguf package."""

import re
import struct
import subprocess

import gguf
import manifests
import pytest
import torch
from real_ggml import WRITTEN, Type, dequantize, empty_blocks, our_blocks, quantize, read_gguf, write_gguf
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensors import assert_same_state, quantized, random_weight, relative_error

import loadquant
from loadquant import LoadquantError

WEIGHT = random_weight(24, 512, dtype=torch.float32)


def blocks(name, weight=WEIGHT):
    return name, quantize(name, weight)


def describe(writer):
    writer.add_custom_alignment(64)
    writer.add_string("config", "{} é")
    for number, kind in enumerate(
        ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float64"]
    ):
        getattr(writer, f"add_{kind}")(f"own.{kind}", number)
    writer.add_bool("own.flag", True)
    writer.add_array("own.words", ["a", "", "ü"])
    writer.add_array("own.nested", [[1, 2], [3]])


@pytest.mark.parametrize("format", WRITTEN)
def test_gguf_to_gguf_keeps_all_else_whole(tmp_path, format):
    kept = {"norm.weight": torch.ones(7), "ids": torch.arange(5).int(), "five": torch.ones(1, 2, 1, 3, 3).half()}
    kept |= {"old.weight": blocks("q3_k"), "odd.weight": ("iq2_xxs", empty_blocks("iq2_xxs", (2, 256)))}
    source = write_gguf(tmp_path / "in.gguf", {"a.weight": WEIGHT.bfloat16(), **kept}, "own", describe)
    report = loadquant.convert(source, tmp_path / "out.GGUF", recipe="all-linear", format=format)
    assert report.converted == 1 and "iq2_xxs" in report.warnings[0]
    (before, old_fields), (after, fields) = read_gguf(source), read_gguf(tmp_path / "out.GGUF")
    assert list(after) == list(before)
    assert all(after[key][0] == before[key][0] and torch.equal(after[key][1], before[key][1]) for key in kept)
    assert after["a.weight"][0] == format
    assert torch.equal(after["a.weight"][1], dequantize(format, our_blocks(format, WEIGHT.bfloat16())))
    assert list(fields.items())[: len(old_fields)] == list(old_fields.items())
    inspection = loadquant.inspect(tmp_path / "out.GGUF", against=source)
    assert inspection["faults"] == [] and inspection["formats"] == {format: 1, "q3_k": 1, "iq2_xxs": 1}


def test_the_size_of_every_type_is_that_of_the_gguf_package(tmp_path):
    # Q8_1 is for activations, and the package and ggml disagree on its size.
    kinds = [kind for kind in Type if gguf.GGML_QUANT_SIZES[kind][0] > 1 and kind != Type.Q8_1]
    tensors = {f"{kind.name}.weight": (kind.name, empty_blocks(kind.name, (2, 512))) for kind in kinds}
    read = loadquant.read_gguf(write_gguf(tmp_path / "all.gguf", tensors))
    assert_same_state(read.tensors, {key: data for key, (_, data) in tensors.items()})
    assert set(read.decoded_shapes.values()) == {(2, 512)}


@pytest.mark.parametrize("format", ["int8-convrot", "fp8", "mxfp8", "nvfp4", "w4a8", "int4-convrot"])
def test_gguf_to_a_comfy_format_is_that_of_its_decoded_values(tmp_path, format):
    tensors = {"layer.weight": blocks("q8_0"), "head.weight": blocks("q5_1"), "layer.bias": torch.ones(24)}
    source, out = write_gguf(tmp_path / "in.gguf", tensors, describe=describe), tmp_path / "out.safetensors"
    report = loadquant.convert(source, out, recipe="all-linear", format=format)
    expected = quantized(dequantize(*tensors["layer.weight"]), format)
    expected |= {"head.weight": dequantize(*tensors["head.weight"]).bfloat16(), "layer.bias": torch.ones(24)}
    assert_same_state(load_file(out), expected)
    assert any("losses of both formats add up" in warning for warning in report.warnings)
    with safe_open(out, "pt") as file:
        assert file.metadata() == {"general.architecture": "flux", "config": "{} é"}


def test_tensors_that_comfyui_ggufs_converter_has_reshaped(tmp_path):
    weights = {
        "a.weight": WEIGHT.reshape(192, 64),
        "b.weight": WEIGHT.reshape(192, 64),
        "c.weight": WEIGHT.reshape(96, 32, 2, 2),
    }
    names = dict(zip(weights, ["q8_0", "q4_k", "q8_0"]))
    tensors = {key: blocks(name, WEIGHT.reshape(-1, 256)) for key, name in names.items()}

    def shapes(writer):
        for key, weight in weights.items():
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(weight.shape))

    source, out = write_gguf(tmp_path / "in.gguf", tensors, "sdxl", shapes), tmp_path / "out.safetensors"
    loadquant.convert(source, out, recipe="all-linear", format="int8")
    state = load_file(out)
    assert [state[key].dtype for key in weights] == [torch.int8, torch.bfloat16, torch.bfloat16]
    loadquant.dequantize_state_dict(state)
    assert max(relative_error(state[key], weight) for key, weight in weights.items()) < 0.08
    assert loadquant.inspect(out, against=source)["faults"] == []
    loadquant.convert(source, tmp_path / "out.gguf", recipe="all-linear", format="q4_0", requantize=True)
    assert loadquant.read_gguf(tmp_path / "out.gguf").decoded_shapes == {key: it.shape for key, it in weights.items()}
    assert loadquant.inspect(tmp_path / "out.gguf", against=out)["faults"] == []


def test_safetensors_to_gguf_and_back(tmp_path):
    state = {
        "a.weight": WEIGHT.bfloat16(),
        "a.bias": random_weight(24),
        "flag": torch.zeros(0),
        "one": torch.tensor(2.0),
    }
    save_file(state, tmp_path / "in.safetensors", {"general.alignment": "text", "note": "kept"})
    report = loadquant.convert(tmp_path / "in.safetensors", tmp_path / "a.gguf", recipe="all-linear")
    assert "no architecture" in report.warnings[-1]
    tensors, fields = read_gguf(tmp_path / "a.gguf")
    assert {key: kind for key, (kind, _) in tensors.items()} == dict.fromkeys(state, "f32") | {"a.weight": "q8_0"}
    assert {key: value for key, (_, value) in fields.items()} == {
        **{"note": "kept", "general.quantization_version": 2, "general.file_type": gguf.LlamaFileType.MOSTLY_Q8_0}
    }
    # Ollama's files have no ending.
    loadquant.convert((tmp_path / "a.gguf").rename(tmp_path / "sha256-00"), tmp_path / "back.safetensors", format="f32")
    back = load_file(tmp_path / "back.safetensors")
    assert back.keys() == tensors.keys() and all(torch.equal(back[key], tensors[key][1]) for key in back)


@pytest.mark.parametrize("format", ["bf16", "int8"])
@pytest.mark.parametrize("scale", ["weight_scale", "scale_weight", "scale"])
def test_a_scale_beside_blocks_stays_in_gguf(tmp_path, scale, format):
    source = write_gguf(tmp_path / "in.gguf", {"a.weight": blocks("q8_0"), f"a.{scale}": torch.tensor([0.02])})
    with pytest.raises(LoadquantError, match=f"'a.{scale}' stands beside its blocks"):
        loadquant.convert(source, tmp_path / "out.safetensors", recipe="all-linear", format=format)
    loadquant.convert(source, tmp_path / "out.gguf", recipe="all-linear", format="q4_k", requantize=True)
    assert f"a.{scale}" in read_gguf(tmp_path / "out.gguf")[0]


def test_bf16_stays_only_where_comfyui_gguf_decodes_it(tmp_path):
    state = {f"double_blocks.0.img_attn.{name}.weight": random_weight(256, 256) for name in ["qkv", "proj"]}
    state |= {"double_blocks.0.img_attn.norm.key_norm.scale": torch.ones(128), "img_in.weight": random_weight(256, 64)}
    save_file(state | {"own_convolution.weight": random_weight(32, 32, 3, 3)}, source := tmp_path / "in.safetensors")
    loadquant.convert(source, tmp_path / "out.gguf")
    tensors, _ = read_gguf(tmp_path / "out.gguf")
    assert (tensors["img_in.weight"][0], tensors["own_convolution.weight"][0]) == ("bf16", "f32")


def test_an_fp8_file_needs_requantize_and_leaves_no_fp8(tmp_path):
    state = quantized(WEIGHT, "fp8") | {"table": WEIGHT.to(torch.float8_e4m3fn), "b.weight": WEIGHT.clone()}
    state |= {"norm.weight": torch.ones(8).to(torch.float8_e4m3fn), "b.bias": torch.ones(24).to(torch.float8_e5m2)}
    save_file(state, source := tmp_path / "in.safetensors")
    with pytest.raises(LoadquantError, match="set requantize"):
        loadquant.convert(source, tmp_path / "out.gguf", recipe="all-linear")
    loadquant.convert(source, tmp_path / "out.gguf", recipe="all-linear", requantize=True)
    tensors, _ = read_gguf(tmp_path / "out.gguf")
    assert {key: kind for key, (kind, _) in tensors.items()} == {
        "layer.weight": "q8_0",
        "b.weight": "q8_0",
        **dict.fromkeys(["table", "norm.weight", "b.bias"], "f32"),
    }
    assert relative_error(tensors["layer.weight"][1], WEIGHT) < 0.03


@pytest.mark.parametrize(
    ("more", "output", "options", "cause"),
    [
        ({}, "out.safetensors", {"format": "q4_k"}, r"name a \.gguf file"),
        ({}, "out.gguf", {"format": "int8"}, "no consumer loads int8 in the ggml dialect.*nvfp4 in memory only"),
        ({}, "out.gguf", {"format": "nvfp4"}, "tensor scale that most loaders ignore"),
        ({}, "out.gguf", {"dialect": "comfy"}, "leave the dialect out"),
        ({"x" * 128: torch.ones(1)}, "out.gguf", {}, "127 bytes at most"),
        ({"mask": torch.ones(2).bool()}, "out.gguf", {}, "'mask'.*BOOL, and GGUF has no such type"),
        ({"b.qweight": torch.ones(4, 8).int(), "b.scales": torch.ones(1, 8)}, "out.gguf", {}, "GPTQ"),
    ],
)
def test_what_no_loader_would_read_is_not_written(tmp_path, more, output, options, cause):
    save_file({"a.weight": WEIGHT, **more}, tmp_path / "in.safetensors")
    with pytest.raises(LoadquantError, match=cause):
        loadquant.convert(tmp_path / "in.safetensors", tmp_path / output, recipe="all-linear", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["in.safetensors"]


def test_a_language_model_is_not_built_from_its_folder(tmp_path, smollm_folder):
    with pytest.raises(LoadquantError, match=r"convert_hf_to_gguf\.py"):
        loadquant.convert(smollm_folder, tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"token_embd.weight": WEIGHT, "blk.0.attn_q.weight": WEIGHT}, "llama.cpp's names"),
        ({"a.weight": WEIGHT, "b.weight": ("iq1_s", empty_blocks("iq1_s", (2, 256)))}, r"b\.weight.*iq1_s"),
    ],
)
def test_what_safetensors_cannot_stand_for_stays_in_gguf(tmp_path, tensors, cause):
    with pytest.raises(LoadquantError, match=cause):
        loadquant.convert(
            write_gguf(tmp_path / "in.gguf", tensors), tmp_path / "out.safetensors", recipe="all-linear", format="int8"
        )


@pytest.mark.parametrize("model", ["flux1_dev", "wan22_t2v_14b", "qwen_image", "sd35_large", "sdxl_unet", "z_image"])
def test_comfyui_gguf_has_an_architecture_for_real_models(tmp_path, model):
    report = loadquant.plan(manifests.load(model).write_sparse(tmp_path / "model.safetensors"), format="q4_k")
    assert report.warnings == [] and report.bytes_after < 0.5 * report.bytes_before


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(pairs=(), tensors=(), version=3, counts=None):
    start = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(pairs))))
    return start + b"".join([*pairs, *tensors]) + bytes(4096)


def tensor(sizes=(32,), kind=0, offset=0, name=b"a"):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def pair(layout, *values, key=b"k"):
    return text(key) + struct.pack("<" + layout, *values)


DAMAGED = {
    "cut off: .* The download is incomplete": header(tensors=[tensor([1 << 20])]),
    "cut off: it has 30 bytes": header([pair("II", 4, 1)])[:30],
    "cut off: .*1844674407370955": header(tensors=[tensor(offset=2**64 - 1)]),
    "'a'.* type 99, which loadquant does not know": header(tensors=[tensor(kind=99)]),
    "key 'k'.* unknown type 13": header([pair("I", 13)]),
    "claims 1152921504606846976 tensors": header(counts=(1 << 60, 0)),
    "claims 1152921504606846976 keys": header(counts=(0, 1 << 60)),
    "a name has 1099511627776 bytes": header([struct.pack("<Q", 1 << 40)]),
    "key 'k'.* the limit is 100000000": header([pair("IQ", 8, 1 << 40)]),
    "key 'k'.* 18446744073709551615 bytes or more": header([pair("IIQ", 9, 8, 1 << 62)]),
    "arrays lie more than": header([pair("I" + "IQ" * 99, 9, *[9, 1] * 99)]),
    "key 'k' twice": header([pair("II", 4, 1)] * 2),
    "not a power of two": header([pair("II", 4, 0, key=b"general.alignment")]),
    "llama-gguf-split --merge": header([pair("IH", 2, 3, key=b"split.count")]),
    "'a'.* overflows": header(tensors=[tensor([1 << 40, 1 << 40])]),
    "'a'.* 4294967295 dimensions": header(tensors=[text(b"a") + b"\xff" * 4]),
    "'a'.* whole blocks of q4_k": header(tensors=[tensor([32, 8], kind=12)]),
    "'a'.* duplicate": header(tensors=[tensor(), tensor(offset=128)]),
    "'b'.* overlap": header(tensors=[tensor(), tensor(offset=32, name=b"b")]),
    "'a'.*orig_shape": header([pair("IIQi", 9, 5, 1, -1, key=b"comfy.gguf.orig_shape.a")], [tensor()]),
    "version 1,": header(version=1),
    "big-endian": header(version=3 << 24),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "a safetensors file": struct.pack("<Q", 2) + b"{}",
    "it is empty": b"",
}


@pytest.mark.parametrize("cause", DAMAGED, ids=lambda cause: "".join(filter(str.isalnum, cause)))
def test_a_damaged_file_is_refused_by_name_in_little_memory(command, tmp_path, cause):
    (tmp_path / "bad.gguf").write_bytes(DAMAGED[cause])
    capped = ["prlimit", f"--data={32 << 20}", command, "convert", "bad.gguf", "out.gguf"]
    done = subprocess.run(capped, cwd=tmp_path, capture_output=True, text=True, timeout=20)
    assert done.returncode == 1 and re.search(f"bad.gguf: .*{cause}", done.stderr), done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["bad.gguf"]


def test_a_large_file_is_streamed(command, tmp_path):
    with open(tmp_path / "in.gguf", "wb") as file:
        file.write(header(tensors=[tensor([4096, 32768], kind=8, name=b"a.weight")]))
        file.truncate(150 << 20)
    options = ["--recipe", "all-linear", "--format", "q4_0", "--requantize", "--threads", "2"]
    subprocess.run(
        ["prlimit", f"--data={32 << 20}", command, "convert", "in.gguf", "out.gguf", *options], cwd=tmp_path, check=True
    )
    assert gguf.GGUFReader(tmp_path / "out.gguf").tensors[0].tensor_type == Type.Q4_0
