"""The documented fields of 0.2.0's results and errors that a signature does not show."""

from pathlib import Path

import pytest
import torch
from checkpoints import save, save_shards

import loadquant

FILES = Path(__file__).parent / "0.2.0/files"


def test_an_error_has_a_code_and_a_tensor():
    with pytest.raises(loadquant.LoadquantError) as raised:
        loadquant.quantize_state_dict(
            {"fc.weight": torch.full((64, 64), torch.nan)}, recipe="all-linear", format="int8"
        )
    assert (raised.value.code, raised.value.tensor) == (5, "fc.weight")


def test_model_files_has_files_and_metadata(tmp_path):
    found = loadquant.model_files(save_shards(tmp_path, [{"a": torch.ones(1)}, {"b": torch.ones(1)}]))
    assert [Path(file) for file in found.files] == sorted(tmp_path.glob("*.safetensors"))
    assert found.metadata == {}


def test_an_inspection_lists_errors_and_faults(tmp_path):
    layer = loadquant.inspect(FILES / "comfy_w4a8.safetensors", against=FILES / "source").to_dict()["errors"][0]
    assert (layer["name"], layer["format"]) == ("fc.weight", "w4a8") and 0.06 < layer["error"] < 0.08
    [fault] = loadquant.inspect(save(tmp_path / "a.safetensors", {"a": torch.tensor([torch.nan])})).faults
    assert fault["name"] == "a" and fault["message"]
