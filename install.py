"""Builds the library for a clone in ComfyUI's `custom_nodes`. ComfyUI's Manager runs this on each install and update.

No package is installed. The library remains in target/release, where the nodes look for it.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

CLONE = Path(__file__).resolve().parent
WITHOUT_RUST = (
    "Without Rust, unzip the nodes' archive, comfyui-loadquant-VERSION.zip on the project's release page, into "
    "custom_nodes in place of this folder. It includes the built library."
)


def main() -> int:
    # A ComfyUI that was started from an icon, or before Rust was installed, may not have cargo in its PATH.
    cargo_home = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
    cargo = shutil.which("cargo") or shutil.which("cargo", path=cargo_home / "bin")
    if cargo is None:
        print(f"loadquant: The library could not be built, because Rust was not found. {WITHOUT_RUST}")
        return 0  # The nodes still load, and explain what is missing.
    print("loadquant: Building the library. This takes a few minutes.", flush=True)
    command = [cargo, "build", "--release", "--locked", "--lib", "--target-dir", "target"]
    status = subprocess.run(command, cwd=CLONE).returncode
    print(f"loadquant: The build failed. {WITHOUT_RUST}" if status else "loadquant: Done. Restart ComfyUI.")
    return status


if __name__ == "__main__":
    sys.exit(main())
