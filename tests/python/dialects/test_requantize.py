"""Sources that are quantized already, however they are marked."""

import json
from itertools import cycle, product

import kitchen
import pytest
import torch
from refusals import refused
from sweeps import sampled
from tensors import ANY_MATRIX, assert_same_state, assert_untouched, decisions, quantized, random_weight, relative_error
from two_paths import assert_any_stop_can_be_resumed, convert_both_ways, read, save

import loadquant
from loadquant import ErrorCode

HEADER = "_quantization_metadata"
WEIGHT = random_weight(33, 320, dtype=torch.float32)
REQUANTIZE = {"recipe": ANY_MATRIX, "requantize": True}
OTHER = {"other.weight": random_weight(32, 64)}


def marked(format, fields=None):
    state = kitchen.encode("layer", WEIGHT, format)
    return state if fields is None else state | {"layer.comfy_quant": kitchen.marker_tensor(fields)}


def without(state, *suffixes):
    return {name: tensor for name, tensor in state.items() if not name.endswith(suffixes)}


def source_and_values(kind):
    """One layer as some tool writes it, and the values that it stands for."""
    if kind in kitchen.FORMATS:
        return marked(kind), kitchen.decode(marked(kind), "layer")
    if kind == "plain fp8":
        codes = WEIGHT.to(torch.float8_e4m3fn)
        return {"layer.weight": codes}, codes.float()
    if kind == "legacy":
        codes, scale = kitchen.encode_parts(WEIGHT, "fp8")[1].values()
        state = {"layer.weight": codes, "layer.scale_weight": scale.reshape(1), "layer.scale_input": torch.ones(1)}
        return state | {"scaled_fp8": torch.empty(0, dtype=torch.float8_e4m3fn)}, codes.float() * scale
    if kind == "fp8 per row":
        scale = WEIGHT.abs().amax(1, keepdim=True) / 448
        codes = (WEIGHT / scale).to(torch.float8_e4m3fn)
        return marked("fp8") | {"layer.weight": codes, "layer.weight_scale": scale}, codes.float() * scale
    if kind == "int8 per tensor":
        scale = WEIGHT.abs().max() / 127
        codes = (WEIGHT / scale).round().to(torch.int8)
        return marked("int8") | {"layer.weight": codes, "layer.weight_scale": scale}, codes.float() * scale
    if kind == "mxfp8 with e8m0":
        state, values = source_and_values("mxfp8")
        return state | {"layer.weight_scale": state["layer.weight_scale"].view(torch.float8_e8m0fnu)}, values
    assert kind == "fields under params"
    fields = {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 64}}
    return marked("int8-convrot", fields), source_and_values("int8-convrot")[1]


KINDS = [*kitchen.FORMATS, "plain fp8", "legacy", "fp8 per row", "int8 per tensor", "mxfp8 with e8m0"]
KINDS.append("fields under params")
SAME_FORMAT = {"mxfp8 with e8m0": "mxfp8", "fields under params": "int8-convrot"}


@pytest.mark.parametrize("kind", KINDS)
def test_left_alone_by_default(kind):
    source, _ = source_and_values(kind)
    state = source | OTHER
    report = loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format="nvfp4")
    assert report.converted == 1
    assert decisions(report)["layer.weight"]["code"] == ("same-format" if kind == "nvfp4" else "already-quantized")
    assert ("requantize" in str(report)) == (kind != "nvfp4")
    assert_untouched({name: tensor for name, tensor in state.items() if not name.startswith("other.")}, source)


# Each source and each format at least once, and the pairs that have rules of their own.
PAIRS = [*zip(KINDS, cycle(kitchen.FORMATS[1:] + kitchen.FORMATS[:1])), *SAME_FORMAT.items(), ("nvfp4", "nvfp4")]
PAIRS += [("plain fp8", "fp8"), ("legacy", "fp8"), ("fp8 per row", "fp8"), ("int8 per tensor", "int8")]


@pytest.mark.parametrize(("kind", "format"), sampled(product(KINDS, kitchen.FORMATS), PAIRS))
def test_any_format_to_any_other(kind, format):
    source, values = source_and_values(kind)
    if SAME_FORMAT.get(kind, kind) == format:
        state = dict(source)
        assert loadquant.quantize_state_dict(state, format=format, **REQUANTIZE).converted == 0
        assert_untouched(state, source)
        return
    state, report = convert_both_ways(source | {"layer.input_scale": torch.tensor(0.5)}, format=format, **REQUANTIZE)
    assert "requantized" in report.warning_codes
    expected = quantized(values, format)
    if format == "fp8" and kind in ("plain fp8", "legacy", "fp8 per row"):
        expected["layer.input_scale"] = torch.tensor(0.5)
    if "convrot" in SAME_FORMAT.get(kind, kind):
        # comfy-kitchen undoes the rotation with additions in another order.
        assert sorted(state) == sorted(expected)
        assert kitchen.marker(state, "layer") == kitchen.marker(expected, "layer")
        errors = [relative_error(kitchen.decode(side, "layer"), values) for side in (state, expected)]
        assert errors[0] == pytest.approx(errors[1], rel=0.01)
    else:
        assert_same_state(state, expected)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_padding_without_orig_shape(format):
    source = marked(format, {"format": format})
    state, report = convert_both_ways(source | {"layer.bias": torch.zeros(33)}, format="bf16")
    assert (state["layer.weight"].shape, report.warnings) == ((33, 320), [])
    state, report = convert_both_ways(source, format="bf16")
    assert len(state["layer.weight"]) == len(source["layer.weight"]) > 33
    assert report.warning_codes == ["possible-padding"]


@pytest.mark.parametrize("name", ["asym_w4a8_int8", "not_invented_yet"])
@pytest.mark.parametrize("format", ["nvfp4", "bf16"])
def test_unknown_format_passes_through_whole(name, format):
    source = marked("int8", {"format": name}) | {"layer.weight_s_rel": random_weight(33, 32)}
    state = dict(source)
    report = loadquant.quantize_state_dict(state, format=format, **REQUANTIZE)
    decision = decisions(report)["layer.weight"]
    assert decision["code"] == "foreign-format" and name in decision["reason"]
    assert_untouched(state, source)


def header_only(formats, key_prefix="", header_prefix=""):
    """A layer in each format with marker tensors; the same without them; and the metadata that stands in."""
    state, layers = {}, {}
    for block, format in enumerate(formats):
        state |= kitchen.encode(f"{key_prefix}blocks.{block}.fc", WEIGHT, format)
        layers[f"{header_prefix}blocks.{block}.fc"] = kitchen.marker(state, f"{key_prefix}blocks.{block}.fc")
    metadata = {HEADER: json.dumps({"format_version": "1.0", "layers": layers}), "config": "{}"}
    return state, without(state, ".comfy_quant"), metadata


@pytest.mark.parametrize("key_prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("header_prefix", ["", "model.diffusion_model."])
def test_formats_only_in_the_header(key_prefix, header_prefix):
    with_markers, source, metadata = header_only(["nvfp4", "int8-convrot", "fp8"], key_prefix, header_prefix)
    options = {"format": "mxfp8", "exclude": "blocks.1", **REQUANTIZE}
    state, _ = convert_both_ways(source, metadata, **options)
    expected, _ = convert_both_ways(with_markers, **options)
    assert metadata == {"config": "{}"}
    kept = f"{key_prefix}blocks.1.fc"
    assert kitchen.marker(state, kept) == kitchen.marker(expected, kept)
    assert_same_state(without(state, "1.fc.comfy_quant"), without(expected, "1.fc.comfy_quant"))


@pytest.mark.parametrize("format", ["mxfp8", "bf16"])
def test_any_stop_can_be_resumed(format):
    _, source, metadata = header_only(["nvfp4", "int8-convrot"])
    assert_any_stop_can_be_resumed(source, metadata, format=format, **REQUANTIZE)
    legacy = {name: random_weight(32, 64) for name in ("a.weight", "b.weight")}
    loadquant.quantize_state_dict(legacy, recipe=ANY_MATRIX, format="fp8", dialect="comfy-legacy")
    assert_any_stop_can_be_resumed(legacy, format=format, **REQUANTIZE)


def test_header_overrides_a_marker():
    with_markers, _, metadata = header_only(["int8-convrot"])
    source = with_markers | {"blocks.0.fc.comfy_quant": kitchen.marker_tensor({"format": "int8_tensorwise"})}
    assert_same_state(
        convert_both_ways(source, metadata, format="bf16")[0], convert_both_ways(with_markers, format="bf16")[0]
    )
    assert HEADER not in metadata


@pytest.mark.parametrize(
    ("format", "source", "fault"),
    [
        ("fp8", without(marked("fp8"), ".comfy_quant"), "scales-ignored"),
        ("fp8-e5m2", without(marked("fp8-e5m2"), ".comfy_quant"), "scales-ignored"),
        ("int8-convrot", marked("int8-convrot", {"convrot": True, "convrot_groupsize": 64}), "invalid-marker"),
    ],
)
def test_convert_repairs_a_marker_with_one_reading(format, source, fault, tmp_path):
    broken, output = save(source, tmp_path / "in.safetensors"), tmp_path / "out.safetensors"
    [found] = loadquant.inspect(broken).faults
    assert (found["name"], found["code"]) == ("layer.weight", fault)
    loadquant.convert(broken, output, target="none")
    assert loadquant.inspect(output).faults == []
    state, _ = read(output)
    assert kitchen.marker(state, "layer") == kitchen.marker(marked(format), "layer")
    assert_same_state(without(state, ".comfy_quant"), without(source, ".comfy_quant"))
    assert_same_state(convert_both_ways(source, format="bf16")[0], convert_both_ways(state, format="bf16")[0])


def with_marker_bytes(content):
    return marked("fp8") | {"layer.comfy_quant": torch.tensor(list(content), dtype=torch.uint8)}


BROKEN = {
    "empty marker": with_marker_bytes(b""),
    "zero marker": with_marker_bytes(bytes(27)),
    "cut-off marker": with_marker_bytes(b'{"format": "flo'),
    "marker that is no object": with_marker_bytes(b"[1]"),
    "marker that is not UTF-8": with_marker_bytes(b"\xff\xfe"),
    "marker with two readings": marked("int4-convrot", {"convrot_groupsize": 64}),
    "marker of another format": marked("fp8", {"format": "nvfp4"}),
    "group that does not fit": marked("int8-convrot", {"format": "int8_tensorwise", "convrot": True}),
    "scale of another shape": marked("int8") | {"layer.weight_scale": torch.ones(7, 1)},
    "no second scale": without(marked("nvfp4"), "_scale_2"),
} | {f"{format} without its scale": without(marked(format), "_scale") for format in kitchen.FORMATS}


@pytest.mark.parametrize("case", BROKEN)
def test_broken_layer_is_an_error_that_names_it(case, tmp_path):
    source = BROKEN[case] | OTHER
    state, path = dict(source), save(source, tmp_path / "in.safetensors")
    fault = loadquant.inspect(path).faults[0]
    assert fault["name"] in BROKEN[case] and fault["code"] in ("invalid-marker", "invalid-layer")
    for options in ({"format": "mxfp8"}, {"format": "mxfp8", "requantize": True}, {"format": "bf16"}):
        with refused(ErrorCode.INVALID_TENSOR, tensor=fault["name"]):
            loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, **options)
        with refused(ErrorCode.INVALID_TENSOR, tensor=fault["name"]):
            loadquant.convert(path, tmp_path / "out.safetensors", recipe=ANY_MATRIX, **options)
    assert_untouched(state, source)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("format", ["fp8", "int8-convrot", "bf16"])
def test_pre_quant_scale_is_folded_in_and_input_scale_goes(format):
    factors = torch.linspace(0.25, 4, 320).bfloat16()
    source = marked("nvfp4") | {"layer.pre_quant_scale": factors, "layer.input_scale": torch.tensor(0.5)}
    # (x * factors) @ W.T == x @ (W * factors).T
    folded = kitchen.decode(source, "layer") * factors.float()
    expected = {"layer.weight": folded.bfloat16()} if format == "bf16" else quantized(folded, format)
    assert_same_state(convert_both_ways(source, format=format, **REQUANTIZE)[0], expected)


def test_activation_scales_stay_with_a_layer_that_stays():
    source = marked("nvfp4") | {"layer.pre_quant_scale": torch.ones(320), "layer.input_scale": torch.tensor(0.5)}
    state, _ = convert_both_ways(source | OTHER, recipe=ANY_MATRIX, format="fp8")
    assert_same_state(state, source | kitchen.encode("other", OTHER["other.weight"], "fp8"))


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
def test_nvfp4_of_another_dialect_needs_its_config(dialect, tmp_path):
    weight = random_weight(128, 64)  # Swizzled and plain scales have the same shape here.
    source = {"layer.weight": weight}
    config = loadquant.quantize_state_dict(source, recipe=ANY_MATRIX, format="nvfp4", dialect=dialect).config
    state, codes = dict(source), "layer.weight" if dialect == "modelopt" else "layer.weight_packed"
    assert loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format="fp8").converted == 0
    for format in ("fp8", "bf16"):
        with refused(ErrorCode.UNSUPPORTED, "source_config", tensor=codes):
            loadquant.quantize_state_dict(state, format=format, **REQUANTIZE)
    assert_untouched(state, source)
    [fault] = loadquant.inspect(save(source, tmp_path / "model.safetensors")).faults
    assert (fault["name"], fault["code"]) == (codes, "unknown-layout")

    loadquant.quantize_state_dict(state, format="int8", source_config=config, **REQUANTIZE)
    assert sorted(state) == ["layer.comfy_quant", "layer.weight", "layer.weight_scale"]
    assert relative_error(kitchen.decode(state, "layer"), weight) < 0.09
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    output = tmp_path / "new" / "out.safetensors"
    loadquant.convert(tmp_path, output, format="int8", **REQUANTIZE)
    assert_same_state(read(output)[0], state)


def test_a_cast_parameter_with_scale_in_its_name_is_plain_fp8():
    shapes = {"blocks.0.scale_shift_table": (6, 64), "blocks.0.norm.scale": (64,), "blocks.0.fc.weight": (32, 64)}
    source = {name: random_weight(*shape).to(torch.float8_e4m3fn) for name, shape in shapes.items()}
    state = dict(source)
    assert not loadquant.dequantize_state_dict(state).warnings
    assert_same_state(state, {name: tensor.bfloat16() for name, tensor in source.items()})
