import pytest
import real_ggml


@pytest.fixture(autouse=True)
def ggml_is_there():
    real_ggml.require(real_ggml.LIBRARY)
