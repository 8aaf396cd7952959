"""comfy-kitchen, with which ComfyUI multiplies, as the judge of the comfy dialect.

`layer` is always a layer's name without ".weight".
"""

import json

import comfy_kitchen as ck
import torch
from comfy_kitchen.tensor.convrot_w4a4 import TensorCoreConvRotW4A4Layout as Int4Layout
from comfy_kitchen.tensor.int8 import TensorWiseINT8Layout as Int8Layout
from tensors import assert_same_bytes

# The version that ComfyUI 0.30 pins lacks it.
GroupedLayout = getattr(ck.tensor, "AsymW4A8Int8Layout", None)

FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8-e5m2": torch.float8_e5m2}
# The rotated formats are not exact: comfy-kitchen adds in another order, so a rare code differs by one.
EXACT_FORMATS = [*FP8_DTYPES, "mxfp8", "nvfp4", "int8"]
FORMATS = [*EXACT_FORMATS, "int8-convrot", "int4-convrot"]
# Each grouped format's marker. They have other tensors than the formats above, and each encoder has its own bytes.
GROUPED = {"w4a8": "asym_w4a8_int8", "w6a8": "w6a8_int8", "w5a8": "w5a8_int8", "w3a8": "w3a8_int8"}
ALL_FORMATS = [*FORMATS, *GROUPED]


def marker_tensor(fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def marker(state, layer):
    return json.loads(bytes(state[f"{layer}.comfy_quant"].tolist()))


def tensor_scale(values, top):
    amax = values.abs().max()
    return amax / top if amax > 0 else torch.tensor(1.0)


def encode_grouped(values, format, **variant):
    rotation = variant.pop("convrot_groupsize", None) or rotation_group(values.shape[1])
    codes, params = GroupedLayout.quantize(values, bits=int(format[1]), convrot_groupsize=rotation, **variant)
    fields = {"format": GROUPED[format], "group_size": params.group_size, "convrot_groupsize": rotation}
    parts = GroupedLayout.state_dict_tensors(codes, params)
    return fields, {f"weight{suffix}": part for suffix, part in parts.items()}


def decode_grouped(state, layer):
    fields, codes, group_scales = marker(state, layer), state[f"{layer}.weight"], state[f"{layer}.weight_s_rel"]
    params = GroupedLayout.Params(
        scale=group_scales.view(torch.float8_e4m3fn) if group_scales.dtype == torch.uint8 else group_scales,
        s_channel=state[f"{layer}.weight_s_channel"],
        codebook=state.get(f"{layer}.weight_codebook"),
        orig_dtype=torch.float32,
        orig_shape=(len(codes), group_scales.shape[1] * fields["group_size"]),
        group_size=fields["group_size"],
        convrot_groupsize=fields["convrot_groupsize"],
    )
    return GroupedLayout.dequantize(codes, params)


def encode_parts(weight, format, **variant):
    """The marker, and the other entries by suffix. On 16-bit input comfy-kitchen would compute in 16 bits."""
    values = weight.float().contiguous()
    if format in GROUPED:
        return encode_grouped(values, format, **variant)
    if format in FP8_DTYPES:
        # Plain division, as in comfy-kitchen's CUDA kernel; its CPU path multiplies by a reciprocal.
        dtype = FP8_DTYPES[format]
        top = torch.finfo(dtype).max
        scale = tensor_scale(values, top)
        if weight.dtype == torch.float16:
            scale = scale.clamp(min=1 / 65504)
        codes = (values / scale).clamp(-top, top).to(dtype)
        return {"format": str(dtype).removeprefix("torch.")}, {"weight": codes, "weight_scale": scale}
    if format == "mxfp8":
        codes, scales = ck.quantize_mxfp8(values, pad_32x=True)
        return {"format": format}, {"weight": codes, "weight_scale": scales.view(torch.uint8)}
    if format == "nvfp4":
        scale = tensor_scale(values, 448 * 6)
        codes, scales = ck.quantize_nvfp4(values, scale, pad_16x=True)
        return {"format": format}, {"weight": codes, "weight_scale": scales, "weight_scale_2": scale}
    if format == "int8":
        fields = {"format": "int8_tensorwise"}
        codes, params = Int8Layout.quantize(values, per_channel=True)
    elif format == "int8-convrot":
        group = rotation_group(values.shape[1])
        fields = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": group}
        codes, params = Int8Layout.quantize(values, per_channel=True, convrot=True, convrot_groupsize=group)
    elif format == "int4-convrot":
        group = rotation_group(values.shape[1])
        fields = {"format": "convrot_w4a4", "convrot_groupsize": group}
        codes, params = Int4Layout.quantize(values, convrot_groupsize=group)
    else:
        raise ValueError(f"{format} is not a comfy format")
    return fields, {"weight": codes, "weight_scale": params.scale}


def rotation_group(width):
    return next(group for group in (256, 64, 16) if width % group == 0)


def encode(layer, weight, format, **variant):
    """The entries of one quantized layer, as a state dict."""
    fields, parts = encode_parts(weight, format, **variant)
    if len(parts["weight"]) != len(weight):
        fields["orig_shape"] = list(weight.shape)
    return {f"{layer}.{suffix}": part for suffix, part in (parts | {"comfy_quant": marker_tensor(fields)}).items()}


def decode_matrix(fields, codes, scale, scale_2=None):
    format = fields["format"]
    if format in ("float8_e4m3fn", "float8_e5m2"):
        return ck.dequantize_per_tensor_fp8(codes, scale, torch.float32)
    if format == "mxfp8":
        return ck.dequantize_mxfp8(codes, scale.view(torch.float8_e8m0fnu), torch.float32)
    if format == "nvfp4":
        return ck.dequantize_nvfp4(codes, scale_2, scale, torch.float32)
    common = {"scale": scale, "orig_dtype": torch.float32, "convrot_groupsize": fields.get("convrot_groupsize", 256)}
    rows, width = codes.shape
    if format == "int8_tensorwise":
        params = Int8Layout.Params(orig_shape=(rows, width), convrot=fields.get("convrot", False), **common)
        return Int8Layout.dequantize(codes, params)
    if format == "convrot_w4a4":
        return Int4Layout.dequantize(codes, Int4Layout.Params(orig_shape=(rows, 2 * width), **common))
    raise ValueError(f"{format} is not a comfy marker")


def svdquant_tensor(state, layer):
    """An SVDQuant weight as comfy-kitchen's own tensor, which multiplies in F32."""
    codes, fields = state[f"{layer}.weight"], ["scale", "smooth_factor", "proj_down", "proj_up"]
    params = ck.tensor.TensorCoreSVDQuantW4A4Layout.Params(
        orig_dtype=torch.float32,
        orig_shape=(len(codes), 2 * codes.shape[1]),
        **{name: state[f"{layer}.weight_{name}"].float() for name in fields},
    )
    return ck.tensor.QuantizedTensor(codes, "TensorCoreSVDQuantW4A4Layout", params)


def decode(state, layer):
    """A layer or a stack of experts in F32, read by its marker, without the padding rows that the marker declares."""
    fields = marker(state, layer)
    if fields["format"] in GROUPED.values():
        return decode_grouped(state, layer)
    if fields["format"] == "svdquant_w4a4":
        return svdquant_tensor(state, layer).dequantize()
    fields |= fields.get("params", {})
    names = [f"{layer}.{suffix}" for suffix in ("weight", "weight_scale", "weight_scale_2")]
    parts = [state[name] for name in names if name in state]
    if parts[0].ndim == 3:
        decoded = torch.stack([decode_matrix(fields, *expert) for expert in zip(*parts, strict=True)])
    else:
        decoded = decode_matrix(fields, *parts)
    return decoded[..., : fields["orig_shape"][-2], :] if "orig_shape" in fields else decoded


def assert_layer_matches(state, layer, source, format):
    """The layer has the keys, dtypes, shapes, bytes and marker that comfy-kitchen gives for `source`."""
    expected = encode(layer, source, format)
    assert {name for name in state if name.startswith(f"{layer}.")} - {f"{layer}.bias"} == set(expected)
    assert marker(state, layer) == marker(expected, layer)
    del expected[f"{layer}.comfy_quant"]
    for name, tensor in expected.items():
        assert_same_bytes(state[name], tensor, name)
