"""What programs built against a released header rely on. No released header or layout is ever edited to pass."""

import ctypes
import re
from pathlib import Path

import pytest
from cpp.toolchain import CC, CXX, SANITIZERS, WARNINGS, attempt, require, run, shared

from loadquant import _ffi

ABI = Path(__file__).parents[1] / "abi"
RELEASED = Path(__file__).parents[1] / "released"
# Each release's folder, and how many constants and functions its header has.
HEADERS = {ABI / "v1": (41, 30), RELEASED / "0.2.0": (48, 36)}
EXPORTS = (ABI / "exports.txt").read_text().split()


def declarations(folder):
    header = re.sub(r"/\*.*?\*/", "", (folder / "loadquant.h").read_text(), flags=re.DOTALL)
    constants = re.findall(r"#define (LQ_\w+) (\d+)", header)
    return constants, re.findall(r"^\w[^;{}()#]*\blq_\w+\([^;]*\);", header, flags=re.MULTILINE)


def layout(folder):
    return [line for line in (folder / "layout.txt").read_text().splitlines() if not line.startswith("#")]


def layout_condition(line):
    name, *numbers = line.split()
    struct, _, field = name.partition(".")
    if not field:
        return f"sizeof({struct}) == {numbers[0]}"
    return f"offsetof({struct}, {field}) == {numbers[0]} && sizeof((({struct} *)0)->{field}) == {numbers[1]}"


@pytest.mark.parametrize("release", HEADERS, ids=lambda path: path.name)
def test_header_keeps_constants_layouts_and_signatures(root, tmp_path, release):
    constants, prototypes = declarations(release)
    assert (len(constants), len(prototypes)) == HEADERS[release]
    assert {re.search(r"(\w+)\(", prototype)[1] for prototype in prototypes} <= set(EXPORTS)
    conditions = [*(f"{name} == {value}" for name, value in constants), *map(layout_condition, layout(release))]
    checks = [f'_Static_assert({condition}, "{condition}");' for condition in conditions]
    # Declaring a function again with another type is an error.
    (tmp_path / "check.c").write_text("\n".join(['#include "loadquant.h"', *checks, *prototypes]))
    for folder in (release, root / "include"):
        run(CC, "-std=c11", *WARNINGS, "-fsyntax-only", "-I", folder, tmp_path / "check.c")


def test_ctypes_has_the_same_layout():
    lines = []
    for struct in [_ffi.Entry, _ffi.Hooks, _ffi.Pair, _ffi.Progress, _ffi.Step]:
        name = f"lq_{struct.__name__.lower()}"
        fields = {field: getattr(struct, field) for field, _ in struct._fields_}
        lines += [f"{name} {ctypes.sizeof(struct)}", *(f"{name}.{f} {at.offset} {at.size}" for f, at in fields.items())]
    assert lines == layout(ABI / "v1")


def test_the_packed_entry_is_the_ctypes_entry():
    packed = _ffi.PACKED_ENTRY.pack(*range(1, len(_ffi.Entry._fields_) + 1))
    assert len(packed) == ctypes.sizeof(_ffi.Entry)
    for number, (name, _) in enumerate(_ffi.Entry._fields_, 1):
        field = getattr(_ffi.Entry, name)
        assert int.from_bytes(packed[field.offset :][: field.size], "little") == number


def test_exports_are_the_listed_ones(library):
    exported = run("nm", "-D", "--defined-only", "--format=just-symbols", library).split()
    assert sorted(exported) == EXPORTS
    assert all(name.startswith("lq_") for name in EXPORTS)


def test_first_program_runs_on_this_library(library, tmp_path):
    run(CC, "-std=c11", *WARNINGS, *SANITIZERS, ABI / "v1/program.c", "-o", tmp_path / "program", *shared(library))
    assert run(tmp_path / "program", tmp_path) == ""


def test_first_program_compiles_with_this_header(root, tmp_path):
    (tmp_path / "program.c").write_text((ABI / "v1/program.c").read_text())
    run(CC, "-std=c11", *WARNINGS, "-fsyntax-only", "-I", root / "include", tmp_path / "program.c")


def test_released_cpp_program_compiles_with_these_headers(root):
    require(attempt(CC, "-E", "-include", "dlpack/dlpack.h", "-xc", "/dev/null").returncode == 0, "dlpack/dlpack.h")
    run(CXX, "-std=c++17", *WARNINGS, "-fsyntax-only", "-I", root / "include", RELEASED / "0.2.0/program.cpp")
