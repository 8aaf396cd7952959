"""Checks that SGLang's matchers give each layer the bit width that loadquant has given it.

It also rewrites SGLang's list in src/engine/serving/engines_lack.json. Unpack SGLang's wheel into a folder first.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LACKING = ROOT / "src/engine/serving/engines_lack.json"
SELECTIONS: list[dict[str, Any]] = [{}, {"keep_first": 1}, {"exclude": ["experts", "o_proj", "down_proj", "fc2"]}]
CHOICES: list[dict[str, Any]] = [
    {"format": "mxfp8", "dialect": dialect} | selection
    for dialect in ["compressed-tensors", "modelopt"]
    for selection in SELECTIONS
]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python scripts/engine_matchers", description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that contains the sglang package")
    package = parser.parse_args().folder / "sglang"
    if not package.is_dir():
        parser.error(f"{package} does not exist")
    sys.path[:1] = [str(ROOT / "scripts")]
    import loadquant
    from engine_matchers.engines import Sglang
    from transformers_catalogue.small_models import SPECIMENS
    from transformers_catalogue.trial import trial_of

    sglang, lacking = Sglang(package), json.loads(LACKING.read_text(encoding="utf-8"))
    classes = {specimen.model_type: sglang.class_for(specimen.class_name) for specimen in SPECIMENS}
    lacking["SGLang"] = [model_type for model_type, found in classes.items() if not found]
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(model_types)}" for name, model_types in lacking.items())
    LACKING.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8", newline="\n")

    bits = {row["name"]: row["bits"] for row in loadquant.formats()}
    asked = disagreements = 0
    for specimen in SPECIMENS:
        if not (model_class := classes[specimen.model_type]):
            continue
        with trial_of(specimen) as trial:
            mixed: dict[str, Any] = {"engine": "sglang", "budget": trial.budget_between_8_and_4_bits(0.3, "sglang")}
            for choice in [*CHOICES, mixed]:
                report = loadquant.plan(trial.folder, recipe="serving", target="none", **choice)
                if report.config is None or "config_groups" not in report.config:
                    continue
                answers = sglang.matcher(model_class, report.config)
                for layer in report.layers:
                    # SGLang does not look up an embedding in a ModelOpt config.
                    is_table = choice.get("dialect") == "modelopt" and "embed_tokens" in layer["name"]
                    # Nor does it look up Granite's router, which it builds without a config.
                    if (
                        is_table
                        or ".router.layer." in layer["name"]
                        or not layer["name"].endswith((".weight", "_proj"))
                    ):
                        continue
                    try:
                        answer: object = answers(layer["name"])
                    except ValueError as refusal:
                        answer = refusal
                    asked += 1
                    if answer != {bits.get(layer["format"] or "")}:
                        disagreements += 1
                        print(specimen.model_type, choice, layer["name"], layer["format"], answer)
    print(f"{asked} layers of {len(SPECIMENS) - len(lacking['SGLang'])} architectures, {disagreements} disagreements")
    return 1 if disagreements else 0


if __name__ == "__main__":
    sys.exit(main())
