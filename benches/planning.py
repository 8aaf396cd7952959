"""The time and memory of planning and converting many small tensors, each run under a cap of 1.5 kB a tensor."""

import argparse
import json
import os
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

BYTES_PER_TENSOR = 1500
# What the command takes for a model of no size: its code, its threads' stacks and their buffers.
BASE_BYTES = 32 << 20
TENSORS_PER_SHARD = 100_000
MATRIX = ("BF16", [16, 32], 1024)

Tensors = Iterator[tuple[str, tuple[str, list[int], int]]]


def experts(count: int) -> Tensors:
    for number in range(count):
        expert, layer = divmod(number, 3)
        name = ["gate_proj", "up_proj", "down_proj"][layer]
        yield f"model.layers.{expert // 1000}.mlp.experts.{expert % 1000}.{name}.weight", MATRIX


def blocks(count: int) -> Tensors:
    return ((f"blocks.{number}.attn.proj.weight", MATRIX) for number in range(count))


def flagged(count: int) -> Tensors:
    """As many small FP8 models as fit, each under a flag of its own."""
    for number in range(count // 3):
        yield f"part{number}.scaled_fp8", ("F8_E4M3", [0], 0)
        yield f"part{number}.fc.weight", ("F8_E4M3", [16, 32], 512)
        yield f"part{number}.fc.scale_weight", ("F32", [], 4)


CASES: dict[str, tuple[Callable[[int], Tensors], list[str]]] = {
    "comfy": (blocks, ["--recipe=all-linear", "--format=mxfp8"]),
    "experts": (experts, ["--recipe=serving", "--dialect=compressed-tensors", "--format=nvfp4"]),
    "flags": (flagged, ["--format=bf16"]),
}


def write_model(folder: Path, tensors: Tensors) -> None:
    """Sparse shards of zeros."""
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    for shard in range(1_000_000):
        header, end = {}, 0
        for _, (name, (dtype, shape, size)) in zip(range(TENSORS_PER_SHARD), tensors):
            header[name], end = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}, end + size
        if not header:
            return
        text, path = json.dumps(header).encode(), folder / f"{shard}.safetensors"
        os.truncate(path, path.write_bytes(struct.pack("<Q", len(text)) + text) + end)


def measure(count: int, *arguments: object) -> tuple[float, int, str | None]:
    """The seconds, the peak of resident memory as GNU time gives it, and the error if any. The cap is on the heap."""
    cap = ["prlimit", f"--data={BASE_BYTES + BYTES_PER_TENSOR * count}"]
    command = [os.environ.get("LOADQUANT_COMMAND", "target/release/loadquant"), *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(
        ["time", "--format=%M", *cap, *command, "--target=none", "--backend=cpu", "--threads=2"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    *messages, peak = done.stderr.splitlines()
    return time.perf_counter() - start, 1024 * int(peak), messages[0] if done.returncode else None


def plan_and_convert(case: str, count: int) -> list[tuple[float, int, str | None]]:
    tensors, options = CASES[case]
    with tempfile.TemporaryDirectory() as temporary:
        model, output = Path(temporary, "model"), Path(temporary, "out")
        write_model(model, tensors(count))
        return [measure(count, "plan", model, *options), measure(count, "convert", model, output, *options)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[20_000, 200_000, 1_000_000])
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    arguments = parser.parse_args()
    print("plan, and convert. For each tensor of the input: the time, and the memory beyond that for three tensors")
    for case in arguments.cases:
        bases = plan_and_convert(case, 3)
        for count in arguments.counts:
            cells = [
                error or f"{1e6 * seconds / count:5.0f} us {(peak - base) / count:5.0f} B"
                for (seconds, peak, error), (_, base, _) in zip(plan_and_convert(case, count), bases)
            ]
            print(f"{case:<8}{count:>10,}", *cells, sep="   ")


if __name__ == "__main__":
    main()
