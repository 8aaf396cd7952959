"""Writes what a loader made, as files for the stock loaders.

The load is repeated, because a built model has lost the file's names, dtypes, metadata and tokenizer.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import folder_paths

from . import internals
from .cache import write_safetensors
from .library import loadquant
from .loading import CheckpointLoad, DiffusionLoad, TextEncoderLoad
from .parts import Part, StateDict, WatchedDict
from .survey import build_without_data

Load = DiffusionLoad | TextEncoderLoad | CheckpointLoad


def save(filename_prefix: str, model: Any, clip: Any) -> list[Path]:
    patchers = {"model": model, "clip": None if clip is None else clip.patcher}
    loads = {name: _load_behind(patcher, name) for name, patcher in patchers.items() if patcher is not None}
    if not loads:
        raise loadquant.LoadquantError("there is nothing to save: connect a model, a clip or both")
    if "clip" in loads and loads.get("model") == loads["clip"]:
        del loads["model"]  # The checkpoint holds it.
    paths = []
    for output_name, load in loads.items():
        for suffix, tensors, metadata in _files(load, output_name):
            output = folder_paths.get_output_directory()
            folder, name, counter, *_ = folder_paths.get_save_image_path(filename_prefix + suffix, output)
            # ComfyUI's counter may name a file that exists, or one that another ComfyUI is about to write.
            names = (f"{name}_{number:05}_.safetensors" for number in count(counter))
            paths.append(write_safetensors(Path(folder), names, tensors, metadata))
    return paths


def _load_behind(patcher: Any, name: str) -> Load:
    load = internals.load_behind(patcher)
    if not isinstance(load, Load):
        raise loadquant.LoadquantError(f"the {name} does not come from a loadquant loader; use ComfyUI's save nodes")
    if patcher.patches:
        raise loadquant.LoadquantError(
            f"the {name} was patched after the loader, and the file would lack that. "
            "Give LoRAs to the loader's loras input, or use ComfyUI's save nodes."
        )
    # The file is quantized even if another node of the workflow needs the loader's own output in floats.
    return load if load.settings.behind_stock else replace(load, settings=replace(load.settings, left_because=None))


def _files(load: Load, output_name: str) -> Iterator[tuple[str, StateDict, dict[str, str]]]:
    if isinstance(load, DiffusionLoad):
        part, _ = load.convert()
        yield "", part.prefixed(), part.metadata
    elif isinstance(load, TextEncoderLoad):
        for part in load.convert()[0][: len(load.paths)]:
            yield f"_{part.path.stem}", part.tensors, part.metadata
    elif output_name == "model":
        part = load.convert_model()
        needed = _needed_surroundings(part)
        # Load Diffusion Model throws away all that lies outside a prefix.
        yield "", {**part.tensors, **needed} if needed else part.prefixed(), part.metadata
    else:
        tensors, metadata, _ = load.convert()
        yield "_checkpoint", tensors, metadata


def _needed_surroundings(model: Part) -> StateDict:
    """What ComfyUI reads beside a checkpoint's model to build it, such as SDXL's `v_pred`."""
    tensors, prefix = model.as_loaded(model.tensors)
    file = WatchedDict(tensors)
    build_without_data(file, prefix, model.metadata)
    return {key: tensor for key, tensor in (model.surroundings or {}).items() if key not in file.unread}
