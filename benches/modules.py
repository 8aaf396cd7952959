"""Compares loadquant with other quantizers on SmolLM2-135M-Instruct, each through transformers' `from_pretrained`.

Prints the table of README.md, and draws its chart. docs/accuracy.md describes the method. A quantizer that is not
installed is skipped.
"""

from __future__ import annotations

import argparse
import gc
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from accuracy import Reference, print_header, print_row
from chart import draw_divergence
from subjects import recorded_windows

import loadquant

BUDGETS = ["140MB", "120MB", "100MB", "85MB"]
GPTQ_TOKENS = 4096


class Quantizer(NamedTuple):
    """`config` makes the `quantization_config`. It is only called if `package` can be imported."""

    name: str
    setting: str
    package: str
    config: Callable[[], Any]
    # Quantizes the model in the first folder and saves it in the second, if the quantizer does not work while loading.
    convert: Callable[[Path, Path], None] | None = None


def convert_with_gptq(source: Path, output: Path, **options: str) -> None:
    """INT4 in groups of 64, because the usual 128 does not divide this model's width."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
    groups = {"linear": {"targets": ["Linear"], "weights": weights | options}}
    recipe = import_module("llmcompressor.modifiers.quantization").GPTQModifier(
        config_groups=groups, ignore=["lm_head"]
    )
    batches: Any = [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in recorded_windows(source, GPTQ_TOKENS)
    ]
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    import_module("llmcompressor").oneshot(model=model, dataset=loader, recipe=recipe)
    model.to(torch.bfloat16).save_pretrained(output, save_compressed=True)


def convert_to_w4a16(source: Path, output: Path, calibrated: bool = False) -> None:
    """Writes the layout of `convert_with_gptq`, and calibrates on the same tokens."""
    profile = output.with_name("profile.safetensors") if calibrated else None
    if profile is not None:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        with loadquant.record(model) as recording:
            for window in recorded_windows(source, GPTQ_TOKENS):
                model.model(window)
        recording.save(profile)
    loadquant.convert(source, output, format="w4a16", profile=profile)


def int4_quantizers() -> list[Quantizer]:
    def row(name: str, setting: str, package: str, convert: Callable[[Path, Path], None]) -> Quantizer:
        return Quantizer(name, setting, package, lambda: None, convert)

    return [
        row("loadquant", "w4a16", "loadquant", convert_to_w4a16),
        row("loadquant, calibrated", "w4a16", "loadquant", partial(convert_to_w4a16, calibrated=True)),
        row("llm-compressor", "GPTQ", "llmcompressor", convert_with_gptq),
        row("llm-compressor", "GPTQ, MSE observer", "llmcompressor", partial(convert_with_gptq, observer="mse")),
    ]


def quantizers() -> list[Quantizer]:
    def ours(**options: Any) -> Quantizer:
        name = "loadquant, calibrated" if "calibration" in options else "loadquant"
        setting = options.get("format") or f"budget {options['budget']}"
        return Quantizer(name, setting, "loadquant", lambda: loadquant.LoadquantConfig(**options))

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
        Quantizer("None", "BF16", "transformers", lambda: None),
        ours(format="int8-convrot"),
        *(ours(budget=budget) for budget in BUDGETS),
        *(ours(budget=budget, calibration="auto") for budget in BUDGETS),
        Quantizer("torchao", "INT8", "torchao", torchao_int8),
        Quantizer("torchao", "INT4", "torchao", torchao_int4),
        Quantizer("quanto", "INT8", "optimum.quanto", quanto("int8")),
        Quantizer("quanto", "INT4", "optimum.quanto", quanto("int4")),
        Quantizer("bitsandbytes", "INT8", "bitsandbytes", bitsandbytes(load_in_8bit=True)),
        Quantizer("bitsandbytes", "NF4", "bitsandbytes", nf4),
        Quantizer("SDNQ", "INT8", "sdnq", sdnq("int8")),
        Quantizer("SDNQ", "UINT4", "sdnq", sdnq("uint4")),
        Quantizer("llm-compressor", "GPTQ INT4", "llmcompressor", lambda: None, convert_with_gptq),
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


def timed_load(quantizer: Quantizer, folder: Path) -> tuple[Any, float]:
    gc.collect()
    start = time.perf_counter()
    # Passing None would make transformers ignore a saved model's own config.
    options = {} if (config := quantizer.config()) is None else {"quantization_config": config}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cpu", **options)
    return model, time.perf_counter() - start


class Result(NamedTuple):
    megabytes: float
    divergence: float
    load_seconds: float
    calibration_seconds: float | None


def measure(quantizer: Quantizer, reference: Reference, rounds: int, temporary: Path) -> Result:
    folder, start = reference.folder, time.perf_counter()
    if quantizer.convert is not None:
        quantizer.convert(reference.folder, folder := Path(tempfile.mkdtemp(dir=temporary), "converted"))
    model = timed_load(quantizer, folder)[0]
    first, size = time.perf_counter() - start, held_bytes(model)
    with fast_matmuls():
        divergence = reference.divergence(model)
    del model
    # The first load of any other quantizer is not reported. It includes imports and loadquant's tests of the machine.
    is_calibrated = quantizer.convert is not None or "calibrated" in quantizer.name
    seconds = statistics.median(timed_load(quantizer, folder)[1] for _ in range(rounds))
    return Result(size / 1e6, divergence, seconds, first if is_calibrated else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="timed loads of each; the median counts")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="measure only the quantizers whose name has this text"
    )
    parser.add_argument("--int4", action="store_true", help="compare w4a16 folders with GPTQ's, in the same layout")
    parser.add_argument("--chart", type=Path, help="where to write an SVG chart of divergence against size")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    with torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
        os.environ["XDG_CACHE_HOME"] = temporary  # The first calibrated load must find no profile.
        reference = Reference()
        print_header("Quantizer", "Setting", "Memory", "KL divergence", "Load time", "First time")
        listed = int4_quantizers() if arguments.int4 else quantizers()
        for quantizer in (quantizer for quantizer in listed if arguments.only in quantizer.name):
            try:
                import_module(quantizer.package)
            except ImportError as error:
                print(f"Skipped {quantizer.name}: {error}", file=sys.stderr)
                continue
            size, divergence, seconds, first = measure(quantizer, reference, arguments.rounds, Path(temporary))
            times = f"{seconds:.1f} s", "" if first is None else f"{first:.0f} s"
            print_row(quantizer.name, quantizer.setting, f"{size:.0f} MB", divergence, *times)
            if quantizer.name != "None":
                points[quantizer.name].append((size, divergence))
    if arguments.chart:
        draw_divergence(arguments.chart, points)


if __name__ == "__main__":
    main()
