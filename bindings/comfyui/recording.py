"""Records a calibration profile while ComfyUI samples or encodes, and registers the profiles' folder."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.patcher_extension
import comfy.sampler_helpers
import folder_paths
import torch

from . import status
from .internals import watching_fused_layers
from .library import loadquant
from .reporting import Card, Report
from .sockets import name_of

FOLDER, SUFFIX = "loadquant_profiles", ".safetensors"
# A `loadquant_profiles` entry in extra_model_paths.yaml is listed first, so new profiles are written there.
folder_paths.add_model_folder_path(FOLDER, str(Path(folder_paths.models_dir, FOLDER)))
folder_paths.folder_names_and_paths[FOLDER][1].add(SUFFIX)

MODEL, CLIP = "diffusion_model.", "text_encoder."
TITLES = {MODEL: "Profile of the diffusion model", CLIP: "Profile of the text encoder"}
ADVICE = {
    MODEL: "Generate a few more images, with different prompts.",
    CLIP: "Run a few more long prompts. A prompt is only recorded when its text changes.",
}


def path_for(name: str) -> Path:
    folder = Path(folder_paths.get_folder_paths(FOLDER)[0]).resolve()
    stem = name.strip().removesuffix(SUFFIX).replace("\\", "/")
    path = (folder / (stem + SUFFIX)).resolve()
    if not stem or stem.endswith("/") or not path.is_relative_to(folder):
        raise loadquant.LoadquantError(
            f"invalid profile name {name!r}. Use a plain name such as flux; the file is saved in models/{FOLDER}"
        )
    return path


def spare_memory(guider: Any = None, noise: Any = None, share: float = 1) -> Callable[[torch.device], int]:
    """Returns a function that tells how much of a device's memory a recording may use without affecting the run."""
    needed = 0
    if guider is not None:
        # ComfyUI batches the prompts only if 1.5 times its estimate is free, and batching can change the image.
        needed = 1.5 * comfy.sampler_helpers.estimate_memory(guider.model_patcher, noise.shape, guider.conds)[0]

    def spare(device: torch.device) -> int:
        free = comfy.model_management.get_free_memory(device) - comfy.model_management.minimum_inference_memory()
        return max(0, int(share * (free - needed)))

    return spare


class Recorder:
    """Adds each run of one Record Profile node's models to its file, and keeps that node's report up to date."""

    def __init__(self, path: Path) -> None:
        self._path, self._existed = path, path.exists()
        self._cards: dict[str, Card] = {}
        self._publish = status.publisher()

    def attach(self, model: Any, clip: Any) -> tuple[Any, Any]:
        """Returns clones that record. Either argument may be None."""
        model = None if model is None else self._recording_model(model)
        clip = None if clip is None else self._recording_clip(clip)
        self._publish(Report([*self._cards.values()]))
        return model, clip

    def _recording_model(self, model: Any) -> Any:
        def sample(executor: Any, noise: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            guider = executor.class_obj
            # This may not be `model`, because a later node may have made a second copy.
            with self._recording(guider.model_patcher.model.diffusion_model, MODEL, spare_memory(guider, noise)):
                return executor(noise, *arguments, **options)

        self._prepare(model.model.diffusion_model, MODEL)
        clone = model.clone()
        clone.add_wrapper_with_key(comfy.patcher_extension.WrappersMP.OUTER_SAMPLE, "loadquant", sample)
        return clone

    def _recording_clip(self, clip: Any) -> Any:
        encoder, original = clip.cond_stage_model, clip.patcher.get_model_object("encode_token_weights")

        def encode(*arguments: Any, **options: Any) -> Any:
            with self._recording(encoder, CLIP, spare_memory()):
                return original(*arguments, **options)

        self._prepare(encoder, CLIP)
        clone = clip.clone()
        clone.patcher.add_object_patch("encode_token_weights", encode)
        return clone

    def _prepare(self, module: torch.nn.Module, prefix: str) -> None:
        """Checks the existing file now, so that the error appears on this node and before any sampling."""
        self._open(module, prefix)
        self._cards[prefix] = self._card(prefix, "waiting", "Waiting for a run", "Nothing new has been recorded yet.")

    def _open(self, module: torch.nn.Module, prefix: str) -> Any:
        try:
            return loadquant.record(module, add_to=self._path, prefix=prefix, convolutions=False)
        except loadquant.LoadquantError as cause:
            if cause.code != loadquant.ErrorCode.INVALID_OPTIONS:
                raise
            raise loadquant.LoadquantError(
                f"{self._path.name}: this profile was recorded on a different model. Choose another name", cause.code
            ) from cause

    @contextmanager
    def _recording(self, module: torch.nn.Module, prefix: str, spare: Callable[[torch.device], int]) -> Iterator[None]:
        """Adds one run to the file. A run that fails or is cancelled adds nothing."""
        with self._open(module, prefix) as profile, watching_fused_layers(profile):
            loadquant.integration.limit_device_memory(profile, spare)
            yield
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            profile.save(self._path)
        self._cards[prefix] = card = self._progress(module, prefix)
        card.details += [str(warning.message) for warning in caught]
        self._publish(Report([*self._cards.values()]))

    def _progress(self, module: torch.nn.Module, prefix: str) -> Card:
        # A file may cover several models. A plan for this model's layers makes the library count only their tokens.
        widths = {name: getattr(layer, "in_features", None) for name, layer in module.named_modules()}
        layers = {
            f"{prefix}{name.replace('_orig_mod.', '')}.weight": torch.empty(16, width, device="meta")
            for name, width in widths.items()
            if isinstance(width, int)
        }
        plan = loadquant.plan(layers, recipe="all-linear", format="int8", target="none", profile=self._path)
        tokens = plan.profile["tokens"] if plan.profile else 0
        if tokens == 0 or "too-few-tokens" in plan.warning_codes:
            card = self._card(prefix, "recording", "Not enough recorded yet", ADVICE[prefix])
        else:
            advice = "A few more varied prompts improve it. Then press R, and choose it as a loader's profile."
            card = self._card(prefix, "recorded", "Enough recorded", advice)
        enough = loadquant.integration.ENOUGH_TOKENS
        card.add_fact("Recorded", f"{tokens:,} tokens", hint=f"At least {enough:,} are needed.")
        card.bar = min(1, tokens / enough)
        return card

    def _card(self, prefix: str, code: str, headline: str, explanation: str) -> Card:
        card = Card(TITLES[prefix], name_of(self._path), code, headline, explanation)
        if self._existed:
            card.note("existing-profile", "Runs are added to an existing file. Choose a new name to start again.")
        return card
