# The hub's cache depends on XDG_CACHE_HOME at import, so it is imported before `quick_timing` changes that.
import huggingface_hub.constants  # noqa: F401
import pytest
from torch_modules.module_checks import quick_timing


@pytest.fixture(scope="module", autouse=True)
def timing(tmp_path_factory):
    with quick_timing(tmp_path_factory):
        yield
