"""Helpers for declaring the nodes' inputs and for finding the files that they name."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

import folder_paths

Input = tuple[object, dict[str, object]]
Inputs = dict[str, dict[str, Input]]
NO_FILE = "none"
MODEL_FOLDERS = ("diffusion_models", "text_encoders", "checkpoints", "loras", "loadquant_profiles")


def socket(kind: object, tooltip: str, **options: object) -> Input:
    return kind, {"tooltip": tooltip, **options}


def model_names(folder: str) -> list[str]:
    """Returns ComfyUI's list of files, plus the index files of any sharded models."""
    names: list[str] = folder_paths.get_filename_list(folder)
    indexes = {
        os.path.join(subfolder, index.name)
        for subfolder in set(map(os.path.dirname, names))
        for root in folder_paths.get_folder_paths(folder)
        for index in Path(root, subfolder).glob("*.safetensors*.index*.json")
    }
    return sorted({*names, *indexes})


def gguf_names(folder: str) -> list[str]:
    """Returns the GGUF files, which ComfyUI does not list."""
    names = (name for root in folder_paths.get_folder_paths(folder) for name in folder_paths.recursive_search(root)[0])
    return [name for name in names if name.lower().endswith(".gguf")]


def model_file(folder: str, tooltip: str, more_names: Sequence[str] = ()) -> Input:
    return socket(
        sorted({*model_names(folder), *more_names}), f"{tooltip} If it is split into several files, choose any of them."
    )


def path_of(folder: str, name: str) -> Path:
    return Path(folder_paths.get_full_path_or_raise(folder, name))


def own_folder(name: str) -> Path:
    """Returns a folder in `models`, unless an entry of this name in extra_model_paths.yaml moves it."""
    if name in folder_paths.folder_names_and_paths:
        return Path(folder_paths.get_folder_paths(name)[0])
    return Path(folder_paths.models_dir) / name


def name_of(path: Path) -> str:
    """Returns a file's name as ComfyUI's lists show it, which includes any subfolder."""
    name = without_model_folders(str(path))
    return path.name if name == str(path) else name


def without_model_folders(text: str) -> str:
    """Shortens the path of each model in `text` to the name that ComfyUI's lists show."""
    roots = {os.path.join(Path(root), "") for folder in MODEL_FOLDERS for root in folder_paths.get_folder_paths(folder)}
    longest_first = "|".join(map(re.escape, sorted(roots, key=len, reverse=True)))
    return re.sub(rf"(?<![\w/\\])(?:{longest_first})", "", text)
