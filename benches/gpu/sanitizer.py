"""A small parity run under compute-sanitizer."""

import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from device import Gpu
from rows import Mismatch, Row, Skipped, attempt
from settings import inner_command

TOOLS = ["memcheck", "initcheck", "synccheck", "racecheck"]


def find(gpu: Gpu) -> str | None:
    # The toolkit's sanitizer cannot watch the stand-in, so it is not sought out for that.
    toolkits = sorted(glob.glob("/usr/local/cuda*")) if gpu.is_real else []
    folders = [os.path.join(toolkit, folder) for toolkit in toolkits for folder in ["bin", "compute-sanitizer"]]
    return shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), *folders]))


def watch(gpu: Gpu, sanitizer: str, tool: str) -> None:
    # torch provokes driver errors on purpose as it starts. The library checks each of its own calls.
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--print-limit", "10", "--report-api-errors", "no"]
    # One allocation for each tensor, or an overrun would land in torch's pool and go unseen.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    command += inner_command(gpu, "parity")
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = done.stdout.decode(errors="replace")
    if "Device not supported" in output:
        raise Skipped("compute-sanitizer does not support this device")
    if done.returncode or not re.search(r"ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards", output):
        raise Mismatch(f"exit status {done.returncode}\n{output[:6000]}")


def run(gpu: Gpu) -> Iterator[Row]:
    sanitizer = find(gpu)
    if sanitizer is None:
        yield Row("all", "skipped", "compute-sanitizer is not on PATH or under /usr/local/cuda")
        return
    # Most of each run is torch's start, so they go side by side.
    with ThreadPoolExecutor(len(TOOLS)) as pool:
        tools = TOOLS if gpu.is_real else TOOLS[:1]
        yield from pool.map(lambda tool: attempt(tool, watch, gpu, sanitizer, tool), tools)
