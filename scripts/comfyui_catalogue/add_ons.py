"""ControlNets and model patches. Many have their base model's keys, but their loaders read no scales."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import comfy.controlnet
import comfy.utils
import folder_paths
from comfy_extras import nodes_model_patch

from .specimen import StateDict, quietly
from .spying import keys_asked

FAMILY = "add-on"


def controlnet() -> dict[str, Any]:
    # T2I adapters are told by keys that many models have, and are made of convolutions.
    with mock.patch.object(comfy.controlnet, "load_t2i_adapter"):
        return _entry("ControlNet", comfy.controlnet, comfy.controlnet.load_controlnet_state_dict)


def model_patch() -> dict[str, Any]:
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
    """Any key that the loader looks for marks such a file."""
    if any(word in inspect.getsource(module) for word in ("quant", "mixed_precision")):
        raise RuntimeError(f"{module.__name__} may now load quantized layers, so a {name} needs specimens")
    with quietly():
        keys = keys_asked(load, {})
    if not keys:
        raise RuntimeError(f"{module.__name__} no longer tells a {name} by its keys")
    return {"names": [name], "kind": FAMILY, "family": FAMILY, "has": [keys]}
