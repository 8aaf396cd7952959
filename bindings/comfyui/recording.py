"""Records a profile while ComfyUI samples or encodes, and finds the profiles that there are."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import comfy.patcher_extension
import folder_paths
import torch

from .internals import unfused
from .library import loadquant

FOLDER, SUFFIX = "loadquant_profiles", ".safetensors"
# A `loadquant_profiles` entry in extra_model_paths.yaml comes first, and so gets the new ones.
folder_paths.add_model_folder_path(FOLDER, str(Path(folder_paths.models_dir, FOLDER)))
folder_paths.folder_names_and_paths[FOLDER][1].add(SUFFIX)


def path_for(name: str) -> Path:
    folder = Path(folder_paths.get_folder_paths(FOLDER)[0]).resolve()
    stem = name.strip().removesuffix(SUFFIX).replace("\\", "/")
    path = (folder / (stem + SUFFIX)).resolve()
    if not stem or stem.endswith("/") or not path.is_relative_to(folder):
        raise loadquant.LoadquantError(f"{name!r} is no name for a file in {FOLDER}")
    return path


def recording_model(model: Any, path: Path) -> Any:
    def sample(executor: Any, *arguments: Any, **options: Any) -> Any:
        # Not `model`, since a later node may have made a second copy.
        with _recording(executor.class_obj.model_patcher.model.diffusion_model, "diffusion_model.", path):
            return executor(*arguments, **options)

    clone = model.clone()
    clone.add_wrapper_with_key(comfy.patcher_extension.WrappersMP.OUTER_SAMPLE, "loadquant", sample)
    return clone


def recording_clip(clip: Any, path: Path) -> Any:
    encoder, original = clip.cond_stage_model, clip.patcher.get_model_object("encode_token_weights")

    def encode(*arguments: Any, **options: Any) -> Any:
        with _recording(encoder, "text_encoder.", path):
            return original(*arguments, **options)

    clone = clip.clone()
    clone.patcher.add_object_patch("encode_token_weights", encode)
    return clone


@contextmanager
def _recording(module: torch.nn.Module, prefix: str, path: Path) -> Iterator[None]:
    """Adds one run to the file. A run that fails or is cancelled adds nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with loadquant.record(module, add_to=path, prefix=prefix) as profile, unfused():
        yield
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        profile.save(path)
    logging.info("loadquant: added a run to %s", path)
    for warning in caught:
        logging.warning("loadquant: %s", warning.message)
