"""One layer, "layer", as other tools store it."""

from types import SimpleNamespace

import torch
from tensors import random_weight

E4M3 = torch.float8_e4m3fn
# Rows, columns and tiles differ in size, so that a scale on the wrong side gives a large error.
WEIGHT = random_weight(256, 256, dtype=torch.float32) * torch.logspace(-1, 0, 256) * torch.logspace(0, -1, 256)[:, None]
BANK = torch.stack([WEIGHT, 3 * WEIGHT.T])
BLOCK_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def scaled(values, dim):
    """FP8 codes, and their scales over `dim`."""
    scale = values.abs().amax(dim, keepdim=True) / 448
    return (values / scale).to(E4M3), scale


def blocks(key, values, size=128):
    """A matrix or a stack of experts in transformers' block FP8, and its decoded values."""
    codes, scale = scaled(values.unflatten(-1, (-1, size)).unflatten(-3, (-1, size)), (-3, -1))
    state = {key: codes.reshape(values.shape), f"{key}_scale_inv": scale.squeeze((-3, -1))}
    return state, (codes.float() * scale).reshape(values.shape)


def transformers_blocks(key, values):
    """As `blocks`, but made by transformers itself."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=(128, 128), scale_fmt="float"))
    state = Fp8Quantize(quantizer).convert({key: values})
    return state, Fp8Dequantize(quantizer)._dequantize_one(*state.values())


def torchao_file(granularity):
    """The tensors, the values and the metadata."""
    import torchao.quantization
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    granularity = getattr(torchao.quantization, granularity)()
    tensor = torchao.quantization.Float8Tensor.from_hp(WEIGHT, granularity=granularity)
    state, metadata = flatten_tensor_state_dict({"layer.weight": tensor})
    return state, tensor.dequantize(), metadata


def by_names(codes_name, scale_name, values, dim, **more):
    codes, scale = scaled(values, dim)
    state = {codes_name: codes, scale_name: scale} | more
    return {f"layer.{name}": tensor for name, tensor in state.items()}, codes.float() * scale


# Each gives the tensors, and the values that they stand for.
DECODED = {
    "blocks": lambda: blocks("layer.weight", WEIGHT),
    "bank of blocks": lambda: blocks("layer.gate_up_proj", BANK),
    "torchao rows": lambda: by_names("_weight_qdata", "_weight_scale", WEIGHT, 1),
    "torchao tensor": lambda: by_names("_weight_qdata", "_weight_scale", WEIGHT, (0, 1)),
    "quanto": lambda: by_names(
        "weight._data", "weight._scale", WEIGHT, 1, input_scale=torch.tensor(1.0), output_scale=torch.tensor(1.0)
    ),
    "bank, rows": lambda: by_names("down_proj", "down_proj_scale_inv", BANK, 2),
    "bank, experts": lambda: by_names("down_proj", "down_proj_scale_inv", BANK, (1, 2)),
    "square bank, columns": lambda: by_names("gate_up_proj", "gate_up_proj_scale", BANK, 1),
}
# The same layouts from the tools themselves, which are slow to import.
FROM_THE_TOOLS = {
    "blocks": lambda: transformers_blocks("layer.weight", WEIGHT),
    "bank of blocks": lambda: transformers_blocks("layer.gate_up_proj", BANK),
    "torchao rows": lambda: torchao_file("PerRow")[:2],
    "torchao tensor": lambda: torchao_file("PerTensor")[:2],
}


def layer_of(shapes):
    """Tensors of these dtypes and shapes, with values of the size of codes, or else of scales."""

    def tensor(dtype, *shape):
        noise = random_weight(*shape, dtype=torch.float32, scale=50).abs().clamp(1, 100)
        return noise.to(dtype) if dtype.itemsize == 1 or not dtype.is_floating_point else (noise / 1e4).to(dtype)

    return {f"layer.{name}": tensor(*shape) for name, shape in shapes.items()}


U8, I8, I32, F16, F32, BF16 = torch.uint8, torch.int8, torch.int32, torch.float16, torch.float32, torch.bfloat16
NF4 = {"weight.absmax": (F32, 1024), "weight.quant_map": (F32, 16), "weight.quant_state.bitsandbytes__nf4": (U8, 79)}
LOW_RANK = {"smooth_factor": (BF16, 256), "proj_down": (BF16, 256, 256), "proj_up": (BF16, 256, 256)}
# By the name that a report must give.
SHAPES = {
    "bitsandbytes NF4": {"weight": (U8, 32768, 1), **NF4},
    "bitsandbytes NF4, stored as floats": {"weight": (BF16, 16384, 1), **NF4},
    "bitsandbytes INT8": {"weight": (I8, 256, 256), "SCB": (F32, 256), "weight_format": (U8, 1)},
    "GPTQ": {"qweight": (I32, 32, 256), "qzeros": (I32, 2, 32), "scales": (F16, 2, 256), "g_idx": (I32, 256)},
    "AWQ": {"qweight": (I32, 256, 32), "qzeros": (I32, 2, 32), "scales": (F16, 2, 256)},
    "gpt-oss MXFP4": {"down_proj_blocks": (U8, 2, 256, 8, 16), "down_proj_scales": (U8, 2, 256, 8)},
    "Nunchaku": {"qweight": (I8, 256, 128), "wscales": (E4M3, 16, 256), **LOW_RANK},
    "MLX": {"weight": (torch.uint32, 256, 32), "scales": (F16, 256, 4), "biases": (F16, 256, 4)},
    "SDNQ": {"weight": (U8, 256, 4, 32), "scale": (F32, 256, 4, 1), "zero_point": (F32, 256, 4, 1)},
    "SDNQ, FP8": {"weight": (E4M3, 256, 256), "scale": (F32, 256, 1)},
    "quanto, INT8": {"weight._data": (I8, 256, 256), "weight._scale": (BF16, 256, 1)},
    "torchao, INT8": {"_weight_qdata": (I8, 256, 256), "_weight_scale": (F32, 256, 1)},
}
LEFT_WHOLE = {name: layer_of(shapes) for name, shapes in SHAPES.items()}
