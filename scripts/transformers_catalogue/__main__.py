"""Rewrites the library's facts about transformers, and prints their table for docs/engines.md."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "src" / "engine" / "serving"


def one_on_each_line(items: Iterable[str]) -> str:
    return "\n" + ",\n".join(items) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python scripts/transformers_catalogue", description=__doc__)
    parser.add_argument("--keep-names", action="store_true", help="repeat only the sweep, as for a new small model")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configs would download a backbone's config.
    sys.path[:1] = [str(ROOT / "scripts")]
    from transformers_catalogue import names, sweep

    if not arguments.keep_names:
        renames = one_on_each_line(map(json.dumps, names.derive(names.every_model_class())))
        (DATA / "transformers_names.json").write_text(f"[{renames}]\n", encoding="utf-8", newline="\n")
        # The configs that the sweep tests depend on these names.
        subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)

    facts = sweep.derive()
    rows = one_on_each_line(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in facts["architectures"].items())
    text = json.dumps(facts | {"architectures": None}).replace("null", f"{{{rows}}}")
    (DATA / "transformers.json").write_text(f"{text}\n", encoding="utf-8", newline="\n")
    print(sweep.table(facts))
    print(f"{len(facts['architectures'])} architectures of transformers {facts['version']}. Build the library again.")


if __name__ == "__main__":
    main()
