"""Tensors on which quantizers tend to fail. Output buffers full of 0xFF are in tests/c/steps.c."""

import mmap
from itertools import product

import kitchen
import pytest
import torch
from engines import parts_of
from refusals import refused
from tensors import (
    ANY_MATRIX,
    SOURCE_DTYPES,
    assert_same_bytes,
    assert_same_state,
    assert_untouched,
    decisions,
    quantized,
    random_weight,
    raw_bytes,
    relative_error,
)

import loadquant
from loadquant import ErrorCode

# A little above each format's relative error on Gaussian weights.
USUAL_ERROR = {
    "fp8": 0.03,
    "fp8-e5m2": 0.06,
    "mxfp8": 0.03,
    "nvfp4": 0.10,
    "int8": 0.01,
    "int8-convrot": 0.01,
    "int4-convrot": 0.15,
    "w4a8": 0.08,
    "w6a8": 0.025,
    "w5a8": 0.045,
    "w3a8": 0.16,
}
WIDTH_MULTIPLE = {"fp8": 1, "fp8-e5m2": 1, "mxfp8": 32, "nvfp4": 16, "int8": 1, "int8-convrot": 16, "int4-convrot": 64}
WIDTH_MULTIPLE |= {"w4a8": 16, "w6a8": 32, "w5a8": 64, "w3a8": 64}
every_format = pytest.mark.parametrize("format", kitchen.ALL_FORMATS)


def quantized_layers(sources, format):
    """Converts weights in one call, as layers that are named by their keys in `sources`."""
    state = {f"{layer}.weight": source for layer, source in sources.items()}
    assert loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format=format).converted == len(sources)
    return state


def decode_checking_scales(state, layer="layer"):
    for name, tensor in state.items():
        if name.startswith(f"{layer}.weight_s"):
            nan_e8m0 = tensor.dtype == torch.uint8 and (tensor == 0xFF).any()
            assert tensor.float().isfinite().all() and not nan_e8m0, name
    return kitchen.decode(state, layer)


@every_format
def test_zero_tensor_stays_zero(format):
    sources = {str(dtype): torch.zeros(33, 256, dtype=dtype) for dtype in SOURCE_DTYPES}
    state = quantized_layers(sources, format)
    for layer in sources:
        assert torch.equal(decode_checking_scales(state, layer), torch.zeros(33, 256)), layer


@every_format
def test_zero_row_and_block_stay_zero(format):
    source = random_weight(40, 768)
    source[7] = 0
    source[20, 256:512] = 0  # a whole rotation group
    decoded = decode_checking_scales(quantized(source, format))
    assert not decoded[7].any() and not decoded[20, 256:512].any()
    assert relative_error(decoded, source) < USUAL_ERROR[format]


def test_zero_expert_stays_zero(tmp_path):
    stack = random_weight(3, 32, 64)
    stack[1] = 0
    layer = "model.decoder.layers.0.experts.down_proj"
    state = {layer: stack}
    (tmp_path / "tokenizer.json").write_text("{}")
    loadquant.quantize_state_dict(state, recipe="diffusion-gemma", folder=str(tmp_path))  # a scale for each expert
    decoded = decode_checking_scales(state, layer)
    assert torch.equal(decoded[1], stack[1].float())
    assert relative_error(decoded, stack) < USUAL_ERROR["fp8"]


@every_format
def test_tiny_f16_weights(format):
    source = random_weight(64, 256, dtype=torch.float32)
    source = (source * (1e-4 / source.abs().max())).half()
    assert relative_error(decode_checking_scales(quantized(source, format)), source) < USUAL_ERROR[format]


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_error_does_not_depend_on_the_scale(format, dtype):
    values = random_weight(32, 256, dtype=torch.float32, scale=1)
    sources = {f"1e{exponent}": (values * 10.0**exponent).to(dtype) for exponent in range(-6, 4)}
    state = quantized_layers(sources, format)
    for layer, source in sources.items():
        assert relative_error(decode_checking_scales(state, layer), source) < USUAL_ERROR[format], layer


@every_format
@pytest.mark.parametrize("dtype", SOURCE_DTYPES, ids=str)
def test_non_finite_weight_is_an_error_and_the_layer_stays(format, dtype):
    finite = random_weight(257, 320, dtype=dtype)
    # Each value meets each position in one of the dtypes.
    values, turn = [torch.nan, torch.inf, -torch.inf] * 2, SOURCE_DTYPES.index(dtype)
    for position, value in zip([(0, 0), (130, 77), (256, 319)], values[turn:]):
        source = finite.clone()
        source[position] = value
        copy = source.clone()
        state = {"broken.weight": source}
        with refused(ErrorCode.NON_FINITE, tensor="broken.weight"):
            loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format=format)
        assert_untouched(state, {"broken.weight": source})
        assert_same_bytes(source, copy)


def test_failure_leaves_whole_layers_and_a_second_call_finishes():
    sources = {f"layer{index}.weight": random_weight(32, 64, seed=index) for index in range(3)}
    sources["layer1.weight"][3, 3] = torch.nan
    state = dict(sources)
    with refused(ErrorCode.NON_FINITE, tensor="layer1.weight"):
        loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format="mxfp8")
    kitchen.assert_layer_matches(state, "layer0", sources["layer0.weight"], "mxfp8")
    assert [name for name in sources if state[name] is sources[name]] == ["layer1.weight", "layer2.weight"]

    state["layer1.weight"][3, 3] = 0
    loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format="mxfp8")
    for name, source in sources.items():
        kitchen.assert_layer_matches(state, name.removesuffix(".weight"), source, "mxfp8")


VIEWS = {
    "transposed": lambda weight: weight.t(),
    "every other column": lambda weight: weight[:, ::2],
    "every third row": lambda weight: weight[::3],
    "column slice": lambda weight: weight[:, 3:131],
    "one row repeated": lambda weight: weight[5].expand(40, -1),
}


@every_format
@pytest.mark.parametrize("dtype", SOURCE_DTYPES, ids=str)
def test_view_gives_the_bytes_of_a_contiguous_copy(format, dtype):
    base = random_weight(64, 256, dtype=dtype)
    copy = base.clone()
    views = {name: view(base) for name, view in VIEWS.items()}
    assert not any(view.is_contiguous() for view in views.values())
    copies = {name: view.contiguous() for name, view in views.items()}
    assert_same_state(quantized_layers(views, format), quantized_layers(copies, format))
    assert_same_bytes(base, copy)


@every_format
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "odd address"])
def test_read_only_pages(format, offset, tmp_path):
    weights, mapped = {str(dtype): random_weight(40, 256, dtype=dtype) for dtype in SOURCE_DTYPES}, {}
    for layer, weight in weights.items():
        path = tmp_path / layer
        path.write_bytes(bytes(offset) + raw_bytes(weight).numpy().tobytes())
        with path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # a write would kill the process
        mapped[layer] = torch.frombuffer(pages, dtype=weight.dtype, offset=offset).view(weight.shape)
        assert mapped[layer].data_ptr() % 2 == offset
    assert_same_state(quantized_layers(mapped, format), quantized_layers(weights, format))


@every_format
def test_odd_shape_is_padded_or_stays_with_a_reason(format):
    shapes = product([16, 17, 33], [8, 12, 48, 60, 96, 320, 2688])
    sources = {f"{rows}x{width}": random_weight(rows, width) for rows, width in shapes}
    state = {f"{layer}.weight": source for layer, source in sources.items()}
    decided = decisions(loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format=format, scales="absmax"))
    for layer, source in sources.items():
        width, decision = source.shape[1], decided[f"{layer}.weight"]
        if width % WIDTH_MULTIPLE[format]:
            assert_untouched(parts_of(state, layer), {"weight": source})
            assert (decision["format"], decision["code"]) == (None, "unsupported-shape")
            assert str(width) in decision["reason"]
        elif format in kitchen.EXACT_FORMATS:
            kitchen.assert_layer_matches(state, layer, source, format)
        else:
            assert kitchen.marker(state, layer)["convrot_groupsize"] == kitchen.rotation_group(width)
            assert relative_error(kitchen.decode(state, layer), source) < 1.1 * USUAL_ERROR[format], layer


@every_format
def test_empty_tensor_stays_with_a_reason(format):
    shapes = [(0, 64), (64, 0), (0, 0)]
    before = {f"{rows}x{width}.weight": torch.empty(rows, width, dtype=torch.bfloat16) for rows, width in shapes}
    state = dict(before)
    report = loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format=format)
    assert_untouched(state, before)
    assert [layer["code"] for layer in report.layers] == ["empty"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_more_than_2_to_the_31_elements(format):
    rows, width, tile = 2**16 + 128, 2**15, 128
    # Private pages that are never written cost no memory.
    pages = mmap.mmap(-1, rows * width * 2, flags=mmap.MAP_PRIVATE)
    source = torch.frombuffer(pages, dtype=torch.bfloat16).view(rows, width)
    source[-1] = random_weight(width)
    state = quantized(source, format, scales="absmax")

    expected = kitchen.encode("layer", source[-tile:], format)
    for name in ("layer.weight", "layer.weight_scale"):
        assert len(state[name]) == rows
        assert_same_bytes(state[name][-tile:], expected[name], name)
        assert raw_bytes(state[name][:-tile]).max() == 0, f"{name}: an index wrapped around"
    if format == "nvfp4":
        assert_same_bytes(state["layer.weight_scale_2"], expected["layer.weight_scale_2"])


@pytest.mark.parametrize("format", kitchen.EXACT_FORMATS)
def test_keys_on_one_buffer(format):
    shared = random_weight(64, 64)
    copy = shared.clone()
    state = {"embed_tokens.weight": shared, "lm_head.weight": shared, "a.weight": shared, "b.weight": shared[:32]}
    report = loadquant.quantize_state_dict(state, recipe="all-linear", format=format, scales="absmax")
    assert report.converted == 2
    assert state["embed_tokens.weight"] is shared and state["lm_head.weight"] is shared
    assert_same_bytes(shared, copy)
    kitchen.assert_layer_matches(state, "a", copy, format)
    kitchen.assert_layer_matches(state, "b", copy[:32], format)


def test_a_row_too_wide_for_a_file_converts_in_memory():
    row = random_weight(1, 64)
    codes = quantized(row.repeat(1, 1 << 18), "int8")["layer.weight"]
    assert_same_bytes(codes, quantized(row, "int8")["layer.weight"].repeat(1, 1 << 18))
