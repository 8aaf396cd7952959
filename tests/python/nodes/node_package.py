"""Makes bindings/comfyui importable as `loadquant_nodes`."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "bindings/comfyui"
spec = importlib.util.spec_from_file_location("loadquant_nodes", FOLDER / "__init__.py")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])


def node_module(name):
    return importlib.import_module(f"{spec.name}.{name}")
