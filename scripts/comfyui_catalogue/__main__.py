"""Rewrites src/engine/comfyui/catalogue.json from a ComfyUI checkout."""

import argparse
import gc
import logging
import sys
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python scripts/comfyui_catalogue", description=__doc__)
    parser.add_argument("comfyui", type=Path, help="the checkout's folder")
    parser.add_argument("--output", type=Path, default=SCRIPTS.parent / "src" / "engine" / "comfyui" / "catalogue.json")
    parser.add_argument(
        "--savings",
        action="store_true",
        help="write nothing; count the models, and say which of them loadquant shrinks little at 8 bits, and why",
    )
    arguments = parser.parse_args()
    if not (arguments.comfyui / "comfy" / "supported_models.py").is_file():
        parser.error(f"{arguments.comfyui} is not a ComfyUI checkout")

    # ComfyUI chooses its device when it is imported.
    sys.path[:1] = [str(SCRIPTS), str(arguments.comfyui)]
    from comfy import cli_args

    cli_args.args.cpu = True
    logging.disable()
    gc.disable()  # The models are many small objects, and all are kept.
    from comfyui_catalogue import catalogue

    if arguments.savings:
        # Import late: only this option needs the library, which cannot be built without the catalogue.
        from comfyui_catalogue import savings

        print("\n".join(savings.report(catalogue.every_specimen(full_depth=True))))
        return
    derived = catalogue.derive(catalogue.every_specimen())
    arguments.output.write_text(catalogue.as_text(derived), encoding="utf-8", newline="\n")
    names = {name for model in derived["models"] for name in model["names"]}
    print(f"{arguments.output}: {len(names)} models of ComfyUI {derived['version']}")


if __name__ == "__main__":
    main()
