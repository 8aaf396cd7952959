"""Asks ComfyUI what a file holds, how it would load it and which weights a LoRA names, all without weight data."""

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
from .internals import reads_markers, trace_load, with_all_weights
from .library import loadquant
from .logs import quietly
from .merging import Lora, attach
from .parts import MARKER, Part, Place, StateDict, Tracer, WatchedDict, take
from .reporting import Report

META = torch.device("meta")
CPU = torch.device("cpu")
# The options that build a text encoder without data.
WITHOUT_DATA = {"initial_device": META, "load_device": CPU, "offload_device": CPU}
# One marker makes ComfyUI build an encoder from layers that can be quantized, if it has such a version of it.
PROBE = "loadquant_probe" + MARKER


@dataclass
class LoraTargets:
    """LoRA key -> the model's weight -> the file's entry."""

    key_map: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)

    def add_diffusion_model(self, part: Part) -> None:
        config, model = build_without_data(*part.as_loaded(part.tensors), part.metadata)
        comfy.lora.model_lora_keys_unet(with_all_weights(model), self.key_map)
        self.places.update(_model_places(part, config))

    def add_text_encoder(self, model: torch.nn.Module, parts: Sequence[Part], places: dict[str, Place]) -> None:
        """Also notes in each part which weights ComfyUI would not load quantized."""
        _note_unquantizable(model, parts, places)
        comfy.lora.model_lora_keys_clip(with_all_weights(model), self.key_map)
        self.places.update(places)

    def attach(self, loras: Sequence[Lora]) -> Report:
        report = Report()
        for lora in loras:
            loadquant.model_files(lora.path)  # It refuses an unfinished download.
            tensors = comfy.utils.load_torch_file(str(lora.path), safe_load=True)
            watched = WatchedDict(comfy.lora_convert.convert_lora(tensors))
            changes = comfy.lora.load_lora(watched, self.key_map, log_missing=False)
            report.extend(attach(lora, changes, watched.unread, self.places))
        return report


def survey_diffusion_model(part: Part) -> None:
    """Notes in `part` which weights ComfyUI would not load quantized, and the shapes of the others."""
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
        if place.rows is None and reads_markers(module) and (not is_embedding or loads_int8_tables()):
            place.part.unquantizable.discard(place.key)
            if module is not None and hasattr(module, "in_features"):
                place.part.shapes[place.key] = module.out_features, module.in_features


@cache
def loads_int8_tables() -> bool:
    """Tries one. A ComfyUI that knows only other formats for a table takes the codes for values, with no error."""
    values = torch.linspace(-1, 1, 64).reshape(4, 16)
    state = {"table.weight": values}
    loadquant.quantize_state_dict(state, recipe="all-linear", format="int8-convrot", target="none", backend="cpu")
    try:
        table = comfy.ops.mixed_precision_ops(compute_dtype=torch.float32).Embedding(4, 16, dtype=torch.float32)
        torch.nn.ModuleDict({"table": table}).load_state_dict(state, strict=False)
        return torch.allclose(table(torch.arange(4), out_dtype=torch.float32), values, atol=0.05)
    except Exception:  # Each version fails in its own way.
        return False


def model_config(tensors: StateDict, metadata: dict[str, str], prefix: str = "") -> Any:
    return comfy.model_detection.model_config_from_unet(tensors, prefix, metadata=metadata)


def build_without_data(
    file: StateDict, prefix: str, metadata: dict[str, str], is_marked: bool = False
) -> tuple[Any, Any]:
    """ComfyUI's config and model for the diffusion model in `file`. Building may take entries out of `file`.

    `is_marked` gives the layers that ComfyUI builds for a file with a marker.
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


def diffusion_part(path: Path, tensors: StateDict, metadata: dict[str, str], may_be_checkpoint: bool = False) -> Part:
    """The diffusion model under ComfyUI's own names. If it is a checkpoint's, the rest is in its `surroundings`."""
    prefix = comfy.model_detection.unet_prefix_from_state_dict(tensors)
    own_prefix = prefix if any(key.startswith(prefix) for key in tensors) else ""
    rest = with_markers(tensors, metadata, own_prefix)
    # ComfyUI's checkpoint loader reads a file that fails this test as a diffusion model alone.
    is_checkpoint = may_be_checkpoint and model_config(rest, metadata, prefix) is not None
    own, surroundings = take(rest, own_prefix), rest if is_checkpoint else None
    part = Part("Diffusion model", path, own, metadata, own_prefix, surroundings=surroundings)
    # A copy without the tensors, since a reference to `part` would be a cycle that keeps them alive.
    part.detect = partial(_detect, replace(part, tensors={}))
    if part.detect(part.tensors) is None:
        _rename_diffusers(part)
    if part.detect(part.tensors) is None:
        raise loadquant.LoadquantError(f"{path.name}: ComfyUI does not recognise a diffusion model in it")
    rest.update(_take_text_encoder(part))
    return part


def _detect(part: Part, tensors: StateDict) -> object:
    file, prefix = part.as_loaded(tensors)
    config = model_config(file, part.metadata, prefix)
    return config and {"model": type(config).__name__, **config.unet_config}


def _take_text_encoder(part: Part) -> StateDict:
    """SAM3's text encoder lies under the model's prefix. Its keys are those that the model's config sets aside."""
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
            f"{part.path.name}: it is quantized under diffusers' names, and ComfyUI's renaming would lose the scales"
        )


def text_encoder_part(path: Path, tensors: StateDict, metadata: dict[str, str], prefix: str = "") -> Part:
    title = f"Text encoder {prefix}".rstrip(" .")
    return Part(title, path, tensors, metadata, prefix, is_text_encoder=True, detect=comfy.sd.detect_te_model)


def survey_text_encoders(parts: Sequence[Part], build: Callable[..., Any], targets: LoraTargets) -> None:
    """`build(state_dicts, model_options=)` is ComfyUI's loader, which renames the entries in that list."""
    model, places = _trace_text_encoders(parts, build, marked=parts)
    targets.add_text_encoder(model, parts, places)
    # ACE-Step's encoders are built by the first file's markers, and that file may end up with none.
    for part in parts:
        if len(parts) > 1 and part.unquantizable != set(part.tensors):
            model, places = _trace_text_encoders(parts, build, marked=[part])
            _note_unquantizable(model, [part], {name: place for name, place in places.items() if place.part is part})


def _trace_text_encoders(
    parts: Sequence[Part], build: Callable[..., Any], marked: Sequence[Part]
) -> tuple[torch.nn.Module, dict[str, Place]]:
    """The model that ComfyUI builds if the `marked` parts have a marker, and where its weights come from."""
    tracer = Tracer(parts)
    state_dicts = tracer.state_dicts()
    for part, tensors in zip(parts, state_dicts):
        if any(part is other for other in marked):
            tensors[PROBE] = torch.empty(0)
    with quietly():
        clip = build(state_dicts, model_options=dict(WITHOUT_DATA))
    # Each encoder has its own rule for which file goes where, so they are loaded once more to see who gets what.
    return clip.cond_stage_model, tracer.places(trace_load(clip, state_dicts))
