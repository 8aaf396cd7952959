"""The folder for a real GPU is packed, moved, and run against the stand-in driver."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import loadquant

# Runs the command that follows its options, as compute-sanitizer does, and reports no error.
SANITIZER = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift 2; done
"$@" && echo "========= ERROR SUMMARY: 0 errors"
"""
# Only the text of a row says that its figure was not measured on a GPU.
MOCK_FIGURES_LABEL = "meaningless"


@pytest.fixture(scope="module")
def kit(root, library, command, tmp_path_factory):
    packed, elsewhere = tmp_path_factory.mktemp("packed"), tmp_path_factory.mktemp("else where")
    subprocess.run([root / "scripts" / "pack_gpu_checks", packed], check=True)
    # copyfile drops the modes, as some ways of copying do.
    kit = shutil.copytree(packed / "gpu-checks", elsewhere / "kit", copy_function=shutil.copyfile)
    shutil.rmtree(packed)
    return kit


@pytest.fixture(scope="module")
def driver(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run([sys.executable, root / "tests" / "cuda" / "stand_in.py", folder], check=True)
    return folder


def run_kit(kit, driver, out, *arguments, **variables):
    """Nothing of the repository is in its environment. Compiling the peers for the CPU would take a minute."""
    environment = {"LD_LIBRARY_PATH": str(driver), "TORCH_COMPILE_DISABLE": "1", **variables}
    command = [sys.executable, "run.py", "--stand-in", "--out", out, *arguments]
    done = subprocess.run(command, cwd=kit, env=environment, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.stdout == (out / "results.txt").read_text()
    checks = json.loads((out / "results.json").read_text())["checks"]
    return done.returncode, {name: check["status"] for name, check in checks.items()}, checks


@pytest.mark.sweep
def test_every_check_passes(kit, driver, tmp_path):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    status, statuses, checks = run_kit(kit, driver, tmp_path, PATH=f"{tmp_path}:{os.defpath}")

    passed = dict.fromkeys(
        ["streams", "parity", "calibrated", "products", "large", "inference", "settings", "sanitizer"], "passed"
    )
    assert (status, statuses) == (0, {**passed, "machine": "measured", "benchmark": "measured"})
    rows = checks["benchmark"]["rows"]
    assert all(MOCK_FIGURES_LABEL in row["detail"] for row in rows)
    targets = [row["figures"]["target"] for row in rows if "target" in row["figures"]]
    assert targets == [0.9] * 4 + [0.85] + [0.8] * 3 + [1] * 3


@pytest.mark.slow
def test_a_missed_speed_is_no_wrong_result(kit):
    code = """if True:
        import types, benchmark, rows, run
        row = benchmark.ratio_row(types.SimpleNamespace(is_real=True), "slow", benchmark.Timing(2, 2), 1, 0.9)
        print(*(run.EXIT_STATUS[rows.overall([row.status, other])] for other in ["passed", "failed"]))"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=kit, text=True).split() == ["4", "1"]


@pytest.mark.slow
def test_failure_stops_no_other_check_and_missing_sanitizer_is_skipped(kit, driver, tmp_path):
    only = ["--only", "streams", "large", "sanitizer"]
    status, statuses, checks = run_kit(kit, driver, tmp_path, *only, PATH=str(tmp_path), STAND_IN_SM="70")

    assert status == 1
    assert statuses == {"machine": "measured", "streams": "failed", "large": "failed", "sanitizer": "skipped"}
    assert {"sm_70" in row["detail"] for row in checks["large"]["rows"]} == {True}


def accepted(option, **others):
    """The values of an option with which a layer is quantized. Every word of the option's refusal is tried."""
    state = {"a.weight": torch.empty(256, 256, dtype=torch.bfloat16)}
    recipe = {"version": 1, "layers": [{"match": "*"}]}

    def plan(value):
        return loadquant.plan(state, recipe=recipe, target="sm_120", **{option: value}, **others)

    def works(value):
        try:
            return plan(value).converted == 1
        except loadquant.LoadquantError:
            return False

    with pytest.raises(loadquant.LoadquantError) as error:
        plan("no-such")
    return set(filter(works, set(re.findall(r"[\w-]+", str(error.value))) - {"auto"}))


def test_parity_lists_every_format_of_the_library(root):
    source = ast.parse((root / "benches/gpu/parity.py").read_text())
    lists = [node for node in source.body if isinstance(node, ast.Assign) and node.targets[0].id.endswith("FORMATS")]
    names = {}
    exec(compile(ast.Module(lists, []), "parity.py", "exec"), names)

    assert accepted("dialect") == set(names["FORMATS"])
    for dialect, formats in names["FORMATS"].items():
        assert accepted("format", dialect=dialect) == {*formats, *names["CPU_FORMATS"].get(dialect, [])}
