"""The installed package, and the tools that build against it."""

import os
import shutil
from pathlib import Path

import pytest
from toolchain import require, run


@pytest.fixture(scope="session")
def prefix(root, library, tmp_path_factory):
    stage = tmp_path_factory.mktemp("stage")
    run(root / "scripts/install", "/opt/loadquant", DESTDIR=stage, LOADQUANT_LIBRARY=library)
    return (stage / "opt/loadquant").rename(stage / "moved")


@pytest.fixture(scope="session")
def cmake():
    require(shutil.which("cmake"), "cmake")
    return "cmake"


@pytest.fixture(scope="session")
def ggml(root):
    folder = Path(os.environ.get("GGML_PREFIX", root / "target/ggml")).resolve()
    require((folder / "include/ggml.h").exists(), f"ggml in {folder}, or in GGML_PREFIX; see docs/cpp.md")
    return folder
