"""State dicts to convert, and how to compare the results."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from device import Gpu, as_bytes
from rows import Mismatch

import loadquant
from loadquant._options import encode
from loadquant._steps import dry_run, steps_of
from loadquant._table import planned

RECIPE = {
    "version": 1,
    "name": "gpu-checks",
    "layers": [{"match": "experts.*", "take": "experts"}, {"match": "*"}],
}


@dataclass
class Model:
    tensors: dict[str, torch.Tensor]
    metadata: dict[str, str] = field(default_factory=dict)
    converted: int = 0
    kept: frozenset[str] = frozenset()  # the tensors that the last conversion left alone

    def uploaded(self, gpu: Gpu) -> "Model":
        """A copy on the GPU, in which each view keeps its strides and its offset."""
        tensors = {}
        for name, tensor in self.tensors.items():
            storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
            tensors[name] = gpu.upload(storage).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return Model(tensors, self.metadata)

    def convert(self, backend: str, **options: Any) -> "Model":
        """Converts a shallow copy, and makes sure that `backend` did all the work."""
        tensors, metadata = dict(self.tensors), dict(self.metadata)
        options = {"recipe": RECIPE, "target": "sm_120", "metadata": metadata, "backend": backend, **options}
        if options["format"] in ("bf16", "f16"):
            report = loadquant.dequantize_state_dict(tensors, options.pop("format"), **options)
        else:
            # The checks compare bytes, also for values that a format cannot hold.
            report = loadquant.quantize_state_dict(tensors, allow_inaccurate=True, **options)
        if not report.converted or report.work["cpu_layers" if backend == "cpu" else "gpu_layers"] != report.converted:
            raise Mismatch(f"backend {backend} was to convert the layers, but the work was {report.work}:\n{report}")
        kept = frozenset(name for name, tensor in tensors.items() if tensor is self.tensors.get(name))
        return Model(tensors, metadata, report.converted, kept)


@contextmanager
def staging_kept(gpu: Gpu) -> Iterator[None]:
    """Keeps a plan alive that has run on the GPU, and with it the staging memory that later calls share."""
    tensors = Model({"kept.weight": random_weight(8, 256)}).uploaded(gpu).tensors
    with planned(tensors, {}, encode({"recipe": RECIPE, "format": "fp8", "target": "sm_120"})) as plan:
        steps = steps_of(plan)
        steps[0].run(list(tensors.values()), dry_run(steps, tensors)[0])
        yield


def random_weight(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype).normal_(std=0.02)


def save(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    """Writes a safetensors file. Most checks need only torch, so this does not use that package."""
    names = {torch.bfloat16: "BF16", torch.float32: "F32", torch.int64: "I64"}
    entries: dict[str, object] = {"__metadata__": metadata}
    data = bytearray()
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + tensor.nbytes]
        entries[name] = {"dtype": names[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        data += bytes(as_bytes(tensor).tolist())
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


@contextmanager
def profile_of(model: Model) -> Iterator[Path]:
    """A made-up profile. Half of a layer's inputs are correlated, so that some blocks compensate and others do not."""
    entries = {}
    for key, weight in model.tensors.items():
        experts, width = len(weight) if weight.ndim == 3 else 1, weight.shape[-1]
        directions = torch.randn(experts, width, 32) / 10
        directions[:, width // 2 :] /= 10
        entries[f"directions/{key}"] = directions.view(-1, 32)
        entries[f"energy/{key}"] = torch.randn(experts * width).exp()
        entries[f"amax/{key}"], entries[f"tokens/{key}"] = torch.ones(1), torch.full([experts], 4096)
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, "profile.safetensors"), entries, {"loadquant.profile": "1"})
        yield path


def require_equal(gpu: Gpu, actual: Model, expected: Model, is_resident: bool) -> None:
    if actual.tensors.keys() != expected.tensors.keys() or actual.metadata != expected.metadata:
        raise Mismatch(f"the metadata, or these keys, differ: {actual.tensors.keys() ^ expected.tensors.keys()}")
    for name, wanted in expected.tensors.items():
        found = actual.tensors[name]
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            raise Mismatch(f"{name} is {found.dtype} {found.shape}, and {wanted.dtype} {wanted.shape} on the CPU")
        if name not in expected.kept:
            _require_same_bytes(name, gpu, found, wanted, is_resident)


def _require_same_bytes(name: str, gpu: Gpu, found: torch.Tensor, wanted: torch.Tensor, is_resident: bool) -> None:
    is_marker = name.endswith(("comfy_quant", "scaled_fp8"))  # Loaders read those on the host.
    if found.is_cuda != is_resident and not is_marker:
        raise Mismatch(f"{name} is not on the {'GPU' if is_resident else 'host'}")
    ours, theirs = as_bytes(gpu.download(found)), as_bytes(wanted)
    if not torch.equal(ours, theirs):
        differs = ours != theirs
        first = int(differs.view(torch.uint8).argmax())
        raise Mismatch(
            f"{name}: {int(differs.count_nonzero())} of {len(ours)} bytes differ from the CPU's; "
            f"byte {first} is {int(ours[first]):#04x}, not {int(theirs[first]):#04x}"
        )
