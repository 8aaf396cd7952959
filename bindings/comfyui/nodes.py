"""The nodes: their inputs, outputs and tooltips."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import folder_paths
import nodes as stock

from . import loading, measuring, recording
from .library import FORMATS, loadquant, require
from .merging import Lora
from .planning import Settings
from .saving import save
from .sockets import NO_FILE, Input, Inputs, gguf_names, model_file, model_names, path_of, shown, socket
from .switch import KEEP_INPUT

LORAS = "LOADQUANT_LORAS"
FLOAT_FORMATS = [name for name, format in FORMATS.items() if format["is_float"] and format["bits"] == 16]
HIDDEN: dict[str, Input] = {KEEP_INPUT: ("LOADQUANT_REASON", {})}
REPORT = "What was converted, the size before and after, whether it is faster here, its error, and any warnings."


def _setting_inputs() -> dict[str, Input]:
    return {
        "format": socket(
            ["auto", *measuring.formats(), *FLOAT_FORMATS],
            "auto times each format on this machine, once, and takes the best. Any other that works is obeyed, "
            "even where it only saves memory. bf16 and f16 decode a quantized file.",
            default="auto",
            float_formats=FLOAT_FORMATS,  # The switch's setting leaves these out.
        ),
        "recipe": socket(
            "STRING",
            "Which layers to convert. auto detects the model. Or a recipe's name, such as generic or all-linear, "
            "or the path of a JSON recipe.",
            default="auto",
        ),
        "budget": socket(
            "STRING",
            "Empty for none. A size such as 12 (GiB) or 12GB, a share such as 40%, or gpu for the memory that ComfyUI "
            "would give to weights: the most precise formats that fit, down to 4 bits.",
            default="",
        ),
        "exclude": socket(
            "STRING", "Layers to leave as they are: patterns with commas between them, such as *.img_mod.*", default=""
        ),
        "requantize": socket(
            "BOOLEAN", "Also convert layers that are quantized already. The two losses add up.", default=False
        ),
        "cache_gb": socket(
            "FLOAT",
            "Keep results on disk, in models/loadquant_cache, up to this many gigabytes in all. 0 is off.",
            default=0.0,
            min=0.0,
            max=100000.0,
            step=1.0,
        ),
        "loras": socket(LORAS, "LoRAs to merge before the weights are rounded, from a LoRA (loadquant) node."),
        "profile": socket(
            [NO_FILE, *folder_paths.get_filename_list(recording.FOLDER)],
            "A profile of this model, from Record Profile (loadquant). The load is slower, and more accurate.",
            default=NO_FILE,
        ),
    }


def _profile(name: str | None) -> Path | None:
    return path_of(recording.FOLDER, name) if name and name != NO_FILE else None


def _device_input() -> Input:
    return socket(["default", "cpu"], "cpu keeps the encoder off the card, as in Load CLIP.", default="default")


class _Loader:
    CATEGORY = "loadquant"
    FUNCTION = "load"
    LOAD: Callable[..., loading.Loaded]

    @classmethod
    def IS_CHANGED(cls, profile: str | None = None, **_: object) -> int:
        """A profile keeps its name as runs are added to it."""
        path = _profile(profile)
        return 0 if path is None else path.stat().st_mtime_ns

    def load(self, loras: Sequence[Lora] | None = None, profile: str | None = None, **inputs: Any) -> dict[str, Any]:
        require()
        given = {field.name: inputs.pop(field.name) for field in fields(Settings) if field.name in inputs}
        if given.get("format") in FLOAT_FORMATS:  # Decoding a quantized file gives the floats that are wanted.
            given.pop(KEEP_INPUT, None)
        settings = Settings(loras=tuple(loras or ()), profile=_profile(profile), **given)
        *outputs, report = type(self).LOAD(settings, **inputs)
        return shown(str(report), *outputs)


class LoadquantDiffusionLoader(_Loader):
    DESCRIPTION = "Loads a diffusion model, and quantizes it for this card on the way."
    LOAD = loading.load_diffusion_model
    RETURN_TYPES = ("MODEL", "STRING")
    RETURN_NAMES = ("MODEL", "report")
    OUTPUT_TOOLTIPS = ("The diffusion model.", REPORT)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        tooltip = "The diffusion model. A BF16 or FP16 file gives the best result; a GGUF file works too."
        file = model_file("diffusion_models", tooltip, gguf_names("diffusion_models"))
        return {"required": {"unet_name": file}, "optional": _setting_inputs(), "hidden": HIDDEN}


class LoadquantTextEncoderLoader(_Loader):
    DESCRIPTION = "Loads up to four text encoders, and quantizes them on the way. That saves memory, not time."
    LOAD: Callable[..., loading.Loaded] = loading.load_encoders
    RETURN_TYPES = ("CLIP", "STRING")
    RETURN_NAMES = ("CLIP", "report")
    OUTPUT_TOOLTIPS = ("The text encoder.", REPORT)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        loaders = stock.CLIPLoader, stock.DualCLIPLoader
        types = dict.fromkeys(name for loader in loaders for name in loader.INPUT_TYPES()["required"]["type"][0])
        further = [NO_FILE, *model_names("text_encoders")]
        return {
            "required": {
                "clip_name": model_file("text_encoders", "The text encoder."),
                "type": socket(list(types), "The model that it is for, as in Load CLIP and DualCLIPLoader."),
            },
            "optional": {
                "clip_name2": socket(further, "The second encoder, for a model that has two.", default=NO_FILE),
                **_setting_inputs(),
                # A saved workflow has its values by position, so later inputs go last.
                "clip_name3": socket(further, "The third, as for SD3. The type then does not matter.", default=NO_FILE),
                "clip_name4": socket(further, "The fourth, as for HiDream.", default=NO_FILE),
                "device": _device_input(),
            },
            "hidden": HIDDEN,
        }


class LoadquantLtxTextEncoderLoader(LoadquantTextEncoderLoader):
    DESCRIPTION = "Loads LTX's text encoder, and quantizes it on the way. That saves memory, not time."
    LOAD = loading.load_ltx_encoder

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "text_encoder": model_file("text_encoders", "The Gemma that this LTX was trained with."),
                "ckpt_name": model_file("checkpoints", "LTX's checkpoint, for the layers behind the encoder."),
            },
            "optional": {"device": _device_input(), **_setting_inputs()},
            "hidden": HIDDEN,
        }


class LoadquantCheckpointLoader(_Loader):
    DESCRIPTION = "Loads a checkpoint, and quantizes its diffusion model and large text encoders. The VAE is untouched."
    LOAD = loading.load_checkpoint
    RETURN_TYPES = ("MODEL", "CLIP", "VAE", "STRING")
    RETURN_NAMES = ("MODEL", "CLIP", "VAE", "report")
    OUTPUT_TOOLTIPS = ("The diffusion model.", "The text encoder.", "The VAE, as it is in the file.", REPORT)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        file = model_file("checkpoints", "The checkpoint. recipe and budget apply to its diffusion model.")
        return {"required": {"ckpt_name": file}, "optional": _setting_inputs(), "hidden": HIDDEN}


class LoadquantImageOnlyCheckpointLoader(LoadquantCheckpointLoader):
    DESCRIPTION = "Loads a checkpoint that is prompted with an image, and quantizes its diffusion model."
    LOAD = loading.load_image_only_checkpoint
    RETURN_TYPES = ("MODEL", "CLIP_VISION", "VAE", "STRING")
    RETURN_NAMES = ("MODEL", "CLIP_VISION", "VAE", "report")
    OUTPUT_TOOLTIPS = ("The diffusion model.", "The image encoder, as in the file.", "The VAE, as in the file.", REPORT)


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
                "lora_name": socket(
                    folder_paths.get_filename_list("loras"), "The LoRA, of any kind that ComfyUI knows."
                ),
                "strength": socket("FLOAT", "How strongly it changes the diffusion model.", **limits),
            },
            "optional": {
                "strength_clip": socket("FLOAT", "How strongly it changes the text encoder.", **limits),
                "loras": socket(LORAS, "LoRAs to merge before this one."),
            },
        }

    def load(
        self, lora_name: str, strength: float, strength_clip: float | None = None, loras: Sequence[Lora] | None = None
    ) -> tuple[tuple[Lora, ...]]:
        lora = Lora(path_of("loras", lora_name), strength, strength if strength_clip is None else strength_clip)
        return ((*(loras or ()), lora),)


class LoadquantSave:
    DESCRIPTION = "Saves what a loadquant loader made, LoRAs included, as files that the stock loaders load."
    CATEGORY = "loadquant"
    FUNCTION = "save"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        prefix = socket("STRING", "The start of each file's path in the output folder.", default="loadquant/model")
        return {
            "required": {"filename_prefix": prefix},
            "optional": {
                "model": socket("MODEL", "From a loadquant loader. Saved for Load Diffusion Model."),
                "clip": socket(
                    "CLIP", "From a loadquant loader. Saved for Load CLIP; a checkpoint's as the whole checkpoint."
                ),
            },
        }

    def save(self, filename_prefix: str, model: object = None, clip: object = None) -> dict[str, Any]:
        output = folder_paths.get_output_directory()
        lines = [f"Saved {path.relative_to(output)}" for path in save(os.path.expanduser(filename_prefix), model, clip)]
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
            "required": {"name": socket("STRING", name, default="model")},
            "optional": {
                "model": socket("MODEL", "From any loader, in 16 bits or in 8."),
                "clip": socket("CLIP", "From any loader. Its text encoders go into the same file."),
            },
        }

    def record(self, name: str, model: object = None, clip: object = None) -> tuple[object, object]:
        require()
        if model is None and clip is None:
            raise loadquant.LoadquantError("there is nothing to record: connect a model, a clip or both")
        path = recording.path_for(os.path.expanduser(name.strip()))
        return (
            None if model is None else recording.recording_model(model, path),
            None if clip is None else recording.recording_clip(clip, path),
        )
