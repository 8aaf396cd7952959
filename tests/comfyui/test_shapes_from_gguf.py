"""Every diffusion model of the ComfyUI under test gets its shapes back from a file that ggml has written."""

import pytest
from every_model import tensors_of
from real_ggml import shapes_after_ggml
from sweeps import sampled

from comfyui_catalogue import diffusion


@pytest.mark.parametrize("label", sampled(diffusion.labels(), ["WAN21_T2V"]))
def test_the_shapes_are_restored(tmp_path, label):
    # torch loads a scalar from a vector of one.
    shapes = {key: tuple(tensor.shape) or (1,) for key, tensor in tensors_of(label).items()}
    restored = shapes_after_ggml(tmp_path / "model.gguf", shapes)
    assert restored == shapes, "add the missing tensors to LEADING_ONES in src/file/gguf_shapes.rs"
