"""The linear layers that transformers renames or rebuilds as it loads a file. No tensor here has data."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

from .trial import quietly

IN_BLOCK = re.compile(r"([^.]+)\.\d+\.(.+)\.weight")
KEY_IN_BLOCK = re.compile(r"([^.]+)\.\d+\.(.+)")

# The name of a list of blocks and of a layer within its block, both in the file and in the module.
Rename = tuple[str, str, str, str]
# The name of a list of blocks, and the part of a key after the block's number.
InBlock = tuple[str, str]


def every_model_class() -> Iterator[Any]:
    """Returns one class for each model type. Classes with a head are preferred, because published files have one."""
    tasks = ["MODEL", "MODEL_FOR_PRETRAINING", "MODEL_FOR_CAUSAL_LM", "MODEL_FOR_IMAGE_TEXT_TO_TEXT"]
    classes = {}
    for task in tasks:
        classes.update(getattr(modeling_auto, f"{task}_MAPPING_NAMES"))
    for name in classes.values():
        # Some need a package that is not installed.
        with contextlib.suppress(ImportError, AttributeError):
            yield getattr(transformers, name if isinstance(name, str) else name[0])


class Names(NamedTuple):
    """`rebuilt_keys` are split, joined or rearranged as they load, into the weights `rebuilt_modules`."""

    layers: tuple[Rename, ...]
    rebuilt_keys: tuple[InBlock, ...]
    rebuilt_modules: tuple[InBlock, ...]


def names_of(model: Any) -> Names:
    """Runs each weight through the saving code. A weight counts as rebuilt if the result is a different tensor."""
    linears = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    weights = {f"{name}.weight": layer.weight for name, layer in linears.items()}
    module_of = {id(weight): name for name, weight in weights.items()}
    on_disk = revert_weight_conversion(model, dict(weights))
    renames = set()
    for key, weight in on_disk.items():
        saved, loaded = IN_BLOCK.search(key), IN_BLOCK.search(module_of.get(id(weight), ""))
        if saved and loaded and saved.groups() != loaded.groups():
            renames.add((saved[1], saved[2], loaded[1], loaded[2]))
    intact = {id(weight) for weight in on_disk.values()}
    return Names(
        tuple(sorted(renames)),
        in_blocks(key for key, weight in on_disk.items() if id(weight) not in module_of),
        in_blocks(name for name, weight in weights.items() if id(weight) not in intact),
    )


def in_blocks(keys: Iterable[str]) -> tuple[InBlock, ...]:
    return tuple(sorted({(found[1], found[2]) for found in map(KEY_IN_BLOCK.search, keys) if found}))


def derive(classes: Iterable[Any]) -> list[dict[str, Any]]:
    """The model types with any such layer, grouped by those layers."""
    groups = defaultdict(set)
    for model_class in classes:
        # A default config may lack a part, or name one that has to be downloaded. That model stays untested.
        with contextlib.suppress(Exception), quietly(), torch.device("meta"):
            if any(names := names_of(model_class(model_class.config_class()))):
                groups[names].add(model_class.config_class.model_type)
    rows = sorted((sorted(model_types), names) for names, model_types in groups.items())
    return [
        {"model_types": model_types} | {field: list(map(list, rows)) for field, rows in names._asdict().items() if rows}
        for model_types, names in rows
    ]
