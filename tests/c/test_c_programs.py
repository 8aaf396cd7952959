"""Compiles and runs the C tests and examples under AddressSanitizer and UBSan."""

import os
import subprocess
from pathlib import Path

import pytest

PROGRAMS = sorted(Path(__file__).parent.glob("*.c"))
FLAGS = ["-std=c11", "-g", "-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.fixture
def run_c(root, tmp_path):
    def compile_and_run(source, link, arguments=()):
        program = tmp_path / source.stem
        compiler = [os.environ.get("CC", "cc"), *FLAGS, "-I", root / "include"]
        subprocess.run([*compiler, source, "-o", program, *link, "-pthread", "-ldl", "-lm"], check=True)
        result = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=120, check=False)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
        return result.stdout

    return compile_and_run


def shared(library):
    return [library, f"-Wl,-rpath,{library.parent}"]


@pytest.mark.parametrize("source", PROGRAMS, ids=lambda path: path.stem)
def test_program(run_c, library, source):
    assert run_c(source, shared(library)) == "", "the library must print nothing"


@pytest.mark.parametrize("linking", ["shared", "static"])
def test_first_example(run_c, root, library, linking):
    source = root / "examples" / "first.c"
    link = shared(library) if linking == "shared" else [library.with_suffix(".a")]
    assert "131072 bytes became 65536" in run_c(source, link)
    assert len(source.read_text().splitlines()) <= 25


def test_dlopen_example(run_c, root, library):
    assert "converted 1 layer" in run_c(root / "examples" / "dlopen.c", [], [library])
