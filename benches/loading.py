"""Times a load as a user experiences it: from a mapped file to a converted state dict, against reading that file.

Each round takes a cold read, a cold load and a warm load in turn, because a disk's rate drifts. Linux only.
"""

import argparse
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from convert import write_model
from safetensors.torch import load_file

import loadquant

CASES = [("mxfp8", "absmax"), ("fp8", "absmax"), ("int8-convrot", "absmax"), ("nvfp4", "absmax"), ("nvfp4", "search")]


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def touch_free_memory(size: int) -> None:
    """A virtual machine may hand its free pages to its host, and getting them back would be most of what is timed."""
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for start in range(0, size, mmap.PAGESIZE):
            memory[start] = 1


def read(path: Path) -> None:
    piece = bytearray(16 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(piece):
            pass


def load(path: Path, format: str, scales: str) -> object:
    state = load_file(path)
    loadquant.quantize_state_dict(
        state, recipe="all-linear", format=format, scales=scales, backend="cpu", target="none"
    )
    return state


def rate(path: Path, work: Callable[[], object], is_cold: bool) -> float:
    """In GB/s. The result is freed outside the timing."""
    if is_cold:
        evict(path)
    touch_free_memory(2 * path.stat().st_size)
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    del result
    return path.stat().st_size / seconds / 1e9


def measure(path: Path, format: str, scales: str, rounds: int) -> str:
    reading, loading, rows = partial(read, path), partial(load, path, format, scales), []
    for _ in range(rounds):
        disk, cold = rate(path, reading, is_cold=True), rate(path, loading, is_cold=True)
        read(path)  # Makes sure that the whole file is cached.
        rows.append((disk, cold, rate(path, loading, is_cold=False)))
    cells = [f"{statistics.median(column):.2f}" for column in zip(*rows)]
    return f"| {format}, {scales} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=3, metavar="GB")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure; left as it was")
    parser.add_argument("--rounds", type=int, default=7, help="the table has their medians")
    arguments = parser.parse_args()
    columns = ["Format", "Only reading from the disk", "Loading from the disk", "Loading from the page cache"]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    with tempfile.TemporaryDirectory(prefix="loadquant-bench-", dir=arguments.folder) as folder:
        path = Path(folder, "model.safetensors")
        write_model(path, int(arguments.size * 1e9))
        for format, scales in CASES:
            print(measure(path, format, scales, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
