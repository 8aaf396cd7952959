"""Writes what a loader made, as files for the stock loaders.

The load is repeated, because a built model has lost the file's names, dtypes, metadata and tokenizer.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import folder_paths

from .cache import write_safetensors
from .library import loadquant
from .loading import CheckpointLoad, DiffusionLoad, TextEncoderLoad
from .parts import StateDict

Load = DiffusionLoad | TextEncoderLoad | CheckpointLoad


def save(filename_prefix: str, model: Any, clip: Any) -> list[Path]:
    patchers = {"model": model, "clip": None if clip is None else clip.patcher}
    loads = [_load_behind(patcher, name) for name, patcher in patchers.items() if patcher is not None]
    if not loads:
        raise loadquant.LoadquantError("there is nothing to save: connect a model, a clip or both")
    if isinstance(loads[-1], CheckpointLoad) and loads[0] == DiffusionLoad(loads[-1].path, loads[-1].settings):
        del loads[0]  # The checkpoint holds it.
    paths = []
    for load in loads:
        for suffix, tensors, metadata in _files(load):
            output = folder_paths.get_output_directory()
            folder, name, counter, *_ = folder_paths.get_save_image_path(filename_prefix + suffix, output)
            paths.append(Path(folder) / f"{name}_{counter:05}_.safetensors")
            write_safetensors(paths[-1], tensors, metadata)
    return paths


def _load_behind(patcher: Any, name: str) -> Load:
    _, arguments, *_ = patcher.cached_patcher_init or (None, ())
    load = arguments[0] if arguments else None
    if not isinstance(load, Load):
        raise loadquant.LoadquantError(f"the {name} does not come from a loadquant loader; use ComfyUI's save nodes")
    if patcher.patches:
        raise loadquant.LoadquantError(
            f"the {name} was patched after the loader, and the file would lack that. "
            "Give LoRAs to the loader's loras input, or use ComfyUI's save nodes."
        )
    return load


def _files(load: Load) -> Iterator[tuple[str, StateDict, dict[str, str]]]:
    if isinstance(load, DiffusionLoad):
        part, _ = load.convert()
        yield "", part.prefixed(), part.metadata
    elif isinstance(load, TextEncoderLoad):
        for part in load.convert()[0]:
            yield f"_{part.path.stem}", part.tensors, part.metadata
    else:
        tensors, metadata, _ = load.convert()
        yield "_checkpoint", tensors, metadata
