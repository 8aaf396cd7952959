"""Counts the machine instructions that each tuned or calibrated kernel spends on a value, on SM 90. It needs no GPU.

    python benches/gpu_instructions.py

A count is of all that a thread has before its last exit, with both sides of each branch, over the values that it
takes. Only the subroutines of a division with extreme operands are left out. NVIDIA's tools go under target/.
"""

import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = {"ptxas": "nvidia-cuda-nvcc-cu12==12.9.86", "nvdisasm": "nvidia-cuda-nvdisasm==13.5.76"}
# The values of a thread, and how often each of its loops runs, in the order in which they end. The amax counts for one
# turn of its loop.
KERNELS: dict[str, tuple[int, list[int]]] = {
    "amax": (64, [1]),
    "fp8": (32, []),
    "mxfp8": (32, []),
    "nvfp4": (64, []),
    "nvfp4_search": (32, [6, 6]),
    "int8": (32, []),
    "int8_convrot": (32, []),
    "int4_convrot": (32, []),
    # For rows of 4,096 values. The loops find the expected values, search if they do, compensate, update the residual,
    # and go through the blocks.
    "calibrated_int8": (1024, [4, 4, 2, 256]),
    "calibrated_int8 without compensation": (1024, [0, 0, 2, 256]),
    "calibrated_mxfp8": (1024, [4, 4, 4, 128]),
    "calibrated_mxfp8 without compensation": (1024, [0, 0, 4, 128]),
    "calibrated_nvfp4": (1024, [4, 2, 4, 2, 256]),
    "calibrated_nvfp4 without compensation": (1024, [0, 2, 0, 2, 256]),
    "calibrated_grouped": (1024, [4, 4, 2, 256]),
    "calibrated_grouped without compensation": (1024, [0, 0, 2, 256]),
}


def tool(name: str) -> Path:
    folder = ROOT / "target" / TOOLS[name].replace("==", "-")
    if not any(folder.rglob(name)):
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, TOOLS[name]], check=True
        )
    return next(folder.rglob(name))


def disassembly(ptx: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([tool("ptxas"), "-arch=sm_90", ptx, "-o", f"{folder}/code"], check=True)
        return subprocess.run(
            [tool("nvdisasm"), "-c", f"{folder}/code"], capture_output=True, text=True, check=True
        ).stdout


def instructions(code: str, turns: list[int]) -> int:
    labels: dict[str, int] = {}
    steps: list[str] = []
    for label, step in re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/ +(.*);", code, re.MULTILINE):
        if label:
            labels[label] = len(steps)
        else:
            steps.append(step)
    end = max(place for place, step in enumerate(steps) if "EXIT" in step) + 1
    jumps = ((place, re.search(r"BRA.*\((\.L_x_\d+)\)", step)) for place, step in enumerate(steps[:end]))
    loops = [range(labels[jump[1]], place + 1) for place, jump in jumps if jump and labels[jump[1]] <= place]
    if len(loops) != len(turns):
        raise ValueError(f"the kernel has {len(loops)} loops, which is not what its count assumes")
    return sum(math.prod(count for loop, count in zip(loops, turns) if place in loop) for place in range(end))


def counts(ptx: Path) -> dict[str, float]:
    """For each of `KERNELS` that the file has."""
    codes = dict(
        re.findall(r"^\.text\.(?:bf16_)?(\w+):$(.*?)(?=^//-----|\Z)", disassembly(ptx), re.MULTILINE | re.DOTALL)
    )
    return {
        name: instructions(code, turns) / values
        for name, (values, turns) in KERNELS.items()
        if (code := codes.get(name.split()[0]))
    }


if __name__ == "__main__":
    for file in ("sm_89.ptx", "portable.ptx"):
        print(file, *(f"{name} {count:.1f}" for name, count in counts(ROOT / "kernels" / file).items()), sep="\n  ")
