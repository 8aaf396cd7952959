import pytest
from library_reports import conversions  # noqa: F401
from node_package import node_module
from safetensors.torch import load_file, save_file
from stand_in_host import BLACKWELL, Host, weights


@pytest.fixture
def load(tmp_path):
    """Converts the small model, or `tensors`. Returns the part and the text of `load.report`."""
    path = tmp_path / "model.safetensors"
    save_file(weights(), path)

    def load(tensors=None, machine=BLACKWELL, part=None, host=None, **settings):
        part = node_module("parts").Part("Model", path, tensors or load_file(path), {"config": "{}"}, **(part or {}))
        settings = node_module("planning").Settings(**settings)
        load.report = node_module("conversion").convert(part, settings, host or Host(tmp_path, machine))
        return part, str(load.report)

    return load
