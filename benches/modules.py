"""The time from a BF16 folder to a model that has run, beside torchao and quanto, at 8 bits.

Prints the table of docs/modules.md, which describes the method.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from accuracy import SMOLLM, download, print_header, print_row
from optimum import quanto
from torchao import quantization as torchao

import loadquant


def load(folder: Path, config: object = None) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=config)


def afterwards(quantize: Callable[[Any], object]) -> Callable[[Path], Any]:
    def route(folder: Path) -> Any:
        model = load(folder)
        quantize(model.model.layers)
        return model

    return route


def with_quanto(layers: Any) -> None:
    quanto.quantize(layers, weights=quanto.qint8)
    quanto.freeze(layers)


def torchao_config() -> Any:
    return torchao.Int8WeightOnlyConfig()


ROUTES: dict[str, Callable[[Path], Any]] = {
    "`LoadquantConfig`, `int8`": lambda folder: load(folder, loadquant.LoadquantConfig("int8")),
    "`LoadquantConfig`, `int8-convrot`": lambda folder: load(folder, loadquant.LoadquantConfig("int8-convrot")),
    "`quantize_model`, `int8`": afterwards(lambda it: loadquant.quantize_model(it, format="int8", recipe="all-linear")),
    "`TorchAoConfig`": lambda folder: load(folder, transformers.TorchAoConfig(torchao_config())),
    "torchao's `quantize_`": afterwards(lambda it: torchao.quantize_(it, torchao_config())),
    "quanto's `quantize` and `freeze`": afterwards(with_quanto),
}


def write_wide_llama(folder: Path, layers: int) -> Path:
    """Blocks of Llama 3 8B's size, with random weights."""
    sizes: dict[str, Any] = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            transformers.LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=1024)
        )
    for parameter in model.bfloat16().to_empty(device="cpu").parameters():
        parameter.data.normal_(std=0.02)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def seconds(route: Callable[[Path], Any], folder: Path) -> tuple[float, float]:
    """Until the model is ready, and until it has given the logits of one token."""
    gc.collect()
    start = time.perf_counter()
    model = route(folder)
    ready = time.perf_counter()
    assert model(torch.tensor([[1]])).logits.isfinite().all()
    return ready - start, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4, help="of the wide model, at 436 MB each")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    with tempfile.TemporaryDirectory() as temporary:
        folders = [write_wide_llama(Path(temporary), arguments.layers), download(SMOLLM)]
        # The first round is left out: it has the imports and the machine test.
        rounds = [
            {
                name: [figure for folder in folders for figure in seconds(route, folder)]
                for name, route in ROUTES.items()
            }
            for _ in range(1 + arguments.rounds)
        ][1:]
    print_header("Route", "Wide Llama: ready", "Has run", "SmolLM2: ready", "Has run")
    for name in ROUTES:
        print_row(name, *(f"{statistics.median(column):.2f}" for column in zip(*(it[name] for it in rounds))))


if __name__ == "__main__":
    main()
