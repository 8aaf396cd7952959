"""What the nodes' inputs and outputs are made of."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import folder_paths

Input = tuple[object, dict[str, object]]
Inputs = dict[str, dict[str, Input]]
NO_FILE = "none"


def socket(kind: object, tooltip: str, **options: object) -> Input:
    return kind, {"tooltip": tooltip, **options}


def model_names(folder: str) -> list[str]:
    """ComfyUI's list, and the indexes of the sharded models in it."""
    names: list[str] = folder_paths.get_filename_list(folder)
    indexes = {
        os.path.join(subfolder, index.name)
        for subfolder in set(map(os.path.dirname, names))
        for root in folder_paths.get_folder_paths(folder)
        for index in Path(root, subfolder).glob("*.safetensors*.index*.json")
    }
    return sorted({*names, *indexes})


def gguf_names(folder: str) -> list[str]:
    """ComfyUI does not list these."""
    names = (name for root in folder_paths.get_folder_paths(folder) for name in folder_paths.recursive_search(root)[0])
    return [name for name in names if name.lower().endswith(".gguf")]


def model_file(folder: str, tooltip: str, more_names: Sequence[str] = ()) -> Input:
    return socket(
        sorted({*model_names(folder), *more_names}), f"{tooltip} For a sharded model, its index or any shard."
    )


def path_of(folder: str, name: str) -> Path:
    return Path(folder_paths.get_full_path_or_raise(folder, name))


def shown(report: str, *outputs: object) -> dict[str, Any]:
    """A node's result, with the report on the node, in the log and as the last output."""
    logging.info("loadquant: %s", report)
    return {"ui": {"text": [report]}, "result": (*outputs, report)}
