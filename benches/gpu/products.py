"""torch's own scaled and integer products take what the GPU has encoded, and give nearly what BF16 does."""

from collections.abc import Iterator

import torch
from device import Gpu
from models import Model, random_weight
from rows import Mismatch, Row, attempt

import loadquant

# Half again the error that rounding both operands gives. A wrong layout or scale is far beyond it.
LIMITS = {"int8": 0.02, "int8-convrot": 0.02, "fp8": 0.06, "mxfp8": 0.06, "nvfp4": 0.18}
Operand = dict[str, torch.Tensor]


def product(format: str, left: Operand, right: Operand) -> torch.Tensor:
    """Both operands have the same rotation and order of nibbles, and so neither changes the result."""
    codes, scales = [left["weight"], right["weight"]], [left["weight_scale"], right["weight_scale"]]
    if format.startswith("int8"):
        return torch._int_mm(codes[0], codes[1].t()) * scales[0] * scales[1].t()
    if format == "mxfp8":
        scales = [scale.view(torch.float8_e8m0fnu).flatten() for scale in scales]
    if format == "nvfp4":
        codes, scales = [code.view(torch.float4_e2m1fn_x2) for code in codes], [scale.flatten() for scale in scales]
    result = torch._scaled_mm(codes[0], codes[1].t(), scales[0], scales[1], out_dtype=torch.bfloat16).float()
    return result * left["weight_scale_2"] * right["weight_scale_2"] if format == "nvfp4" else result


def check(gpu: Gpu, format: str) -> str:
    # Rows of unequal size show a misplaced scale.
    shapes = {"left": (256, 1024), "right": (384, 1024)}
    plain = {name: random_weight(*shape) * 2 ** (torch.arange(shape[0]) % 5)[:, None] for name, shape in shapes.items()}
    source = Model({f"{name}.weight": tensor for name, tensor in plain.items()})
    tensors = source.uploaded(gpu).convert("cuda", format=format).tensors
    left, right = (
        {key.partition(".")[2]: gpu.for_torch(tensor) for key, tensor in tensors.items() if key.startswith(name)}
        for name in plain
    )
    expected = plain["left"].float() @ plain["right"].float().t()
    error = float((product(format, left, right).cpu() - expected).norm() / expected.norm())
    if not error <= LIMITS[format]:
        raise Mismatch(f"the product's error is {error:.3f}, and the limit is {LIMITS[format]}")
    return f"error {error:.3f}"


def run(gpu: Gpu) -> Iterator[Row]:
    # With the stand-in, torch multiplies on the CPU, where it has no product of swizzled block scales.
    native = loadquant.probe().gpus[0]["native"] if gpu.is_real else ["int8", "fp8"]
    for format in LIMITS:
        if format.removesuffix("-convrot") in native:
            yield attempt(format, check, gpu, format)
