"""Registers the nodes, the proxy loaders and the status route with ComfyUI."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

from . import nodes, proxies, status, svdquant
from .comparing import LoadquantCompare
from .library import PROBLEM

_TITLES: dict[Any, str] = {
    nodes.LoadquantDiffusionLoader: "Load Diffusion Model (loadquant)",
    nodes.LoadquantTextEncoderLoader: "Load Text Encoder (loadquant)",
    nodes.LoadquantLtxTextEncoderLoader: "Load LTX Text Encoder (loadquant)",
    nodes.LoadquantCheckpointLoader: "Load Checkpoint (loadquant)",
    nodes.LoadquantImageOnlyCheckpointLoader: "Load Image Only Checkpoint (loadquant)",
    nodes.LoadquantLora: "LoRA (loadquant)",
    nodes.LoadquantSave: "Save Quantized (loadquant)",
    nodes.LoadquantRecord: "Record Profile (loadquant)",
    LoadquantCompare: "Compare Models (loadquant)",
}
if PROBLEM is not None:
    logging.warning("loadquant: %s", PROBLEM)
    for node in _TITLES:
        node.DESCRIPTION = PROBLEM
        # Without the library no formats are listed, and ComfyUI would reject a saved one before the node could explain.
        node.VALIDATE_INPUTS = staticmethod(lambda format=None: True)
_HERE = Path(__file__).parent
_FOLDER = next((folder for folder in (_HERE, *_HERE.parents) if folder.parent.name == "custom_nodes"), _HERE).name
if re.search(r"[^!-~]", _FOLDER):
    logging.warning(
        "loadquant: The settings and the sidebar tab will be missing, because ComfyUI does not serve scripts from a "
        "folder whose name has spaces or non-ASCII letters. Rename '%s' to loadquant.",
        _FOLDER,
    )

status.install()
svdquant.install()
NODE_CLASS_MAPPINGS = {node.__name__: node for node in (*_TITLES, *proxies.install())}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: title for node, title in _TITLES.items()}
