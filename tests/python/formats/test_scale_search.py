"""scales="search" against absmax."""

import kitchen
import pytest
import torch
from engines import dequantized
from tensors import ANY_MATRIX, assert_same_state, quantized, random_weight

import loadquant


def squared_errors(source, format, scales):
    if format == "mxfp4":
        state, options = {"layer.weight": source}, {"recipe": ANY_MATRIX, "dialect": "compressed-tensors"}
        report = loadquant.quantize_state_dict(state, format=format, scales=scales, **options)
        decoded = dequantized(state, dtype="f32", source_config=report.config)["layer.weight"]
    else:
        decoded = kitchen.decode(quantized(source, format, scales=scales), "layer")
    return (decoded.double() - source.double()).square()


@pytest.mark.parametrize(
    ("format", "block", "target"), [("nvfp4", 16, 0.88), ("mxfp4", 32, 0.97), ("int4-convrot", None, 0.83)]
)
def test_no_block_is_worse_and_the_whole_is_better(weights, format, block, target):
    totals = torch.zeros(2, dtype=torch.float64)
    for source in weights.values():
        errors = [squared_errors(source, format, scales) for scales in ("absmax", "search")]
        absmax, search = (error.reshape(-1, block or source.shape[1]).sum(dim=1) for error in errors)
        # The search compares sums in F32.
        assert (search <= absmax * (1 + 1e-5)).all()
        totals += torch.stack([absmax.sum(), search.sum()])
    assert (totals[1] / totals[0]).sqrt() <= target


def test_nvfp4_tries_the_scales_that_uniform_weights_need():
    source = torch.rand(64, 1024, generator=torch.Generator().manual_seed(0)).sub(0.5).bfloat16()
    # Trying every nearby scale gives 0.0884.
    assert (squared_errors(source, "nvfp4", "search").sum() / source.double().square().sum()).sqrt() < 0.0892


@pytest.mark.parametrize("format", ["nvfp4", "int4-convrot"])
def test_search_is_the_default(format):
    source = random_weight(32, 256)
    assert_same_state(quantized(source, format), quantized(source, format, scales="search"))
