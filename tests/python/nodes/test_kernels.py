"""The shapes on which comfy-kitchen is known to fail."""

import pytest
from node_package import node_module

RTX, H100 = "sm_89", "sm_90"


@pytest.mark.parametrize(
    ("version", "target", "format", "failing"),
    [
        ("0.2.31", RTX, "w4a8", [640, 2432, 24_576]),
        ("0.2.31+cu130", H100, "w4a8", [640, 2432]),
        ("0.2.31", RTX, "int8-convrot", []),
        ("0.2.44", RTX, "w4a8", []),
        ("0.10.0", RTX, "w4a8", []),
    ],
)
def test_the_widths_of_sdxl_sd35_and_flux(version, target, format, failing):
    kernels = node_module("kernels").CudaKernels(version, target)
    assert [width for width in (640, 1280, 2432, 3072, 15_360, 24_576) if kernels.fails(format, 1024, width)] == failing
