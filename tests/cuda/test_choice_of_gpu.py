"""Tests the choice of driver library, target GPU and PTX variant."""

import json
import os
import subprocess
import sys

import pytest
import stand_in
from isolation import isolated
from rig import Driver, assert_same, converted, layers, on_cpu, on_device, take_log, weight

STATE = layers({"a": weight(32, 256)})


def test_a_library_that_lacks_a_function_is_no_gpu(tmp_path):
    build = ["gcc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input="int cuInit(unsigned flags) { return 0; }", text=True, check=True)
    command = [os.environ["LOADQUANT_COMMAND"], "probe", "--json"]
    probe = json.loads(subprocess.check_output(command, env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}))
    assert probe["gpus"] == [] and "cuDeviceGetCount" in probe["reason"]


def test_the_toolkits_stub_is_never_loaded(tmp_path):
    stand_in.build(tmp_path / "driver")
    (stubs := tmp_path / "stubs").mkdir()
    build = ["gcc", "-shared", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", stubs / "libcuda.so"]
    subprocess.run(build, input="int cuInit(unsigned flags) { return 34; }", text=True, check=True)
    code = "import ctypes, loadquant; print([len(loadquant.probe().gpus), ctypes.CDLL('libcuda.so.1').cuInit(0)])"
    environment = {**os.environ, "LD_LIBRARY_PATH": f"{stubs}:{tmp_path / 'driver'}"}
    assert json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment)) == [1, 0]


@isolated
def test_the_plan_and_the_staging_follow_the_destination_or_the_current_device():
    os.environ["STAND_IN_SM"] = "120,86"

    def outcome(state=STATE, **options):
        take_log()
        report = converted(state, target="auto", backend="cuda", **options)[2]
        return report.layers[0]["format"], {work.device for work in take_log()}

    first, second = ("mxfp8", {0}), ("int8-convrot", {1})
    assert (outcome(), outcome(device="cuda:1")) == (first, second)
    with Driver() as driver:
        assert outcome(driver.upload_all(STATE, device=1)) == second
    with on_device(1):
        assert (outcome(), outcome(device="cuda:0")) == (second, first)


@pytest.mark.parametrize(
    ("variables", "target"),
    [
        ({"STAND_IN_SM": "86"}, 75),
        ({"STAND_IN_SM": "90"}, 89),
        ({"STAND_IN_SM": "103"}, 103),
        ({"STAND_IN_SM": "130"}, 89),
        ({"STAND_IN_SM": "121", "STAND_IN_PTX_VERSION": "8.7"}, 89),
        ({"STAND_IN_SM": "120", "LOADQUANT_PORTABLE_PTX": "1"}, 75),
    ],
)
@isolated
def test_a_card_gets_the_newest_ptx_that_its_driver_compiles(variables, target):
    os.environ.update(variables)
    assert_same(converted(STATE, format="nvfp4", backend="cuda")[0], on_cpu(STATE, format="nvfp4"))
    assert [work.size for work in take_log() if work.what == "module"] == [target]
