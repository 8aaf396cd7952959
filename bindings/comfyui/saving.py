"""Saves a loader's result as files for ComfyUI's built-in loaders.

The load is repeated, because a built model no longer has the file's names, dtypes, metadata and tokenizer.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import folder_paths

from . import internals, status, wording
from .library import loadquant
from .loading import CheckpointLoad, DiffusionLoad, TextEncoderLoad
from .parts import Part, StateDict, WatchedDict
from .reporting import Card, Report
from .safetensors_writer import write_safetensors
from .survey import build_without_data

Load = DiffusionLoad | TextEncoderLoad | CheckpointLoad
DEFAULT_PREFIX = "loadquant/model"
# The folders inside the output folder that ComfyUI's loaders list, each with the name of its loader.
LOADERS = {"diffusion_models": "Load Diffusion Model", "clip": "Load CLIP", "checkpoints": "Load Checkpoint"}

# The files that each node last saved, and how often they have gone missing. A key is a node's key and its prefix.
_saved: dict[tuple[str | None, str], list[Path]] = {}
_deletions: Counter[tuple[str | None, str]] = Counter()


class File(NamedTuple):
    folder: str  # A key of LOADERS.
    suffix: str
    tensors: StateDict
    metadata: dict[str, str]
    card: Card  # How the file's main model was converted.


def deletions(filename_prefix: str) -> int:
    """Returns a number that changes when a file of the current node is gone, so that ComfyUI runs the node again."""
    key = status.node_key(), filename_prefix
    if not all(path.exists() for path in _saved.get(key, ())):
        del _saved[key]
        _deletions[key] += 1
    return _deletions[key]


def save(filename_prefix: str, model: Any, clip: Any, smooth: bool = False) -> Report:
    patchers = {"model": model, "clip": None if clip is None else clip.patcher}
    loads = {name: _load_of(patcher, name, smooth) for name, patcher in patchers.items() if patcher is not None}
    if not loads:
        raise loadquant.LoadquantError("there is nothing to save. Connect a model, a clip or both")
    if "clip" in loads and loads.get("model") == loads["clip"]:
        del loads["model"]  # The checkpoint contains the model.
    output = Path(os.path.abspath(folder_paths.get_output_directory()))
    prefix, paths, cards = _relative_prefix(filename_prefix, output), [], []
    for output_name, load in loads.items():
        for file in _files(load, output_name):
            start = f"{_listed_prefix(prefix, file.folder, output)}{file.suffix}"
            folder, name, counter, *_ = folder_paths.get_save_image_path(start, str(output))
            # ComfyUI's counter may name a file that exists, or one that another ComfyUI is about to write.
            names = (f"{name}_{number:05}_.safetensors" for number in count(counter))
            paths.append(write_safetensors(Path(folder), names, file.tensors, file.metadata))
            cards.append(_describe(file, paths[-1].relative_to(output)))
    _saved[status.node_key(), filename_prefix] = paths
    return Report(cards, note_if_skipped="An earlier run saved this file. Nothing has changed, so no copy was written.")


def _relative_prefix(typed: str, output: Path) -> Path:
    path = Path(os.path.abspath(output / os.path.expanduser(typed.strip())))
    if not path.is_relative_to(output):
        raise loadquant.LoadquantError(
            f"the filename_prefix {typed!r} is outside ComfyUI's output folder. Use a name such as {DEFAULT_PREFIX}"
        )
    return Path(DEFAULT_PREFIX) if path == output else path.relative_to(output)


def _listed_prefix(prefix: Path, folder: str, output: Path) -> Path:
    """Moves the prefix into `folder`, unless that folder's loader already lists files under the prefix."""
    listed = folder_paths.get_folder_paths(folder)
    if any((output / prefix).parent.is_relative_to(os.path.abspath(root)) for root in listed):
        return prefix
    first, *rest = prefix.parts
    return Path(folder, *(rest if rest and first in LOADERS else prefix.parts))


def _describe(file: File, path: Path) -> Card:
    converted = file.card
    card = replace(converted, title="Saved file", file=path.as_posix(), is_minor=False)
    card.messages = [warning for warning in converted.warnings if warning["code"] != wording.MUCH_SLOWER]
    card.facts = [fact for fact in converted.facts if fact["label"] != "Speed"]
    card.explanation = f"Press R to refresh the lists, then choose it in {LOADERS[file.folder]}."
    if converted.code in ("quantized", "already-quantized"):
        card.code, card.headline = "saved", "Saved quantized"
    else:
        card.code, card.headline = "saved-unquantized", "Saved, but not quantized"
        is_expected = converted.is_minor or converted.code == "dequantized"
        text = f"The file is not quantized. {converted.explanation}".rstrip()
        (card.note if is_expected else card.warn)(converted.code, text)
    if file.folder == "checkpoints":  # The facts describe only the diffusion model.
        card.facts, card.bar = [], None
        card.add_fact("Size", wording.size(sum(tensor.nbytes for tensor in file.tensors.values())))
    return card


def _load_of(patcher: Any, name: str, smooth: bool) -> Load:
    load = internals.original_load(patcher)
    if not isinstance(load, Load):
        raise loadquant.LoadquantError(
            f"loadquant did not quantize this {name}, so there is nothing to save. Connect a loadquant loader, or use "
            "ComfyUI's own save nodes"
        )
    if patcher.patches:
        raise loadquant.LoadquantError(
            f"a LoRA or merge node changed this {name} after its loader, and the saved file would not include that. "
            "Connect LoRA (loadquant) to the loader's loras input instead, or use ComfyUI's own save nodes"
        )
    # The file is quantized even if another node of the workflow needs the loader's own output unquantized.
    skip_reason = load.settings.skip_reason if load.settings.from_switch else None
    settings = replace(load.settings, skip_reason=skip_reason, is_for_file=True, smooths_file=smooth)
    return replace(load, settings=settings)


def _files(load: Load, output_name: str) -> Iterator[File]:
    if isinstance(load, DiffusionLoad):
        part, _ = load.convert()
        yield File("diffusion_models", "", part.prefixed(), part.metadata, part.card)
    elif isinstance(load, TextEncoderLoad):
        for part in load.convert()[0][: len(load.paths)]:
            yield File("clip", f"_{part.path.stem}", part.tensors, part.metadata, part.card)
    elif output_name == "model":
        part = load.convert_model()
        needed = _needed_from_checkpoint(part)
        # If the file has a prefix, Load Diffusion Model discards every tensor outside that prefix.
        tensors = {**part.tensors, **needed} if needed else part.prefixed()
        yield File("diffusion_models", "", tensors, part.metadata, part.card)
    else:
        tensors, metadata, report = load.convert()
        card = next((card for card in report.cards if card.code == "quantized"), report.cards[0])
        yield File("checkpoints", "_checkpoint", tensors, metadata, card)


def _needed_from_checkpoint(model: Part) -> StateDict:
    """The tensors outside a checkpoint's diffusion model that ComfyUI reads to build it, such as SDXL's `v_pred`."""
    tensors, prefix = model.as_loaded(model.tensors)
    file = WatchedDict(tensors)
    build_without_data(file, prefix, model.metadata)
    return {key: tensor for key, tensor in (model.other_tensors or {}).items() if key not in file.unread}
