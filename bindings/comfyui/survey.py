"""Asks ComfyUI what a file holds, how it would load it and which weights a LoRA names, all without weight data."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.lora_convert
import comfy.model_detection
import comfy.sd
import comfy.utils
import torch

from .fusing import rename_lazily
from .library import loadquant
from .merging import Lora, WatchedDict, attach
from .parts import MARKER, Part, Place, StateDict, Tracer, take

META = torch.device("meta")
CPU = torch.device("cpu")
# One marker makes ComfyUI build an encoder from layers that can be quantized, if it has such a version of it.
PROBE = "loadquant_probe" + MARKER


@dataclass
class LoraTargets:
    """LoRA key -> the model's weight -> the file's entry."""

    key_map: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)

    def add_diffusion_model(self, part: Part) -> None:
        config = model_config(part.tensors, part.metadata)
        config.quant_config = None
        config.set_inference_dtype(torch.float32, None)
        model = config.get_model(dict(part.tensors), "", device=META)
        comfy.lora.model_lora_keys_unet(_with_all_weights(model), self.key_map)
        tracer = Tracer([part])
        renamed = config.process_unet_state_dict(take(tracer.state_dicts()[0], part.prefix))
        self.places.update(tracer.places(renamed, "diffusion_model."))

    def add_text_encoder(self, model: torch.nn.Module, places: dict[str, Place]) -> None:
        """Also notes in each part which weights ComfyUI would not load quantized."""
        modules = dict(model.named_modules())
        for name, place in places.items():
            if not type(modules.get(name.rpartition(".")[0])).__qualname__.startswith("mixed_precision_ops."):
                place.part.unquantizable.add(place.key)
        comfy.lora.model_lora_keys_clip(_with_all_weights(model), self.key_map)
        self.places.update(places)

    def attach(self, loras: Sequence[Lora]) -> list[str]:
        lines = []
        for lora in loras:
            tensors = comfy.utils.load_torch_file(str(lora.path), safe_load=True)
            watched = WatchedDict(comfy.lora_convert.convert_lora(tensors))
            changes = comfy.lora.load_lora(watched, self.key_map, log_missing=False)
            lines += attach(lora, changes, watched.unread, self.places)
        return lines


def _with_all_weights(model: torch.nn.Module) -> torch.nn.Module:
    """Some of ComfyUI's layers have no weight until one is loaded, and its key maps list only those that exist."""
    for module in model.modules():
        if getattr(module, "weight", True) is None:
            module.weight = torch.nn.Parameter(torch.empty(0, device=META))
    return model


def model_config(tensors: StateDict, metadata: dict[str, str], prefix: str = "") -> Any:
    return comfy.model_detection.model_config_from_unet(tensors, prefix, metadata=metadata)


def with_markers(tensors: StateDict, metadata: dict[str, str], prefix: str = "") -> StateDict:
    """Has ComfyUI turn the older ways of marking quantized layers into markers. The header's list is spent."""
    legacy = [key.removesuffix("scaled_fp8") for key in tensors if key.rpartition(".")[2] == "scaled_fp8"]
    if "_quantization_metadata" in metadata:
        markers, _ = comfy.utils.convert_old_quants({}, "", metadata=metadata)
        del metadata["_quantization_metadata"]
        # The list may name the layers with their prefix or without.
        stems = {key.rpartition(".")[0] for key in tensors}
        for key, marker in markers.items():
            tensors[key if key.removesuffix(MARKER) in stems else prefix + key] = marker
        return tensors
    for legacy_prefix in legacy:
        tensors, _ = comfy.utils.convert_old_quants(tensors, legacy_prefix, metadata={})
    return tensors


def diffusion_part(path: Path, tensors: StateDict, metadata: dict[str, str]) -> tuple[Part, StateDict]:
    """The diffusion model under ComfyUI's own names, and the rest of the file."""
    prefix = comfy.model_detection.unet_prefix_from_state_dict(tensors)
    if not any(key.startswith(prefix) for key in tensors):
        prefix = ""
    rest = with_markers(tensors, metadata, prefix)

    def detect(tensors: StateDict) -> object:
        config = model_config(tensors, metadata)
        return config and {"model": type(config).__name__, **config.unet_config}

    part = Part("Diffusion model", path, take(rest, prefix), metadata, prefix, detect=detect)
    if detect(part.tensors) is None:
        _rename_diffusers(part)
    if detect(part.tensors) is None:
        raise loadquant.LoadquantError(f"{path.name}: ComfyUI does not recognise a diffusion model in it")
    return part, rest


def _rename_diffusers(part: Part) -> None:
    detection = comfy.model_detection
    is_quantized = any(key.endswith(MARKER) for key in part.tensors)
    if detection.convert_diffusers_mmdit(take(Tracer([part]).state_dicts()[0], part.prefix), "") is not None:
        rename_lazily(part, detection.convert_diffusers_mmdit)
    elif "conv_in.weight" in part.tensors and (config := detection.model_config_from_diffusers_unet(part.tensors)):
        names = comfy.utils.unet_to_diffusers(config.unet_config)
        part.tensors = {names[key]: tensor for key, tensor in part.tensors.items() if key in names}
    else:
        return
    if is_quantized:
        raise loadquant.LoadquantError(
            f"{part.path.name}: it is quantized under diffusers' names, and ComfyUI's renaming would lose the scales"
        )


def text_encoder_part(path: Path, tensors: StateDict, metadata: dict[str, str], prefix: str = "") -> Part:
    title = f"Text encoder {prefix}".rstrip(" .")
    return Part(title, path, tensors, metadata, prefix, is_text_encoder=True, detect=comfy.sd.detect_te_model)


@contextmanager
def _without_data() -> Iterator[dict[str, Any]]:
    """The options that build a text encoder on the meta device. It is thrown away, so its log would only mislead."""
    thread = threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logging.getLogger().addFilter(is_from_another_thread)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*non-meta parameter")
            yield {"initial_device": META, "load_device": CPU, "offload_device": CPU}
    finally:
        logging.getLogger().removeFilter(is_from_another_thread)


def survey_text_encoders(parts: Sequence[Part], build: Callable[..., Any], targets: LoraTargets) -> None:
    """`build(state_dicts, model_options=)` is ComfyUI's loader, which renames the entries in that list."""
    tracer = Tracer(parts)
    state_dicts = [{**tensors, PROBE: torch.empty(0)} for tensors in tracer.state_dicts()]
    with _without_data() as options:
        clip = build(state_dicts, model_options=options)

    # Each encoder has its own rule for which file goes where, so they are loaded once more to see who gets what.
    received: StateDict = {}

    def record(module_name: str, tensors: StateDict, prefix: str, *_: object) -> None:
        own = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        received.update({f"{module_name}.{leaf}": tensor for leaf, tensor in own.items() if "." not in leaf})

    for name, module in clip.cond_stage_model.named_modules():
        module._load_from_state_dict = partial(record, name)
    for tensors in state_dicts:
        clip.load_sd(tensors)
    targets.add_text_encoder(clip.cond_stage_model, tracer.places(received))


def checkpoint_text_parts(model: Part, rest: StateDict, targets: LoraTargets) -> list[Part]:
    """Moves a checkpoint's text encoders out of `rest`."""
    config = model_config(model.tensors, model.metadata)
    roots = tuple(config.text_encoder_key_prefix)
    keys = [key for key in rest if key.startswith((*roots, "conditioner."))]
    prefixes = sorted({key.partition(".transformer.")[0] + ".transformer." for key in keys if ".transformer." in key})
    # OpenCLIP's names have a "transformer" too, in the middle of the encoder.
    prefixes = [prefix for prefix in prefixes if not prefix.endswith(".model.transformer.")]
    parts = [text_encoder_part(model.path, take(rest, prefix), {}, prefix) for prefix in prefixes]
    others = text_encoder_part(model.path, {key: rest.pop(key) for key in keys if key in rest}, {})
    others.unquantizable = set(others.tensors)
    parts += [others] if others.tensors else []
    if not parts:
        return []

    tracer = Tracer(parts)
    ghosts = {key: tensor for tensors in tracer.state_dicts() for key, tensor in tensors.items()}
    whole = {**rest, **model.prefixed(), **ghosts, **{prefix + PROBE: torch.empty(0) for prefix in prefixes}}
    with _without_data() as options:
        _, clip, *_ = comfy.sd.load_state_dict_guess_config(
            whole, output_vae=False, output_model=False, te_model_options=options, metadata=model.metadata
        )
    if clip is None:
        return []
    targets.add_text_encoder(clip.cond_stage_model, tracer.places(config.process_clip_state_dict(ghosts)))
    return parts
