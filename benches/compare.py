"""Compares loadquant with a copy and with other quantizers, on the four linear layers of a MiniMax-H3 block.

Rates are GB/s of BF16 input, the best of a few runs. Run `cargo build --release` first.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peers import PEERS, Encoder, Unavailable

ROOT = Path(__file__).resolve().parents[1]
os.environ.setdefault("LOADQUANT_LIBRARY", str(ROOT / "target" / "release" / "libloadquant.so"))
os.environ.setdefault("LOADQUANT_COMMAND", str(ROOT / "target" / "release" / "loadquant"))
sys.path.insert(0, str(ROOT / "bindings" / "python"))

import loadquant  # noqa: E402  (it must see the paths above)

SHAPES = {"qkv_proj": (21504, 5376), "out_proj": (5376, 7168), "fc1": (28672, 5376), "fc2": (5376, 14336)}
PEER_ROWS = 1024  # the slow peers would take minutes on whole matrices

Weights = dict[str, torch.Tensor]
Json = dict[str, Any]


@dataclass(frozen=True)
class Case:
    format: str
    scales: str = "absmax"


CASES = {
    **{format: Case(format) for format in ("mxfp8", "fp8", "int8", "nvfp4", "int8-convrot")},
    "nvfp4-search": Case("nvfp4", "search"),
    "int4-search": Case("int4-convrot", "search"),
    **{f"w{bits}a8": Case(f"w{bits}a8", "search") for bits in (6, 5, 4, 3)},
}
REQUANTIZE = "convrot-to-nvfp4"


def make_weights(row_divisor: int) -> Weights:
    torch.manual_seed(0)
    return {
        f"{name}.weight": torch.empty(rows // row_divisor, width, dtype=torch.bfloat16).normal_(std=0.02)
        for name, (rows, width) in SHAPES.items()
    }


def best_rate(work: Callable[[], object], weights: Weights, runs: int) -> float:
    """The sources stay alive, and each result is freed outside the timing."""
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
        del result
    return sum(weight.nbytes for weight in weights.values()) / min(seconds) / 1e9


def encode_each(encode: Encoder, weights: Weights) -> list[object]:
    return [encode(weight) for weight in weights.values()]


def quantize(weights: Weights, **options: Any) -> Weights:
    state = dict(weights)
    report = loadquant.quantize_state_dict(state, recipe="all-linear", backend="cpu", target="sm_120", **options)
    if report.converted != len(SHAPES):
        raise RuntimeError(f"not every layer was converted:\n{report}")
    return state


def ratio(name: str, value: float) -> Json:
    return {"name": name, "value": value}


def warm_ratios(case: Case, bench: Json) -> tuple[float, list[Json]]:
    """Returns the rate into warm buffers, and the ratios that come from `loadquant bench`."""
    rows = [row for row in bench["formats"] if row["format"] == case.format]
    # Only formats that can search have a row for each rule.
    rows = [row for row in rows if (row["scales"] == "search") == (case.scales == "search")]
    rates = {(row["source"], row["threads"]): row["rate"] for row in rows}
    threads = bench["threads"]
    warm = rates["bf16", threads]
    over_memcpy = next(row["over_memcpy"] for row in rows if (row["source"], row["threads"]) == ("bf16", threads))
    ratios = [ratio("warm buffers / memcpy", over_memcpy)]
    if ("f16", threads) in rates:
        ratios.append(ratio("F16 / BF16 source", rates["f16", threads] / warm))
    if threads > 1 and ("bf16", 1) in rates:
        ratios.append(ratio(f"{threads} threads / 1", warm / rates["bf16", 1]))
    return warm, ratios


def measure(case: Case, weights: Weights, peer_rate: Callable[[str, str], float | str], run: Json) -> Json:
    work = functools.partial(quantize, weights, format=case.format, scales=case.scales)
    ours = best_rate(work, weights, run["runs"])
    warm, ratios = warm_ratios(case, run["bench"])
    ratios.append(ratio("loadquant / clone", ours / run["clone"]))
    # No peer searches for NVFP4's scales, so that case is compared with their absmax.
    outcomes = {peer: peer_rate(peer, case.format) for peer in run["peers"]}
    peers = {peer: rate for peer, rate in outcomes.items() if not isinstance(rate, str)}
    if "comfy-kitchen" in peers:
        ratios.append(ratio("loadquant / comfy-kitchen", ours / peers["comfy-kitchen"]))
    if peers:
        ratios.append(ratio("loadquant / fastest peer", ours / max(peers.values())))
    skipped = {peer: reason for peer, reason in outcomes.items() if isinstance(reason, str)}
    return {"warm": warm, "rates": {"loadquant": ours, **peers}, "ratios": ratios, "skipped": skipped}


def measure_requantize(weights: Weights, slices: Weights, runs: int) -> Json:
    """INT8 ConvRot to NVFP4. The rate counts the BF16 bytes that the layers stand for."""
    from comfy_kitchen.tensor import TensorCoreNVFP4Layout, TensorWiseINT8Layout

    rotated = quantize(weights, format="int8-convrot")
    ours = best_rate(lambda: quantize(rotated, format="nvfp4", scales="absmax", requantize=True), weights, runs)
    layers = [TensorWiseINT8Layout.quantize(weight, per_channel=True, convrot=True) for weight in slices.values()]
    theirs = best_rate(
        lambda: [TensorCoreNVFP4Layout.quantize(TensorWiseINT8Layout.dequantize(*layer)) for layer in layers], slices, 2
    )
    ratios = [ratio("loadquant / comfy-kitchen", ours / theirs)]
    return {"rates": {"loadquant": ours, "comfy-kitchen": theirs}, "ratios": ratios, "skipped": {}}


def planning_seconds() -> float:
    weight = torch.empty(32, 32, dtype=torch.bfloat16, device="meta")
    state = {f"blocks.{index}.proj.weight": weight for index in range(100_000)}
    start = time.perf_counter()
    loadquant.plan(state, recipe="all-linear", format="mxfp8", target="sm_120")
    return time.perf_counter() - start


def run_benchmark(names: list[str], peers: list[str], quick: bool) -> Json:
    command = [os.environ["LOADQUANT_COMMAND"], "bench", "--json", *(["--quick"] if quick else [])]
    bench = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    torch.set_num_threads(bench["threads"])
    weights = make_weights(row_divisor=8 if quick else 1)
    runs, peer_rows = (1, PEER_ROWS // 8) if quick else (5, PEER_ROWS)
    slices = {name: weight[:peer_rows] for name, weight in weights.items()}

    @functools.cache
    def peer_rate(peer: str, format: str) -> float | str:
        """Returns the peer's rate, or why there is none."""
        try:
            work = functools.partial(encode_each, PEERS[peer](format), slices)
        except Unavailable as reason:
            return str(reason)
        work()  # compiles, and fills the peer's tables
        return best_rate(work, slices, min(runs, 3))

    run = {"bench": bench, "quick": quick, "runs": runs, "peers": peers, "peer_rows": peer_rows, "cases": {}}
    run["clone"] = best_rate(lambda: encode_each(torch.clone, weights), weights, runs)
    for name in names:
        print(f"measuring {name}", file=sys.stderr)
        if name == REQUANTIZE:
            run["cases"][name] = measure_requantize(weights, slices, runs)
        else:
            run["cases"][name] = measure(CASES[name], weights, peer_rate, run)
    run["planning_seconds"] = planning_seconds()
    return run


def print_text(run: Json) -> None:
    bench = run["bench"]
    print(f"{bench['cpu']}, {bench['threads']} threads, torch {torch.__version__}. GB/s of BF16 input.")
    print('"loadquant" is quantize_state_dict, which allocates its outputs, as clone and the peers do.')
    print(f"The peers convert only the first {run['peer_rows']} rows of each matrix.")
    if run["quick"]:
        print("Quick run, once, on an eighth of the rows: do not quote these figures.")
    print(f"\nmemcpy {bench['memcpy']:.2f}, Tensor.clone {run['clone']:.2f}")
    for name, case in run["cases"].items():
        rates = {"warm buffers": case["warm"], **case["rates"]} if "warm" in case else case["rates"]
        print(f"\n{name}: " + ", ".join(f"{who} {rate:.2f}" for who, rate in rates.items()))
        for row in case["ratios"]:
            print(f"  {row['name']:<40}{row['value']:7.2f}")
        for peer, reason in case["skipped"].items():
            print(f"  skipped {peer}: {reason}")
    seconds = run["planning_seconds"]
    print(f"\n100,000 entries planned from Python in {seconds:.2f} s")


def main() -> None:
    names = [*CASES, REQUANTIZE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=names, default=names)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--quick", action="store_true", help="one run on smaller matrices, to check that it works")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="also draw the rates (needs matplotlib)")
    arguments = parser.parse_args()

    run = run_benchmark(arguments.formats, arguments.peers, arguments.quick)
    if arguments.json:
        print(json.dumps(run, indent=2))
    else:
        print_text(run)
    if arguments.chart:
        from chart import draw

        rates = {name: case["rates"] for name, case in run["cases"].items()}
        title = f"Converting a MiniMax-H3 block on {run['bench']['threads']} threads ({run['bench']['cpu']})"
        draw(arguments.chart, rates, run["clone"], title)


if __name__ == "__main__":
    main()
