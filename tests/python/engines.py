"""What the tests of the serving engines' dialects share.

`layer` is always a layer's name without ".weight".
"""

import importlib
import json
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from tensors import random_weight

import loadquant

DIALECTS = ["compressed-tensors", "modelopt"]
# The relative weight error of each format on real or Gaussian weights, with a margin. A wrong layout gives about 1.
ERROR_LIMITS = {"fp8-channel": 0.03, "fp8-block": 0.03, "mxfp8": 0.03, "nvfp4": 0.1, "mxfp4": 0.13, "int8": 0.02}
# The formats of both dialects.
FORMATS = list(ERROR_LIMITS)
# In the worst layer of SmolLM2 the error is 0.122, and 0.132 with the usual rounding.
ERROR_LIMITS["w4a16"] = 0.125
# One block, whose every matrix is whole 128 x 128 tiles.
LLAMA_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128,
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def random_state(shapes):
    return {f"{name}.weight": random_weight(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def llama_state():
    """A state dict with the names and shapes of `tiny_llama`, made without transformers."""
    block = {
        "self_attn.q_proj": (256, 256),
        "self_attn.k_proj": (128, 256),
        "self_attn.v_proj": (128, 256),
        "self_attn.o_proj": (256, 256),
        "mlp.gate_proj": (384, 256),
        "mlp.up_proj": (384, 256),
        "mlp.down_proj": (256, 384),
        "input_layernorm": (256,),
        "post_attention_layernorm": (256,),
    }
    shapes = {"model.embed_tokens": (128, 256)} | {f"model.layers.0.{name}": shape for name, shape in block.items()}
    return random_state(shapes | {"model.norm": (256,), "lm_head": (128, 256)})


def save_llama(folder):
    folder.mkdir()
    save_file(llama_state(), folder / "model.safetensors", {"format": "pt"})
    config = LLAMA_CONFIG | {"model_type": "llama", "dtype": "bfloat16", "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**LLAMA_CONFIG)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return LlamaForCausalLM(config).bfloat16().eval()


def projections(state):
    return sorted({name.rpartition(".")[0] for name in state if "_proj." in name})


def parts_of(state, layer):
    """A layer's entries, by their last name."""
    return {name.removeprefix(f"{layer}."): part for name, part in state.items() if name.startswith(f"{layer}.")}


def read_folder(folder):
    """The state dict and the config of a folder with one shard."""
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def dequantized(state, **options):
    state = dict(state)
    loadquant.dequantize_state_dict(state, **options)
    return state


def assert_within_bf16_rounding(actual, expected, name):
    """Ours is rounded once. The engines also round a scale or two to BF16, by up to 2^-8 each time."""
    torch.testing.assert_close(actual.float(), expected.float(), rtol=2**-6, atol=0, msg=lambda text: f"{name}: {text}")


def decode_compressed_tensors(state, layer, config):
    """A layer as the compressed-tensors package decodes it."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    return BaseCompressor.get_value_from_registry(config["format"]).decompress(parts_of(state, layer), scheme)["weight"]


def import_modelopt(name):
    """nvidia-modelopt 0.49 decorates functions with torch.jit.script, which torch 2.16 lacks. They run uncompiled."""
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        return importlib.import_module(f"modelopt.torch.{name}")


def decode_modelopt(state, layer, config):
    """A layer as nvidia-modelopt decodes it, by the config's `quant_algo`."""
    qtensor = import_modelopt("quantization.qtensor")
    parts = parts_of(state, layer)
    codes, scale = parts["weight"], parts["weight_scale"]
    algorithm = config["quant_algo"].upper()
    shape = torch.Size([len(codes), codes.shape[1] * (2 if "FP4" in algorithm else 1)])
    if "NVFP4" in algorithm:
        kind, arguments = qtensor.NVFP4QTensor, {"double_scale": parts["weight_scale_2"], "block_sizes": {-1: 16}}
    elif "MXFP4" in algorithm:
        kind, arguments = qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}
    elif algorithm == "MXFP8":
        kind, arguments = qtensor.MXFP8QTensor, {}
    elif algorithm == "FP8_PB_WO":
        kind, arguments, scale = qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}, scale[:, 0, :, 0]
    else:
        kind = qtensor.INT8QTensor if algorithm == "W8A16" else qtensor.FP8QTensor
        arguments, scale = {}, scale.reshape(-1, 1)
    return kind(shape, torch.float32, codes).dequantize(torch.float32, scale=scale, **arguments)


DECODERS = {"compressed-tensors": decode_compressed_tensors, "modelopt": decode_modelopt}


def load_exactly(folder):
    """A model that transformers loads with no key missing, left over or of another shape."""
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def assert_read_back(folder, dialect, output):
    """loadquant decodes a quantized `tiny_llama` as its engine does, both from the folder and by `source_config`."""
    state, config = read_folder(folder)
    in_memory = dequantized(state, source_config=config)
    assert sorted(in_memory) == sorted(llama_state())
    for layer in projections(in_memory):
        expected = DECODERS[dialect](state, layer, config["quantization_config"])
        assert_within_bf16_rounding(in_memory[f"{layer}.weight"], expected, layer)

    loadquant.convert(folder, output, format="bf16", dialect=dialect, requantize=True)
    on_disk, plain_config = read_folder(output)
    torch.testing.assert_close(on_disk, in_memory, rtol=0, atol=0)
    assert "quantization_config" not in plain_config
    assert not (output / "hf_quant_config.json").exists()
