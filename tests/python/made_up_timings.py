"""Timings of cards that no test has run on. They are MADE UP, to try the choice, and say nothing of any real card."""

from kitchen import ALL_FORMATS

FORMATS = [*ALL_FORMATS, "svdquant"]

# What rounding the weights and the activations costs, roughly.
ERRORS = {"int8-convrot": 0.011, "int8": 0.03, "mxfp8": 0.037, "fp8": 0.038, "fp8-e5m2": 0.075, "nvfp4": 0.125}
ERRORS |= {"int4-convrot": 0.19, "w6a8": 0.022, "w5a8": 0.041, "w4a8": 0.072, "w3a8": 0.146, "svdquant": 0.14}
DECODED = 0.85


def timings(speeds, failures=()):
    """Every ComfyUI format. One that has no speed is decoded for each product."""
    result = {format: {"speed": speeds.get(format, DECODED), "error": ERRORS[format]} for format in FORMATS}
    return result | {format: {"failure": "it raises RuntimeError: made up"} for format in failures}


INTEGERS = {"int8": 2.2, "int8-convrot": 2.0, "w6a8": 1.7, "w5a8": 1.7, "w4a8": 1.7, "w3a8": 1.7}
NOTHING_FASTER = timings({})
AMPERE = timings(INTEGERS | {"int4-convrot": 3.0, "svdquant": 2.8})
ADA_WITH_CUDA_12 = timings({"fp8": 1.4, "int8": 1.1, "int8-convrot": 0.95})
BLACKWELL = timings(INTEGERS | {"fp8": 2.4, "mxfp8": 2.5, "nvfp4": 3.5, "int4-convrot": 1.9})
# INT8 is a little behind MXFP8, and more accurate.
CLOSE_BLACKWELL = timings(INTEGERS | {"fp8": 2.1, "mxfp8": 2.15, "nvfp4": 3.5})
RDNA_3 = timings({"int8": 1.35, "int8-convrot": 1.3}, failures=["mxfp8", "nvfp4"])
APPLE = timings({}, failures=["fp8", "fp8-e5m2", "mxfp8", "nvfp4"])


def working(timings):
    return {format: timing for format, timing in timings.items() if "failure" not in timing}
