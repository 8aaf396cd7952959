"""ControlNets, model patches, and image and audio encoders. Their loaders ignore scales."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import comfy.bg_removal_model
import comfy.clip_vision
import comfy.controlnet
import comfy.gligen
import comfy.utils
import folder_paths
from comfy.audio_encoders import audio_encoders
from comfy_extras import nodes_model_patch

from .specimen import StateDict, quietly
from .spying import keys_asked

FAMILY = "add-on"


def controlnet() -> dict[str, Any]:
    # T2I adapters are detected by keys that many models have, and consist of convolutions.
    with mock.patch.object(comfy.controlnet, "load_t2i_adapter"):
        return _entry("ControlNet", comfy.controlnet, comfy.controlnet.load_controlnet_state_dict)


def others() -> list[dict[str, Any]]:
    """Returns the add-ons that are tried after whole models, because a model may contain an add-on's keys."""
    return [
        _model_patch(),
        _clip_vision(),
        _entry("AudioEncoder", audio_encoders, audio_encoders.load_audio_encoder_from_sd),
        _entry("BackgroundRemoval", comfy.bg_removal_model, comfy.bg_removal_model.load_background_removal_model),
        _entry("GLIGEN", comfy.gligen, comfy.gligen.load_gligen),
    ]


def _clip_vision() -> dict[str, Any]:
    def load(tensors: StateDict) -> None:
        with mock.patch.object(comfy.clip_vision, "load_torch_file", return_value=tensors):
            comfy.clip_vision.load("")

    return _entry("CLIPVision", comfy.clip_vision, load)


def _model_patch() -> dict[str, Any]:
    def load(tensors: StateDict) -> None:
        def read(*_: object, return_metadata: bool = False, **__: object) -> object:
            return (tensors, {}) if return_metadata else tensors

        with (
            mock.patch.object(folder_paths, "get_full_path_or_raise"),
            mock.patch.object(comfy.utils, "load_torch_file", read),
        ):
            nodes_model_patch.ModelPatchLoader().load_model_patch("")

    return _entry("ModelPatch", nodes_model_patch, load)


def _entry(name: str, module: Any, load: Callable[[StateDict], object]) -> dict[str, Any]:
    """Identifies this kind of file by any key that its loader looks for."""
    if any(word in inspect.getsource(module) for word in ("quant", "mixed_precision")):
        raise RuntimeError(f"{module.__name__} may now load quantized layers, so a {name} needs specimens")
    with quietly():
        keys = keys_asked(load, {})
    if not keys:
        raise RuntimeError(f"{module.__name__} no longer detects a {name} by its keys")
    return {"names": [name], "kind": FAMILY, "family": FAMILY, "has": [keys]}
