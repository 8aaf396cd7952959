"""Times `loadquant convert` against `cp` and `sync`, on random weights with MiniMax-H3's block shapes.

Run `cargo build --release` first. It needs GNU time, and twice the largest size free in the folder.
"""

import argparse
import itertools
import json
import os
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import torch

COMMAND = os.environ.get("LOADQUANT_COMMAND", str(Path(__file__).resolve().parents[1] / "target/release/loadquant"))
BLOCK = {
    "attn.qkv_proj": (21504, 5376),
    "attn.out_proj": (5376, 7168),
    "mlp.fc1": (28672, 5376),
    "mlp.fc2": (5376, 14336),
}
BAND_ROWS = 128


def shapes(size: int) -> dict[str, tuple[int, int]]:
    """The linears of as many blocks as fill `size` bytes of BF16; the last is cut short."""
    result = {}
    for index, (name, (rows, width)) in enumerate(itertools.cycle(BLOCK.items())):
        rows = min(rows, size // (2 * width) // BAND_ROWS * BAND_ROWS)
        if rows == 0:
            break
        result[f"blocks.{index // len(BLOCK)}.{name}.weight"] = (rows, width)
        size -= 2 * rows * width
    return result


def write_model(path: Path, size: int) -> None:
    """Every value is drawn afresh, so that no file system can compress or share the data."""
    model, header, end = shapes(size), {}, 0
    for name, (rows, width) in model.items():
        start, end = end, end + 2 * rows * width
        header[name] = {"dtype": "BF16", "shape": [rows, width], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for rows, width in model.values():
            for _ in range(rows // BAND_ROWS):
                file.write((0.02 * torch.randn(BAND_ROWS, width)).bfloat16().view(torch.uint8).numpy().data)


def seconds(source: Path, output: Path, *commands: list[str | Path]) -> float:
    """Times `commands` from a warm page cache and an idle disk, and removes their `output`."""
    os.sync()
    subprocess.run(["cat", source], stdout=subprocess.DEVNULL, check=True)
    start = time.perf_counter()
    for command in commands:
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    elapsed = time.perf_counter() - start
    output.unlink()
    return elapsed


def measure(folder: Path, size: int, formats: list[str], rounds: int) -> None:
    source, output, peak_file = folder / "in.safetensors", folder / "out.safetensors", folder / "peak"
    write_model(source, size)
    for format in formats:
        # A child's peak starts at its parent's, so a small parent does the measuring.
        convert: list[str | Path] = ["time", "-f", "%M", "-o", peak_file, COMMAND, "convert", source, output]
        convert += ["--recipe", "all-linear", "--format", format, "--backend", "cpu", "--json"]
        copies, converts, peak_kib = [], [], 0
        for _ in range(rounds):
            copies.append(seconds(source, output, ["cp", "--reflink=never", source, output], ["sync", output]))
            converts.append(seconds(source, output, convert))
            peak_kib = max(peak_kib, int(peak_file.read_text()))
        cells = f"{min(converts):.2f} | {peak_kib / 1024:.0f} | {min(copies):.2f} | {min(converts) / min(copies):.2f}"
        print(f"| {source.stat().st_size / 1e9:.1f} | {format} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs="+", default=[2, 20], metavar="GB")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure; left as it was")
    parser.add_argument("--formats", nargs="+", default=["mxfp8"])
    parser.add_argument("--rounds", type=int, default=3, help="the best time of so many counts")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print("| input, GB | format | convert, s | peak resident, MiB | cp + sync, s | ratio |\n" + "|---" * 6 + "|")
    for gigabytes in arguments.sizes:
        with tempfile.TemporaryDirectory(prefix="loadquant-bench-", dir=arguments.folder) as folder:
            measure(Path(folder), int(gigabytes * 1e9), arguments.formats, arguments.rounds)


if __name__ == "__main__":
    main()
