"""A workflow stores its nodes' values by position, and an API prompt by name."""

import json
from pathlib import Path

import pytest
from released.surface import node_surface

SURFACES = sorted(Path(__file__).parents[1].glob("released/*/surface.json"))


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
