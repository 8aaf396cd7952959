"""A load never holds the whole float model in memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_the_peak_is_the_quantized_size_and_two_layers(tmp_path, library):
    script = Path(__file__).with_name("peak_of_loading.py")
    figures = json.loads(subprocess.check_output([sys.executable, script, library, tmp_path]))
    # Unquantized tensors may remain in the memory-mapped file.
    assert 0.9 * figures["quantized"] < figures["peak"] <= figures["quantized"] + 2 * figures["layer"]
    assert figures["peak"] < 0.6 * figures["source"]
