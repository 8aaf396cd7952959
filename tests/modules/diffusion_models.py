"""Small models of diffusers, made from its own classes."""

from collections.abc import Callable
from typing import NamedTuple

import diffusers
import torch


class Model(NamedTuple):
    kind: type
    config: dict
    inputs: Callable

    def build(self):
        torch.manual_seed(0)
        return self.kind(**self.config).eval()

    def load(self, folder, dtype=torch.float32, **more):
        return self.kind.from_pretrained(folder, torch_dtype=dtype, **more)

    def run(self, model, dtype=torch.float32):
        generator = torch.Generator().manual_seed(1)
        inputs = self.inputs(lambda *shape: torch.randn(shape, generator=generator).to(dtype))
        return model(**inputs, return_dict=False)[0].float()


SIZES = {"num_layers": 2, "attention_head_dim": 64, "num_attention_heads": 4}
FLUX = Model(
    diffusers.FluxTransformer2DModel,
    SIZES
    | {"in_channels": 16, "num_single_layers": 2, "joint_attention_dim": 256, "pooled_projection_dim": 32}
    | {"axes_dims_rope": (16, 24, 24)},
    lambda noise: {
        "hidden_states": noise(1, 16, 16),
        "encoder_hidden_states": noise(1, 8, 256),
        "pooled_projections": noise(1, 32),
        "timestep": noise(1).abs(),
        "img_ids": noise(16, 3),
        "txt_ids": noise(8, 3),
    },
)
WAN = Model(
    diffusers.WanTransformer3DModel,
    SIZES | {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 512},
    lambda noise: {
        "hidden_states": noise(1, 4, 2, 8, 8),
        "encoder_hidden_states": noise(1, 8, 32),
        "timestep": torch.tensor([500]),
    },
)
QWEN_IMAGE = Model(
    diffusers.QwenImageTransformer2DModel,
    SIZES | {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 32, "axes_dims_rope": (16, 24, 24)},
    lambda noise: {
        "hidden_states": noise(1, 16, 16),
        "encoder_hidden_states": noise(1, 8, 32),
        "timestep": noise(1).abs(),
        "img_shapes": [(1, 4, 4)],
    },
)
DIFFUSION = {"flux": FLUX, "wan": WAN, "qwen-image": QWEN_IMAGE}
