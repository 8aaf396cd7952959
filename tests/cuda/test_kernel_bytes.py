"""The kernels give the bytes of the scalar reference, through the real host code."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from isolation import isolated
from rig import BF16, CAST_TO_F16, Driver, assert_same, converted, layers, on_cpu, take_log, weight
from sweeps import sampled

FORMATS = {
    "comfy": [
        "fp8",
        "fp8-e5m2",
        "mxfp8",
        "nvfp4",
        "int8",
        "int8-convrot",
        "int4-convrot",
        "w4a8",
        "w6a8",
        "w5a8",
        "w3a8",
    ],
    "comfy-legacy": ["fp8"],
    "compressed-tensors": ["fp8-channel", "fp8-block", "mxfp8", "nvfp4", "mxfp4", "int8"],
    "modelopt": ["fp8-channel", "fp8-block", "mxfp8", "nvfp4", "mxfp4", "int8"],
    "ggml": ["nvfp4", "mxfp4"],
}
PAIRS = [(dialect, format) for dialect, formats in FORMATS.items() for format in formats]
SAMPLE_OF_PAIRS = [("comfy", "mxfp8"), ("compressed-tensors", "fp8-block")]
DTYPES = [BF16, np.float16, np.float32]
# Widths around a load of 8, a block, a rotation, a warp's segment of 256 and a row of several warps; heights around the
# paddings of 16, 32 and 128. Each format takes those that fit it.
SHAPES = [(1, 1), (3, 7), (5, 12), (2, 263), (17, 16), (33, 48), (31, 32), (129, 96), (1, 64), (130, 128), (7, 192)]
SHAPES += [(16, 256), (3, 320), (128, 384), (256, 128), (2, 1024), (3, 1088), (2, 2304)]


def extremes(dtype):
    """Matrices of edge-case values, 128 by 128 to suit every format, and 64 by 256 for the full rotation."""
    info_of = {BF16: (-133, 119), np.float16: (-24, 15), np.float32: (-149, 119)}
    least, most = info_of[dtype]
    signs = np.random.default_rng(1).uniform(-1, 1, (128, 128))
    holes = weight(128, 128, dtype=dtype)
    holes[::3], holes[1, 32:64], holes[2, :16], holes[4, ::2], holes[5] = 0, 0, -0.0, -0.0, -0.0
    outlier = weight(128, 128, dtype=dtype, scale=1e-4)
    outlier[-1, -1] = -60000
    # Multiples of a quarter under an amax of 6 or 448 land halfway between codes.
    ties = np.resize(np.arange(-24, 25) / 4, (128, 128))
    ties[:, ::16], ties[64:, 1] = 6, 448
    matrices = {
        "zeros": np.zeros((128, 128)),
        "holes": holes,
        "outlier": outlier,
        "ties": ties,
        "tiny": signs * 2.0 ** (least + 5),
        "huge": signs * 2.0**most,
        "every_exponent": signs * 2.0 ** np.linspace(least, most, 512).repeat(32).reshape(128, 128),
    }
    matrices |= {f"wide_{name}": matrix.reshape(64, 256) for name, matrix in matrices.items()}
    return {name: matrix.astype(dtype) for name, matrix in matrices.items()}


def edge_case_state():
    weights = {}
    for dtype in DTYPES:
        name = np.dtype(dtype).name
        weights |= {f"{name}.r{rows}c{width}": weight(rows, width, dtype=dtype) for rows, width in SHAPES}
        weights |= {f"{name}.{kind}": matrix for kind, matrix in extremes(dtype).items()}
    return layers(weights)


def scale_options(format):
    return ["absmax", "search"] if "4" in format or format.endswith("a8") else ["absmax"]


def check(state, metadata=None, at_least=1, **options):
    """Checks the conversion both of host tensors and of GPU-resident tensors."""
    options["allow_inaccurate"] = True
    expected = on_cpu(state, metadata, **options)
    with Driver() as driver:
        for where, tensors in [("host", state), ("resident", driver.upload_all(state))]:
            actual, _, report = converted(tensors, metadata, backend="cuda", **options)
            assert report.work["gpu_layers"] == report.converted >= at_least, str(report)
            assert_same(actual, expected, (where, options))


@pytest.mark.parametrize(("dialect", "format"), sampled(PAIRS, SAMPLE_OF_PAIRS))
@isolated
def test_every_dtype_shape_and_edge_case_value(dialect, format):
    for scales in scale_options(format):
        check(edge_case_state(), at_least=27, dialect=dialect, format=format, scales=scales)


def every_value(dtype, most):
    """Each 16-bit value up to `most`, in order and shuffled, so that it meets scales near its own and others."""
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    values = np.resize(values[np.abs(values.astype(np.float32)) <= most], 1 << 16)
    return np.concatenate([values, np.random.default_rng(2).permutation(values)]).reshape(-1, 512)


@pytest.mark.slow
@pytest.mark.parametrize("sm", [75, 89, 120])
@isolated
def test_each_ptx_has_the_bytes_of_every_16_bit_value_under_any_scale(sm):
    os.environ["STAND_IN_SM"] = str(sm)
    limits = [1e-40, 3e-39, 1e-33, 3e-7, 0.0371, 1.0, 448.0, 2688.0, 6e4, 7e21, 1e35]
    with np.errstate(invalid="ignore"):
        weights = {f"b{n}": every_value(BF16, most) for n, most in enumerate(limits)}
        weights |= {f"h{n}": every_value(np.float16, most) for n, most in enumerate(limits[3:-2])}
    state = layers(weights | extremes(BF16))
    for format, scales in [("fp8", "absmax"), ("mxfp8", "absmax"), ("nvfp4", "absmax"), ("nvfp4", "search")]:
        check(state, format=format, scales=scales)
    check(state, format="nvfp4", scales="absmax", dialect="compressed-tensors")
    assert {work.size for work in take_log() if work.what == "module"} == {sm}
    if sm == 75:
        for format in ["int8", "int8-convrot", "int4-convrot"]:
            check(state, format=format)


@pytest.mark.slow
@isolated
def test_the_widest_rows_of_each_kernel():
    state = layers({f"c{width}": weight(2, width) for width in [16384, 16640, 32768, 33024]})
    for format in ["int8", "int8-convrot", "int4-convrot", "w4a8"]:
        check(state, format=format)


@isolated
def test_stacked_experts():
    # The experts in the narrow stack start at addresses that are misaligned for vector loads.
    stacks = {"a.stack": weight(5, 33, 64), "b.stack": weight(4, 130, 96, dtype=np.float32), "c.stack": weight(3, 3, 7)}
    stacks["a.stack"][1] = 0
    stacks["a.stack"][3] *= BF16(100)
    for format in ["fp8", "mxfp8", "nvfp4", "int8"]:
        check(layers(stacks), at_least=2, format=format)
        quantized, metadata, _ = converted(layers(stacks), format=format, backend="cpu")
        check(quantized, metadata, at_least=2, format="bf16")


@isolated
def test_stacked_experts_that_are_split():
    for gate_up, down in [((3, 128, 96), (3, 48, 128)), ((3, 96, 128), (3, 128, 48))]:
        state = {"layers.0.experts.gate_up_proj": weight(*gate_up), "layers.0.experts.down_proj": weight(*down)}
        check(state, at_least=2, recipe="serving", dialect="modelopt", format="nvfp4", model_type="llama4")


@pytest.mark.parametrize(
    "dialect",
    [
        "comfy-legacy",
        pytest.param("comfy", marks=pytest.mark.slow),
        pytest.param("compressed-tensors", marks=pytest.mark.slow),
        pytest.param("modelopt", marks=pytest.mark.sweep),
    ],
)
@isolated
def test_quantized_sources(dialect):
    shapes = [(3, 7), (17, 48), (33, 96), (5, 320), (256, 128), (2, 1280)]
    state = layers({f"r{rows}c{width}": weight(rows, width) for rows, width in shapes})
    state |= layers({"holes": extremes(BF16)["holes"], "tiny": extremes(BF16)["tiny"]})
    for source in FORMATS[dialect]:
        quantized, metadata, _ = converted(state, dialect=dialect, format=source, backend="cpu")
        check(quantized, metadata, at_least=3, format="bf16")
        check(quantized, metadata, at_least=3, format="f16")
        others = [format for format in FORMATS[dialect] if format != source]
        # Two targets for each source reach every kernel.
        for target in (others * 2)[FORMATS[dialect].index(source) :][:2]:
            check(quantized, metadata, dialect=dialect, format=target, requantize=True)


@isolated
def test_column_scales_are_folded_in():
    state = layers({"layer": weight(40, 320)})
    quantized, metadata, _ = converted(state, format="nvfp4", backend="cpu")
    unscaled = on_cpu(quantized, metadata, format="bf16")["layer.weight"]
    quantized["layer.pre_quant_scale"] = weight(320, scale=2)
    assert (on_cpu(quantized, metadata, format="bf16")["layer.weight"] != unscaled).any()
    check(quantized, metadata, format="bf16")
    check(quantized, metadata, format="int8", requantize=True)


@isolated
def test_amax_from_other_ranks():
    def raise_odd_ones(_user, _name, _scope, amax, count):
        for index in range(0, count, 2):
            amax[index] *= 3
        return 0

    state = layers({"a": weight(37, 1088), "b": weight(130, 64, dtype=np.float32)})
    for format in ["fp8", "nvfp4", "int8"]:
        check(state, at_least=2, format=format, reduce_amax=raise_odd_ones)


@isolated
def test_every_kernel_in_the_ptx_is_used_and_gives_the_cpus_bytes():
    state = layers({f"d{n}": weight(2, 256, dtype=dtype) for n, dtype in enumerate(DTYPES)})
    state |= layers({"first": weight(128, 128).T})
    with Driver() as driver:
        resident = driver.upload_all(state)
        # Each format in one of its dialects.
        for format, dialect in {format: dialect for dialect, format in reversed(PAIRS)}.items():
            for scales in scale_options(format):
                options = {"dialect": dialect, "format": format, "scales": scales}
                assert_same(converted(resident, backend="cuda", **options)[0], on_cpu(state, **options), options)
        assert_same(converted(resident, recipe=CAST_TO_F16)[0], on_cpu(state, recipe=CAST_TO_F16))
    ptx = (Path(__file__).parents[2] / "kernels" / "portable.ptx").read_text()
    unused = set(re.findall(r"\.entry (\w+)", ptx)) - {work.what for work in take_log()}
    # test_calibrated.py has the rest.
    assert unused == {"any_widen", *(f"calibrated_{name}" for name in ["int8", "mxfp8", "nvfp4", "grouped"])}
