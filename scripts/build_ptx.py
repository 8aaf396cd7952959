#!/usr/bin/env python3
"""Compiles kernels/loadquant.cu to the committed PTX. With --check, fails if that would change it.

It needs no GPU and no toolkit: it installs a pinned NVRTC from PyPI under target/. Linux only.
"""

import argparse
import ctypes
import hashlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KERNELS = ROOT / "kernels"
MAIN = "loadquant.cu"
# This compiler predates Blackwell, so the library patches that PTX's header for the actual GPU at run time.
VARIANTS = {
    "portable.ptx": b"--gpu-architecture=compute_75 -DHAS_E4M3=0 -DHAS_E2M1=0",
    "sm_89.ptx": b"--gpu-architecture=compute_89 -DHAS_E4M3=1 -DHAS_E2M1=0",
    "blackwell.ptx": b"--gpu-architecture=compute_89 -DHAS_E4M3=1 -DHAS_E2M1=1",
}
# PTX needs a driver at least as new as its compiler, and CUDA 12.1 corresponds to driver 530.
NVRTC_VERSION = "12.1.105"
FLAGS = b"--std=c++17 -default-device --fmad=false --ftz=false --prec-div=true"


def load_nvrtc() -> ctypes.CDLL:
    folder = ROOT / "target" / f"nvrtc-{NVRTC_VERSION}"
    libraries = folder / "nvidia" / "cuda_nvrtc" / "lib"
    if not libraries.exists():
        package = f"nvidia-cuda-nvrtc-cu12=={NVRTC_VERSION}"
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", str(folder), package], check=True)
    ctypes.CDLL(str(libraries / "libnvrtc-builtins.so.12.1"))
    return ctypes.CDLL(str(libraries / "libnvrtc.so.12"))


def strings(items: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(items))(*items)


def compile_ptx(flags: list[bytes]) -> str:
    nvrtc = load_nvrtc()
    # This is the order in which build.rs hashes the files.
    sources = [*sorted(path.name for path in KERNELS.glob("*.cuh")), MAIN]
    texts = [(KERNELS / name).read_text().encode() for name in sources]
    names = [name.encode() for name in sources]
    program = ctypes.c_void_p()
    headers = len(sources) - 1, strings(texts[:-1]), strings(names[:-1])
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), texts[-1], names[-1], *headers)

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, text)
        return text.value.decode()

    if nvrtc.nvrtcCompileProgram(program, len(flags), strings(flags)) != 0:
        sys.exit(fetch("ProgramLog"))
    return f"// Sources: {hashlib.sha256(b''.join(texts)).hexdigest()}\n{fetch('PTX')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="check that the PTX is up to date, without writing it")
    check = parser.parse_args().check
    for name, flags in VARIANTS.items():
        ptx, path = compile_ptx([*flags.split(), *FLAGS.split()]), KERNELS / name
        if not check:
            path.write_text(ptx)
        elif path.read_text() != ptx:
            sys.exit(f"kernels/{name} is out of date. Run scripts/build_ptx.py")


if __name__ == "__main__":
    main()
