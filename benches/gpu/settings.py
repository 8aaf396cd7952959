"""Checks under settings that only a new process can have."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import calibrated
import parity
from device import Gpu
from models import Model, random_weight
from rows import Row, overall

# torch reads the first two as it is imported.
SETTINGS = {
    "cudaMallocAsync": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    "expandable segments": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "the portable PTX": {"LOADQUANT_PORTABLE_PTX": "1"},
}


def inner_command(gpu: Gpu, name: str) -> list[str]:
    """It prints the rows of `INNER[name]` as JSON."""
    return [
        sys.executable,
        str(Path(__file__).with_name("run.py")),
        "--inner",
        name,
        *["--stand-in"] * (not gpu.is_real),
    ]


def rows_under(gpu: Gpu, name: str, variables: dict[str, str]) -> list[Row]:
    done = subprocess.run(inner_command(gpu, name), env=os.environ | variables, capture_output=True, text=True)
    try:
        return [Row(**row) for row in json.loads(done.stdout.splitlines()[-1])]
    except (IndexError, ValueError):
        return [Row(name, "failed", f"exit status {done.returncode}\n{done.stderr[-3000:]}")]


def small_parity(gpu: Gpu) -> Iterator[Row]:
    if "cudaMallocAsync" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") and not gpu.uses_malloc_async():
        yield Row("allocator", "skipped", "torch has not taken that allocator")
    yield from parity.run_small(gpu)
    yield from calibrated.run_small(gpu)


def first_uses(gpu: Gpu) -> Iterator[Row]:
    """The first needs only the small PTX from SM 89 on, and the second the portable one."""
    source = Model({"layer.weight": random_weight(128, 1024)}).uploaded(gpu)
    for format in ["mxfp8", "int8-convrot"]:
        start = time.perf_counter()
        source.convert("cuda", format=format)
        seconds = time.perf_counter() - start
        yield Row(f"first {format}, with its JIT and trial", "measured", f"{seconds:.2f} s", {"seconds": seconds})


INNER = {"parity": small_parity, "first-uses": first_uses}


def run(gpu: Gpu) -> Iterator[Row]:
    yield from rows_under(gpu, "first-uses", {"CUDA_CACHE_DISABLE": "1"})
    with ThreadPoolExecutor(len(SETTINGS)) as pool:
        for name, rows in zip(SETTINGS, pool.map(lambda each: rows_under(gpu, "parity", each), SETTINGS.values())):
            faults = "\n".join(f"{row.name}: {row.detail}" for row in rows if row.status != "passed")
            yield Row(name, overall(row.status for row in rows), faults[:6000] or f"{len(rows)} rows of parity")
