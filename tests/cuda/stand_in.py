"""Builds a stand-in for the CUDA driver, which runs the real kernel source on the CPU. For tests on x86-64 Linux.

    python tests/cuda/stand_in.py FOLDER && LD_LIBRARY_PATH=FOLDER loadquant probe

Environment variables, read at each call:
    STAND_IN_SM          each device's compute capability, such as "89,120"; "" for no device; "120" by default
    STAND_IN_MEMORY      each device's memory in bytes; 24 GiB by default
    STAND_IN_INIT_ERROR  what cuInit returns, such as 34 for the toolkit's stub
    STAND_IN_FAIL_AT     the number of a driver call that fails, from 1, with STAND_IN_ERROR (2 by default)

Functions besides the driver's:
    void stand_in_fail(long long nth, long long count, int error)    fails `count` calls, from the nth from now
    long long stand_in_calls(void)                                   the driver calls so far
    long long stand_in_count(const char *name)                       "misuses", "live" (objects), "retains",
        "queued", "device_bytes", "pinned_bytes", and the last three with "peak_" in front
    const char *stand_in_take_log(void)    a line "what size device stream" for each piece of work queued since the
        last call, where `what` is a kernel, "upload", "download", "copy" or "fill"; it also resets the peaks
"""

import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "stand_in"
COMMON = ["-c", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-unknown-pragmas", "-Wno-parentheses"]
KERNEL_FLAGS = ["-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-fsanitize=alignment", "-fcf-protection=none"]
COMPILERS = {
    "probe.c": ["gcc", "-std=c11"],
    "driver.cpp": ["g++", "-std=c++17"],
    "kernels.cpp": ["g++", "-std=c++17", *KERNEL_FLAGS],
}


def build(folder):
    """Compiles libcuda.so.1 into `folder`, and gives its path."""
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    objects = [folder / f"{name}.o" for name in COMPILERS]
    commands = [[*compiler, *COMMON, SOURCES / name] for name, compiler in COMPILERS.items()]
    running = [subprocess.Popen([*command, "-o", path]) for command, path in zip(commands, objects)]
    if any([process.wait() for process in running]):
        raise RuntimeError("the stand-in driver does not compile")
    library, alias = folder / "libcuda.so.1", folder / "libcuda.so"
    subprocess.run(["g++", "-shared", "-Wl,-soname,libcuda.so.1,-z,defs", *objects, "-o", library], check=True)
    for path in [*objects, alias]:
        path.unlink(missing_ok=True)
    # cudarc tries this name first, so without it a real driver would win.
    alias.symlink_to(library.name)
    return library


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(build(sys.argv[1]))
