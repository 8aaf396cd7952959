"""Compares this build's warm rates with those of another build of the command, such as the last release's.

The two take turns, a format at a time, so that both meet the same load on the machine.
"""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any

OURS = Path(__file__).resolve().parents[1] / "target" / "release" / "loadquant"


def bench(command: Path, *options: str) -> dict[tuple[str, str, str, int], Any]:
    output = subprocess.run([command, "bench", "--json", *options], stdout=subprocess.PIPE, check=True)
    rows = json.loads(output.stdout)["formats"]
    return {(row["format"], row["scales"], row["source"], row["threads"]): row for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other build's loadquant command")
    parser.add_argument(
        "--rounds", type=int, default=21, help="with fewer, even a build's ratio to itself is off by 5%%"
    )
    parser.add_argument("--formats", nargs="+", help="by default, all that the other build has")
    parser.add_argument("--calibrated", action="store_true", help="measure calibrated rounding")
    parser.add_argument("--whole", action="store_true", help="use all of each matrix's rows, not an eighth")
    arguments = parser.parse_args()
    # Every release accepts this spelling of --calibrated.
    options = ["--guided"] * arguments.calibrated + ["--quick"] * (not arguments.whole)

    print("The medians of the rounds: this build's GB/s, its rate over memcpy, and its rate over the other build's.")
    for format in arguments.formats or dict.fromkeys(case[0] for case in bench(arguments.other, "--quick")):
        results = defaultdict(list)
        for number in range(arguments.rounds):
            order = [OURS, arguments.other][:: -1 if number % 2 else 1]
            rows = {command: bench(command, "--formats", format, *options) for command in order}
            for case, theirs in rows[arguments.other].items():
                ours = rows[OURS][case]
                results[case].append((ours["rate"], ours["over_memcpy"], ours["rate"] / theirs["rate"]))
        for (_, scales, source, threads), values in results.items():
            medians = "".join(f"{statistics.median(column):8.3f}" for column in zip(*values))
            print(f"{format:<14}{scales:<8}{source:<6}threads: {threads}{medians}", flush=True)


if __name__ == "__main__":
    main()
