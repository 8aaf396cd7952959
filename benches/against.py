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


def bench(command: Path, *options: str) -> dict[tuple[str, str, int], Any]:
    output = subprocess.run([command, "bench", "--quick", "--json", *options], stdout=subprocess.PIPE, check=True)
    return {(row["name"], row["source"], row["threads"]): row for row in json.loads(output.stdout)["formats"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other build's loadquant command")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    print("This build's rate over the other's: the median of the rounds.")
    for format in dict.fromkeys(row["format"] for row in bench(arguments.other).values()):
        ratios = defaultdict(list)
        for number in range(arguments.rounds):
            order = [OURS, arguments.other][:: -1 if number % 2 else 1]
            rows = {command: bench(command, "--formats", format) for command in order}
            for case, theirs in rows[arguments.other].items():
                ratios[case].append(rows[OURS][case]["rate"] / theirs["rate"])
        for (name, source, threads), values in ratios.items():
            print(f"{name:<24}{source:<6}threads: {threads}  {statistics.median(values):.3f}", flush=True)


if __name__ == "__main__":
    main()
