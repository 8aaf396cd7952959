"""The catalogue itself: assembling it from specimens, writing it, and reading it as the library does.

`models` is ordered, and the first entry whose conditions hold is the model. Each list in `has` needs one of its keys,
the keys in `lacks` are absent, and `sizes` are [key, dimension, size]. A family's layers are named without ".weight",
with "#" for each number, and grouped by what precedes the last dot. An exact name in `plain` overrides its pattern.
`tables` are the keys of the embeddings that load in 8 bits. They support no other format, so `plain` lists them too.
"""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import comfy.quant_ops
import comfyui_version

from . import add_ons, diffusion, encoders, recognition, trial
from .recognition import Conditions
from .specimen import Specimen, StateDict, quietly

Json = dict[str, Any]


@dataclass
class Facts:
    """Sets of stored keys."""

    quantized: set[str] = field(default_factory=set)
    plain: set[str] = field(default_factory=set)
    tables: set[str] = field(default_factory=set)
    columns_read: set[str] = field(default_factory=set)
    rows_read: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, specimen: Specimen) -> Facts:
        with quietly():
            quantized = trial.quantized_layers(specimen)
            plain = set(trial.matrices(specimen.tensors)) - quantized
            return cls(quantized, plain, trial.embeddings(specimen, quantized), *recognition.shapes_read(specimen))

    def add(self, other: Facts) -> None:
        for name, keys in vars(other).items():
            getattr(self, name).update(keys)

    def as_json(self) -> Json:
        tables = self.tables - self.plain
        patterns = {pattern(key) for key in self.quantized - self.plain - tables}
        plain = {layer(key) if pattern(key) in patterns else pattern(key) for key in self.plain | tables}
        return _compact(
            quantized=_by_parent(patterns),
            plain=_by_parent(plain),
            tables=sorted(tables),
            columns_read=sorted(self.columns_read),
            rows_read=sorted(self.rows_read),
        )


def every_specimen(full_depth: bool = False) -> list[Specimen]:
    return [*diffusion.specimens(full_depth), *encoders.specimens()]


def own_algorithms() -> list[str]:
    """The formats that ComfyUI loads by itself. loadquant's nodes add one, if they are loaded in this process."""
    listed = comfy.quant_ops.QUANT_ALGOS.items()
    return sorted(name for name, it in listed if not it["comfy_tensor_layout"].startswith("Loadquant"))


def derive(specimens: Sequence[Specimen]) -> Json:
    models: list[Json] = []
    family_of: dict[Specimen, str] = {}
    for kind in ("diffusion", "text-encoder"):
        for conditions, family, members in _entries([specimen for specimen in specimens if specimen.kind == kind]):
            names = sorted({specimen.name for specimen in members})
            models.append(_compact(names=names, kind=kind, family=family, **conditions._asdict()))
            family_of |= dict.fromkeys(members, family)
    facts: dict[str, Facts] = defaultdict(Facts)
    for specimen in specimens:
        facts[family_of[specimen]].add(Facts.of(specimen))

    # Many encoders differ only in size, and share the first family that has their layers.
    families = {name: family.as_json() for name, family in facts.items()}
    for model in models:
        model["family"] = next(name for name, family in families.items() if family == families[model["family"]])
    families = {name: families[name] for name in sorted({model["family"] for model in models})}

    # A ControlNet is tried before the model whose keys it contains.
    models = [add_ons.controlnet(), *models, *add_ons.others()]
    families[add_ons.FAMILY] = {"is_all_plain": True}

    algorithms = own_algorithms()
    whole = {"version": comfyui_version.__version__, "algorithms": algorithms, "models": models, "families": families}
    catalogue: Json = json.loads(json.dumps(whole))
    for specimen in specimens:
        found = recognise(catalogue, specimen.tensors)
        if found is None or specimen.name not in found["names"]:
            raise RuntimeError(f"the derived conditions identify {specimen.label} as {found and found['names']}")
    return catalogue


def _entries(specimens: Sequence[Specimen]) -> list[tuple[Conditions, str, list[Specimen]]]:
    """The specimens of one kind, grouped by their conditions, in the order in which to try them."""
    known = {key: tensor for specimen in specimens for key, tensor in specimen.tensors.items()}
    groups: dict[Conditions, list[Specimen]] = defaultdict(list)
    with quietly():
        openers = recognition.branches(specimens[0])
        for specimen in specimens:
            groups[recognition.conditions(specimen, known)].append(specimen)

    def branch(conditions: Conditions) -> int:
        return min(openers.index(key) for keys in conditions.has for key in keys if key in openers)

    # The classes in one detection branch share their layers, except that text encoders load in different ways.
    first_of_branch: dict[int, str] = {}
    for conditions, members in groups.items():
        first_of_branch.setdefault(branch(conditions), members[0].name)

    def family(conditions: Conditions) -> str:
        first = groups[conditions][0]
        if first.kind == "diffusion":
            return first_of_branch[branch(conditions)]
        return first.label if first.telltale_sizes() else first.name

    # `lacks` distinguishes the entries of a branch, but it cannot express that a size differs from some number.
    order = sorted(groups, key=lambda entry: (branch(entry), -len(entry.sizes), -len(entry.has), entry))
    keys_of_branch: dict[int, set[str]] = defaultdict(set)
    for conditions, members in groups.items():
        keys_of_branch[branch(conditions)].update(*(member.tensors for member in members))
    holders = Counter(ending for keys in keys_of_branch.values() for ending in _endings(keys))

    def rarest_first(conditions: Conditions) -> Conditions:
        """The library finds a model's prefix from the first list, so that list should be unique to the model."""
        has = sorted(conditions.has, key=lambda keys: (max(holders[key] for key in keys), -len(keys[0])))
        return conditions._replace(has=tuple(has))

    return [(rarest_first(conditions), family(conditions), groups[conditions]) for conditions in order]


def _endings(keys: Iterable[str]) -> set[str]:
    """Returns these keys in a form that does not depend on their prefix."""
    return {key.split(".", cut)[-1] for key in keys for cut in range(key.count(".") + 1)}


def layer(key: str) -> str:
    return key.removesuffix(".weight")


def pattern(key: str) -> str:
    return re.sub(r"\d+", "#", layer(key))


def _by_parent(names: Iterable[str]) -> dict[str, list[str]]:
    parents = defaultdict(list)
    for parent, _, leaf in sorted(name.rpartition(".") for name in names):
        parents[parent].append(leaf)
    return parents


def _compact(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def as_text(catalogue: Json) -> str:
    """One model or one parent on each line, so that a diff shows what a ComfyUI release changed."""
    return _text(catalogue) + "\n"


def _text(value: object, name: str = "") -> str:
    if isinstance(value, dict):
        return "{\n" + ",\n".join(f"{json.dumps(key)}:{_text(item, key)}" for key, item in value.items()) + "\n}"
    if name == "models" and isinstance(value, list):
        return "[\n" + ",\n".join(json.dumps(model, separators=(",", ":")) for model in value) + "\n]"
    return json.dumps(value, separators=(",", ":"))


def recognise(catalogue: Json, tensors: StateDict) -> Json | None:
    def holds(model: Json) -> bool:
        return (
            all(any(key in tensors for key in keys) for keys in model["has"])
            and not any(key in tensors for key in model.get("lacks", ()))
            and all(
                key in tensors and tensors[key].shape[dimension : dimension + 1] == (size,)
                for key, dimension, size in model.get("sizes", ())
            )
        )

    return next(filter(holds, catalogue["models"]), None)


def listing(family: Json, key: str) -> str:
    """Returns how the family classifies this stored key: "quantized", "plain" or "unlisted"."""
    if key in family.get("tables", ()):
        return "quantized"
    for name, heading in (layer(key), "plain"), (pattern(key), "plain"), (pattern(key), "quantized"):
        parent, _, leaf = name.rpartition(".")
        if leaf in family.get(heading, {}).get(parent, ()):
            return heading
    return "unlisted"
