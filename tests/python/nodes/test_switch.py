"""The switch's values as people type them, and what it does to a prompt."""

import copy
import json

import pytest
from node_package import node_module

switch = node_module("switch")
LOADERS = ["UNETLoader", "CLIPLoader"]
ON = switch.read({"LOADQUANT_ALL": "auto"}, {})


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs, "_meta": {"title": class_type}}


PROMPT = {
    "5:1": node("UNETLoader", unet_name="a.safetensors", weight_dtype="default"),
    "2": node("CLIPLoader", clip_name=["7", 0], type="wan"),
    "3": node("LoraLoaderModelOnly", model=["5:1", 0]),
    "4": node("KSampler", model=["3", 0]),
}


@pytest.mark.parametrize("value", ["", " ", "off", "OFF", "0", "false", "no", '""'])
def test_values_that_mean_off(value):
    assert switch.read({"LOADQUANT_ALL": value}, {}) is None


@pytest.mark.parametrize("value", ["auto", " Auto ", '"auto"', "1", "true", "ON", "auto\r"])
def test_values_that_mean_auto(value):
    assert switch.settings_of(switch.read({"LOADQUANT_ALL": value}, {})).format == "auto"


@pytest.mark.parametrize(("value", "shown"), [("", "int8"), ("0", ""), ("1", "auto"), ("FP8", "fp8")])
def test_the_page_is_told_when_the_environment_overrides_the_setting(value, shown):
    described = switch.describe({"LOADQUANT_ALL": value}, {"Loadquant.Format": "int8"})["Loadquant.Format"]
    assert described == {"value": shown, "variable": "LOADQUANT_ALL" if value else None, "problem": None}


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("format", ["auto", "off", "fp8", "q8_0"], ["fp9"]),
        ("budget", ["", "0", "12", "8,5", "40%", "500MB", "gpu"], ["lots", "-5", "150%"]),
        ("cache_gb", ["", "off", "40", "1,5"], ["lots", "-5"]),
        ("learn", ["", "off", "on", "1", True, False], ["sometimes"]),
    ],
)
def test_an_invalid_value_is_flagged_with_its_source_even_while_the_switch_is_off(name, valid, invalid):
    variable, setting = switch.SOURCES[name]
    for typed in (*valid, *invalid):
        described = switch.describe({}, {setting: typed})
        assert [id for id in described if described[id]["problem"]] == [setting] * (typed in invalid), typed
    assert variable not in described[setting]["problem"]
    assert variable in switch.describe({variable: invalid[0]}, {})[setting]["problem"]


def test_the_environment_goes_before_each_setting():
    saved = {"Loadquant.Format": "fp8", "Loadquant.Budget": "12GiB", "Loadquant.CacheGB": 40}
    assert switch.read({}, {}) is None and switch.read({"LOADQUANT_ALL": "off"}, saved) is None
    settings = switch.settings_of(switch.read({"LOADQUANT_ALL": "nvfp4", "LOADQUANT_BUDGET": ""}, saved))
    assert (settings.format, settings.budget, settings.cache_gb, settings.from_switch) == ("nvfp4", "12gib", 40, True)


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("20", 20),
        ("20GB", 20),
        ("2,5 gb", 2.5),
        ("0,500", 0.5),
        ("1,500GB", 1.5),
        ("1,500MB", 1.5),
        ("off", 0),
        ("500MB", 0.5),
        ("1TB", 1000),
        (".5", 0.5),
        ("lots", 0),
        ("-1", 0),
    ],
)
def test_cache_sizes(typed, size):
    values = switch.read({"LOADQUANT_ALL": "1", "LOADQUANT_CACHE_GB": typed}, {})
    assert switch.settings_of(values).cache_gb == size


@pytest.mark.parametrize("hook", ["CreateHookLora", "CreateHookModelAsLoraModelOnly"])
def test_with_a_weight_hook_every_model_stays_stock(hook):
    on = switch.rewritten(PROMPT | {"9": node(hook)}, ON, LOADERS)
    assert all(hook in json.loads(on[id]["inputs"]["loadquant"])["stock_because"] for id in ("5:1", "2"))


def test_only_the_loaders_change_and_turning_it_off_undoes_that():
    original = copy.deepcopy(PROMPT)
    on = switch.rewritten(original, ON, LOADERS)
    assert original == PROMPT == switch.rewritten(original, None, LOADERS) == switch.rewritten(on, None, LOADERS)
    assert [id for id in PROMPT if on[id] != PROMPT[id]] == ["5:1", "2"]
    assert switch.rewritten(on, ON, LOADERS) == on


@pytest.mark.parametrize(
    ("reader", "is_left"),
    [
        (node("ModelMergeSimple", model1=["3", 0]), True),
        (node("CheckpointSave", model=["3", 0]), True),
        (node("LoraSave", model_diff=["3", 0]), True),
        (node("TrainLoraNode", model=["3", 0]), True),
        (node("DiffControlNetLoader", model=["3", 0], control_net_name="a"), True),
        (node("ControlNetLoader", control_net_name="a Control-LoRA"), True),
        (node("ControlNetLoader", control_net_name="a"), False),
        (node("LoadquantCompare", reference=["3", 0]), True),
        (node("LoadquantCompare", candidate=["3", 0]), False),
        (node("LoadquantSave", model=["5:1", 0]), False),
    ],
)
def test_a_model_whose_exact_weights_are_wanted_stays_stock(reader, is_left):
    on = switch.rewritten(PROMPT | {"9": reader}, ON, LOADERS, lambda name: "LoRA" in name)
    reasons = [json.loads(on[id]["inputs"]["loadquant"])["stock_because"] for id in ("5:1", "2")]
    assert [reason is not None for reason in reasons] == [is_left, False]


@pytest.mark.parametrize("values", [None, ON])
@pytest.mark.parametrize(
    ("reader", "left"),
    [
        (node("ModelMergeSubtract", model2=["3", 0]), ["5:1"]),
        (node("CLIPMergeSubtract", clip1=["2", 0]), ["2"]),
        (node("ControlNetLoader", control_net_name="a Control-LoRA"), ["5:1"]),
        (node("CreateHookLora"), ["5:1", "2"]),
        (node("ModelMergeSimple", model1=["3", 0]), []),
        (node("ModelSave", model=["3", 0]), []),
    ],
)
def test_our_own_loaders_are_told_only_of_nodes_that_cannot_use_a_quantized_model(values, reader, left):
    prompt = PROMPT | {"5:1": node("LoadquantDiffusionLoader"), "2": node("LoadquantTextEncoderLoader")}
    told = switch.rewritten(prompt | {"9": reader}, values, LOADERS, lambda name: "LoRA" in name)
    assert [id for id in told if switch.KEEP_INPUT in told[id]["inputs"]] == left
    saved = [id for id in told if switch.FILE_INPUT in told[id]["inputs"]]
    assert saved == (["5:1"] if reader["class_type"] == "ModelSave" else [])
    del told["9"]
    assert switch.rewritten(told, values, LOADERS) == prompt


def test_learning_reaches_our_own_loaders_without_the_switch_and_follows_the_current_setting():
    assert not switch.is_learning({}, {}) and switch.is_learning({}, {"Loadquant.Learn": True})
    assert not switch.is_learning({"LOADQUANT_LEARN": "0"}, {"Loadquant.Learn": True})
    prompt = PROMPT | {"5:1": node("LoadquantDiffusionLoader")}
    told = switch.rewritten(prompt, None, LOADERS, learns=True)
    assert [id for id in told if told[id] != prompt[id]] == ["5:1"] and told["5:1"]["inputs"][switch.LEARN_INPUT]
    told["5:1"]["is_changed"] = [0]  # ComfyUI adds this to the prompt that it saves in an image.
    assert switch.rewritten(told, None, LOADERS) == prompt


def test_a_malformed_prompt_is_left_for_comfyui_to_refuse():
    prompt = {"1": None, "2": {"inputs": {}}, "3": {"class_type": "UNETLoader"}, "4": node("ModelSave", model=["4", 0])}
    assert switch.rewritten(prompt, ON, LOADERS) == prompt
