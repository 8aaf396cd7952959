"""Builds a mock CUDA driver, which runs the committed PTX on the CPU. For tests on x86-64 Linux.

    python tests/cuda/stand_in.py FOLDER && LD_LIBRARY_PATH=FOLDER loadquant probe

Environment variables, read at each call:
    STAND_IN_SM          each device's compute capability, such as "89,120"; "" for no device; "120" by default
    STAND_IN_MEMORY      each device's memory in bytes; 24 GiB by default
    STAND_IN_INIT_ERROR  what cuInit returns, such as 34 for the toolkit's stub
    STAND_IN_PTX_VERSION the newest PTX that it compiles, such as 8.1; any by default
    STAND_IN_WRONG       a kernel whose stores get a wrong bit
    STAND_IN_FAIL_AT     the number of a driver call that fails, from 1, with STAND_IN_ERROR (2 by default)

Functions besides the driver's:
    void mock_fail(long long nth, long long count, int error)        fails `count` calls, from the nth from now
    long long mock_calls(void)                                       the driver calls so far
        (both leave out cuCtxGetCurrent and cuCtxSetCurrent)
    long long mock_count(const char *name)                           "misuses", "live" (objects), "retains",
        "waits", "queued", "device_bytes", "pinned_bytes", and the last three with "peak_" in front
    const char *mock_take_log(void)    a line "what size device stream" for each piece of work queued since the
        last call, where `what` is a kernel, "upload", "download", "copy" or "fill"; and one for each
        "module" that is loaded, with its SM. It also resets the peaks.
"""

import fcntl
import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from translate_ptx import translate

HERE = Path(__file__).resolve().parent
SOURCES, KERNELS, BUILT = HERE / "stand_in", HERE.parents[1] / "kernels", HERE.parents[1] / "target" / "mock-drivers"
NAME = "libcuda.so.1"
COMMON = ["-c", "-fPIC", "-fvisibility=hidden", "-I", SOURCES]
OURS = ["-O1", "-Wall", "-Wextra"]
# PTX's integers wrap, and its floats are fused only where it says so. Higher levels compile slowly.
TRANSLATED = ["-Og", "-w", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing", "-mfma"]


def compile_library(library, kernels=KERNELS):
    with tempfile.TemporaryDirectory() as folder:
        commands = [["gcc", "-std=c11", *OURS, SOURCES / "probe.c"]]
        commands += [["g++", "-std=c++17", *OURS, "-fcf-protection=none", path] for path in SOURCES.glob("*.cpp")]
        for ptx in kernels.glob("*.ptx"):
            Path(folder, f"{ptx.stem}.cpp").write_text(translate(ptx.read_text()))
            commands.append(["g++", "-std=c++17", *TRANSLATED, f"{ptx.stem}.cpp"])
        running = [subprocess.Popen([*command, *COMMON], cwd=folder) for command in commands]
        if any([process.wait() for process in running]):
            raise RuntimeError("the mock driver does not compile")
        objects = Path(folder).glob("*.o")
        subprocess.run(["g++", "-shared", f"-Wl,-soname,{NAME},-z,defs", *objects, "-o", library], check=True)


def build(folder):
    """Puts the library into `folder`, and returns its path. It is compiled only if its sources have changed."""
    sources = [*sorted(KERNELS.glob("*.ptx")), *sorted(SOURCES.iterdir()), HERE / "translate_ptx.py", Path(__file__)]
    built = BUILT / hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    for needed in (BUILT, Path(folder)):
        needed.mkdir(parents=True, exist_ok=True)
    with open(BUILT / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            compile_library(BUILT / "partial")
            (BUILT / "partial").rename(built)
    return shutil.copy(built, Path(folder).resolve() / NAME)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(build(sys.argv[1]))
