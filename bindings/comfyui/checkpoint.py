"""Finds a checkpoint's text encoders, by following its tensors through ComfyUI's own renaming."""

from __future__ import annotations

from collections.abc import Collection
from itertools import takewhile
from typing import Any

import comfy.sd
import torch

from .logs import quietly
from .parts import Part, Place, StateDict, Tracer, meta_copy, take
from .survey import PROBE, WITHOUT_DATA, LoraTargets, model_config, text_encoder_part

TRANSFORMER = ".transformer."


def take_text_encoders(model: Part, rest: StateDict, targets: LoraTargets) -> list[Part]:
    """Moves the text encoders out of `rest`. Other tensors remain there, such as Stable Audio's `conditioner.*`."""
    file, prefix = model.as_loaded(model.tensors)
    config = model_config(file, model.metadata, prefix)
    target = config.clip_target(state_dict=file)
    if target is None:
        return []
    _, places = _trace(model, config, [text_encoder_part(model.path, rest, {})])
    # In ComfyUI, the first component of a weight's name identifies its encoder, such as clip_g.
    encoder_of = {place.key: name.partition(".")[0] for name, place in places.items()}

    prefixes = sorted(set(filter(None, map(_transformer_prefix, encoder_of))))
    parts = [text_encoder_part(model.path, take(rest, prefix), {}, prefix) for prefix in prefixes]
    renamed = []
    for encoder in sorted(set(encoder_of.values())):
        keys = [key for key, owner in encoder_of.items() if owner == encoder and key in rest]
        if any(rest[key].ndim > 1 for key in keys):
            prefix = _common_prefix(keys)
            tensors = {key.removeprefix(prefix): rest.pop(key) for key in keys}
            renamed.append(text_encoder_part(model.path, tensors, {}, prefix))
    if not parts and not renamed:
        return []

    probes = {prefix + PROBE: torch.empty(0) for prefix in prefixes}
    others = text_encoder_part(model.path, {**rest, **probes}, {})
    tensors, places = _trace(model, config, [*parts, *renamed, others])
    with quietly():
        target = config.clip_target(state_dict={**file, **probes})
        clip = comfy.sd.CLIP(target, tokenizer_data=tensors, model_options=dict(WITHOUT_DATA))
    places = {name: place for name, place in places.items() if place.part is not others}
    targets.add_text_encoder(clip.cond_stage_model, parts, places)
    for part in renamed:  # ComfyUI's renaming would drop the quantization markers and scales.
        part.unquantizable = set(part.tensors)
    return [*parts, *renamed]


def _trace(model: Part, config: Any, parts: list[Part]) -> tuple[StateDict, dict[str, Place]]:
    """Returns the text encoders' state dict as ComfyUI would build it, without data, and each entry's source."""
    tracer = Tracer(parts)
    file = {key: meta_copy(tensor) for key, tensor in model.prefixed().items()}
    for meta_tensors in tracer.state_dicts():
        file.update(meta_tensors)
    # As in ComfyUI's loader, the model is processed first, because SAM3's config extracts its text encoder then.
    config.process_unet_state_dict(take(file, model.prefix))
    tensors: StateDict = config.process_clip_state_dict(file)
    return tensors, tracer.places(tensors)


def _transformer_prefix(key: str) -> str | None:
    """Returns the prefix of the encoder that contains `key`, if that encoder uses ComfyUI's own names."""
    prefix, found, name = key.partition(TRANSFORMER)
    # OpenCLIP's names have a "transformer" too, in the middle of the encoder.
    return prefix + found if found and not name.startswith("resblocks.") else None


def _common_prefix(keys: Collection[str]) -> str:
    levels = zip(*(key.split(".")[:-1] for key in keys))
    return "".join(f"{words[0]}." for words in takewhile(lambda words: len(set(words)) == 1, levels))
