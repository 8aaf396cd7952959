"""The workflows, prompts and settings that each release saved still mean the same.

A workflow stores its nodes' values by position, and an API prompt by name.
"""

import json
from pathlib import Path

import nodes
import pytest
from graph import nodes_module
from released.surface import node_surface

SURFACES = sorted(Path(__file__).parents[1].glob("released/*/surface.json"))
SAVED = Path(__file__).parents[1] / "released/0.2.0/comfyui"


@pytest.mark.parametrize("path", SURFACES, ids=lambda path: path.parent.name)
def test_nodes_keep_their_inputs_and_outputs(path):
    now = node_surface()
    for name, old in json.loads(path.read_text())["nodes"].items():
        inputs, outputs = now[name]["inputs"], now[name]["outputs"]
        assert outputs[: len(old["outputs"])] == old["outputs"], name
        for was, new in zip(old["inputs"], inputs[: len(old["inputs"])], strict=True):
            assert set(was["choices"]) <= set(new["choices"]), name
            assert was | {"choices": []} == new | {"choices": []}, name
        assert all(added["section"] == "optional" for added in inputs[len(old["inputs"]) :]), name


@pytest.mark.parametrize("name", ["compare", "flux_schnell"])
def test_a_saved_workflows_values_fit_the_inputs_at_their_positions(name):
    workflow, now = json.loads((SAVED / f"workflows/{name}.json").read_text()), node_surface()
    ours = [node for node in workflow["nodes"] if node["type"].startswith("Loadquant")]
    assert ours
    types = {"choice": str, "STRING": str, "BOOLEAN": bool, "INT": int, "FLOAT": (int, float)}
    for node in ours:
        inputs = now[node["type"]]["inputs"]
        assert {socket["name"] for socket in node["inputs"]} <= {input["name"] for input in inputs}
        # The page adds a value of its own after a seed.
        values = [value for value in node["widgets_values"] if value != "fixed"]
        widgets = [input for input in inputs if input["type"] in types]
        for value, widget in zip(values, widgets[: len(values)], strict=True):
            assert isinstance(value, types[widget["type"]]), widget["name"]
            assert widget["type"] != "choice" or value in widget["choices"] or value.endswith(".safetensors")


def test_saved_settings_still_apply():
    saved, switch = json.loads((SAVED / "comfy.settings.json").read_text()), nodes_module("switch")
    settings = switch.settings_of(switch.read({}, saved))
    budget = nodes_module("sizes").budget(settings.budget)
    assert (settings.format, budget, settings.cache_gb) == ("int8-convrot", "12gib", 40)
    variables = {"LOADQUANT_ALL": "int8-convrot", "LOADQUANT_BUDGET": "12", "LOADQUANT_CACHE_GB": "40"}
    assert switch.settings_of(switch.read(variables, {})) == settings
    scripts = "".join(path.read_text() for path in Path(switch.__file__).parent.glob("web/*.js"))
    assert [id for id in saved if f'"{id}"' not in scripts] == []


def test_a_prompt_that_was_saved_with_the_switch_on_follows_the_switch():
    prompt, switch = json.loads((SAVED / "prompt.json").read_text()), nodes_module("switch")
    loaders = list(nodes_module("proxies").LOADERS)
    assert switch.rewritten(prompt, None, loaders) == {name: {"class_type": name, "inputs": {}} for name in prompt}
    switched_on = switch.rewritten(prompt, switch.read({"LOADQUANT_ALL": "fp8"}, {}), loaders)
    assert len(switched_on) == 8
    for name, node in switched_on.items():
        assert name == nodes.NODE_CLASS_MAPPINGS[node["class_type"]].STOCK
