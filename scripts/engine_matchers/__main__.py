"""Checks that vLLM's and SGLang's matchers select exactly the layers that loadquant has quantized.

It also rewrites src/engine/serving/engines_lack.json. Unpack both engines' wheels into one folder first.
"""

import argparse
import itertools
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
DIALECTS = ["compressed-tensors", "modelopt"]
CHOICES: list[dict[str, Any]] = [{}, {"keep_first": 1}, {"exclude": ["experts", "o_proj", "down_proj", "fc2"]}]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python scripts/engine_matchers", description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that contains the vllm and sglang packages")
    folder = parser.parse_args().folder
    if not all((folder / name).is_dir() for name in ["vllm", "sglang"]):
        parser.error(f"{folder} does not hold both vllm and sglang")
    sys.path[:1] = [str(ROOT / "scripts")]
    import loadquant
    from engine_matchers.engines import Sglang, Vllm
    from transformers_catalogue.small_models import SPECIMENS
    from transformers_catalogue.trial import trial_of

    engines = [Vllm(folder / "vllm"), Sglang(folder / "sglang")]
    lacking = {
        engine.name: [specimen.model_type for specimen in SPECIMENS if not engine.class_for(specimen.class_name)]
        for engine in engines
    }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(model_types)}" for name, model_types in lacking.items())
    (ROOT / "src/engine/serving/engines_lack.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8", newline="\n")

    asked, disagreements = Counter[str](), 0
    for specimen in SPECIMENS:
        with trial_of(specimen) as trial:
            for engine, dialect, choice in itertools.product(engines, DIALECTS, CHOICES):
                if not (model_class := engine.class_for(specimen.class_name)):
                    continue
                report = loadquant.plan(trial.folder, recipe="serving", format="mxfp8", dialect=dialect, **choice)
                if report.config is None:
                    continue
                answers = engine.matcher(model_class, report.config)
                for layer in report.layers:
                    # No engine looks up an embedding in a ModelOpt config.
                    is_table = dialect == "modelopt" and "embed_tokens" in layer["name"]
                    if is_table or not layer["name"].endswith((".weight", "_proj")):
                        continue
                    try:
                        answer: object = answers(layer["name"])
                    except ValueError as refusal:
                        answer = refusal
                    asked[engine.name] += 1
                    if answer != {layer["format"] is not None}:
                        disagreements += 1
                        print(engine.name, specimen.model_type, dialect, choice, layer["name"], layer["format"], answer)
    for name, count in asked.items():
        print(f"{name}: {count} layers of {len(SPECIMENS) - len(lacking[name])} architectures")
    print(f"{disagreements} disagreements")
    return 1 if disagreements else 0


if __name__ == "__main__":
    sys.exit(main())
