"""Finds out by trial which layers ComfyUI loads quantized."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import comfy.quant_ops
import torch

from .specimen import Specimen, StateDict, empty

MARKER = ".comfy_quant"
COMPANIONS = ["comfy_quant", "weight_scale", "weight_scale_2", "weight_s_rel", "weight_s_channel", "weight_codebook"]
COMPANIONS += ["weight_smooth_factor", "weight_proj_down", "weight_proj_up"]
FP8_MARKER = torch.tensor(list(json.dumps({"format": "float8_e4m3fn"}).encode()), dtype=torch.uint8)
# Position embeddings are omitted: they are small, and some models read their weights directly.
EMBEDDING = re.compile(r"(^|\.)(embed_tokens\w*|token_embedding|word_embeddings|shared)\.weight$")


def matrices(tensors: StateDict) -> list[str]:
    """Returns the keys that a planner might treat as a layer's weight."""
    return [key for key, tensor in tensors.items() if tensor.ndim in (2, 3) and tensor.is_floating_point()]


def marked(tensors: StateDict, keys: Iterable[str]) -> StateDict:
    """A copy in which these weights are FP8, each with a marker and a scale."""
    result = dict(tensors)
    for key in keys:
        result[key] = empty(*tensors[key].shape, dtype=torch.float8_e4m3fn)
        result[key + "_scale"] = empty(dtype=torch.float32)
        result[key.removesuffix(".weight") + MARKER] = FP8_MARKER
    return result


def load_all_marked(specimen: Specimen) -> dict[str, bool]:
    """Returns, for each matrix that reaches a layer unsplit, whether it loads quantized."""
    candidates = [key for key in matrices(specimen.tensors) if key.endswith(".weight")]
    loaded = specimen.load(marked(specimen.tensors, specimen.left_whole(candidates)))
    return {key: loaded[key] for key in candidates if key in loaded}


def quantized_layers(specimen: Specimen) -> set[str]:
    return {key for key, is_quantized in load_all_marked(specimen).items() if is_quantized}


def embeddings(specimen: Specimen, keys: Iterable[str]) -> set[str]:
    """Returns the `keys` that are a text encoder's embeddings. Some diffusion linear layers have similar names."""
    return set(filter(EMBEDDING.search, keys)) if specimen.kind == "text-encoder" else set()


class Watch:
    """Records which layer of a model receives each stored tensor, even if ComfyUI renames it."""

    def __init__(self, model: torch.nn.Module, with_tables: bool = False) -> None:
        self._with_tables = with_tables
        self._stored: StateDict = {}
        self._keys: dict[int, str] = {}
        self._loaded: dict[str, bool] = {}
        for module in model.modules():
            load = partial(self._load_layer, module, module._load_from_state_dict)
            module._load_from_state_dict = load  # type: ignore[method-assign]

    def during(self, load: Callable[[], object], stored: StateDict) -> dict[str, bool]:
        self._stored, self._loaded = stored, {}
        self._keys = {id(tensor): key for key, tensor in stored.items()}
        load()
        return self._loaded

    def _load_layer(self, layer: Any, load: Callable[..., None], given: StateDict, prefix: str, *rest: object) -> None:
        key = self._keys.get(id(given.get(prefix + "weight")))
        if key is None or not (hasattr(layer, "weight") or hasattr(layer, "_orig_shape")):
            return
        stem = key.removesuffix("weight")
        is_complete = all(given.get(prefix + leaf) is self._stored.get(stem + leaf) for leaf in COMPANIONS)
        # Any other layer would copy the codes as if they were values, and meta tensors are slow to copy.
        reads_markers = any(kind.__qualname__.startswith("mixed_precision_ops.") for kind in type(layer).__mro__)
        is_table = self._with_tables and reads_markers and EMBEDDING.search(key)
        if (hasattr(layer, "_orig_shape") or is_table) and is_complete and stem + "comfy_quant" in self._stored:
            load(
                {prefix + leaf: given[prefix + leaf] for leaf in ("weight", *COMPANIONS) if prefix + leaf in given},
                prefix,
                *rest,
            )
            self._loaded[key] = isinstance(layer.weight, comfy.quant_ops.QuantizedTensor)
        else:
            self._loaded[key] = False
