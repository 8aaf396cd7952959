"""The committed PTX is up to date, assembles with ptxas, and stays within its instruction budgets."""

import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sweeps import sampled

ROOT = Path(__file__).parents[2]
COUNTING = runpy.run_path(str(ROOT / "benches" / "gpu_instructions.py"))


@pytest.mark.slow
def test_ptx_is_fresh():
    subprocess.run([sys.executable, ROOT / "scripts" / "build_ptx.py", "--check"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("targets", sampled(["sm_86", "the others"], ["sm_86"]))
def test_ptx_assembles_with_no_spills(tmp_path, targets):
    assembler, ptx = COUNTING["tool"]("ptxas"), {path.stem: path.read_text() for path in ROOT.glob("kernels/*.ptx")}
    cases = [(f"sm_{sm}", ptx["portable"]) for sm in (75, 86, 89, 90, 100, 120)]
    cases += [(f"sm_{sm}", ptx["sm_89"]) for sm in (89, 90, 100, 120)]
    # With the headers that the library gives it.
    headers = re.findall(r'\((1\d\d), "(\d\.\d)"\)', (ROOT / "src" / "kernels" / "cuda" / "modules.rs").read_text())
    for sm, version in headers:
        text = ptx["blackwell"].replace(".target sm_89", f".target sm_{sm}a")
        cases.append((f"sm_{sm}a", text.replace(".version 8.1", f".version {version}")))
    cases = [case for case in cases if (case[0] == "sm_86") == (targets == "sm_86")]
    assert len(headers) == 4 and cases

    def assemble(number):
        target, text = cases[number]
        (path := tmp_path / f"{number}.ptx").write_text(text)
        command = [assembler, "-v", f"-arch={target}", path, "-o", path.with_suffix(".cubin")]
        return subprocess.run(command, capture_output=True, text=True)

    with ThreadPoolExecutor(2) as pool:
        for (target, text), done in zip(cases, pool.map(assemble, range(len(cases)))):
            assert done.returncode == 0, done.stderr
            spills = re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores, (\d+) bytes spill", done.stderr)
            assert {name for name, *_ in spills} >= set(re.findall(r"\.entry (\w+)", text)) != set(), done.stderr
            assert [row for row in spills if row[1:] != ("0", "0")] == [], target


@pytest.mark.slow
def test_instructions_a_value_on_sm_90():
    newest, portable = (COUNTING["counts"](ROOT / "kernels" / f"{name}.ptx") for name in ("sm_89", "portable"))
    print(newest, portable)
    assert 4 < newest["mxfp8"] <= 12 and 4 < newest["fp8"] <= 12
    assert newest["amax"] + newest["nvfp4"] <= 24 and 6 * 7 < newest["amax"] + newest["nvfp4_search"] <= 85
    assert portable["int8_convrot"] <= 33
    # The two products with the 32 directions take 64 multiply-adds.
    for name, limit in {"int8": 210, "mxfp8": 260, "nvfp4": 400, "grouped": 360}.items():
        assert 64 < portable[f"calibrated_{name}"] <= limit


def test_a_loop_that_the_count_does_not_expect_is_an_error():
    code = ".L_x_1:\n/*0000*/ FADD R0 ;\n/*0010*/ @P0 BRA `(.L_x_1) ;\n/*0020*/ EXIT ;"
    assert COUNTING["instructions"](code, [9]) == 19
    with pytest.raises(ValueError):
        COUNTING["instructions"](code, [])
