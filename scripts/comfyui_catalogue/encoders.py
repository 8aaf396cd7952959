"""Builds a specimen of each text encoder that ComfyUI supports, and finds the ways in which it is loaded."""

from __future__ import annotations

import importlib.util
import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import comfy.ops
import comfy.sd
import comfy.utils
import torch

from .encoder_seeds import ACCESSORIES, COMBINATIONS, SEEDS, Seed
from .specimen import META, Specimen, StateDict, name_in, quietly, stored_tensors
from .trial import Watch, matrices


class Choice:
    """Replaces comfy.sd.CLIP, which would also read a tokenizer and rebuild its model each time."""

    def __init__(self, target: Any, state_dict: list[StateDict], model_options: dict[str, Any], **_: object) -> None:
        self.build = partial(target.clip, **target.params, model_options=model_options)
        self.files = state_dict
        self.description = repr((_describe(target.clip), target.params, model_options))


@dataclass(frozen=True)
class Route:
    """One way to load an encoder: the loader's type, and the other files."""

    clip_type: Any
    before: tuple[StateDict, ...] = ()
    after: tuple[StateDict, ...] = ()
    _built: dict[str, tuple[Any, Watch]] = field(default_factory=dict)

    def choose(self, tensors: StateDict) -> Choice:
        """Runs ComfyUI's loader up to where it would build the model."""
        files = [file.copy() for file in (*self.before, tensors, *self.after)]
        with _replaced(comfy.sd, "CLIP", Choice):
            choice: Choice = comfy.sd.load_text_encoder_state_dicts(files, clip_type=self.clip_type)
        return choice

    def load(self, tensors: StateDict) -> dict[str, bool]:
        choice = self.choose(tensors)
        if choice.description not in self._built:
            model = choice.build(device=META, dtype=torch.bfloat16)
            self._built[choice.description] = model, Watch(model, with_tables=True)
        model, watch = self._built[choice.description]
        return watch.during(lambda: [model.load_sd(file) for file in choice.files], tensors)


@dataclass(frozen=True, eq=False)
class EncoderSpecimen(Specimen):
    kind = "text-encoder"
    routes: list[Route]
    seed: Seed

    def identify(self, tensors: StateDict) -> str | None:
        return _te_model(tensors)

    def detect(self, tensors: StateDict) -> object:
        # Hide the markers, because they are expected to change the layers that the model is built from.
        with _replaced(comfy.utils, "detect_layer_quantization", lambda *_: None):
            return _te_model(tensors), [route.choose(tensors).description for route in self.routes]

    def load(self, tensors: StateDict) -> dict[str, bool]:
        """A layer counts as quantized only if every route that uses the layer loads it quantized."""
        loaded: dict[str, bool] = {}
        for route in self.routes:
            for key, is_quantized in route.load(tensors).items():
                loaded[key] = loaded.get(key, True) and is_quantized
        return loaded

    def telltale_sizes(self) -> list[tuple[str, int, int]]:
        key = self.seed.told_by_rows_of
        return [] if key is None else [(key, 0, len(self.tensors[key]))]


def names() -> set[str]:
    return set(comfy.sd.TEModel.__members__)


def labels() -> list[str]:
    """Covers only the seeds that this version of ComfyUI supports."""
    return [label for label, seed in SEEDS.items() if name_in(label) in names() and _exists(label, seed)]


def specimens() -> list[EncoderSpecimen]:
    unseeded = names() - set(map(name_in, SEEDS))
    if unseeded:
        raise LookupError(f"encoder_seeds.py has no seed for {', '.join(sorted(unseeded))}")
    with quietly():
        seeds = {label: SEEDS[label] for label in labels()}
        files = {label: seed.publish(stored_tensors(_build(seed))) for label, seed in seeds.items()}
        for label, tensors in files.items():
            if _te_model(tensors) != name_in(label):
                raise RuntimeError(f"the seed of {label} is detected as {_te_model(tensors)}")
        return [EncoderSpecimen(label, files[label], _routes(label, files), seed) for label, seed in seeds.items()]


def _exists(label: str, seed: Seed) -> bool:
    """A variant may be newer than its TEModel."""
    module = "comfy." + seed.model_class.rpartition(".")[0]
    return label == name_in(label) or importlib.util.find_spec(module) is not None


def _build(seed: Seed) -> Any:
    module, _, name = f"comfy.{seed.model_class}".rpartition(".")
    cls: Any = getattr(importlib.import_module(module), name)
    if seed.model_type is not None:
        cls = type(name, (cls,), {"model_type": seed.model_type})
    config = seed.config
    if isinstance(config, str):
        config = json.loads((Path(comfy.sd.__file__).parent / config).read_text())
    if "model_options" in inspect.signature(cls).parameters:
        return cls(device=META, dtype=torch.bfloat16, projection_config=config)
    return cls(config, torch.bfloat16, META, comfy.ops.mixed_precision_ops())


def _routes(label: str, files: dict[str, StateDict]) -> list[Route]:
    """Returns the distinct routes that use most of this file. In the rest, ComfyUI fell back to another model."""
    seed, tensors, files = SEEDS[label], files[label], files | ACCESSORIES
    types = comfy.sd.CLIPType.__members__
    routes = [Route(clip_type) for name, clip_type in types.items() if seed.only_type in (None, name)]
    routes = [] if seed.told_by_rows_of else routes
    for type_name, *labels in COMBINATIONS:
        if label in labels and type_name in types and files.keys() >= set(labels):
            together, place = tuple(files[other] for other in labels), labels.index(label)
            routes.append(Route(types[type_name], together[:place], together[place + 1 :]))
    distinct: dict[str, Route] = {}
    for route in routes:
        distinct.setdefault(route.choose(tensors).description, route)
    meant = [route for route in distinct.values() if _uses_most(route, tensors)]
    if not meant:
        raise RuntimeError(f"no loader accepts {label}: encoder_seeds.py may need a combination for it")
    return meant


def _uses_most(route: Route, tensors: StateDict) -> bool:
    layers = {key for key in matrices(tensors) if key.endswith(".weight")}
    try:
        return 2 * len(layers & route.load(tensors).keys()) > len(layers)
    except AttributeError:  # The fallback model has no component for this file.
        return False


class _Detected(Exception):
    pass


def _te_model(tensors: StateDict) -> str | None:
    """Runs detection through the loader, which first renames OpenCLIP's keys."""
    detect = comfy.sd.detect_te_model

    def stop_after_detecting(renamed: StateDict) -> None:
        raise _Detected(detect(renamed))

    try:
        with _replaced(comfy.sd, "detect_te_model", stop_after_detecting):
            comfy.sd.load_text_encoder_state_dicts([tensors.copy()])
    except _Detected as detected:
        return getattr(detected.args[0], "name", None)
    raise RuntimeError("ComfyUI's loader no longer calls detect_te_model")


def _describe(value: object) -> object:
    """Most of the loader's classes are created dynamically, and hold the detected config in a closure."""
    if not isinstance(value, type) or "<locals>" not in value.__qualname__:
        return value
    held = dict(vars(value))
    if "__init__" in held:
        code, cells = held["__init__"].__code__, held["__init__"].__closure__ or ()
        held |= {name: cell.cell_contents for name, cell in zip(code.co_freevars, cells)}
    details = {name: _describe(item) for name, item in held.items() if name[0] != "_" and not inspect.isfunction(item)}
    return value.__module__, value.__qualname__, details


@contextmanager
def _replaced(module: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, replacement)
    try:
        yield
    finally:
        setattr(module, name, original)
