"""Asks ComfyUI what a file contains, how it would be loaded and which weights a LoRA targets, without weight data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.lora_convert
import comfy.model_detection
import comfy.ops
import comfy.sd
import comfy.utils
import torch

from .fusing import rename_lazily
from .host import read_file
from .internals import reads_markers, trace_load, with_all_weights
from .library import loadquant
from .logs import quietly
from .merging import Lora, attach
from .parts import MARKER, Part, Place, StateDict, Tracer, WatchedDict, take
from .reporting import Card
from .sockets import name_of

META = torch.device("meta")
CPU = torch.device("cpu")
# The options that build a text encoder without data.
WITHOUT_DATA = {"initial_device": META, "load_device": CPU, "offload_device": CPU}
# ComfyUI builds a text encoder from layers that accept quantized weights only if the file has a quantization marker.
# Adding this dummy marker to a trial build therefore shows which of the encoder's layers could be loaded quantized.
PROBE = "loadquant_probe" + MARKER


@dataclass
class LoraTargets:
    """Maps a LoRA's keys to the model's weights (`key_map`), and those to the file's tensors (`places`)."""

    key_map: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)

    def add_diffusion_model(self, part: Part) -> None:
        config, model = build_without_data(*part.as_loaded(part.tensors), part.metadata)
        comfy.lora.model_lora_keys_unet(with_all_weights(model), self.key_map)
        self.places.update(_model_places(part, config))

    def add_text_encoder(self, model: torch.nn.Module, parts: Sequence[Part], places: dict[str, Place]) -> None:
        """Also records in each part which weights ComfyUI would not load quantized."""
        _note_unquantizable(model, parts, places)
        comfy.lora.model_lora_keys_clip(with_all_weights(model), self.key_map)
        self.places.update(places)

    def attach(self, loras: Sequence[Lora]) -> list[Card]:
        cards = []
        for lora in loras:
            loadquant.model_files(lora.path)  # This raises an error for an unfinished download.
            watched = WatchedDict(comfy.lora_convert.convert_lora(read_file(str(lora.path))[0]))
            changes = comfy.lora.load_lora(watched, self.key_map, log_missing=False)
            cards.append(replace(attach(lora, changes, watched.unread, self.places), file=name_of(lora.path)))
        return cards


def survey_diffusion_model(part: Part) -> None:
    """Records in `part` which weights ComfyUI would not load quantized, and the shapes of the others."""
    config, model = build_without_data(*part.as_loaded(part.tensors), part.metadata, is_marked=True)
    _note_unquantizable(model, [part], _model_places(part, config))


def _note_unquantizable(model: torch.nn.Module, parts: Sequence[Part], places: dict[str, Place]) -> None:
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    # A weight that ComfyUI splits, computes or leaves out has no module that would read its marker.
    for part in parts:
        part.unquantizable = set(part.tensors)
    for name, place in places.items():
        module = modules.get(name.rpartition(".")[0])
        is_embedding = isinstance(module, torch.nn.Embedding)
        if is_embedding:
            place.part.embeddings.add(place.key)
        if place.rows is None and reads_markers(module) and (not is_embedding or loads_int8_embeddings()):
            place.part.unquantizable.discard(place.key)
            if module is not None and hasattr(module, "in_features"):
                place.part.shapes[place.key] = module.out_features, module.in_features
                place.part.module = name.partition(".")[0]


@cache
def loads_int8_embeddings() -> bool:
    """Tests a small embedding. A ComfyUI without INT8 embeddings silently treats the codes as values."""
    values = torch.linspace(-1, 1, 64).reshape(4, 16)
    state = {"table.weight": values}
    loadquant.quantize_state_dict(state, recipe="all-linear", format="int8-convrot", target="none", backend="cpu")
    try:
        embedding = comfy.ops.mixed_precision_ops(compute_dtype=torch.float32).Embedding(4, 16, dtype=torch.float32)
        torch.nn.ModuleDict({"table": embedding}).load_state_dict(state, strict=False)
        return torch.allclose(embedding(torch.arange(4), out_dtype=torch.float32), values, atol=0.05)
    except Exception:  # Each version of ComfyUI raises something different.
        return False


def model_config(tensors: StateDict, metadata: dict[str, str], prefix: str = "") -> Any:
    return comfy.model_detection.model_config_from_unet(tensors, prefix, metadata=metadata)


def build_without_data(
    file: StateDict, prefix: str, metadata: dict[str, str], is_marked: bool = False
) -> tuple[Any, Any]:
    """Returns ComfyUI's config and model for the diffusion model in `file`, and may remove entries from `file`.

    With `is_marked`, the model has the layer classes that ComfyUI uses for a quantized file.
    """
    with quietly():
        config = model_config(file, metadata, prefix)
        config.quant_config = {"mixed_ops": True} if is_marked else None
        config.set_inference_dtype(torch.float32, None)
        try:
            return config, config.get_model(file, prefix, device=META)
        except RuntimeError:
            # ACE-Step 1.5 computes with its tensors while it is built. Weights that are never written take no memory.
            return config, config.get_model(file, prefix, device=CPU)


def with_markers(tensors: StateDict, metadata: dict[str, str], prefix: str = "") -> StateDict:
    """Converts the older ways of marking quantized layers to markers, and removes their list from `metadata`."""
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


def diffusion_part(path: Path, tensors: StateDict, metadata: dict[str, str], may_be_checkpoint: bool = False) -> Part:
    """Returns the diffusion model under ComfyUI's own names. The rest of a checkpoint goes into `other_tensors`."""
    prefix = comfy.model_detection.unet_prefix_from_state_dict(tensors)
    own_prefix = prefix if any(key.startswith(prefix) for key in tensors) else ""
    rest = with_markers(tensors, metadata, own_prefix)
    # ComfyUI's checkpoint loader reads a file that fails this test as a diffusion model alone.
    is_checkpoint = may_be_checkpoint and model_config(rest, metadata, prefix) is not None
    own, other_tensors = take(rest, own_prefix), rest if is_checkpoint else None
    part = Part("Diffusion model", path, own, metadata, own_prefix, other_tensors=other_tensors)
    # This uses a copy without the tensors, because a reference to `part` would keep them alive.
    part.detect = partial(_detect, replace(part, tensors={}))
    if part.detect(part.tensors) is None:
        _rename_diffusers(part)
    if part.detect(part.tensors) is None:
        raise loadquant.LoadquantError(
            f"{path.name}: ComfyUI does not recognise a diffusion model in this file. Check that it is the right kind "
            "of file for this loader, or update ComfyUI"
        )
    rest.update(_take_text_encoder(part))
    return part


def _detect(part: Part, tensors: StateDict) -> object:
    file, prefix = part.as_loaded(tensors)
    config = model_config(file, part.metadata, prefix)
    return config and {"model": type(config).__name__, **config.unet_config}


def _take_text_encoder(part: Part) -> StateDict:
    """Removes and returns a text encoder that is stored under the diffusion model's prefix, as SAM3's is."""
    file, prefix = part.as_loaded(part.tensors)
    config = model_config(file, part.metadata, prefix)
    inside = [key for key in part.tensors if (part.prefix + key).startswith(tuple(config.text_encoder_key_prefix))]
    if not inside:
        return {}
    used = {place.key for place in _model_places(part, config).values()}
    return {part.prefix + key: part.tensors.pop(key) for key in inside if key not in used}


def _model_places(part: Part, config: Any) -> dict[str, Place]:
    tracer = Tracer([part])
    return tracer.places(config.process_unet_state_dict(take(tracer.state_dicts()[0], part.prefix)), "diffusion_model.")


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
            f"{part.path.name}: ComfyUI cannot load a file that was quantized for diffusers. Use the unquantized model"
        )


def text_encoder_part(path: Path, tensors: StateDict, metadata: dict[str, str], prefix: str = "") -> Part:
    return Part("Text encoder", path, tensors, metadata, prefix, is_text_encoder=True, detect=comfy.sd.detect_te_model)


def survey_text_encoders(parts: Sequence[Part], build: Callable[..., Any], targets: LoraTargets) -> None:
    """`build(state_dicts, model_options=)` is ComfyUI's loader, which renames the entries in that list."""
    model, places = _trace_text_encoders(parts, build, marked=parts)
    targets.add_text_encoder(model, parts, places)
    # ComfyUI builds all ACE-Step encoders according to the first file, and that file may end up unquantized.
    for part in parts:
        if len(parts) > 1 and part.unquantizable != set(part.tensors):
            model, places = _trace_text_encoders(parts, build, marked=[part])
            _note_unquantizable(model, [part], {name: place for name, place in places.items() if place.part is part})


def _trace_text_encoders(
    parts: Sequence[Part], build: Callable[..., Any], marked: Sequence[Part]
) -> tuple[torch.nn.Module, dict[str, Place]]:
    """Returns the model that ComfyUI builds if the `marked` parts are quantized, and its weights' sources."""
    tracer = Tracer(parts)
    state_dicts = tracer.state_dicts()
    for part, tensors in zip(parts, state_dicts):
        if any(part is other for other in marked):
            tensors[PROBE] = torch.empty(0)
    with quietly():
        clip = build(state_dicts, model_options=dict(WITHOUT_DATA))
    # Each encoder has its own rule for which file goes where, so a second, traced load finds the mapping.
    return clip.cond_stage_model, tracer.places(trace_load(clip, state_dicts))
