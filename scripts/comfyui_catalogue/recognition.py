"""Finds which keys and sizes make ComfyUI choose a model, by changing each one that its detection asks about."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .specimen import Specimen, StateDict, empty
from .spying import keys_asked, shapes_asked

Size = tuple[str, int, int]  # A key, a dimension and its size.
FAILS = "detection raises"
# No model's size is seven times another's, so this factor never turns one published variant into another.
ODD_FACTOR = 7
ROWS, COLUMNS = 0, 1


class Conditions(NamedTuple):
    has: tuple[tuple[str, ...], ...]
    lacks: tuple[str, ...]
    sizes: tuple[Size, ...]


def branches(specimen: Specimen) -> list[str]:
    """The keys that open the top-level branches of the detection for this kind of model, in ComfyUI's order."""
    return keys_asked(specimen.identify, {})


def conditions(specimen: Specimen, known: StateDict) -> Conditions:
    """`known` has the tensors of all models, so that a key missing from this one can be tried in its usual shape."""
    model = specimen.identify(specimen.tensors)

    def changes_choice(tensors: StateDict) -> bool:
        return _attempt(specimen.identify, tensors) not in (model, FAILS)

    least, needed = _keys_needed(specimen)
    asked = keys_asked(specimen.identify, least)
    has = tuple(sorted(tuple(sorted([key, *_alternatives(specimen, least, key)])) for key in needed))
    # Keys tested before the first required key belong to earlier branches, whose entries come first.
    absent = [key for key in asked[min(map(asked.index, needed)) :] if key not in specimen.tensors]
    lacks = [key for key in absent if changes_choice(specimen.tensors | {key: known.get(key, empty(1, 1))})]
    sizes = [
        (key, dimension, size)
        for key in shapes_asked(specimen.identify, specimen.tensors)
        for dimension, size in enumerate(specimen.tensors[key].shape)
        if changes_choice(_resized(specimen.tensors, key, dimension, size * ODD_FACTOR))
    ]
    return Conditions(has, tuple(sorted(lacks)), tuple(sorted([*sizes, *specimen.telltale_sizes()])))


def _keys_needed(specimen: Specimen) -> tuple[StateDict, list[str]]:
    """Returns the specimen without the keys that do not affect detection, and the keys that detection then needs."""
    model, openers = specimen.identify(specimen.tensors), set(branches(specimen))

    def branches_tried(tensors: StateDict) -> set[str]:
        return openers.intersection(keys_asked(specimen.identify, tensors))

    least, needed, tried = specimen.tensors, [], set[str]()
    # Unneeded keys are not restored, so that if either of two keys is enough, the second one counts as needed.
    while untried := [key for key in keys_asked(specimen.identify, least) if key in least and key not in tried]:
        tried.update(untried)
        for key in untried:
            rest = _without(least, key)
            outcome = _attempt(specimen.identify, rest)
            if outcome == model:
                least = rest
            # A failure in the same branch shows only that the model's sizes are read from this key.
            elif outcome != FAILS or branches_tried(rest) != branches_tried(least):
                needed.append(key)
    return least, needed


def _alternatives(specimen: Specimen, least: StateDict, key: str) -> list[str]:
    """The keys that detection accepts in place of `key`."""
    model, rest = specimen.identify(least), _without(least, key)
    asked = keys_asked(specimen.identify, rest)
    # Detection tests the alternatives consecutively.
    place = asked.index(key)
    nearby = [other for other in asked[max(place - 3, 0) : place + 4] if other not in least]
    return [other for other in nearby if _attempt(specimen.identify, rest | {other: least[key]}) == model]


def shapes_read(specimen: Specimen) -> tuple[set[str], set[str]]:
    """The matrices whose number of columns, and of rows, the detected config depends on."""
    keys, detected = matrices_asked(specimen), specimen.detect(specimen.tensors)
    columns, rows = (
        {key for key in keys if detect_resized(specimen, [key], dimension) != detected} for dimension in (COLUMNS, ROWS)
    )
    return columns, rows


def matrices_asked(specimen: Specimen) -> list[str]:
    return [key for key in shapes_asked(specimen.detect, specimen.tensors) if specimen.tensors[key].ndim == 2]


def detect_resized(specimen: Specimen, keys: list[str], dimension: int) -> object:
    """Packing halves the columns. Row padding varies, so the rows are increased by more than any padding."""
    tensors, factor = specimen.tensors, 0.5 if dimension == COLUMNS else ODD_FACTOR
    for key in keys:
        tensors = _resized(tensors, key, dimension, int(tensors[key].shape[dimension] * factor))
    return _attempt(specimen.detect, tensors)


def _attempt(ask: Callable[[StateDict], object], tensors: StateDict) -> object:
    try:
        return ask(tensors)
    except Exception:
        return FAILS


def _without(tensors: StateDict, key: str) -> StateDict:
    rest = dict(tensors)
    del rest[key]
    return rest


def _resized(tensors: StateDict, key: str, dimension: int, size: int) -> StateDict:
    shape = list(tensors[key].shape)
    shape[dimension] = size
    return tensors | {key: empty(*shape)}
