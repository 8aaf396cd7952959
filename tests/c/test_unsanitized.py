"""The C programs that manage or measure memory themselves, where a sanitizer would be in the way."""

import functools
from pathlib import Path

import pytest
from cpp.toolchain import CC, WARNINGS, attempt, run, shared
from sweeps import sampled

SAMPLE = "-DSAMPLE_OF_LAYOUTS"
DIRECTIONS = [
    ("quantize", "contiguous"),
    ("quantize", "strided"),
    ("quantize", "overwrite"),
    ("requantize", "contiguous"),
    ("requantize", "strided"),
    ("dequantize", "contiguous"),
    ("dequantize", "strided"),
]
SAMPLE_OF_DIRECTIONS = [("quantize", "overwrite")]


@pytest.fixture(scope="module")
def build(root, tmp_path_factory):
    @functools.cache
    def compile_once(name, *flags):
        source, program = Path(__file__).with_name("unsanitized") / f"{name}.c", tmp_path_factory.mktemp(name) / name
        run(CC, "-std=c11", "-O1", *WARNINGS, "-I", root / "include", source, "-o", program, *flags)
        return program

    return compile_once


def check_prints_only_its_summary(*command, **environment):
    result = attempt(*command, **environment)
    print(result.stdout)
    assert (result.returncode, result.stderr, result.stdout.count("\n")) == (0, "", 1)


@pytest.mark.parametrize(
    ("direction", "storage"),
    [pytest.param(*case, marks=[] if case in SAMPLE_OF_DIRECTIONS else pytest.mark.slow) for case in DIRECTIONS],
)
def test_a_second_call_finishes_after_any_fault(build, library, direction, storage):
    check_prints_only_its_summary(build("every_fault", SAMPLE, *shared(library)), direction, storage)


@pytest.mark.sweep
@pytest.mark.parametrize(("direction", "storage"), DIRECTIONS)
def test_a_second_call_finishes_in_all_layouts(build, library, direction, storage):
    check_prints_only_its_summary(build("every_fault", *shared(library)), direction, storage)


@pytest.mark.parametrize("rounds", sampled(["30", "1000"], ["30"]))
@pytest.mark.parametrize("caller", ["main", "thread"])
def test_loading_and_unloading_leaves_nothing(build, library, caller, rounds):
    program = build("reload", "-pthread", "-ldl")
    # glibc counts the freed blocks in its per-thread cache as in use.
    check_prints_only_its_summary(program, library, caller, rounds, GLIBC_TUNABLES="glibc.malloc.tcache_count=0")


@pytest.mark.parametrize(
    "flags", [pytest.param([SAMPLE], id="sample"), pytest.param([], id="all", marks=pytest.mark.slow)]
)
def test_nothing_beyond_a_tensor_is_touched(build, library, flags):
    result = attempt(build("guard_pages", *flags, *shared(library)))
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
