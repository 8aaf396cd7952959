"""The nodes: their inputs, outputs and tooltips."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import folder_paths
import nodes as stock

from . import recording
from .conversion import Settings
from .library import loadquant
from .loading import HOST, CheckpointLoad, DiffusionLoad, TextEncoderLoad
from .merging import Lora
from .saving import save

LORAS = "LOADQUANT_LORAS"
NO_FILE = "none"
REPORT = "What was converted, the size before and after, whether it is faster here, its error, and any warnings."
Input = tuple[object, dict[str, object]]
Inputs = dict[str, dict[str, Input]]


def _input(kind: object, tooltip: str, **options: object) -> Input:
    return kind, {"tooltip": tooltip, **options}


def _file(folder: str, tooltip: str) -> Input:
    return _input(folder_paths.get_filename_list(folder), tooltip)


def _path(folder: str, name: str) -> Path:
    return Path(folder_paths.get_full_path_or_raise(folder, name))


def _setting_inputs() -> dict[str, Input]:
    return {
        "format": _input(
            ["auto", *HOST.machine().loadable, "bf16", "f16"],
            "auto takes the best format that this card and this ComfyUI multiply natively. Any other is obeyed, "
            "even where it only saves memory. bf16 and f16 decode a quantized file.",
            default="auto",
        ),
        "recipe": _input(
            "STRING",
            "Which layers to convert. auto detects the model. Or a recipe's name, such as generic or all-linear, "
            "or the path of a JSON recipe.",
            default="auto",
        ),
        "budget": _input(
            "STRING",
            "Empty for none. A size such as 12GiB, or gpu for this card's memory less room for activations: "
            "the most precise formats that fit, down to 4 bits.",
            default="",
        ),
        "exclude": _input(
            "STRING", "Layers to leave as they are: patterns with commas between them, such as *.img_mod.*", default=""
        ),
        "requantize": _input(
            "BOOLEAN", "Also convert layers that are quantized already. The two losses add up.", default=False
        ),
        "cache_gb": _input(
            "FLOAT",
            "Keep results on disk, in models/loadquant_cache, up to this many gigabytes in all. 0 is off.",
            default=0.0,
            min=0.0,
            max=100000.0,
            step=1.0,
        ),
        "loras": _input(LORAS, "LoRAs to merge before the weights are rounded, from a LoRA (loadquant) node."),
        "profile": _input(
            [NO_FILE, *folder_paths.get_filename_list(recording.FOLDER)],
            "A profile of this model, from Record Profile (loadquant). The load is slower, and more accurate.",
            default=NO_FILE,
        ),
    }


def _profile(name: str | None) -> Path | None:
    return _path(recording.FOLDER, name) if name and name != NO_FILE else None


def _settings(loras: Sequence[Lora] | None = None, profile: str | None = None, **inputs: Any) -> Settings:
    return Settings(loras=tuple(loras or ()), profile=_profile(profile), **inputs)


def _shown(lines: Sequence[str], *outputs: object) -> dict[str, Any]:
    report = "\n".join(lines)
    logging.info("loadquant: %s", report)
    return {"ui": {"text": [report]}, "result": (*outputs, report)}


class _Loader:
    @classmethod
    def IS_CHANGED(cls, profile: str | None = None, **_: object) -> int:
        """A profile keeps its name as runs are added to it."""
        path = _profile(profile)
        return 0 if path is None else path.stat().st_mtime_ns


class LoadquantDiffusionLoader(_Loader):
    DESCRIPTION = "Loads a diffusion model, and quantizes it for this card on the way."
    CATEGORY = "loadquant"
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL", "STRING")
    RETURN_NAMES = ("MODEL", "report")
    OUTPUT_TOOLTIPS = ("The diffusion model.", REPORT)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        file = _file("diffusion_models", "The diffusion model. A BF16 or FP16 file gives the best result.")
        return {"required": {"unet_name": file}, "optional": _setting_inputs()}

    def load(self, unet_name: str, **settings: Any) -> dict[str, Any]:
        model, lines = DiffusionLoad(_path("diffusion_models", unet_name), _settings(**settings)).load()
        return _shown(lines, model)


class LoadquantTextEncoderLoader(_Loader):
    DESCRIPTION = "Loads one or two text encoders, and quantizes them on the way. That saves memory, not time."
    CATEGORY = "loadquant"
    FUNCTION = "load"
    RETURN_TYPES = ("CLIP", "STRING")
    RETURN_NAMES = ("CLIP", "report")
    OUTPUT_TOOLTIPS = ("The text encoder.", REPORT)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        loaders = stock.CLIPLoader, stock.DualCLIPLoader
        types = dict.fromkeys(name for loader in loaders for name in loader.INPUT_TYPES()["required"]["type"][0])
        second = [NO_FILE, *folder_paths.get_filename_list("text_encoders")]
        return {
            "required": {
                "clip_name": _file("text_encoders", "The text encoder."),
                "type": _input(list(types), "The model that it is for, as in Load CLIP and DualCLIPLoader."),
            },
            "optional": {
                "clip_name2": _input(second, "The second encoder, for a model that has two.", default=NO_FILE),
                **_setting_inputs(),
            },
        }

    def load(self, clip_name: str, type: str, clip_name2: str | None = None, **settings: Any) -> dict[str, Any]:
        names = [clip_name, clip_name2] if clip_name2 and clip_name2 != NO_FILE else [clip_name]
        paths = tuple(_path("text_encoders", name) for name in names)
        clip, lines = TextEncoderLoad(paths, type, _settings(**settings)).load()
        return _shown(lines, clip)


class LoadquantCheckpointLoader(_Loader):
    DESCRIPTION = "Loads a checkpoint, and quantizes its diffusion model and large text encoders. The VAE is untouched."
    CATEGORY = "loadquant"
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL", "CLIP", "VAE", "STRING")
    RETURN_NAMES = ("MODEL", "CLIP", "VAE", "report")
    OUTPUT_TOOLTIPS = ("The diffusion model.", "The text encoder.", "The VAE, as it is in the file.", REPORT)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        file = _file("checkpoints", "The checkpoint. recipe and budget apply to its diffusion model.")
        return {"required": {"ckpt_name": file}, "optional": _setting_inputs()}

    def load(self, ckpt_name: str, **settings: Any) -> dict[str, Any]:
        model, clip, vae, lines = CheckpointLoad(_path("checkpoints", ckpt_name), _settings(**settings)).load()
        return _shown(lines, model, clip, vae)


class LoadquantLora:
    DESCRIPTION = "A LoRA for a loadquant loader, which merges it before the weights are rounded. Chain several."
    CATEGORY = "loadquant"
    FUNCTION = "load"
    RETURN_TYPES = (LORAS,)
    RETURN_NAMES = ("loras",)
    OUTPUT_TOOLTIPS = ("For the loras input of a loader, or of the next LoRA.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        limits = {"default": 1.0, "min": -100.0, "max": 100.0, "step": 0.01}
        return {
            "required": {
                "lora_name": _file("loras", "The LoRA, of any kind that ComfyUI knows."),
                "strength": _input("FLOAT", "How strongly it changes the diffusion model.", **limits),
            },
            "optional": {
                "strength_clip": _input("FLOAT", "How strongly it changes the text encoder.", **limits),
                "loras": _input(LORAS, "LoRAs to merge before this one."),
            },
        }

    def load(
        self, lora_name: str, strength: float, strength_clip: float | None = None, loras: Sequence[Lora] | None = None
    ) -> tuple[tuple[Lora, ...]]:
        lora = Lora(_path("loras", lora_name), strength, strength if strength_clip is None else strength_clip)
        return ((*(loras or ()), lora),)


class LoadquantSave:
    DESCRIPTION = "Saves what a loadquant loader made, LoRAs included, as files that the stock loaders load."
    CATEGORY = "loadquant"
    FUNCTION = "save"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        prefix = _input("STRING", "The start of each file's path in the output folder.", default="loadquant/model")
        return {
            "required": {"filename_prefix": prefix},
            "optional": {
                "model": _input("MODEL", "From a loadquant loader. Saved for Load Diffusion Model."),
                "clip": _input(
                    "CLIP", "From a loadquant loader. Saved for Load CLIP; a checkpoint's as the whole checkpoint."
                ),
            },
        }

    def save(self, filename_prefix: str, model: object = None, clip: object = None) -> dict[str, Any]:
        output = folder_paths.get_output_directory()
        lines = [f"Saved {path.relative_to(output)}" for path in save(filename_prefix, model, clip)]
        return {"ui": {"text": ["\n".join(lines)]}}


class LoadquantRecord:
    DESCRIPTION = "Records a profile of the model's activations as you generate, for the profile input of a loader."
    CATEGORY = "loadquant"
    FUNCTION = "record"
    RETURN_TYPES = ("MODEL", "CLIP")
    OUTPUT_TOOLTIPS = ("Each time that it samples, a run is added.", "Each time that it encodes, a run is added.")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        name = "The file in models/loadquant_profiles. If it exists, runs are added to it; delete it to start again."
        return {
            "required": {"name": _input("STRING", name, default="model")},
            "optional": {
                "model": _input("MODEL", "From any loader, in 16 bits or in 8."),
                "clip": _input("CLIP", "From any loader. Its text encoders go into the same file."),
            },
        }

    def record(self, name: str, model: object = None, clip: object = None) -> tuple[object, object]:
        if model is None and clip is None:
            raise loadquant.LoadquantError("there is nothing to record: connect a model, a clip or both")
        path = recording.path_for(name)
        return (
            None if model is None else recording.recording_model(model, path),
            None if clip is None else recording.recording_clip(clip, path),
        )


_TITLES = {
    LoadquantDiffusionLoader: "Load Diffusion Model (loadquant)",
    LoadquantTextEncoderLoader: "Load Text Encoder (loadquant)",
    LoadquantCheckpointLoader: "Load Checkpoint (loadquant)",
    LoadquantLora: "LoRA (loadquant)",
    LoadquantSave: "Save Quantized (loadquant)",
    LoadquantRecord: "Record Profile (loadquant)",
}
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _TITLES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: title for node, title in _TITLES.items()}
