"""The mock rejects what a real driver would, so that the other tests here are able to fail."""

import errno
import os
import shutil
import struct
import subprocess
from ctypes import byref, c_char_p, c_size_t, c_void_p, string_at
from pathlib import Path

import pytest
import stand_in
from cpp.toolchain import require
from isolation import isolated
from rig import Driver, call, count, cuda, made_by, on_device

ROOT = Path(__file__).parents[2]


def refused(code, name, *arguments):
    assert getattr(cuda(), name)(*arguments) == code, name
    Driver.expected_misuses += 1


@isolated
def test_memory_contexts_and_streams_are_strict():
    os.environ["STAND_IN_SM"] = "120,120"
    with Driver() as driver:
        memory, stream, other = c_void_p(driver.allocate(64)), c_void_p(driver.stream()), c_void_p(driver.stream())
        size = c_size_t(64)
        # Passing the address to write() reports EFAULT, where a direct read would crash.
        with pytest.raises(OSError) as caught:
            os.write(os.pipe()[1], (c_char_p * 1).from_address(memory.value))
        assert caught.value.errno == errno.EFAULT
        refused(201, "cuMemsetD8Async", memory, 0, size, None)
        with on_device(1):
            refused(1, "cuMemsetD8Async", memory, 0, size, None)
        with on_device(0):
            refused(1, "cuMemsetD8Async", memory, 0, c_size_t(65), None)
            pinned = made_by("cuMemHostAlloc", size, 0)
            call("cuMemsetD8Async", memory, 1, size, stream)
            call("cuMemcpyDtoHAsync_v2", pinned, memory, size, stream)
            call("cuStreamSynchronize", other)
            assert string_at(pinned, 64) != b"\1" * 64 and count("queued") == 2
            call("cuStreamSynchronize", stream)
            assert string_at(pinned, 64) == b"\1" * 64
            call("cuMemcpyHtoDAsync_v2", memory, pinned, size, stream)
            call("cuMemFreeHost", pinned)
            refused(1, "cuStreamSynchronize", stream)


@isolated
def test_launches_are_strict():
    with Driver() as driver, on_device(0):
        ptx = (ROOT / "kernels" / "portable.ptx").read_bytes()
        refused(218, "cuModuleLoadData", byref(c_void_p()), ptx.replace(b"max.u32", b"min.u32", 1))
        module = made_by("cuModuleLoadData", ptx)
        refused(500, "cuModuleGetFunction", byref(c_void_p()), module, b"absent")
        kernel, memory = made_by("cuModuleGetFunction", module, b"bf16_amax"), driver.allocate(64)

        def launch(codes, threads=128):
            # `Arguments` for one row of 16 BF16 values, and their amax.
            arguments = struct.pack("Q208xQ8xQQ56x", codes, memory + 48, 1, 16)
            return kernel, 1, 1, 1, threads, 1, 1, 0, None, (c_char_p * 1)(arguments), None

        refused(1, "cuLaunchKernel", *launch(memory, threads=256))
        for codes, error in [(memory + 2, 716), (memory + 48, 700), (id(driver) // 16 * 16, 700)]:
            call("cuLaunchKernel", *launch(codes))
            refused(error, "cuCtxSynchronize")
        call("cuLaunchKernel", *launch(memory))
        call("cuCtxSynchronize")
        call("cuModuleUnload", module)


@pytest.mark.slow
def test_the_probe_compiles_alone_for_windows(tmp_path):
    compiler = shutil.which("x86_64-w64-mingw32-gcc")
    require(compiler, "mingw")
    subprocess.run([compiler, "-shared", stand_in.SOURCES / "probe.c", "-o", tmp_path / "nvcuda.dll"], check=True)
