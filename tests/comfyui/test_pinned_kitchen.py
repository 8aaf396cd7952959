"""The other tests use the newest comfy-kitchen. This runs a sample of them with the one that ComfyUI pins."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import startup

HERE = Path(__file__).parent
SAMPLE = [
    "test_loaders.py::test_forward_pass_is_close_to_bf16",
    "test_loaders.py::test_a_budget_takes_a_text_encoders_embedding",
    "test_loras.py::test_stock_lora_node_works_behind_the_loader",
    "test_measuring.py::test_every_format_works_and_the_report_shows_it",
    "test_measuring.py::test_a_shape_that_goes_wrong_gets_the_next_format_and_is_tried_once",
    "test_svdquant_layers.py::test_loras_are_right_in_the_loader_and_behind_it",
    "test_stock_nodes.py::test_two_models_are_merged",
    "test_stock_nodes.py::test_a_diff_controlnet_adds_its_difference_to_the_weights",
]


# It runs the tests, and then checks that they had the intended package.
PROGRAM = """
import sys, pytest
status = pytest.main(sys.argv[2:])
assert sys.modules["comfy_kitchen"].__file__.startswith(sys.argv[1])
sys.exit(status)
"""


def install(version, folder):
    """A download that is cut short leaves no folder of that name."""
    temporary = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(temporary, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", temporary]
    subprocess.run([*pip, f"comfy-kitchen=={version}"], check=True)
    temporary.rename(folder)


@pytest.mark.slow
def test_the_nodes_work_with_the_kitchen_that_comfyui_pins(root):
    requirements = Path(startup.CHECKOUT, "requirements.txt").read_text()
    (version,) = re.findall(r"^comfy-kitchen==(\S+)", requirements, flags=re.MULTILINE)
    folder = root / "target" / f"comfy-kitchen-{version}"
    if not folder.exists():
        install(version, folder)
    environment = {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}
    command = [
        sys.executable,
        "-c",
        PROGRAM,
        folder,
        "--quiet",
        "-m",
        "not sweep",
        *(str(HERE / test) for test in SAMPLE),
    ]
    result = subprocess.run(command, env=os.environ | environment, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
