"""Mocks of the few steps of a load that need data."""

import inspect
import math
from functools import cache

import comfy.model_base
import kitchen
import torch

import loadquant
from comfyui_catalogue.specimen import META
from comfyui_catalogue.trial import MARKER
from loadquant._options import encode
from loadquant._reports import Report, ask
from loadquant._steps import apply, steps_of
from loadquant._table import planned
from loadquant._tensors import framework_of

TORCH = framework_of(torch.empty(0))
quantize_with_data = loadquant.quantize_state_dict


def quantize_state_dict(tensors, *, metadata=None, progress=None, transform=None, merge=None, **options):
    """Commits the steps of the library's plan, with the names, shapes and dtypes that each says it writes."""
    with planned(tensors, metadata, encode(options)) as plan:
        report = ask(Report, "lq_plan_report", plan)
        formats = {layer["name"]: layer["format"] for layer in report.layers}
        for step in steps_of(plan):
            outputs = [
                marker(formats[step.inputs[0]], math.gcd(tensors[step.inputs[0]].shape[-1], 256))
                if output.name.endswith(MARKER)
                else torch.empty(output.shape, dtype=TORCH.output_dtype(output), device=META)
                for output in step.outputs
            ]
            apply(tensors, step.changes(tensors, outputs))
            apply({} if metadata is None else metadata, step.metadata)
    return report


@cache
def marker(format, width):
    """ComfyUI parses a marker, so it is taken from a small layer that is really converted, and rotated alike."""
    if format == "svdquant":  # Converting a layer would need a profile.
        return kitchen.marker_tensor({"format": "svdquant_w4a4"})
    tensors = {"blocks.0.fc.weight": torch.ones(256, width, dtype=torch.bfloat16)}
    quantize_with_data(tensors, recipe="all-linear", format=format, target="sm_120", backend="cpu")
    return tensors["blocks.0.fc" + MARKER]


def with_vectors(tensors):
    """Gives the vectors data, since ComfyUI reads one of SD2's to tell what the model predicts."""
    vectors = {key: tensor for key, tensor in tensors.items() if tensor.ndim < 2 and tensor.is_meta}
    return tensors | {key: torch.zeros(tensor.shape, dtype=tensor.dtype) for key, tensor in vectors.items()}


def reuse_network(monkeypatch, model):
    """Each new diffusion model takes the slow parts from `model`. It keeps what it is given, and loads nothing."""
    build = comfy.model_base.BaseModel.__init__

    def build_around_network(self, *arguments, **options):
        call = inspect.signature(build).bind(self, *arguments, **options)
        call.arguments["unet_model"] = lambda **_: model.diffusion_model
        build(*call.args, **call.kwargs)

    def keep(self, tensors, prefix, **_):
        own = {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}
        self.given = self.model_config.process_unet_state_dict(own)

    monkeypatch.setattr(comfy.model_base, "model_sampling", lambda *_: model.model_sampling)
    monkeypatch.setattr(comfy.model_base.BaseModel, "__init__", build_around_network)
    monkeypatch.setattr(comfy.model_base.BaseModel, "load_model_weights", keep)


class Clip:
    """comfy.sd.CLIP without a tokenizer. It keeps what it is given, and loads nothing."""

    def __init__(self, target, state_dict=(), model_options=None, **_):
        self.given = state_dict
        options = {"device": META, "dtype": torch.bfloat16, "model_options": model_options or {}}
        self.cond_stage_model = target.clip(**target.params | options)
        self.patcher = torch.nn.ModuleDict({"model": self.cond_stage_model})

    def load_sd(self, tensors):
        return self.cond_stage_model.load_sd(tensors)


class Vae:
    def __init__(self, sd, **_):
        self.given = sd
