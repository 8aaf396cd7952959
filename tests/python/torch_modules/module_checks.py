"""What the tests of quantized torch modules share, here and in tests/modules."""

from contextlib import contextmanager

import pytest

from loadquant._torch import _timing

# Each format, and the relative error that one layer's output may have. The rotated ones round the input too.
ERRORS = {"int8-convrot": 0.02, "int8": 0.025, "fp8": 0.035, "mxfp8": 0.035, "fp8-e5m2": 0.065, "w6a8": 0.035}
ERRORS |= {"w5a8": 0.06, "w4a8": 0.1, "nvfp4": 0.11, "w3a8": 0.2, "int4-convrot": 0.26}


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if hasattr(module, "packed")}


@contextmanager
def quick_timing(tmp_path_factory):
    """Formats are timed on a small layer, and the timings are cached outside the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "module-timings"))
        patch.setattr(_timing, "SIDES", (256,))
        patch.setattr(_timing, "SECONDS_EACH", 0)
        yield


def held_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
