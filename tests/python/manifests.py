"""The names, dtypes and shapes of published models, without their weights.

A line of manifests/MODEL.txt is `PATTERN DTYPE SHAPE [TAG...]`, where a pattern may hold lists such as `{q,k,v}` and
inclusive ranges such as `{0..49}`. `@marker JSON` gives the content of the model's `comfy_quant` tensors. The tags:

    linears        ComfyUI loads it into a linear layer, so it can be quantized
    columns_read   ComfyUI's model detection reads its stored width, so it must not be packed
    rows_read      the detection reads its stored height, so it must not be padded
"""

import json
import math
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path

import torch

FOLDER = Path(__file__).with_suffix("")
NAMES = sorted(path.stem for path in FOLDER.glob("*.txt"))
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "I8": torch.int8, "U8": torch.uint8}


@dataclass
class Manifest:
    tensors: dict = field(default_factory=dict)  # name -> (safetensors dtype, shape)
    linears: set = field(default_factory=set)
    columns_read: set = field(default_factory=set)
    rows_read: set = field(default_factory=set)
    marker: bytes = b""

    def state_dict(self, prefix=""):
        """Meta tensors, which can be planned. Markers are real, because a plan reads them."""
        return {
            prefix + name: torch.tensor(list(self.marker), dtype=torch.uint8)
            if name.endswith(".comfy_quant")
            else torch.empty(shape, dtype=DTYPES[dtype], device="meta")
            for name, (dtype, shape) in self.tensors.items()
        }

    def write_sparse(self, path, prefix="", metadata=None):
        """Writes a full-size safetensors file of zeros and markers, which takes next to no disk."""
        header = {"__metadata__": metadata} if metadata else {}
        end = 0
        for name, (dtype, shape) in sorted(self.tensors.items(), key=lambda item: -DTYPES[item[1][0]].itemsize):
            start, end = end, end + math.prod(shape) * DTYPES[dtype].itemsize
            header[prefix + name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(path, "wb") as file:
            data_start = file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(data_start + end)
            for name, entry in header.items():
                if name.endswith(".comfy_quant"):
                    file.seek(data_start + entry["data_offsets"][0])
                    file.write(self.marker)
        return path


def expand(pattern):
    """Every name that a pattern stands for."""
    braces = re.search(r"\{(.*?)\}", pattern)
    if not braces:
        return [pattern]
    choices = []
    for item in braces[1].split(","):
        first, is_range, last = item.partition("..")
        choices += range(int(first), int(last) + 1) if is_range else [item]
    tails = expand(pattern[braces.end() :])
    return [f"{pattern[: braces.start()]}{choice}{tail}" for choice in choices for tail in tails]


def load(model):
    manifest = Manifest()
    for line in (FOLDER / f"{model}.txt").read_text().splitlines():
        if line.startswith("@marker "):
            manifest.marker = line.removeprefix("@marker ").encode()
            continue
        pattern, dtype, shape, *tags = line.split()
        for name in expand(pattern):
            manifest.tensors[name] = (dtype, tuple(json.loads(shape)))
            for tag in tags:
                getattr(manifest, tag).add(name)
    return manifest
