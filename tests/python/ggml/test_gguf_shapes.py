"""ggml's own writers drop leading sizes of 1, and stable-diffusion.cpp folds five dimensions into four."""

import manifests
import pytest
import torch
from real_ggml import numpy_dequantize, our_blocks, read_gguf, shapes_after_ggml, write_gguf
from safetensors.torch import load_file
from tensors import random_weight

import loadquant


@pytest.mark.parametrize("model", ["wan22_t2v_14b", "hunyuan_video_15", "sd35_large", "z_image", "krea2"])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_real_models_get_their_shapes_back(tmp_path, model, prefix):
    shapes = {prefix + key: shape for key, (_, shape) in manifests.load(model).tensors.items()}
    assert any(len(shape) == 5 or shape[0] == 1 for shape in shapes.values() if len(shape) > 1)
    assert shapes_after_ggml(tmp_path / "model.gguf", shapes) == shapes


def test_a_model_that_is_recognised_by_a_folded_shape(tmp_path):
    shapes = {key: shape for key, (_, shape) in manifests.load("wan22_t2v_14b").tensors.items()}
    shapes |= {"patch_embedding.weight": (5120, 36, 1, 2, 2), "img_emb.proj.0.bias": (1280,)}
    assert shapes_after_ggml(tmp_path / "model.gguf", shapes) == shapes


def test_a_model_that_is_recognised_by_the_width_of_a_quantized_layer(tmp_path):
    tensors = {
        "double_layers.0.attn.w1q.weight": random_weight(256, 256),
        "cond_seq_linear.weight": ("q8_0", our_blocks("q8_0", random_weight(8, 2048))),
    }
    report = loadquant.plan(write_gguf(tmp_path / "in.gguf", tensors, "aura"), format="int8-convrot", target="sm_89")
    assert report.converted > 0 and "unknown-model" not in report.warning_codes


def test_the_biases_of_an_unknown_model_tell_its_shapes(tmp_path):
    weights = {"video": (8, 4, 3, 3, 3), "score": (1, 16), "mask": (1, 8, 3, 3), "image": (8, 4, 3, 3)}
    shapes = {f"{layer}.weight": shape for layer, shape in weights.items()}
    shapes |= {f"{layer}.bias": shape[:1] for layer, shape in weights.items()}
    shapes |= {"transposed.weight": (16, 8, 2, 2), "transposed.bias": (8,)}
    assert shapes_after_ggml(tmp_path / "model.gguf", shapes) == shapes


def test_llama_cpps_files_keep_their_shapes(tmp_path):
    tensors = {"cls.weight": torch.ones(32), "cls.bias": torch.ones(1)}
    assert loadquant.read_gguf(write_gguf(tmp_path / "in.gguf", tensors, "bert")).tensors["cls.weight"].shape == (32,)


def test_a_conversion_writes_the_real_shapes(tmp_path):
    table, patches = our_blocks("q8_0", random_weight(6, 256)), random_weight(256, 16, 1, 2, 2).float()
    tensors = {"blocks.0.modulation": ("q8_0", table), "patch_embedding.weight": patches.flatten(0, 1)}
    tensors |= {"head.modulation": torch.ones(2, 256), "patch_embedding.bias": torch.ones(256)}
    tensors |= {"blocks.0.ffn.0.weight": random_weight(256, 256)}
    source = write_gguf(tmp_path / "in.gguf", tensors, "wan")
    loadquant.convert(source, tmp_path / "out.safetensors", format="f32")
    loadquant.convert(source, tmp_path / "out.gguf", format="q4_0")
    in_gguf = {key: values for key, (_, values) in read_gguf(tmp_path / "out.gguf")[0].items()}
    for state in load_file(tmp_path / "out.safetensors"), in_gguf:
        assert torch.equal(state["blocks.0.modulation"], numpy_dequantize("q8_0", table)[None])
        assert torch.equal(state["patch_embedding.weight"], patches)
        assert state["head.modulation"].shape == (1, 2, 256)
