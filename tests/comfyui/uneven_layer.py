"""One layer of the small Wan model, with inputs whose columns differ widely in size, and a profile of such inputs."""

from contextlib import contextmanager

import torch
from graph import forward, run
from made_up_profiles import LIMITED, entry_of, uneven_inputs, write_entries
from small_models import WIDTH, path_of, wan
from tensors import relative_error

LAYER, SHAPE = "diffusion_model.blocks.0.ffn.0", (4 * WIDTH, WIDTH)
TOKENS = uneven_inputs(WIDTH, seed=1)[:64]


@contextmanager
def temporary_profile(name):
    """Writes a profile of every block's layers into ComfyUI's folder, and yields its path."""
    path = path_of("loadquant_profiles", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    widths = {key: weight.shape[1] for key, weight in wan().items() if weight.ndim == 2 and "blocks" in key}
    entries = {width: entry_of(uneven_inputs(width)) for width in set(widths.values())}
    write_entries(path, {key: entries[width] for key, width in widths.items()}, metadata=LIMITED)
    yield path
    path.unlink()


def source():
    return wan()["blocks.0.ffn.0.weight"].float()


@torch.inference_mode()
def error(model, weight, is_loaded=False):
    """The error of the layer's output, by ComfyUI's own forward pass."""
    if not is_loaded:
        forward(model)
    layer = model.model.get_submodule(LAYER)
    return relative_error(layer(TOKENS) - layer.bias, TOKENS @ weight.float().T)


def with_lora(model, name, strength=1.0):
    return run("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=strength)[0]
