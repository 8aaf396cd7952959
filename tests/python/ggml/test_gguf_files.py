"""GGUF files in and out, judged by the gguf package."""

import struct
import subprocess

import gguf
import manifests
import pytest
import torch
from checkpoints import save
from real_ggml import WRITTEN, Type, empty_blocks, numpy_dequantize, our_blocks, random_blocks, read_gguf, write_gguf
from refusals import assert_mentions, refused, without_numbers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensors import assert_same_state, quantized, random_weight, relative_error

import loadquant
from loadquant import ErrorCode, LoadquantError

WEIGHT = random_weight(24, 512, dtype=torch.float32)


def blocks(name, weight=WEIGHT):
    """By the gguf package where it has an encoder."""
    if name.endswith("_k"):
        return name, our_blocks(name, weight)
    return name, torch.from_numpy(gguf.quantize(weight.numpy(), Type[name.upper()]))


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
    kept |= {
        "old.weight": ("mxfp4", random_blocks("mxfp4", WEIGHT.shape)),
        "odd.weight": ("iq2_xxs", empty_blocks("iq2_xxs", (2, 256))),
    }
    source = write_gguf(tmp_path / "in.gguf", {"a.weight": WEIGHT.bfloat16(), **kept}, "own", describe)
    report = loadquant.convert(source, tmp_path / "out.GGUF", recipe="all-linear", format=format)
    assert (report.converted, report.warning_codes) == (1, ["foreign-format"])
    assert_mentions(report.warnings[0], "odd.weight", "iq2_xxs")
    (before, old_fields), (after, fields) = read_gguf(source), read_gguf(tmp_path / "out.GGUF")
    assert list(after) == list(before)
    assert all(after[key][0] == before[key][0] and torch.equal(after[key][1], before[key][1]) for key in kept)
    assert after["a.weight"][0] == format
    assert torch.equal(after["a.weight"][1], numpy_dequantize(format, our_blocks(format, WEIGHT.bfloat16())))
    assert list(fields.items())[: len(old_fields)] == list(old_fields.items())
    inspection = loadquant.inspect(tmp_path / "out.GGUF", against=source)
    assert inspection["faults"] == [] and inspection["formats"] == {format: 1, "mxfp4": 1, "iq2_xxs": 1}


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
    expected = quantized(numpy_dequantize(*tensors["layer.weight"]), format)
    expected |= {"head.weight": numpy_dequantize(*tensors["head.weight"]).bfloat16(), "layer.bias": torch.ones(24)}
    assert_same_state(load_file(out), expected)
    assert "requantized" in report.warning_codes
    with safe_open(out, "pt") as file:
        assert file.metadata() == {"general.architecture": "flux", "config": "{} é"}


def test_inspect_finds_blocks_in_a_safetensors_file(tmp_path):
    name, data = blocks("q8_0")
    path = save(tmp_path / "out.safetensors", {"norm.weight": data[0]}, {"loadquant.ggml.norm.weight": name})
    faults = loadquant.inspect(path)["faults"]
    assert [(fault["name"], fault["code"]) for fault in faults] == [("norm.weight", "unloadable-format")]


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
    assert report.warning_codes == ["unknown-model"]
    assert_mentions(report.warnings[0], "general.architecture")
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
    with refused(ErrorCode.UNSUPPORTED, f"a.{scale}", tensor="a.weight"):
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
    with refused(ErrorCode.UNSUPPORTED, "requantize", tensor="layer.weight"):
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
    ("output", "options", "code", "named"),
    [
        ("out.safetensors", {"format": "q4_k"}, ErrorCode.UNSUPPORTED, [".gguf"]),
        ("out.gguf", {"format": "int8"}, ErrorCode.UNSUPPORTED, ["int8", "ggml", "q8_0"]),
        ("out.gguf", {"format": "nvfp4"}, ErrorCode.UNSUPPORTED, ["nvfp4", "q4_k"]),
        ("out.gguf", {"dialect": "comfy"}, ErrorCode.INVALID_OPTIONS, ["dialect", "ggml"]),
    ],
)
def test_a_format_that_the_container_cannot_hold_is_not_written(tmp_path, output, options, code, named):
    source = save(tmp_path / "in.safetensors", {"a.weight": WEIGHT})
    with refused(code, *named):
        loadquant.convert(source, tmp_path / output, recipe="all-linear", **options)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"x" * 128: torch.ones(1)}, 127),
        ({"mask": torch.ones(2).bool()}, "BOOL"),
        ({"b.qweight": torch.ones(4, 8).int(), "b.scales": torch.ones(1, 8)}, "GPTQ"),
    ],
)
def test_a_tensor_that_gguf_cannot_hold_is_not_written(tmp_path, more, named):
    source = save(tmp_path / "in.safetensors", {"a.weight": WEIGHT, **more})
    with refused(ErrorCode.UNSUPPORTED, named, tensor=next(iter(more))):
        loadquant.convert(source, tmp_path / "out.gguf", recipe="all-linear")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("known_by", ["names", "config"])
def test_a_language_model_is_not_built_from_its_folder(tmp_path, known_by):
    if known_by == "names":
        manifests.load("qwen3_4b").write_sparse(tmp_path / "model.safetensors")
    else:
        save(tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with refused(ErrorCode.UNSUPPORTED, "convert_hf_to_gguf.py"):
        loadquant.plan(tmp_path, format="q8_0")
    assert loadquant.plan(tmp_path, format="q8_0", recipe="all-linear").converted > 0


@pytest.mark.parametrize(
    ("tensors", "named", "at_fault"),
    [
        ({"token_embd.weight": WEIGHT, "blk.0.attn_q.weight": WEIGHT}, "llama.cpp", None),
        ({"a.weight": WEIGHT, "b.weight": ("iq1_s", empty_blocks("iq1_s", (2, 256)))}, "iq1_s", "b.weight"),
    ],
)
def test_what_safetensors_cannot_stand_for_stays_in_gguf(tmp_path, tensors, named, at_fault):
    source = write_gguf(tmp_path / "in.gguf", tensors)
    with refused(ErrorCode.UNSUPPORTED, named, tensor=at_fault):
        loadquant.convert(source, tmp_path / "out.safetensors", recipe="all-linear", format="int8")
    assert loadquant.convert(source, tmp_path / "out.gguf", recipe="all-linear").converted > 0


@pytest.mark.parametrize("model", ["flux1_dev", "wan22_t2v_14b", "qwen_image", "sd35_large", "sdxl_unet", "z_image"])
def test_comfyui_gguf_has_an_architecture_for_real_models(tmp_path, model):
    report = loadquant.plan(manifests.load(model).write_sparse(tmp_path / "model.safetensors"), format="q4_k")
    assert report.warnings == [] and report.bytes_after < 0.5 * report.bytes_before


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(pairs=(), tensors=(), version=3, counts=None):
    start = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(pairs))))
    return start + b"".join([*pairs, *tensors]) + bytes(4096)


def tensor(sizes=(32,), kind=0, offset=0, name=b"fc1"):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def pair(layout, *values, key=b"own.key"):
    return text(key) + struct.pack("<" + layout, *values)


INVALID, UNSUPPORTED = ErrorCode.INVALID_FILE, ErrorCode.UNSUPPORTED
# Each file's content, the error's code, the tensor at fault, and what the message must name.
DAMAGED = {
    "cut in the data": (header(tensors=[tensor([1 << 20])]), INVALID, None, []),
    "cut in the header": (header([pair("II", 4, 1)])[:30], INVALID, None, [30]),
    "offset past the end": (header(tensors=[tensor(offset=2**64 - 1)]), INVALID, None, [2**64 - 1]),
    "unknown tensor type": (header(tensors=[tensor(kind=99)]), UNSUPPORTED, "fc1", [99]),
    "unknown value type": (header([pair("I", 13)]), INVALID, None, ["own.key", 13]),
    "too many tensors": (header(counts=(1 << 60, 0)), INVALID, None, [1 << 60]),
    "too many keys": (header(counts=(0, 1 << 60)), INVALID, None, [1 << 60]),
    "long name": (header([struct.pack("<Q", 1 << 40)]), INVALID, None, [1 << 40]),
    "long string": (header([pair("IQ", 8, 1 << 40)]), INVALID, None, ["own.key", 100_000_000]),
    "long array": (header([pair("IIQ", 9, 8, 1 << 62)]), INVALID, None, ["own.key", 2**64 - 1]),
    "deep arrays": (header([pair("I" + "IQ" * 99, 9, *[9, 1] * 99)]), INVALID, None, ["own.key"]),
    "repeated key": (header([pair("II", 4, 1)] * 2), INVALID, None, ["own.key"]),
    "zero alignment": (header([pair("II", 4, 0, key=b"general.alignment")]), INVALID, None, ["general.alignment"]),
    "unnumbered part": (header([pair("IH", 2, 3, key=b"split.count")]), INVALID, None, ["split.no"]),
    "overflow": (header(tensors=[tensor([1 << 40, 1 << 40])]), ErrorCode.INVALID_TENSOR, "fc1", []),
    "too many dimensions": (header(tensors=[text(b"fc1") + b"\xff" * 4]), INVALID, "fc1", [2**32 - 1]),
    "partial block": (header(tensors=[tensor([32, 8], kind=12)]), INVALID, "fc1", ["q4_k"]),
    "repeated tensor": (header(tensors=[tensor(), tensor(offset=128)]), INVALID, "fc1", []),
    "overlap": (header(tensors=[tensor(), tensor(offset=32, name=b"fc2")]), INVALID, "fc2", ["fc1"]),
    "negative original shape": (
        header([pair("IIQi", 9, 5, 1, -1, key=b"comfy.gguf.orig_shape.fc1")], [tensor()]),
        INVALID,
        "fc1",
        ["orig_shape"],
    ),
    "version 1": (header(version=1), UNSUPPORTED, None, [1]),
    "big-endian": (header(version=3 << 24), UNSUPPORTED, None, []),
    "version 99": (header(version=99), UNSUPPORTED, None, [99]),
    "lfs": (b"version https://git-lfs.github.com/spec/v1", INVALID, None, ["lfs"]),
    "safetensors": (struct.pack("<Q", 2) + b"{}", INVALID, None, ["safetensors"]),
    "empty": (b"", INVALID, None, []),
    "noise": (bytes(range(9, 256)), INVALID, None, []),
}


@pytest.mark.parametrize("kind", DAMAGED)
def test_a_damaged_file_is_refused_by_name_in_little_memory(command, tmp_path, monkeypatch, kind):
    content, code, at_fault, named = DAMAGED[kind]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.gguf").write_bytes(content)
    capped = ["prlimit", f"--data={32 << 20}", command, "convert", "bad.gguf", "out.gguf"]
    done = subprocess.run(capped, capture_output=True, text=True, timeout=20)
    assert done.returncode == 1, done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["bad.gguf"]
    with refused(code, "bad.gguf", *named, tensor=at_fault) as caught:
        loadquant.plan("bad.gguf")
    assert str(caught.value) in done.stderr


def test_each_kind_of_damage_has_its_own_message(tmp_path):
    kinds_by_message = {}
    for kind, (content, *_) in DAMAGED.items():
        (tmp_path / "bad.gguf").write_bytes(content)
        with pytest.raises(LoadquantError) as caught:
            loadquant.plan(tmp_path / "bad.gguf")
        kinds_by_message.setdefault(without_numbers(caught.value), []).append(kind)
    assert [kinds for kinds in kinds_by_message.values() if len(kinds) > 1] == [
        ["cut in the data", "cut in the header", "offset past the end"],
        ["long string", "long array"],
        ["version 1", "version 99"],
    ]


@pytest.mark.integration
def test_a_large_file_is_streamed(command, tmp_path):
    with open(tmp_path / "in.gguf", "wb") as file:
        file.write(header(tensors=[tensor([4096, 16384], kind=8, name=b"a.weight")]))
        file.truncate(75 << 20)
    options = ["--recipe", "all-linear", "--format", "q4_0", "--requantize", "--threads", "2"]
    subprocess.run(
        ["prlimit", f"--data={32 << 20}", command, "convert", "in.gguf", "out.gguf", *options], cwd=tmp_path, check=True
    )
    [written] = gguf.GGUFReader(tmp_path / "out.gguf").tensors
    assert written.tensor_type == Type.Q4_0 and written.n_bytes > 32 << 20


@pytest.mark.filterwarnings("error")
def test_writing_to_a_mapped_tensor_leaves_the_file_unchanged(tmp_path):
    path = write_gguf(tmp_path / "in.gguf", {"norm.weight": torch.ones(32)})
    before = path.read_bytes()
    assert loadquant.read_gguf(path).tensors["norm.weight"].add_(1).tolist() == [2] * 32
    assert path.read_bytes() == before
