import pytest
from torch_modules.module_checks import quick_timing


@pytest.fixture(scope="module", autouse=True)
def timing(tmp_path_factory):
    with quick_timing(tmp_path_factory):
        yield
