import shutil

import pytest
from cpp.toolchain import require


@pytest.fixture(scope="session", autouse=True)
def compiler_of_the_mock_driver():
    require(shutil.which("g++"), "g++")
