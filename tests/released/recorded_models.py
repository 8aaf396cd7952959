"""The small models, inputs and options from which `record.py` makes a release's files."""

import torch
from safetensors.torch import load_file, save_file

import loadquant

WIDTH, HEIGHT = 256, 32
MODULE_FORMATS = ["fp8", "fp8-e5m2", "mxfp8", "nvfp4", "int8", "int8-convrot", "int4-convrot"]
MODULE_FORMATS += ["w6a8", "w5a8", "w4a8", "w3a8"]


class Source(torch.nn.Module):
    """Its profile has every kind of entry: `gate` shares the input of `fc`, and `norm` gives a landmark."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.fc, self.gate = torch.nn.Linear(WIDTH, HEIGHT), torch.nn.Linear(WIDTH, HEIGHT)
        torch.nn.init.normal_(self.norm.weight, 1, 0.2)
        for layer in (self.fc, self.gate):
            torch.nn.init.normal_(layer.weight, 0, 0.02)

    def forward(self, inputs):
        inputs = self.norm(inputs)
        return self.fc(inputs) * self.gate(inputs)


def correlated_inputs(tokens=2048):
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(16, WIDTH, generator=generator)
    common = torch.randn(tokens, 16, generator=generator) @ directions
    return common + torch.randn(tokens, WIDTH, generator=generator)


def layer_in_each_format(source):
    """The layer `fc` of the state dict `source`, quantized once in each format."""
    layers = torch.nn.ModuleDict({format: torch.nn.Linear(WIDTH, HEIGHT) for format in MODULE_FORMATS})
    for format, layer in layers.items():
        layer.load_state_dict({name: source[f"fc.{name}"] for name in ("weight", "bias")})
        loadquant.quantize_model(torch.nn.Sequential(layer), format=format, recipe="all-linear", target="none")
    return layers


@torch.no_grad()
def run_llama(model):
    return model(torch.arange(8)[None]).logits


@torch.no_grad()
def run_dit(model):
    latent = correlated_inputs(1).reshape(1, 4, 8, 8)
    return model(latent, torch.tensor([500]), torch.tensor([1])).sample


def parse(layout):
    """The dialect and format in a name such as `comfy_fp8+profile`, and whether it is written with a profile."""
    name, _, profile = layout.partition("+")
    return *name.split("_", 1), bool(profile)


def convert(source, output, layout):
    """Writes the folder `source` in a `layout`, and returns the file that holds the weights.

    The dialect `ggml` is converted in memory, and `gguf` to a file.
    """
    dialect, format, has_profile = parse(layout)
    options = {"recipe": "all-linear", "dialect": dialect.replace("gguf", "ggml"), "format": format, "target": "none"}
    if has_profile:
        options["profile"] = source.parents[1] / "profile.safetensors"
        options["quantize_activations"] = format == "nvfp4"
    if dialect in ("compressed-tensors", "modelopt"):
        loadquant.convert(source, output, **options)
        return output / "model.safetensors"
    output = output.with_suffix(".gguf" if dialect == "gguf" else ".safetensors")
    if dialect == "ggml":
        state, metadata = load_file(source / "model.safetensors"), {"kept": "yes"}
        loadquant.quantize_state_dict(state, metadata=metadata, **options)
        save_file(state, output, metadata)
    else:
        loadquant.convert(source, output, **options)
    return output
