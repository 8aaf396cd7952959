"""The switch is the setting that quantizes every workflow. This reads it, and rewrites prompts to use proxy loaders.

Whether the switch is on or off, the rewrite also tells our own loaders when a workflow cannot use a quantized model,
and whether to learn from the generations.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from . import sizes
from .library import PROBLEM, loadquant
from .planning import Settings

PROXY_PREFIX = "LoadquantBehind"
# The extra input of a proxy loader. It holds the switch's values, so changing them makes ComfyUI load the model again.
INPUT = "loadquant"
# The hidden input of our own loaders. It holds the reason why the model must not be quantized.
KEEP_INPUT = "left_because"
# Another hidden input of our own loaders. It is there while learning is on.
LEARN_INPUT = "learn"
# A third one, named after its field of `Settings`. It is there if a built-in node saves the result.
FILE_INPUT = "is_for_file"
HIDDEN_INPUTS = (KEEP_INPUT, LEARN_INPUT, FILE_INPUT)
OWN_LOADER = re.compile(r"Loadquant(?!Behind)\w+Loader")
# The environment variable and the ComfyUI setting for each value. The variable takes precedence.
SOURCES = {
    "format": ("LOADQUANT_ALL", "Loadquant.Format"),
    "budget": ("LOADQUANT_BUDGET", "Loadquant.Budget"),
    "cache_gb": ("LOADQUANT_CACHE_GB", "Loadquant.CacheGB"),
    "learn": ("LOADQUANT_LEARN", "Loadquant.Learn"),
}
OFF = {"", "off", "0", "false", "no", "none", "disabled"}
ON = {"on", "1", "true", "yes", "enabled"}
# These nodes read a model's weights to make another model, which would inherit the rounding error.
READS_WEIGHTS = re.compile(
    r"(Model|CLIP)(Merge|Save)|(ImageOnly)?CheckpointSave|LoraSave|TrainLora|DiffControlNetLoader"
)
SAVES_WEIGHTS = re.compile(r"(Model|CLIP)Save|(ImageOnly)?CheckpointSave")
# The difference between two related models is often smaller than the rounding error.
SUBTRACTS_WEIGHTS = re.compile(r"(Model|CLIP)MergeSubtract|LoraSave")
# ComfyUI's weight hooks raise an error on a quantized model or text encoder.
HOOKS_WEIGHTS = re.compile(r"CreateHook(ModelAs)?Lora")

Prompt = dict[str, Any]


def read(environment: Mapping[str, str], saved: Mapping[str, object]) -> dict[str, str] | None:
    """Returns the switch's values as text, or None if it is off."""
    values = _values(environment, saved)
    return values if values["format"] else None


def is_learning(environment: Mapping[str, str], saved: Mapping[str, object]) -> bool:
    return _values(environment, saved)["learn"] == "on"


def _values(environment: Mapping[str, str], saved: Mapping[str, object]) -> dict[str, str]:
    """Returns each value as text, which is empty if that setting is off."""
    values = {}
    for name, (variable, setting) in SOURCES.items():
        # The quotes of `set NAME="value"` become a part of the value on Windows.
        value = str(environment.get(variable) or saved.get(setting) or "").strip(" \t\r\n\"'").lower()
        values[name] = "" if value in OFF else value
    for name, meaning in (("format", "auto"), ("learn", "on")):
        values[name] = meaning if values[name] in ON else values[name]
    return values


def settings_of(values: Mapping[str, str]) -> Settings:
    """An invalid cache size turns the cache off. `problems` reports it."""
    cache_gb = sizes.gigabytes(values["cache_gb"]) or 0.0
    return Settings(values["format"], budget=values["budget"], cache_gb=cache_gb, from_switch=True)


def problems(values: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """Returns a message for each invalid value, which says what happens and where to correct it."""
    found = {}
    if values["format"] and _is_refused(format=values["format"]):
        found["format"] = "format", "nothing is quantized", "auto, off or a format such as fp8"
    if values["budget"] != "gpu" and _is_refused(budget=sizes.budget(values["budget"])):
        found["budget"] = "memory budget", "nothing is quantized", "a size such as 12, a share such as 40%, or gpu"
    if values["cache_gb"] and sizes.gigabytes(values["cache_gb"]) is None:
        found["cache_gb"] = "disk cache size", "the cache is off", "a number of gigabytes, such as 40"
    if values["learn"] not in ("", "on"):
        found["learn"] = "learning setting", "nothing is learned", "on or off"
    messages = {}
    for name, (noun, effect, valid) in found.items():
        variable = SOURCES[name][0]
        place = f"the environment variable {variable}" if environment.get(variable) else "it in the loadquant tab"
        messages[name] = f"The {noun} {values[name]!r} is not valid, so {effect}. Set {place} to {valid}."
    return messages


def _is_refused(**options: Any) -> bool:
    if PROBLEM is None:
        try:
            loadquant.plan({}, target="none", **options)
        except loadquant.LoadquantError as refusal:
            return bool(refusal.code == loadquant.ErrorCode.INVALID_OPTIONS)
    return False


def describe(environment: Mapping[str, str], saved: Mapping[str, object]) -> dict[str, dict[str, str | None]]:
    """Returns what the sidebar tab shows for each setting: its value, any variable that overrides it, and any error."""
    values = _values(environment, saved)
    invalid = problems(values, environment)
    return {
        setting: {
            "value": values[name],
            "variable": variable if environment.get(variable) else None,
            "problem": invalid.get(name),
        }
        for name, (variable, setting) in SOURCES.items()
    }


def rewritten(
    prompt: Prompt,
    values: Mapping[str, str] | None,
    loaders: Collection[str],
    is_control_lora: Callable[[str], bool] = lambda _: False,
    learns: bool = False,
) -> Prompt:
    """Replaces the built-in `loaders` with proxies if the switch is on. ComfyUI has already flattened any subgraphs.

    A prompt that was saved in an image may contain proxies already. Those follow the switch's current values.
    """
    nodes = {id: _as_stock(node, loaders) for id, node in prompt.items() if _is_node(node)}
    if values is None and not any(OWN_LOADER.fullmatch(node["class_type"]) for node in nodes.values()):
        return {**prompt, **nodes}
    unusable = _read_without_a_link(nodes, is_control_lora) | _upstream(nodes, _inputs_of(nodes, SUBTRACTS_WEIGHTS))
    exact = unusable | _upstream(nodes, [*_references(nodes), *_inputs_of(nodes, READS_WEIGHTS)])
    saved = _upstream(nodes, _inputs_of(nodes, SAVES_WEIGHTS))
    for id, node in nodes.items():
        if OWN_LOADER.fullmatch(node["class_type"]):
            inputs = {name: value for name, value in node["inputs"].items() if name not in HIDDEN_INPUTS}
            inputs |= {KEEP_INPUT: unusable[id]} if id in unusable else {}
            inputs |= {LEARN_INPUT: True} if learns else {}
            inputs |= {FILE_INPUT: True} if id in saved else {}
            nodes[id] = _with_inputs(node, inputs)
        elif values is not None and node["class_type"] in loaders:
            inputs = {**node["inputs"], INPUT: json.dumps({**values, "stock_because": exact.get(id)})}
            nodes[id] = {**_with_inputs(node, inputs), "class_type": PROXY_PREFIX + node["class_type"]}
    return {**prompt, **nodes}


def _with_inputs(node: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    """A prompt from an image has the loader's old answer to IS_CHANGED, and ComfyUI would not ask it again."""
    return {**{key: value for key, value in node.items() if key != "is_changed"}, "inputs": inputs}


def _is_node(node: object) -> bool:
    """Malformed nodes are passed through, so that ComfyUI reports them."""
    return isinstance(node, dict) and isinstance(node.get("class_type"), str) and isinstance(node.get("inputs"), dict)


def _as_stock(node: dict[str, Any], loaders: Collection[str]) -> dict[str, Any]:
    stock = node["class_type"].removeprefix(PROXY_PREFIX)
    if stock == node["class_type"] or stock not in loaders:
        return node
    return {
        **node,
        "class_type": stock,
        "inputs": {name: value for name, value in node["inputs"].items() if name != INPUT},
    }


def _references(nodes: Prompt) -> list[tuple[object, str]]:
    comparisons = (node for node in nodes.values() if node["class_type"] == "LoadquantCompare")
    return [(node["inputs"].get("reference"), "It is the reference in Compare Models.") for node in comparisons]


def _inputs_of(nodes: Prompt, kinds: re.Pattern[str]) -> list[tuple[object, str]]:
    readers = (node for node in nodes.values() if kinds.match(node["class_type"]))
    return [
        (link, f"{node['class_type']} needs the exact weights.") for node in readers for link in node["inputs"].values()
    ]


def _upstream(nodes: Prompt, pending: list[tuple[object, str]]) -> dict[str, str]:
    """Follows each link back to the loaders, and assigns its reason to every node on the way."""
    reasons: dict[str, str] = {}
    while pending:
        link, reason = pending.pop()
        source = str(link[0]) if isinstance(link, list) and len(link) == 2 else None
        if source is not None and source in nodes and source not in reasons:
            reasons[source] = reason
            pending += [(value, reason) for value in nodes[source]["inputs"].values()]
    return reasons


def _read_without_a_link(nodes: Prompt, is_control_lora: Callable[[str], bool]) -> dict[str, str]:
    """Hooks and Control-LoRAs reach a model through the conditioning, so no model they could reach is quantized."""
    for node in nodes.values():
        if HOOKS_WEIGHTS.match(node["class_type"]):
            return dict.fromkeys(nodes, f"{node['class_type']} does not work with quantized models.")
    names = (node["inputs"].get("control_net_name") for node in nodes.values())
    found = next((name for name in names if isinstance(name, str) and is_control_lora(name)), None)
    models = [id for id, node in nodes.items() if re.search("(UNET|Diffusion|Checkpoint)Loader", node["class_type"])]
    return {} if found is None else dict.fromkeys(models, f"The Control-LoRA {found} needs the exact weights.")
