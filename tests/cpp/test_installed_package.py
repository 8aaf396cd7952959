"""Installs the package, moves it, and builds programs against it outside the tree."""

import os
import re
import shlex
import shutil
import statistics
from importlib.util import find_spec
from pathlib import Path

import pytest
from toolchain import CC, CXX, FIRST_EXAMPLE_SIZES, SANITIZERS, WARNINGS, attempt, numbers_in, require, run

import loadquant

WRAPPER = Path(__file__).with_name("wrapper.cpp")


@pytest.fixture(scope="module")
def pkg_config(prefix):
    require(shutil.which("pkg-config"), "pkg-config")
    return lambda *query: shlex.split(run("pkg-config", *query, "loadquant", PKG_CONFIG_PATH=prefix / "lib/pkgconfig"))


def has_header(name):
    return attempt(CXX, "-E", "-xc++", "-include", name, os.devnull).returncode == 0


@pytest.fixture(scope="module")
def examples(root, prefix, cmake, ggml, tmp_path_factory):
    """The ggml example, by how it is linked."""
    source = shutil.copytree(root / "examples/cpp", tmp_path_factory.mktemp("example") / "source")
    build = source.with_name("build")
    settings = [f"-DCMAKE_PREFIX_PATH={prefix};{ggml}", f"-DCMAKE_CXX_FLAGS={' '.join(WARNINGS)} -fsanitize=address"]
    programs = {}
    for linking in ["shared", "static"]:
        run(cmake, "-S", source, "-B", build, *settings, f"-DLINK_STATIC={linking == 'static'}")
        run(cmake, "--build", build)
        programs[linking] = (build / "ggml_products").rename(build / linking)
    return programs


def needs_shared_library(program):
    return "[libloadquant.so.0]" in run("readelf", "--dynamic", program)


# A product with Gaussian inputs has the relative error of its weight. For Gaussian weights that is about 0.081 in
# NVFP4 with searched scales, and 0.115 in MXFP4. One layer's few products scatter around it.
@pytest.mark.slow
@pytest.mark.parametrize(("format", "expected"), [("nvfp4", 0.081), ("mxfp4", 0.115)])
def test_ggml_multiplies_a_real_model(examples, smollm_folder, format, expected):
    dynamic, static = (run(program, smollm_folder / "model.safetensors", format) for program in examples.values())
    assert dynamic == static
    errors = [float(line.split()[1]) for line in dynamic.splitlines()]
    print(f"{format}: mean {statistics.mean(errors):.4f}, worst {max(errors):.4f}")
    assert len(errors) == 30 * 7
    assert statistics.mean(errors) == pytest.approx(expected, rel=0.05)
    assert max(errors) < 1.3 * expected


@pytest.mark.slow
def test_only_the_shared_example_needs_the_soname(examples):
    assert [linking for linking, program in examples.items() if needs_shared_library(program)] == ["shared"]


@pytest.mark.slow
def test_cpp_headers_through_pkg_config(pkg_config, prefix, tmp_path):
    # PyTorch's DLPack is recent enough to name the 8-bit and 4-bit floats.
    dlpack = Path(find_spec("torch").origin).parent / "include/ATen/dlpack.h"
    flags = ["-std=c++17", *WARNINGS, *SANITIZERS, "-include", dlpack]
    run(CXX, *flags, WRAPPER, "-o", tmp_path / "wrapper", *pkg_config("--cflags", "--libs"))
    version = run(tmp_path / "wrapper", tmp_path, LD_LIBRARY_PATH=prefix / "lib")
    assert version.split() == pkg_config("--modversion") == [loadquant.__version__]


@pytest.mark.slow
def test_cpp_headers_with_the_system_dlpack(prefix):
    require(has_header("dlpack/dlpack.h"), "libdlpack-dev")
    header = prefix / "include/loadquant_dlpack.hpp"
    run(CXX, "-std=c++20", *WARNINGS, "-Wconversion", "-Wold-style-cast", "-fsyntax-only", header)


def test_static_link_through_pkg_config(root, pkg_config, tmp_path):
    flags = [flag.replace("-lloadquant", "-l:libloadquant.a") for flag in pkg_config("--static", "--cflags", "--libs")]
    run(CC, root / "examples/first.c", "-o", tmp_path / "first", *flags)
    assert not needs_shared_library(tmp_path / "first")
    assert numbers_in(run(tmp_path / "first")) == FIRST_EXAMPLE_SIZES


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("", True),
        ("0.0.1", True),
        (f"{loadquant.__version__} EXACT", True),
        ("0.0.1...99", True),
        (f"0.0.1...<{loadquant.__version__}", False),
        ("0.0.1 EXACT", False),
        ("99", False),
    ],
)
def test_cmake_checks_the_version(cmake, prefix, tmp_path, wanted, found):
    find = f"find_package(loadquant {wanted} REQUIRED PATHS {prefix} NO_DEFAULT_PATH)\n"
    (tmp_path / "CMakeLists.txt").write_text("cmake_minimum_required(VERSION 3.19)\nproject(p NONE)\n" + 2 * find)
    result = attempt(cmake, "-S", tmp_path, "-B", tmp_path / "build")
    assert (result.returncode == 0) == found, result.stderr


def test_a_new_major_version_keeps_the_soname_and_serves_older_requests(root, library, cmake, tmp_path):
    for name in ["include", "bindings", "build.rs", "LICENSE-MIT"]:
        (tmp_path / name).symlink_to(root / name)
    (tmp_path / "scripts").mkdir()
    (tmp_path / "Cargo.toml").write_text('version = "2.0.0"\n')
    prefix = tmp_path / "prefix"
    run(shutil.copy(root / "scripts/install", tmp_path / "scripts"), prefix, LOADQUANT_LIBRARY=library)
    (soname,) = re.findall(r"SONAME.*\[(.*)\]", run("readelf", "--dynamic", library))
    assert (prefix / "lib" / soname).resolve().name == "libloadquant.so.2.0.0"
    find = f"find_package(loadquant 0.1 REQUIRED PATHS {prefix} NO_DEFAULT_PATH)\n"
    (tmp_path / "CMakeLists.txt").write_text("cmake_minimum_required(VERSION 3.19)\nproject(p NONE)\n" + find)
    run(cmake, "-S", tmp_path, "-B", tmp_path / "build")


def test_install_lays_out_a_windows_build(root, tmp_path):
    def install():
        return attempt(root / "scripts/install", "my prefix", cwd=tmp_path, LOADQUANT_LIBRARY="loadquant.dll")

    prefix = tmp_path / "my prefix"
    for name in ["loadquant.dll", "libloadquant.a", "libloadquant.dll.a"]:
        result = install()
        assert result.returncode == 1 and name in result.stderr and not prefix.exists()
        (tmp_path / name).write_text(name)
    assert install().returncode == 0
    for path in ["bin/loadquant.dll", "lib/libloadquant.a", "lib/libloadquant.dll.a"]:
        assert (prefix / path).read_text() == Path(path).name
    assert "/bin/loadquant.dll" in (prefix / "lib/cmake/loadquant/loadquantConfig.cmake").read_text()
