"""Checks loadquant on a GPU, and measures it.

Exit status: 0 all passed, 1 some result is wrong, 4 only some speed is missed, 3 only some were skipped.
"""

import argparse
import contextlib
import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import benchmark
import calibrated
import inference
import large
import parity
import products
import sanitizer
import settings
import streams
import torch
from device import Gpu
from rows import Row, Status, overall
from stand_in_device import StandIn

import loadquant

FOLDER = Path(__file__).resolve().parent
Check = Callable[[Gpu], Iterator[Row]]
# Each check's share of the time. What one leaves over goes to the next.
CHECKS: dict[str, tuple[Check, int]] = {
    "streams": (streams.run, 3),
    "parity": (parity.run, 11),
    "calibrated": (calibrated.run, 9),
    "products": (products.run, 2),
    "large": (large.run, 7),
    "benchmark": (benchmark.run, 20),
    "inference": (inference.run, 34),
    "settings": (settings.run, 6),
    "sanitizer": (sanitizer.run, 8),
}
EXIT_STATUS = {"passed": 0, "measured": 0, "failed": 1, "skipped": 3, "missed": 4}


def rows_of(check: Check, stand_in: bool) -> Iterator[Row]:
    faulthandler.enable()
    torch.manual_seed(0)
    try:
        yield from check(StandIn() if stand_in else Gpu())
    except Exception:
        yield Row("the rest", "failed", traceback.format_exc())


def send_rows(check: Check, stand_in: bool, pipe: Connection) -> None:
    os.setsid()  # so that the sanitizers and compilers that it starts can be stopped with it
    for row in rows_of(check, stand_in):
        pipe.send(row)
    pipe.send(None)


def isolated(check: Check, stand_in: bool, deadline: float) -> Iterator[Row]:
    """Runs a check in a process of its own, because a kernel's fault breaks CUDA for the rest of a process.

    A fork saves importing torch again. It is safe only because this process never touches the driver.
    """
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=send_rows, args=(check, stand_in, writer))
    process.start()
    writer.close()
    try:
        while reader.poll(max(0.0, deadline - time.monotonic())):
            if (row := reader.recv()) is None:
                return
            yield row
        # Elsewhere it may be a kernel that hangs.
        status: Status = "missed" if check is CHECKS["benchmark"][0] else "failed"
        yield Row("the rest", status, "it ran out of time; --only gives one check all of it")
    except EOFError:
        process.join(5)
        yield Row("the rest", "failed", f"its process died, with exit code {process.exitcode}")
    finally:
        if process.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.join(5)


def describe_machine(_gpu: Gpu) -> Iterator[Row]:
    probe = loadquant.probe()
    versions = f"loadquant {loadquant.__version__}, torch {torch.__version__}, {os.cpu_count()} cores"
    yield Row("machine", "measured" if probe.gpus else "failed", f"{versions}\n{probe}")


def as_line(row: Row) -> str:
    return f"  {row.status:<9}{row.name:<46} {row.detail.strip()}".rstrip().replace("\n", "\n" + " " * 11)


def run_checks(names: list[str], stand_in: bool, out: Path, minutes: float) -> int:
    out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"stand_in": stand_in, "status": "unfinished", "checks": {}}
    stretch = 60 * minutes / sum(CHECKS[name][1] for name in names)
    schedule = {"machine": (describe_machine, 15.0)} | {
        name: (CHECKS[name][0], CHECKS[name][1] * stretch) for name in names
    }
    deadline = time.monotonic()
    with open(out / "results.txt", "w", encoding="utf-8") as text:

        def say(line: str) -> None:
            for file in [text, sys.stdout]:
                print(line, file=file, flush=True)

        if stand_in:
            say("Stand-in driver: the sizes are small, the figures are meaningless, and no GPU is tested.")
        for name, (check, seconds) in schedule.items():
            say(name)
            start, deadline, rows = time.monotonic(), deadline + seconds, []
            for row in isolated(check, stand_in, deadline):
                rows.append(row)
                say(as_line(row))
            status, taken = overall(row.status for row in rows), time.monotonic() - start
            results["checks"][name] = {"status": status, "seconds": taken, "rows": [asdict(row) for row in rows]}
            (out / "results.json").write_text(json.dumps(results, indent=1))

        results["status"] = overall(check["status"] for check in results["checks"].values())
        (out / "results.json").write_text(json.dumps(results, indent=1))
        say("summary")
        for name, result in results["checks"].items():
            say(as_line(Row(name, result["status"], f"{result['seconds']:.0f} s")))
    return EXIT_STATUS[results["status"]]


def run_inner(name: str, stand_in: bool) -> int:
    """A run that another check starts. It stays in this process."""
    rows = list(rows_of(settings.INNER[name], stand_in))
    print(*(as_line(row) for row in rows if row.status == "failed"), json.dumps(list(map(asdict, rows))), sep="\n")
    return EXIT_STATUS[overall(row.status for row in rows)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for results.json and results.txt")
    parser.add_argument("--only", nargs="+", choices=list(CHECKS), default=list(CHECKS), help="the checks to run")
    parser.add_argument("--minutes", type=float, default=18, help="the time that the checks share")
    parser.add_argument("--stand-in", action="store_true", help="use the stand-in driver on LD_LIBRARY_PATH")
    parser.add_argument("--inner", choices=list(settings.INNER), help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    # Always the build in this folder, whatever the machine has installed.
    os.environ["LOADQUANT_LIBRARY"] = str(FOLDER / "loadquant" / "_native.so")
    os.environ["LOADQUANT_COMMAND"] = str(FOLDER / "bin" / "loadquant")
    with contextlib.suppress(OSError):
        os.chmod(os.environ["LOADQUANT_COMMAND"], 0o755)  # Some ways of copying a folder lose the mode.
    if arguments.inner:
        return run_inner(arguments.inner, arguments.stand_in)
    return run_checks(arguments.only, arguments.stand_in, arguments.out, arguments.minutes)


if __name__ == "__main__":
    sys.exit(main())
