"""Where the build is, and the real weights that tests share."""

import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
IMPORT_PATHS = [str(ROOT / "bindings" / "python"), str(ROOT / "tests" / "python")]

# Through the environment, so that the package and every subprocess use the same build.
os.environ.setdefault("LOADQUANT_LIBRARY", str(ROOT / "target" / "debug" / "libloadquant.so"))
os.environ.setdefault("LOADQUANT_COMMAND", str(ROOT / "target" / "debug" / "loadquant"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*IMPORT_PATHS, os.environ.get("PYTHONPATH")]))
sys.path[:0] = IMPORT_PATHS
pytest.register_assert_rewrite("kitchen", "refusals", "tensors")


def built(variable):
    path = Path(os.environ[variable]).resolve()
    if not path.exists():
        pytest.fail(f"{path} is missing: run `cargo build`, or set {variable}")
    return path


def download(model):
    from huggingface_hub import hf_hub_download

    # By name, since not every mirror of the hub lists a model's files.
    names = ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"]
    paths = [hf_hub_download(model, name) for name in names]
    return Path(paths[0]).parent


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def library():
    """The shared library. The static one lies beside it."""
    return built("LOADQUANT_LIBRARY")


@pytest.fixture(scope="session")
def command():
    return built("LOADQUANT_COMMAND")


@pytest.fixture(scope="session")
def smollm_folder():
    """A decoder in BF16, with its config and tokenizer."""
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def flan_t5_folder():
    """An encoder and decoder in F32, with its config and tokenizer."""
    return download("google/flan-t5-base")


@pytest.fixture(scope="session")
def real_weights(smollm_folder, flan_t5_folder):
    """The matrices of one block of each model. Copy the dict before converting it."""
    from safetensors import safe_open

    weights = {}
    for folder, block in [(smollm_folder, "model.layers.10."), (flan_t5_folder, "encoder.block.5.")]:
        with safe_open(folder / "model.safetensors", "pt") as file:
            names = file.keys()
            weights |= {name: file.get_tensor(name) for name in names if name.startswith(block)}
    return {name: weight for name, weight in weights.items() if weight.ndim == 2}
