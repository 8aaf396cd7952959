import pytest
from library_reports import conversions  # noqa: F401
from mock_host import BLACKWELL, Host, weights
from node_package import node_module
from node_reports import ShownReport
from safetensors.torch import load_file, save_file


@pytest.fixture
def load(tmp_path):
    """Converts the small model, or `tensors`. Returns the part and its report, which is also kept in `load.report`."""
    path = tmp_path / "model.safetensors"
    save_file(weights(), path)

    def load(tensors=None, machine=BLACKWELL, part=None, host=None, **settings):
        part = node_module("parts").Part("Model", path, tensors or load_file(path), {"config": "{}"}, **(part or {}))
        settings = node_module("planning").Settings(**settings)
        card = node_module("conversion").convert(part, settings, host or Host(tmp_path, machine))
        load.report = node_module("reporting").Report([card])
        return part, ShownReport(str(load.report), load.report.to_json())

    return load
