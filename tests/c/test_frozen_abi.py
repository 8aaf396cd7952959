"""What programs built against the first header rely on. Nothing in tests/abi/v1 is ever edited to pass."""

import ctypes
import re
from pathlib import Path

import pytest
from cpp.toolchain import CC, SANITIZERS, WARNINGS, run
from test_c_programs import shared

from loadquant import _ffi

ABI = Path(__file__).parents[1] / "abi"
HEADER = re.sub(r"/\*.*?\*/", "", (ABI / "v1/loadquant.h").read_text(), flags=re.DOTALL)
CONSTANTS = {name: int(value) for name, value in re.findall(r"#define (LQ_\w+) (\d+)", HEADER)}
PROTOTYPES = re.findall(r"^\w[^;{}()#]*\blq_\w+\([^;]*\);", HEADER, flags=re.MULTILINE)
LAYOUT = [line for line in (ABI / "v1/layout.txt").read_text().splitlines() if not line.startswith("#")]
EXPORTS = (ABI / "exports.txt").read_text().split()


def assertions():
    yield from (f"{name} == {value}" for name, value in CONSTANTS.items())
    for line in LAYOUT:
        name, *numbers = line.split()
        struct, _, field = name.partition(".")
        if field:
            yield f"offsetof({struct}, {field}) == {numbers[0]} && sizeof((({struct} *)0)->{field}) == {numbers[1]}"
        else:
            yield f"sizeof({struct}) == {numbers[0]}"


@pytest.mark.parametrize("folder", ["tests/abi/v1", "include"])
def test_header_keeps_constants_layouts_and_signatures(root, tmp_path, folder):
    assert (len(CONSTANTS), len(PROTOTYPES)) == (41, 30)
    checks = [f'_Static_assert({condition}, "{condition}");' for condition in assertions()]
    # Declaring a function again with another type is an error.
    (tmp_path / "check.c").write_text("\n".join(['#include "loadquant.h"', *checks, *PROTOTYPES]))
    run(CC, "-std=c11", *WARNINGS, "-fsyntax-only", "-I", root / folder, tmp_path / "check.c")


def test_ctypes_has_the_same_layout():
    lines = []
    for struct in [_ffi.Entry, _ffi.Hooks, _ffi.Pair, _ffi.Progress, _ffi.Step]:
        name = f"lq_{struct.__name__.lower()}"
        fields = {field: getattr(struct, field) for field, _ in struct._fields_}
        lines += [f"{name} {ctypes.sizeof(struct)}", *(f"{name}.{f} {at.offset} {at.size}" for f, at in fields.items())]
    assert lines == LAYOUT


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
    assert {re.search(r"(\w+)\(", prototype)[1] for prototype in PROTOTYPES} <= set(EXPORTS)


def test_first_program_runs_on_this_library(library, tmp_path):
    run(CC, "-std=c11", *WARNINGS, *SANITIZERS, ABI / "v1/program.c", "-o", tmp_path / "program", *shared(library))
    assert run(tmp_path / "program", tmp_path) == ""


def test_first_program_compiles_with_this_header(root, tmp_path):
    (tmp_path / "program.c").write_text((ABI / "v1/program.c").read_text())
    run(CC, "-std=c11", *WARNINGS, "-fsyntax-only", "-I", root / "include", tmp_path / "program.c")
