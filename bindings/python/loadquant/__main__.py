"""`python -m loadquant calibrate`. The other commands are in the native program `loadquant`, which needs no torch."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ._errors import ErrorCode, LoadquantError
from ._torch._extra import require_packages


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m loadquant", epilog="To convert or inspect a file, use the command loadquant."
    )
    summary = "Runs a model and writes its calibration profile, which loadquant convert takes as --profile."
    calibrate = parser.add_subparsers(required=True, dest="command").add_parser(
        "calibrate", help=summary, description=summary
    )
    calibrate.add_argument(
        "model", help="a transformers model or a diffusers pipeline: its folder or its Hugging Face name"
    )
    calibrate.add_argument("output", help="the profile to write, such as model.profile.safetensors")
    calibrate.add_argument(
        "--texts",
        metavar="FILE",
        help="use these texts or prompts instead of the built-in ones: a UTF-8 file with one on each line",
    )
    calibrate.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="the dtype to run in (default: that of the files)",
    )
    return parser.parse_args()


def _read_texts(path: str) -> list[str]:
    try:
        return [line for line in Path(path).expanduser().read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError) as cause:
        raise LoadquantError(f"{path}: cannot read the texts as UTF-8: {cause}", ErrorCode.IO) from cause


def main() -> None:
    arguments = _arguments()
    try:
        texts = None if arguments.texts is None else _read_texts(arguments.texts)
        require_packages("calibrate", "torch", "comfy_kitchen", "numpy", "psutil", "safetensors", "tqdm")
        from ._torch._calibration._command import write_profile

        profile = write_profile(arguments.model, arguments.output, texts, arguments.dtype)
    except LoadquantError as error:
        sys.exit(f"error: {error}")
    sensitivity = "with" if profile.sensitivity else "without"
    print(f"Wrote {arguments.output}: {len(profile.entries)} layers, {sensitivity} their measured sensitivity.")


if __name__ == "__main__":
    main()
