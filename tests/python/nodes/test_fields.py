"""What people type into the loaders' fields and the switch's settings."""

import json

import pytest
import torch
from mock_host import BLACKWELL, stored_formats
from node_package import node_module

import loadquant

switch = node_module("switch")
RECIPE = {"version": 1, "layers": [{"match": "blocks.1.fc"}]}


@pytest.mark.parametrize("is_switch", [False, True])
@pytest.mark.parametrize(
    ("typed", "gigabytes"),
    [
        *[(typed, 12.88) for typed in ("12", " 12 ", "12288", "12,000", "12GiB")],
        *[(typed, 12) for typed in ("12,000 MB", "12000000000", "12,000,000,000", "12GB")],
        *[(typed, 9.13) for typed in ("8.5", "8,5", "8,500")],
        *[(typed, 8.5) for typed in ("8,5GB", "8,500GB", "8,500.0MB")],
        *[(typed, 12.45) for typed in ("62.5%", "62,5 %")],
    ],
)
def test_a_budget_means_the_same_everywhere(typed, gigabytes, is_switch):
    planning = node_module("planning")
    values = switch.read({"LOADQUANT_ALL": "1"}, {"Loadquant.Budget": typed})
    settings = switch.settings_of(values) if is_switch else planning.Settings(budget=typed)
    # 20 GB, in layers of 0.1 GB.
    layer = torch.empty(10240, 4864, dtype=torch.bfloat16, device="meta")
    part = node_module("parts").Part("", None, {f"blocks.{n}.fc.weight": layer for n in range(200)}, {})
    options = planning.options_for(part, settings, BLACKWELL)
    assert gigabytes - 0.1 < loadquant.plan(part.tensors, **options).bytes_after / 1e9 <= gigabytes + 0.01


def test_a_recipe_may_be_long_inline_json(load):
    part, _ = load(recipe=json.dumps(RECIPE | {"description": "long " * 1000}), format="int8", cache_gb=1)
    assert stored_formats(part.tensors) == {"int8": 1}


def test_a_recipe_in_the_home_folder_is_found_and_the_cache_notices_its_changes(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for author in ("first", "second"):
        (tmp_path / "recipe.json").write_text(json.dumps(RECIPE | {"metadata": {"author": author}}))
        part, _ = load(recipe="~/recipe.json", format="int8", cache_gb=1)
        assert stored_formats(part.tensors) == {"int8": 1} and part.metadata["author"] == author
