"""The nodes: their inputs, outputs and tooltips."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import folder_paths
import nodes as stock

from . import loading, measuring, recording, saving, status, wording
from .library import FORMATS, loadquant, require
from .merging import Lora
from .planning import Settings
from .sockets import NO_FILE, Input, Inputs, gguf_names, model_file, model_names, path_of, socket
from .switch import FILE_INPUT, KEEP_INPUT, LEARN_INPUT

LORAS = "LOADQUANT_LORAS"
FLOAT_FORMATS = [name for name, format in FORMATS.items() if format["is_float"] and format["bits"] == 16]
HIDDEN: dict[str, Input] = {
    KEEP_INPUT: ("LOADQUANT_REASON", {}),
    LEARN_INPUT: ("LOADQUANT_LEARN", {}),
    FILE_INPUT: ("LOADQUANT_FLAG", {}),
}
REPORT = "The report as text: size, speed, expected quality, warnings, and what happened to each layer."


def _format_input() -> Input:
    formats = sorted(measuring.formats(), key=lambda name: FORMATS[name]["typical_error"])
    labels = {name: wording.format_label(name) for name in [*formats, *FLOAT_FORMATS]}
    return socket(
        ["auto", *labels],
        "How to store the model. Automatic picks a format that is fast on this machine and keeps the quality high, "
        "and leaves a diffusion model alone if none is faster. Smaller formats save more memory but lose more quality.",
        default="auto",
        # The page shows these labels, and stores the names. The settings dialog leaves out the float formats.
        labels={"auto": "Automatic: best for this machine", **labels},
        float_formats=FLOAT_FORMATS,
    )


def _setting_inputs() -> dict[str, Input]:
    return {
        "format": _format_input(),
        "recipe": socket(
            "STRING",
            "Advanced: which layers to quantize. Leave it on auto to use the right list for your model. It also "
            "accepts a recipe name, such as generic or all-linear, or the path of a JSON recipe.",
            default="auto",
        ),
        "budget": socket(
            "STRING",
            "The most memory that the model may use: a size in GiB such as 12, a share such as 40%, or gpu for "
            "whatever fits in your VRAM. A model is quantized only as much as needed to fit, even if you choose a "
            "format. Leave it empty for no limit.",
            default="",
        ),
        "exclude": socket(
            "STRING",
            "Advanced: layers to leave unquantized, as patterns separated by commas. For example: *.img_mod.*",
            default="",
        ),
        "requantize": socket(
            "BOOLEAN",
            "Also convert a file that is already quantized, such as an fp8 download. It then loses quality twice.",
            default=False,
        ),
        "cache_gb": socket(
            "FLOAT",
            "Disk space in GB for keeping quantized models, so that they need not be converted again. The files go "
            "in models/loadquant_cache. 0 turns the cache off.",
            default=0.0,
            min=0.0,
            max=100000.0,
            step=0.5,
            round=0.01,
        ),
        "loras": socket(LORAS, "Connect LoRA (loadquant) here. Merging LoRAs before quantizing gives better quality."),
        "profile": socket(
            [NO_FILE, *folder_paths.get_filename_list(recording.FOLDER)],
            "A recording made with Record Profile (loadquant) on this model. It improves the quality at the same "
            "size, especially for the smallest formats, but loading takes longer. It takes the place of anything "
            "that was learned from your generations.",
            default=NO_FILE,
        ),
    }


def _profile(name: str | None) -> Path | None:
    return path_of(recording.FOLDER, name) if name and name != NO_FILE else None


def _device_input() -> Input:
    return socket(["default", "cpu"], "Choose cpu to keep the text encoder out of VRAM.", default="default")


class _Loader:
    CATEGORY = "loadquant"
    FUNCTION = "load"
    LOAD: Callable[..., loading.Loaded]

    @classmethod
    def IS_CHANGED(cls, profile: str | None = None, **_: object) -> int:
        """Makes ComfyUI load the model again when runs have been added to its profile, or a learned one is gone."""
        path = _profile(profile)
        return status.reloads() if path is None else path.stat().st_mtime_ns

    def load(self, loras: Sequence[Lora] | None = None, profile: str | None = None, **inputs: Any) -> dict[str, Any]:
        require()
        given = {field.name: inputs.pop(field.name) for field in fields(Settings) if field.name in inputs}
        reason = inputs.pop(KEEP_INPUT, None)
        # A float format decodes a quantized file, which is exactly what a node that needs floats requires.
        given["skip_reason"] = None if given.get("format") in FLOAT_FORMATS else reason
        learns = inputs.pop(LEARN_INPUT, False)
        settings = Settings(loras=tuple(loras or ()), profile=_profile(profile), **given)
        *outputs, report = loading.run_loader(type(self).LOAD, settings, learns, inputs)
        return status.node_result(report, *outputs)


class LoadquantDiffusionLoader(_Loader):
    DESCRIPTION = "Loads a diffusion model, and quantizes it so that it needs less memory and may run faster."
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
    DESCRIPTION = "Loads up to four text encoders, and quantizes them. This saves memory but not time."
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
                "type": socket(list(types), "The model family, as in Load CLIP and DualCLIPLoader."),
            },
            "optional": {
                "clip_name2": socket(further, "The second encoder, for a model that has two.", default=NO_FILE),
                **_setting_inputs(),
                # A saved workflow stores its values by position, so new inputs must go last.
                "clip_name3": socket(further, "The third encoder, as for SD3. type is then ignored.", default=NO_FILE),
                "clip_name4": socket(further, "The fourth encoder, as for HiDream.", default=NO_FILE),
                "device": _device_input(),
            },
            "hidden": HIDDEN,
        }


class LoadquantLtxTextEncoderLoader(LoadquantTextEncoderLoader):
    DESCRIPTION = "Loads LTX's text encoder, and quantizes it. This saves memory but not time."
    LOAD = loading.load_ltx_encoder

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "text_encoder": model_file("text_encoders", "The Gemma text encoder for this LTX model."),
                "ckpt_name": model_file("checkpoints", "The LTX checkpoint, which has the encoder's last layers."),
            },
            "optional": {"device": _device_input(), **_setting_inputs()},
            "hidden": HIDDEN,
        }


class LoadquantCheckpointLoader(_Loader):
    DESCRIPTION = "Loads a checkpoint, and quantizes its diffusion model and large text encoders. The VAE is untouched."
    LOAD = loading.load_checkpoint
    RETURN_TYPES = ("MODEL", "CLIP", "VAE", "STRING")
    RETURN_NAMES = ("MODEL", "CLIP", "VAE", "report")
    OUTPUT_TOOLTIPS = ("The diffusion model.", "The text encoder.", "The VAE, unquantized.", REPORT)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        file = model_file("checkpoints", "The checkpoint. recipe and budget apply to its diffusion model.")
        return {"required": {"ckpt_name": file}, "optional": _setting_inputs(), "hidden": HIDDEN}


class LoadquantImageOnlyCheckpointLoader(LoadquantCheckpointLoader):
    DESCRIPTION = "Loads a checkpoint that is prompted with an image, and quantizes its diffusion model."
    LOAD = loading.load_image_only_checkpoint
    RETURN_TYPES = ("MODEL", "CLIP_VISION", "VAE", "STRING")
    RETURN_NAMES = ("MODEL", "CLIP_VISION", "VAE", "report")
    OUTPUT_TOOLTIPS = ("The diffusion model.", "The image encoder, unquantized.", "The VAE, unquantized.", REPORT)


class LoadquantLora:
    DESCRIPTION = "Merges a LoRA before quantizing, for better quality. Connect it to each loader's loras input."
    CATEGORY = "loadquant"
    FUNCTION = "load"
    RETURN_TYPES = (LORAS,)
    RETURN_NAMES = ("loras",)
    OUTPUT_TOOLTIPS = ("Connect this to the model's loader and the text encoder's loader, or to another LoRA.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        limits = {"default": 1.0, "min": -100.0, "max": 100.0, "step": 0.01}
        return {
            "required": {
                "lora_name": socket(
                    [NO_FILE, *folder_paths.get_filename_list("loras")], "Any LoRA that ComfyUI supports, or none."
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
        if lora_name == NO_FILE:
            return (tuple(loras or ()),)
        lora = Lora(path_of("loras", lora_name), strength, strength if strength_clip is None else strength_clip)
        return ((*(loras or ()), lora),)


class LoadquantSave:
    DESCRIPTION = "Saves a quantized model, with its LoRAs merged in, as a file for ComfyUI's own loaders."
    CATEGORY = "loadquant"
    FUNCTION = "save"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        tooltip = "The start of the file name. Files go in output/diffusion_models, output/clip or output/checkpoints."
        smooth = (
            "With a profile, makes nvfp4 more accurate. LoRAs are then correct only behind a loadquant loader, and "
            "wrong behind ComfyUI's own."
        )
        prefix = socket("STRING", tooltip, default=saving.DEFAULT_PREFIX)
        return {
            "required": {"filename_prefix": prefix},
            "optional": {
                "model": socket("MODEL", "From a loadquant loader. Saved for Load Diffusion Model."),
                "clip": socket(
                    "CLIP", "From a loadquant loader. A checkpoint loader's clip saves the whole checkpoint."
                ),
                "smooth": socket("BOOLEAN", smooth, default=False),
            },
        }

    @classmethod
    def IS_CHANGED(cls, filename_prefix: str = "", **_: object) -> int:
        return saving.deletions(filename_prefix)

    def save(
        self, filename_prefix: str, model: object = None, clip: object = None, smooth: bool = False
    ) -> dict[str, Any]:
        require()
        return {"ui": status.node_result(saving.save(filename_prefix, model, clip, smooth))["ui"]}


class LoadquantRecord:
    DESCRIPTION = "Watches the model while you generate, and saves a profile that makes quantizing more accurate."
    CATEGORY = "loadquant"
    FUNCTION = "record"
    RETURN_TYPES = ("MODEL", "CLIP")
    OUTPUT_TOOLTIPS = ("Connect this to the sampler.", "Connect this to the prompt nodes.")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        name = "The file name in models/loadquant_profiles. New runs are added to it, so use one name for each model."
        return {
            "required": {"name": socket("STRING", name, default="model")},
            "optional": {
                "model": socket("MODEL", "From any loader, unquantized or in an 8-bit format."),
                "clip": socket("CLIP", "From any loader. It is recorded in the same file."),
            },
        }

    def record(self, name: str, model: object = None, clip: object = None) -> tuple[object, object]:
        require()
        if model is None and clip is None:
            raise loadquant.LoadquantError("there is nothing to record. Connect a model, a clip or both")
        path = recording.path_for(os.path.expanduser(name.strip()))
        return recording.Recorder(path).attach(model, clip)
