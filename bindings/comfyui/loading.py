"""Loads diffusion models, text encoders and checkpoints. ComfyUI repeats a load to make a second copy of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import comfy.sd
import folder_paths
import torch

from . import control_loras, gguf_files, internals, learning, survey
from .checkpoint import take_text_encoders
from .conversion import convert
from .host import ComfyHost
from .learned import CalibrationFailed, warn_not_used
from .library import FORMATS, loadquant
from .parts import Part, StateDict
from .planning import Settings, offer_profile
from .reporting import Card, Report
from .sockets import NO_FILE, path_of

Loaded = tuple[Any, ...]  # A loader's outputs, then its report.
HOST = ComfyHost()
# The model options that ComfyUI's diffusion loader derives from its `weight_dtype` input.
CASTS: dict[str, dict[str, Any]] = {
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}


class NothingConverted(Exception):
    """Tells a proxy loader to let the built-in loader do the work. The argument is the report."""


def _require_a_change(parts: Sequence[Part], settings: Settings, report: Report) -> None:
    # A built-in loader would read only one shard.
    if settings.from_switch and not any(part.is_converted or is_sharded(part.path) for part in parts):
        raise NothingConverted(report)


def is_sharded(path: Path) -> bool:
    return loadquant.model_files(path).metadata is not None


def _whole_report(models: Sequence[Card], others: Sequence[Card], settings: Settings) -> Report:
    """Adds this machine's timings to the first model, which is the diffusion model."""
    if models:
        models[0].extend(HOST.machine(settings.on_cpu).describe())
    return Report.of([*models, *others])


@contextmanager
def _explaining_formats() -> Iterator[None]:
    """Explains the bare KeyError that ComfyUI raises for a quantized layer in a format that it does not know."""
    try:
        yield
    except KeyError as cause:
        formats = [name for name, format in FORMATS.items() if format["marker"] and cause.args == (format["marker"],)]
        if not formats:
            raise
        raise loadquant.LoadquantError(
            f"the file is in {formats[0]}, which this ComfyUI cannot load. Turn on requantize, or update ComfyUI"
        ) from cause


def _embeddings() -> Any:
    return folder_paths.get_folder_paths("embeddings")


def _survey(model: Part, settings: Settings) -> survey.LoraTargets:
    survey.survey_diffusion_model(model)
    targets = survey.LoraTargets()
    if settings.loras:
        targets.add_diffusion_model(model)
    return targets


def _convert_alone(model: Part, settings: Settings, profile_must_fit: bool = True) -> Report:
    offer_profile([model], settings.profile, profile_must_fit)
    lora_cards = _survey(model, settings).attach(settings.loras)
    return _whole_report([convert(model, settings, HOST)], lora_cards, settings)


def _build_alone(model: Part, disable_dynamic: bool, **options: Any) -> Any:
    return comfy.sd.load_diffusion_model_state_dict(
        model.prefixed(), model_options=options, metadata=model.metadata, disable_dynamic=disable_dynamic
    )


def _adopt(model: Any, load: DiffusionLoad | CheckpointLoad) -> None:
    internals.adopt(model, type(load).patcher, load)
    # Only the UNets have Control-LoRAs.
    if model.model.model_config.quant_config and hasattr(model.model.diffusion_model, "input_blocks"):
        control_loras.refuse_on(model)


@dataclass(frozen=True)
class DiffusionLoad:
    path: Path
    settings: Settings

    def convert(self) -> tuple[Part, Report]:
        if gguf_files.is_gguf(self.path):
            part, notes = gguf_files.diffusion_part(self.path)
        else:
            part, notes = survey.diffusion_part(self.path, *HOST.read(self.path)), Card()
        report = _convert_alone(part, self.settings)
        part.card.extend(notes)
        return part, report

    @_explaining_formats()
    def load(self, disable_dynamic: bool = False) -> tuple[Any, Report]:
        part, report = self.convert()
        _require_a_change([part], self.settings, report)
        cast = CASTS.get(self.settings.weight_dtype, {})
        if cast and part.is_converted:
            note = f"The loader's weight_dtype, {self.settings.weight_dtype}, was ignored."
            part.card.note("weight-dtype-ignored", note)
        model = _build_alone(part, disable_dynamic, **({} if part.is_converted else cast))
        _adopt(model, self)
        learning.attach(part.learning, model)
        return model, report

    def patcher(self, disable_dynamic: bool = False) -> Any:
        return self.load(disable_dynamic)[0]


@dataclass(frozen=True)
class TextEncoderLoad:
    paths: tuple[Path, ...]
    type: str
    settings: Settings
    # LTX's checkpoint, which contains the layers that follow its text encoder. It is never quantized here.
    checkpoint: Path | None = None

    def convert(self) -> tuple[list[Part], Report]:
        """Returns a part for each of `paths` and one for any checkpoint, and the report."""
        parts = [self._read(path) for path in (*self.paths, self.checkpoint) if path is not None]
        encoders, others = parts[: len(self.paths)], parts[len(self.paths) :]
        offer_profile(encoders, self.settings.profile)
        targets = survey.LoraTargets()
        survey.survey_text_encoders(parts, self._build, targets)
        lora_cards = targets.attach(self.settings.loras)
        cards = [convert(part, self.settings, HOST) for part in encoders]
        for part in others:
            cards[0].extend(convert(part, replace(self.settings, skip_reason="Only LoRAs are merged into it."), HOST))
        # The timings are left out because they are of quantized matmuls, which a text encoder does not use.
        return parts, Report.of([*cards, *lora_cards])

    @_explaining_formats()
    def load(self, disable_dynamic: bool = False) -> tuple[Any, Report]:
        parts, report = self.convert()
        _require_a_change(parts, self.settings, report)
        options = {"load_device": survey.CPU, "offload_device": survey.CPU} if self.settings.on_cpu else {}
        clip = self._build([part.tensors for part in parts], model_options=options, disable_dynamic=disable_dynamic)
        internals.adopt(clip.patcher, TextEncoderLoad.patcher, self)
        learning.attach([model for part in parts for model in part.learning], clip=clip)
        return clip, report

    def patcher(self, disable_dynamic: bool = False) -> Any:
        return self.load(disable_dynamic)[0].patcher

    def _read(self, path: Path) -> Part:
        tensors, metadata = HOST.read(path)
        return survey.text_encoder_part(path, survey.with_markers(tensors, metadata), metadata)

    def _build(self, state_dicts: list[StateDict], **options: Any) -> Any:
        # The built-in loaders offer some names, such as "sdxl", that mean the default type.
        clip_type = getattr(comfy.sd.CLIPType, self.type.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)
        return comfy.sd.load_text_encoder_state_dicts(state_dicts, _embeddings(), clip_type, **options)


@dataclass(frozen=True)
class CheckpointLoad:
    path: Path
    settings: Settings
    # Whether the second output is the image encoder, in place of the text encoder.
    is_image_only: bool = False

    def convert(self) -> tuple[StateDict, dict[str, str], Report]:
        """Returns the whole checkpoint, its metadata and the report."""
        model = self._read()
        report = self._convert(model)
        return model.as_loaded(model.tensors)[0], model.metadata, report

    def convert_model(self) -> Part:
        """Converts only the diffusion model, and leaves the rest of the checkpoint unchanged."""
        model = self._read()
        # The original load accepted the profile, which may cover only the text encoders.
        _convert_alone(model, self.settings, profile_must_fit=False)
        return model

    @_explaining_formats()
    def load(self, disable_dynamic: bool = False) -> tuple[Any, Any, Any, Report]:
        part = self._read()
        report = self._convert(part)
        _require_a_change([part], self.settings, report)
        outputs = {"output_clip": False, "output_clipvision": True} if self.is_image_only else {}
        model, clip, vae, vision = self._build(part, disable_dynamic, **outputs)
        learning.attach(part.learning, model, clip)
        return model, vision if self.is_image_only else clip, vae, report

    def patcher(self, disable_dynamic: bool = False) -> Any:
        return self._build(self.convert_model(), disable_dynamic, output_clip=False, output_vae=False)[0]

    def clip_patcher(self, disable_dynamic: bool = False) -> Any:
        part = self._read()
        # A text encoder under the model's prefix, as SAM3's is, is found only while the model loads.
        with_model = part.prefix == ""
        self._convert(part, with_model)
        return self._build(part, disable_dynamic, output_model=with_model, output_vae=False)[1].patcher

    def vae_patcher(self, disable_dynamic: bool = False) -> Any:
        return self._build(self._read(), disable_dynamic, output_model=False, output_clip=False)[2].patcher

    def _read(self) -> Part:
        return survey.diffusion_part(self.path, *HOST.read(self.path), may_be_checkpoint=True)

    def _convert(self, model: Part, with_model: bool = True) -> Report:
        """Converts the diffusion model and the checkpoint's text encoders."""
        rest = model.other_tensors
        if rest is None or self.is_image_only:
            return _convert_alone(model, self.settings)
        targets = _survey(model, self.settings)
        encoders = take_text_encoders(model, rest, targets)
        offer_profile([model, *encoders], self.settings.profile)
        lora_cards = targets.attach(self.settings.loras)
        cards = [convert(model, self.settings, HOST)] if with_model else []
        for encoder in encoders:
            # The recipe and the budget apply only to the diffusion model.
            cards.append(convert(encoder, replace(self.settings, recipe="auto", budget=""), HOST))
            rest.update(encoder.prefixed())
            model.is_converted |= encoder.is_converted
            model.learning += encoder.learning
        return _whole_report(cards, lora_cards, self.settings)

    def _build(self, part: Part, disable_dynamic: bool, **outputs: bool) -> tuple[Any, Any, Any, Any]:
        if part.other_tensors is None:
            # Like the built-in loader, this returns a VAE that raises an error when it is used.
            model, clip, vae, vision = _build_alone(part, disable_dynamic), None, comfy.sd.VAE(sd={}), None
        else:
            model, clip, vae, vision = comfy.sd.load_state_dict_guess_config(
                part.as_loaded(part.tensors)[0],
                embedding_directory=_embeddings(),
                metadata=part.metadata,
                disable_dynamic=disable_dynamic,
                **outputs,
            )
        if model is not None:
            _adopt(model, self)
        if clip is not None:
            internals.adopt(clip.patcher, CheckpointLoad.clip_patcher, self)
        if getattr(vae, "patcher", None) is not None:
            internals.adopt(vae.patcher, CheckpointLoad.vae_patcher, self)
        return model, clip, vae, vision


def run_loader(load: Callable[..., Loaded], settings: Settings, learns: bool, inputs: dict[str, Any]) -> Loaded:
    """Calls one of the functions below. If a learned profile makes it fail, calls it again without that profile."""
    learned, notes = HOST.learned_profiles().finished() if learns else None, Card()
    while True:
        try:
            *outputs, report = load(replace(settings, learned=learned), **inputs)
        except CalibrationFailed as failure:
            id, cause = failure.args
            learned = learned and learned - {id}
            warn_not_used(notes, cause)
        else:
            report.cards[0].extend(notes)
            return *outputs, report


# These functions accept a loader node's inputs, which have the same names in the built-in loaders and in ours.


def load_diffusion_model(settings: Settings, unet_name: str, weight_dtype: str = "default") -> Loaded:
    return DiffusionLoad(path_of("diffusion_models", unet_name), replace(settings, weight_dtype=weight_dtype)).load()


def load_encoders(settings: Settings, type: str = "stable_diffusion", device: str = "default", **names: str) -> Loaded:
    if unknown := [name for name in names if not name.startswith("clip_name")]:
        raise TypeError(f"loadquant does not know the loader's input {unknown[0]}. Update loadquant")
    paths = tuple(path_of("text_encoders", name) for _, name in sorted(names.items()) if name and name != NO_FILE)
    return TextEncoderLoad(paths, type, replace(settings, on_cpu=device == "cpu")).load()


def load_ltx_encoder(settings: Settings, text_encoder: str, ckpt_name: str, device: str = "default") -> Loaded:
    encoder, checkpoint = path_of("text_encoders", text_encoder), path_of("checkpoints", ckpt_name)
    return TextEncoderLoad((encoder,), "ltxv", replace(settings, on_cpu=device == "cpu"), checkpoint).load()


def load_checkpoint(settings: Settings, ckpt_name: str) -> Loaded:
    return CheckpointLoad(path_of("checkpoints", ckpt_name), settings).load()


def load_image_only_checkpoint(settings: Settings, ckpt_name: str) -> Loaded:
    return CheckpointLoad(path_of("checkpoints", ckpt_name), settings, is_image_only=True).load()
