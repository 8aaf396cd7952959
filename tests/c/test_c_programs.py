"""Compiles and runs the C tests and examples under AddressSanitizer and UBSan."""

from pathlib import Path

import pytest
from cpp.toolchain import CC, FIRST_EXAMPLE_SIZES, SANITIZERS, attempt, numbers_in, run, shared

PROGRAMS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.c"))}
# With all the layouts of formats.h, these programs take several seconds each.
SAMPLED = ["float_mode", "overwrite", "profile"]
FLAGS = ["-std=c11", "-g", "-Wall", "-Wextra", "-Werror", *SANITIZERS]


@pytest.fixture
def run_c(root, tmp_path):
    def compile_and_run(source, flags, arguments=()):
        program = tmp_path / source.stem
        run(CC, *FLAGS, "-I", root / "include", source, "-o", program, *flags, "-pthread", "-ldl", "-lm")
        result = attempt(program, *arguments)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
        return result.stdout

    return compile_and_run


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(run_c, library, name):
    sample = ["-DSAMPLE_OF_LAYOUTS"] if name in SAMPLED else []
    assert run_c(PROGRAMS[name], [*sample, *shared(library)]) == "", "the library must print nothing"


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLED)
def test_program_with_all_layouts(run_c, library, name):
    assert run_c(PROGRAMS[name], shared(library)) == ""


def test_first_example(run_c, root, library):
    source = root / "examples" / "first.c"
    assert numbers_in(run_c(source, shared(library))) == FIRST_EXAMPLE_SIZES
    assert len(source.read_text().splitlines()) <= 25


def test_dlopen_example_converts_one_layer(run_c, root, library):
    assert numbers_in(run_c(root / "examples" / "dlopen.c", [], [library])) == [1]
