"""Compares loadquant with other quantizers on SmolLM2-135M-Instruct, each through transformers' `from_pretrained`.

Prints the table of README.md. docs/accuracy.md describes the method. A quantizer that is not installed is skipped.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from accuracy import Reference, print_header, print_row
from subjects import RECORDED_TOKENS, recorded_windows

import loadquant


class Quantizer(NamedTuple):
    """`config` makes the `quantization_config`. It is only called if `package` can be imported."""

    label: str
    package: str
    config: Callable[[], Any]


def quantizers(profile: Path) -> list[Quantizer]:
    def ours(format: str, **options: Any) -> Callable[[], Any]:
        return lambda: loadquant.LoadquantConfig(format, **options)

    def torchao_int8() -> Any:
        return transformers.TorchAoConfig(import_module("torchao.quantization").Int8WeightOnlyConfig())

    def torchao_int4() -> Any:
        # Int4WeightOnlyConfig needs a GPU. This is torchao's packed INT4 layout for CPUs.
        module = import_module("torchao.prototype.quantization.int4")
        return transformers.TorchAoConfig(module.PrototypeInt4WeightOnlyConfig(group_size=32))

    def quanto(weights: str) -> Callable[[], Any]:
        return lambda: transformers.QuantoConfig(weights=weights)

    def bitsandbytes(**options: Any) -> Callable[[], Any]:
        return lambda: transformers.BitsAndBytesConfig(**options)  # type: ignore[no-untyped-call]

    def sdnq(dtype: str) -> Callable[[], Any]:
        return lambda: import_module("sdnq").SDNQConfig(weights_dtype=dtype)

    nf4 = bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    return [
        Quantizer("None (BF16)", "transformers", lambda: None),
        Quantizer("**loadquant** `int8-convrot`", "loadquant", ours("int8-convrot")),
        Quantizer("torchao INT8", "torchao", torchao_int8),
        Quantizer("quanto INT8", "optimum.quanto", quanto("int8")),
        Quantizer("bitsandbytes INT8", "bitsandbytes", bitsandbytes(load_in_8bit=True)),
        Quantizer("SDNQ INT8", "sdnq", sdnq("int8")),
        Quantizer("**loadquant** `w4a8`", "loadquant", ours("w4a8")),
        Quantizer("**loadquant** `w4a8` with a profile", "loadquant", ours("w4a8", profile=profile)),
        Quantizer("torchao INT4", "torchao", torchao_int4),
        Quantizer("quanto INT4", "optimum.quanto", quanto("int4")),
        Quantizer("bitsandbytes NF4", "bitsandbytes", nf4),
        Quantizer("SDNQ UINT4", "sdnq", sdnq("uint4")),
    ]


def plain_tensors(value: object) -> Iterator[torch.Tensor]:
    """Yields the tensors that hold the data of a tensor subclass, or of bitsandbytes' quantization state."""
    if hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from plain_tensors(getattr(value, name))
        return
    if isinstance(value, torch.Tensor):
        yield value
    for name in ("quant_state", "state2", "absmax", "code", "CB", "SCB"):
        if getattr(value, name, None) is not None:
            yield from plain_tensors(getattr(value, name))


def held_bytes(model: Any) -> int:
    """Counts each byte range once, because tied weights and bitsandbytes' states refer to the same data."""
    states = [getattr(module, "state", None) for module in model.modules()]
    tensors = [tensor for value in (*model.parameters(), *model.buffers(), *states) for tensor in plain_tensors(value)]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


@contextmanager
def fast_matmuls() -> Iterator[None]:
    """Runs torch's BF16 and INT8 matmuls through its float ones, with the same precision.

    On a CPU without instructions for those types, scoring would otherwise take many times as long.
    """

    def through(wide: torch.dtype, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        # `out` selects another overload, which is not replaced.
        return torch.mm(left.to(wide), right.to(wide), out=torch.empty(0, dtype=wide))

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that its kernels are being replaced.
            library.impl("mm", lambda left, right: through(torch.float32, left, right).to(left.dtype), "CPU")
            library.impl("_int_mm", lambda left, right: through(torch.float64, left, right).int(), "CPU")
        yield


def timed_load(quantizer: Quantizer, folder: Path) -> tuple[Any, float, float]:
    """Returns the model, the seconds until it was ready, and the seconds until it had computed one token."""
    gc.collect()
    start = time.perf_counter()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map="cpu", quantization_config=quantizer.config()
    )
    ready = time.perf_counter()
    assert model(torch.tensor([[1]])).logits.isfinite().all()
    return model, ready - start, time.perf_counter() - start


def measure(quantizer: Quantizer, reference: Reference, rounds: int) -> list[str]:
    # The first load is not timed, because it includes imports, compiling and loadquant's tests of the machine.
    model = timed_load(quantizer, reference.folder)[0]
    with fast_matmuls():
        cells = [f"{held_bytes(model) / 1e6:.0f} MB", f"{reference.divergence(model):.3f}"]
    del model
    times = [timed_load(quantizer, reference.folder)[1:] for _ in range(rounds)]
    return cells + [f"{statistics.median(column):.2f} s" for column in zip(*times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="timed loads of each; the median counts")
    parser.add_argument("--only", default="", metavar="TEXT", help="measure only the rows whose label has this text")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    with torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
        reference, profile = Reference(), Path(temporary, "profile.safetensors")
        chosen = [quantizer for quantizer in quantizers(profile) if arguments.only in quantizer.label]
        if any("profile" in quantizer.label for quantizer in chosen):
            with loadquant.record(reference.model) as recording:
                for window in recorded_windows(reference.folder, RECORDED_TOKENS):
                    reference.model.model(window)
            recording.save(profile)
        print_header("Quantizer", "Memory", "KL divergence", "Load time", "To the first token")
        for quantizer in chosen:
            try:
                import_module(quantizer.package)
            except ImportError as error:
                print(f"Skipped {quantizer.label}: {error}", file=sys.stderr)
            else:
                print_row(quantizer.label, *measure(quantizer, reference, arguments.rounds))


if __name__ == "__main__":
    main()
