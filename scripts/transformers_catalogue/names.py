"""The linear layers whose modules transformers calls otherwise than a file does. No tensor here has data."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

from .trial import quietly

IN_BLOCK = re.compile(r"([^.]+)\.\d+\.(.+)\.weight")

# A stack's name and a layer's name in its block: those of the file, and those of the module.
Rename = tuple[str, str, str, str]


def every_model_class() -> Iterator[Any]:
    """One for each model type: a class with a head where there is one, as files are published."""
    tasks = ["MODEL", "MODEL_FOR_PRETRAINING", "MODEL_FOR_CAUSAL_LM", "MODEL_FOR_IMAGE_TEXT_TO_TEXT"]
    classes = {}
    for task in tasks:
        classes.update(getattr(modeling_auto, f"{task}_MAPPING_NAMES"))
    for name in classes.values():
        # Some need a package that is not installed.
        with contextlib.suppress(ImportError, AttributeError):
            yield getattr(transformers, name if isinstance(name, str) else name[0])


def renames_of(model: Any) -> list[Rename]:
    """Each weight goes the way that it takes when it is saved. One that is merged or split has no name to give."""
    linears = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    weights = {f"{name}.weight": layer.weight for name, layer in linears.items()}
    module_of = {id(weight): name for name, weight in weights.items()}
    renames = set()
    for key, weight in revert_weight_conversion(model, weights).items():
        saved, loaded = IN_BLOCK.search(key), IN_BLOCK.search(module_of.get(id(weight), ""))
        if saved and loaded and saved.groups() != loaded.groups():
            renames.add((saved[1], saved[2], loaded[1], loaded[2]))
    return sorted(renames)


def derive(classes: Iterable[Any]) -> list[dict[str, Any]]:
    """The model types with any such layer, grouped by those layers."""
    groups = defaultdict(set)
    for model_class in classes:
        # A default config may lack a part, or name one that has to be downloaded. That model stays untested.
        with contextlib.suppress(Exception), quietly(), torch.device("meta"):
            if renames := renames_of(model_class(model_class.config_class())):
                groups[tuple(renames)].add(model_class.config_class.model_type)
    rows = sorted((sorted(model_types), renames) for renames, model_types in groups.items())
    return [{"model_types": model_types, "layers": [list(names) for names in renames]} for model_types, renames in rows]
