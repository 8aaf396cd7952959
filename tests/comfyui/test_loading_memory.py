"""Loading takes the quantized size and little more."""

import json
import subprocess
import sys
from pathlib import Path

import folder_paths
import pytest
from small_models import save, saved, wan
from sweeps import sampled
from tensors import random_weight

WIDTH, BLOCKS = 1024, 16
LAYER_VALUES = 4 * WIDTH * WIDTH


def large_wan():
    return wan(WIDTH, BLOCKS)


def lora_on_every_block():
    halves = {"up": (4 * WIDTH, 4), "down": (4, WIDTH)}
    state = {
        f"diffusion_model.blocks.{block}.ffn.0.lora_{half}.weight": random_weight(*shape)
        for block in range(BLOCKS)
        for half, shape in halves.items()
    }
    return save("loras", "every-block", state)


@pytest.mark.parametrize("merge", sampled([False, True], [True]), ids=["plain", "lora"])
@pytest.mark.slow
def test_peak_is_the_model_and_two_layers(merge):
    arguments = [folder_paths.base_path, saved(wan), saved(large_wan), lora_on_every_block() if merge else ""]
    script = Path(__file__).with_name("watch_load.py")
    output = subprocess.run([sys.executable, script, *arguments], stdout=subprocess.PIPE, check=True).stdout
    measured = json.loads(output.splitlines()[-1])
    two_layers = 2 * 2 * LAYER_VALUES
    # The weight, the LoRA's product, and that product times the strength.
    working_copies = 3 * 4 * LAYER_VALUES if merge else 0
    print(measured, two_layers, working_copies)
    assert measured["model"] / 2 < measured["peak"] <= measured["model"] + two_layers + working_copies
