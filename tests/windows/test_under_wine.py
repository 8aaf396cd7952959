"""The Windows library and command. The Linux command, which the other tests check, gives the expected bytes."""

import json
import shutil
from pathlib import Path

import pytest
from checkpoints import FP8, run, save, save_shards, small_model, snapshot
from cpp.toolchain import FIRST_EXAMPLE_SIZES, numbers_in

HERE = Path(__file__).parent
# The others in tests/c need POSIX.
C_TESTS = ["bad_input", "float_mode", "overwrite", "ownership", "progress", "steps"]
ENGINE = ["--dialect", "compressed-tensors", "--format"]


@pytest.fixture
def windows(wine, package, tmp_path):
    return lambda *arguments, **options: wine(package / "bin" / "loadquant.exe", *arguments, cwd=tmp_path, **options)


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "in.safetensors")


@pytest.fixture
def on_linux(source, tmp_path_factory):
    def convert(*options):
        output = tmp_path_factory.mktemp("linux") / "out.safetensors"
        run("convert", source, output, *options)
        return output.read_bytes()

    return convert


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_demo(windows):
    assert "mxfp8" in windows("demo").stdout


def test_probe_without_a_driver(windows):
    probe = json.loads(windows("probe", "--json").stdout)
    assert (probe["gpus"], probe["driver"]) == ([], None) and probe["reason"]


def test_probe_finds_nvcuda_dll(windows, mingw, root, tmp_path):
    mingw(root / "tests/cuda/stand_in/probe.c", tmp_path / "nvcuda.dll", "-shared")
    probe = json.loads(windows("probe", "--json", STAND_IN_SM="86,120").stdout)
    assert [(gpu["name"], gpu["sm"]) for gpu in probe["gpus"]] == [("Mock GPU 0", 86), ("Mock GPU 1", 120)]
    assert (probe["driver"], probe["gpus"][0]["memory"]) == ("12.8", 24 << 30)
    failed = json.loads(windows("probe", "--json", STAND_IN_INIT_ERROR="100").stdout)
    assert failed["gpus"] == [] and "100" in failed["reason"]


@pytest.mark.parametrize(
    "format", ["fp8", "fp8-e5m2", "mxfp8", "nvfp4", "int8", "int8-convrot", "int4-convrot", "w4a8"]
)
def test_bytes_are_those_of_linux(windows, on_linux, source, tmp_path, format):
    windows("convert", source.name, "out.safetensors", "--format", format)
    assert (tmp_path / "out.safetensors").read_bytes() == on_linux("--format", format)


@pytest.mark.parametrize("prefix", ["", "\\\\?\\"], ids=["drive", "verbatim"])
def test_non_ascii_paths(windows, on_linux, tmp_path, prefix):
    shards = save_shards(tmp_path / "模型 é", [dict([item]) for item in small_model().items()]).parent
    output = tmp_path / "новая папка" / "量子化.safetensors"
    arguments = [prefix + windows_path(path) for path in (shards, output)]
    assert output.name in windows("convert", *arguments, *FP8).stdout
    assert output.read_bytes() == on_linux(*FP8)
    inspection = json.loads(windows("inspect", arguments[1], "--against", arguments[0], "--json").stdout)
    assert inspection["faults"] == []


def test_replaces_a_file_only_when_told(windows, on_linux, source, tmp_path):
    output = tmp_path / "out.safetensors"
    output.write_bytes(b"earlier")
    assert output.name in windows("convert", source.name, output.name, *FP8, status=1).stderr
    assert output.read_bytes() == b"earlier"
    windows("convert", source.name, output.name, *FP8, "--overwrite")
    assert output.read_bytes() == on_linux(*FP8)
    assert names(tmp_path) == [source.name, output.name]


def test_replaces_a_folder(windows, source, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    windows("convert", source.name, "out", *ENGINE, "fp8-channel")
    (tmp_path / "out" / "model-00001-of-00002.safetensors").touch()
    windows("convert", source.name, "out", *ENGINE, "fp8-block", "--overwrite")
    run("convert", source, tmp_path / "expected", *ENGINE, "fp8-block")
    found, expected = ({p.name: p.read_bytes() for p in (tmp_path / name).iterdir()} for name in ("out", "expected"))
    assert found == expected
    assert names(tmp_path) == ["config.json", "expected", source.name, "out"]


def test_the_input_in_another_case_is_not_replaced(windows, source, tmp_path):
    before = snapshot(tmp_path)
    refused = windows("convert", source.name, "IN.safetensors", *FP8, "--overwrite", status=1)
    assert "IN.safetensors" in refused.stderr
    assert snapshot(tmp_path) == before
    shutil.copy(source, tmp_path / "other.safetensors")
    windows("convert", source.name, "OTHER.safetensors", *FP8, "--overwrite")


@pytest.mark.parametrize("shard", ["..\\in.safetensors", "Z:in.safetensors", "Z:{source}", "{source}"])
def test_an_index_cannot_leave_its_folder(windows, source, tmp_path, shard):
    (tmp_path / "model").mkdir()
    shutil.copy(source, tmp_path / "model")
    index = tmp_path / "model" / "model.safetensors.index.json"

    def plan(name, status):
        index.write_text(json.dumps({"weight_map": dict.fromkeys(small_model(), name)}))
        return windows("plan", "model", *FP8, status=status).stderr

    plan(source.name, status=0)
    # Each of these names leads to a valid file.
    outside = shard.format(source=windows_path(source).removeprefix("Z:"))
    message = plan(outside, status=1)
    assert index.name in message and outside in message


@pytest.mark.parametrize("name", C_TESTS)
def test_c_program(wine, mingw, package, tmp_path, name):
    program = HERE.parent / "c" / f"{name}.c"
    wine(mingw(program, tmp_path / "test.exe", package / "lib/libloadquant.dll.a", "-static", "-pthread"))


def test_static_library_links_with_the_flags_of_its_pc_file(wine, mingw, root, package, tmp_path):
    flags = (package / "lib/pkgconfig/loadquant.pc").read_text().split("Libs.private:")[1].split()
    program = mingw(root / "examples/first.c", tmp_path / "first.exe", package / "lib/libloadquant.a", *flags)
    assert numbers_in(wine(program).stdout) == FIRST_EXAMPLE_SIZES


def test_load_library(wine, mingw, package, on_linux, source, tmp_path):
    folder = tmp_path / "模型 é"
    folder.mkdir()
    shutil.copy(source, folder)
    shutil.copy(package / "bin/loadquant.dll", folder / "_native.dll")
    wine(mingw(HERE / "load_library.c", tmp_path / "load.exe"), cwd=tmp_path)
    assert (folder / "выход.safetensors").read_bytes() == on_linux(*FP8)
