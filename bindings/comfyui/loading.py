"""The three kinds of load. Each can be repeated, which is how ComfyUI makes a second copy of a model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import comfy.sd
import folder_paths

from . import survey
from .conversion import Settings, convert
from .host import ComfyHost
from .parts import Part, StateDict

HOST = ComfyHost()


def _embeddings() -> Any:
    return folder_paths.get_folder_paths("embeddings")


@dataclass(frozen=True)
class DiffusionLoad:
    path: Path
    settings: Settings

    def convert(self) -> tuple[Part, list[str]]:
        part, _ = survey.diffusion_part(self.path, *HOST.read(self.path))
        targets = survey.LoraTargets()
        if self.settings.loras:
            targets.add_diffusion_model(part)
        lora_lines = targets.attach(self.settings.loras)
        return part, [*convert(part, self.settings, HOST), *lora_lines]

    def load(self, disable_dynamic: bool = False) -> tuple[Any, list[str]]:
        part, lines = self.convert()
        model = comfy.sd.load_diffusion_model_state_dict(
            part.prefixed(), metadata=part.metadata, disable_dynamic=disable_dynamic
        )
        model.cached_patcher_init = (DiffusionLoad.patcher, (self,))
        return model, lines

    def patcher(self, disable_dynamic: bool = False) -> Any:
        return self.load(disable_dynamic)[0]


@dataclass(frozen=True)
class TextEncoderLoad:
    paths: tuple[Path, ...]
    type: str
    settings: Settings

    def convert(self) -> tuple[list[Part], list[str]]:
        parts = []
        for path in self.paths:
            tensors, metadata = HOST.read(path)
            parts.append(survey.text_encoder_part(path, survey.with_markers(tensors, metadata), metadata))
        del tensors
        targets = survey.LoraTargets()
        survey.survey_text_encoders(parts, self._build, targets)
        lora_lines = targets.attach(self.settings.loras)
        return parts, [*(line for part in parts for line in convert(part, self.settings, HOST)), *lora_lines]

    def load(self, disable_dynamic: bool = False) -> tuple[Any, list[str]]:
        parts, lines = self.convert()
        clip = self._build([part.tensors for part in parts], disable_dynamic=disable_dynamic)
        clip.patcher.cached_patcher_init = (TextEncoderLoad.patcher, (self,))
        return clip, lines

    def patcher(self, disable_dynamic: bool = False) -> Any:
        return self.load(disable_dynamic)[0].patcher

    def _build(self, state_dicts: list[StateDict], **options: Any) -> Any:
        # The stock loaders have names, such as "sdxl", that mean the default.
        clip_type = getattr(comfy.sd.CLIPType, self.type.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)
        return comfy.sd.load_text_encoder_state_dicts(state_dicts, _embeddings(), clip_type, **options)


@dataclass(frozen=True)
class CheckpointLoad:
    path: Path
    settings: Settings

    def convert(self, with_model: bool = True) -> tuple[StateDict, dict[str, str], list[str]]:
        """The whole checkpoint, its metadata and the report."""
        model, rest = survey.diffusion_part(self.path, *HOST.read(self.path))
        # ComfyUI's checkpoint loader looks for a bare diffusion model's keys under this prefix too.
        model.prefix = model.prefix or "model.diffusion_model."
        targets = survey.LoraTargets()
        if self.settings.loras:
            targets.add_diffusion_model(model)
        encoders = survey.checkpoint_text_parts(model, rest, targets)
        lora_lines = targets.attach(self.settings.loras)
        lines = convert(model, self.settings, HOST) if with_model else []
        for encoder in encoders:
            # The recipe and the budget are the diffusion model's.
            lines += convert(encoder, replace(self.settings, recipe="auto", budget=""), HOST)
        for part in (model, *encoders):
            rest.update(part.prefixed())
        return rest, model.metadata, [*lines, *lora_lines]

    def load(self, disable_dynamic: bool = False, only_clip: bool = False) -> tuple[Any, Any, Any, list[str]]:
        tensors, metadata, lines = self.convert(with_model=not only_clip)
        model, clip, vae, _ = comfy.sd.load_state_dict_guess_config(
            tensors,
            output_vae=not only_clip,
            output_model=not only_clip,
            embedding_directory=_embeddings(),
            metadata=metadata,
            disable_dynamic=disable_dynamic,
        )
        if model is not None:
            model.cached_patcher_init = (DiffusionLoad.patcher, (DiffusionLoad(self.path, self.settings),))
        if clip is not None:
            clip.patcher.cached_patcher_init = (CheckpointLoad.clip_patcher, (self,))
        if getattr(vae, "patcher", None) is not None:
            vae.patcher.cached_patcher_init = (comfy.sd.load_checkpoint_vae_patcher, (str(self.path),))
        return model, clip, vae, lines

    def clip_patcher(self, disable_dynamic: bool = False) -> Any:
        return self.load(disable_dynamic, only_clip=True)[1].patcher
