"""How much memory overwriting takes, and what happens when there is none."""

import json
from pathlib import Path

import pytest
from sweeps import sampled
from toolchain import CC, WARNINGS, run, shared

LIMIT = 16 << 20
KINDS = [
    *(("comfy", format) for format in ["fp8", "mxfp8", "nvfp4", "int8", "int8-convrot", "int4-convrot", "w4a8"]),
    ("compressed-tensors", "fp8-block"),
    ("ggml", "mxfp4"),
]


@pytest.fixture(scope="module")
def program(root, library, tmp_path_factory):
    path = tmp_path_factory.mktemp("overwrite") / "program"
    source = Path(__file__).with_name("overwrite_memory.c")
    run(CC, "-std=c11", "-O2", *WARNINGS, "-I", root / "include", source, "-o", path, *shared(library))

    def run_program(mode, dialect, format, threads):
        options = {"recipe": "all-linear", "target": "none", "dialect": dialect, "format": format, "threads": threads}
        return run(path, mode, json.dumps(options))

    return run_program


@pytest.mark.parametrize(("dialect", "format"), sampled(KINDS, [("comfy", "mxfp8")]))
def test_extra_memory_is_the_scales_and_16_mib(program, dialect, format):
    extra = int(program("overwrite", dialect, format, 16))
    print(f"{format}: {extra / 2**20:.1f} MiB beyond the scales")
    assert extra <= LIMIT


def test_the_measure_sees_an_ordinary_output(program):
    assert int(program("copy", "comfy", "mxfp8", 16)) > LIMIT


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(("dialect", "format"), sampled(KINDS, [("comfy", "int8-convrot")]))
def test_running_out_of_memory_corrupts_nothing(program, dialect, format, threads):
    program("starve", dialect, format, threads)
