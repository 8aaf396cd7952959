"""Starts the ComfyUI that the environment variable COMFYUI names, on the CPU, with the nodes installed."""

import asyncio
import atexit
import gc
import os
import sys
from contextlib import contextmanager
from pathlib import Path

NODES = Path(__file__).resolve().parents[2] / "bindings" / "comfyui"
CHECKOUT = os.environ.get("COMFYUI")
STOCK_LOADER_MODULES = ["nodes_sd3", "nodes_hidream", "nodes_lt_audio", "nodes_video_model"]

# These tests and their scripts share some helpers with the tests of the nodes' logic.
sys.path.append(str(Path(__file__).parents[1] / "python" / "nodes"))


def install(base):
    """Installs the nodes in the base directory `base`. Returns the arguments that make ComfyUI use it."""
    link = Path(base, "custom_nodes", "comfyui-loadquant")
    if not link.exists():
        link.parent.mkdir()
        link.symlink_to(NODES)
    return arguments(base)


def arguments(base):
    return ["--cpu", "--disable-api-nodes", "--base-directory", str(base)]


@contextmanager
def long_lived():
    """For code that makes many objects which all stay. Searching them for garbage, now or later, only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


atexit.register(gc.unfreeze)  # Some extensions complain at length of objects that are never freed.


@long_lived()
def start_in_this_process(base):
    sys.path.insert(0, CHECKOUT)
    from comfy import cli_args

    cli_args.parser.parse_args(install(base), namespace=cli_args.args)
    import folder_paths
    import nodes

    # ComfyUI's main.py does this too.
    for folder in ("checkpoints", "clip", "diffusion_models"):
        folder_paths.add_model_folder_path(folder, os.path.join(folder_paths.get_output_directory(), folder))
    for name in STOCK_LOADER_MODULES:
        assert asyncio.run(nodes.load_custom_node(f"{CHECKOUT}/comfy_extras/{name}.py", module_parent="comfy_extras"))
    assert asyncio.run(nodes.load_custom_node(str(Path(base, "custom_nodes", "comfyui-loadquant"))))
