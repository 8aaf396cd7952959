"""The C programs that manage or measure memory themselves, where a sanitizer would be in the way."""

from pathlib import Path

import pytest
from cpp.toolchain import CC, WARNINGS, attempt, run
from test_c_programs import shared


def build(name, root, folders, link):
    source, program = Path(__file__).with_name("unsanitized") / f"{name}.c", folders.mktemp(name) / name
    run(CC, "-std=c11", "-O2", *WARNINGS, "-I", root / "include", source, "-o", program, *link)
    return program


@pytest.fixture(scope="module")
def every_fault(root, library, tmp_path_factory):
    return build("every_fault", root, tmp_path_factory, shared(library))


@pytest.fixture(scope="module")
def reload(root, tmp_path_factory):
    return build("reload", root, tmp_path_factory, ["-pthread", "-ldl"])


def check_prints_only_its_summary(*command, **environment):
    result = attempt(*command, **environment)
    print(result.stdout)
    assert (result.returncode, result.stderr, result.stdout.count("\n")) == (0, "", 1)


@pytest.mark.parametrize(
    ("direction", "storage"),
    [
        ("quantize", "contiguous"),
        ("quantize", "strided"),
        ("quantize", "overwrite"),
        ("requantize", "contiguous"),
        ("requantize", "strided"),
        ("dequantize", "contiguous"),
        ("dequantize", "strided"),
    ],
)
def test_a_second_call_finishes_after_any_fault(every_fault, direction, storage):
    check_prints_only_its_summary(every_fault, direction, storage)


@pytest.mark.parametrize(("caller", "rounds"), [("main", "1000"), ("thread", "200")])
def test_loading_and_unloading_leaves_nothing(reload, library, caller, rounds):
    # glibc counts the freed blocks in its per-thread cache as in use.
    check_prints_only_its_summary(reload, library, caller, rounds, GLIBC_TUNABLES="glibc.malloc.tcache_count=0")


def test_nothing_beyond_a_tensor_is_touched(root, library, tmp_path_factory):
    result = attempt(build("guard_pages", root, tmp_path_factory, shared(library)))
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
