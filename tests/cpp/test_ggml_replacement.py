"""A small engine calls ggml_quantize_chunk of the real ggml, and its build puts loadquant in that function's place."""

import ctypes
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import real_ggml
import torch
from real_ggml import INT64, POINTER, Type, address, empty_blocks, our_blocks, squared_error
from refusals import assert_mentions
from tensors import random_weight
from toolchain import WARNINGS, attempt, run

import loadquant

pytestmark = pytest.mark.integration

ENGINE = """#include <ggml.h>
#ifdef __cplusplus
extern "C"
#endif
size_t quantize(int type, const float *source, void *result, int64_t start, int64_t rows, int64_t width,
                const float *imatrix) {
    return ggml_quantize_chunk((enum ggml_type)type, source, result, start, rows, width, imatrix);
}
"""
PROJECT = """cmake_minimum_required(VERSION 3.14)
project(engine {language})
add_subdirectory(src)
"""
LIBRARY = """add_library(engine SHARED {source})
set_target_properties(engine PROPERTIES LIBRARY_OUTPUT_DIRECTORY ..)
target_include_directories(engine PRIVATE {ggml}/include)
target_link_libraries(engine {ggml}/lib/libggml-base.so)
"""
OURS = [row["name"] for row in loadquant.formats() if "ggml" in row["dialects"] and row["name"] != "nvfp4"]
WEIGHT = random_weight(24, 512, dtype=torch.float32)
IMATRIX = random_weight(512, dtype=torch.float32, scale=1, seed=1).square()


def configure(cmake, ggml, folder, language, more_lines, *settings):
    source = {"C": "engine.c", "CXX": "engine.cpp"}[language]
    (folder / "src").mkdir(exist_ok=True)
    (folder / "src" / source).write_text(ENGINE)
    (folder / "src/CMakeLists.txt").write_text(LIBRARY.format(source=source, ggml=ggml) + more_lines)
    (folder / "CMakeLists.txt").write_text(PROJECT.format(language=language))
    flags = f"-DCMAKE_{language}_FLAGS={' '.join(WARNINGS)} -O2 -ffinite-math-only"
    return attempt(cmake, "-S", folder, "-B", folder / "build", flags, *settings)


def build(cmake, ggml, folder, *arguments):
    configured = configure(cmake, ggml, folder, *arguments)
    assert configured.returncode == 0, configured.stderr
    run(cmake, "--build", folder / "build")
    engine = ctypes.CDLL(str(folder / "build/libengine.so"))
    engine.quantize.argtypes = [ctypes.c_int, POINTER, POINTER, INT64, INT64, INT64, POINTER]
    engine.quantize.restype = ctypes.c_size_t
    return engine


@pytest.fixture(scope="module")
def engine(cmake, prefix, ggml, tmp_path_factory):
    lines = "find_package(loadquant REQUIRED)\ntarget_link_libraries(engine loadquant::ggml)\n"
    return build(cmake, ggml, tmp_path_factory.mktemp("engine"), "C", lines, f"-DCMAKE_PREFIX_PATH={prefix}")


def quantize(engine, name, weight=WEIGHT, imatrix=None, rows_in_call=None):
    out, (rows, width) = empty_blocks(name, weight.shape), weight.shape
    step = rows_in_call or rows

    def chunk(first):
        shape = first * width, min(step, rows - first), width
        return engine.quantize(Type[name.upper()], address(weight), address(out), *shape, address(imatrix))

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(chunk, range(0, rows, step))) == out.nbytes
    return out


@pytest.mark.parametrize("name", OURS)
def test_chunks_on_several_threads_have_the_bytes_of_the_whole_matrix(engine, name):
    plain = our_blocks(name, WEIGHT, dialect="ggml")
    assert not torch.equal(plain, real_ggml.quantize(name, WEIGHT))
    assert torch.equal(quantize(engine, name, rows_in_call=5), plain)
    assert torch.equal(quantize(engine, name, imatrix=torch.ones(512)), plain)
    weighted = plain if name in ("q8_0", "mxfp4") else our_blocks(name, WEIGHT, IMATRIX)
    assert torch.equal(quantize(engine, name, imatrix=IMATRIX, rows_in_call=1), weighted)


@pytest.mark.parametrize("name", OURS)
def test_columns_of_zero_importance_are_still_encoded(engine, name):
    plain = squared_error(name, quantize(engine, name), WEIGHT)
    for zeros in [slice(None), slice(256), slice(32), slice(None, None, 2)]:
        imatrix = torch.ones(512)
        imatrix[zeros] = 0
        blocks = quantize(engine, name, imatrix=imatrix)
        theirs = squared_error(name, real_ggml.quantize(name, WEIGHT, imatrix), WEIGHT, imatrix)
        assert not squared_error(name, blocks, WEIGHT, imatrix) > theirs
        # Such columns may be clipped where they share a scale with others.
        assert squared_error(name, blocks, WEIGHT) < (0.25 * WEIGHT.square().sum() if zeros.step else 1.2 * plain)


@pytest.mark.parametrize("name", ["nvfp4", "tq2_0", "iq3_xxs", "f16", "bf16"])
def test_ggml_encodes_the_other_types(engine, name):
    weight = WEIGHT[:4].clone()
    if "f16" in name:
        weight[0, 0] = -torch.inf
    assert torch.equal(quantize(engine, name, weight, IMATRIX, 3), real_ggml.quantize(name, weight, IMATRIX))


def test_ggml_encodes_values_above_our_limit(engine):
    weight = WEIGHT * 1e7
    assert torch.equal(quantize(engine, "q8_0", weight), real_ggml.quantize("q8_0", weight))


def test_the_variable_switches_back_to_ggml(engine, monkeypatch):
    for value, expected in [("1", real_ggml.quantize), ("0", our_blocks)]:
        monkeypatch.setenv("LOADQUANT_USE_GGML", value)
        assert torch.equal(quantize(engine, "q4_k"), expected("q4_k", WEIGHT))


@pytest.mark.parametrize(("value", "importance"), [("nan", 1), ("inf", 1), ("1e30", 1), (1, -1), (1, "nan"), (1, 1)])
def test_a_failure_aborts_with_a_message(engine, value, importance):
    program = f"""from ctypes import *
values, imatrix = ((c_float * 256)(float(first)) for first in ({value!r}, {importance!r}))
CDLL({engine._name!r}).quantize({Type.Q4_0}, values, (c_char * 144)(), *map(c_int64, (0, 1, 256)), imatrix)"""
    done = attempt("prlimit", "--core=0", sys.executable, "-S", "-c", program, GGML_NO_BACKTRACE=1)
    if (value, importance) == (1, 1):
        assert (done.returncode, done.stderr) == (0, "")
    else:
        assert done.returncode == -signal.SIGABRT
        assert_mentions(done.stderr, "loadquant", "q4_0", 256)


@pytest.mark.slow
def test_an_unchanged_project_in_cpp_gets_the_static_library(cmake, prefix, ggml, tmp_path):
    settings = [f"-DCMAKE_PROJECT_INCLUDE={prefix}/lib/cmake/loadquant/loadquantGgml.cmake", "-DCMAKE_UNITY_BUILD=ON"]
    unnamed = configure(cmake, ggml, tmp_path, "CXX", "", *settings)
    assert unnamed.returncode != 0 and "LOADQUANT_GGML_TARGETS" in unnamed.stderr
    engine = build(cmake, ggml, tmp_path, "CXX", "", *settings, "-DLOADQUANT_GGML_TARGETS=engine")
    assert "libloadquant" not in run("readelf", "--dynamic", engine._name)
    assert torch.equal(quantize(engine, "q4_k"), our_blocks("q4_k", WEIGHT))
    assert torch.equal(quantize(engine, "nvfp4"), real_ggml.quantize("nvfp4", WEIGHT))
