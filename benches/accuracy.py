"""Each format's weight error and KL divergence from the BF16 model, as the format's consumer decodes it.

Prints the tables of docs/accuracy.md, which describes the method.
"""

from __future__ import annotations

import argparse
import importlib
import pydoc_data.topics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import loadquant

ROOT = Path(__file__).resolve().parent.parent
SMOLLM, FLAN_T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-base"
WINDOW, WINDOWS_PER_TEXT = 512, 2
GROUPED = ["w6a8", "w5a8", "w4a8", "w3a8"]
COMFY = ["fp8", "fp8-e5m2", "mxfp8", "int8", "int8-convrot", "nvfp4", "int4-convrot", *GROUPED]
ENGINE = ["fp8-channel", "fp8-block", "mxfp8", "int8", "nvfp4", "mxfp4"]
SEARCHED = ["nvfp4", "int4-convrot", *GROUPED, "mxfp4"]

# The consumers' decoders are the ones that the tests use.
sys.path.insert(0, str(ROOT / "tests" / "python"))
kitchen, engines = importlib.import_module("kitchen"), importlib.import_module("engines")

Weights = dict[str, torch.Tensor]


def download(model: str) -> Path:
    # By name, since not every mirror of the hub lists a model's files.
    names = ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"]
    paths = [hf_hub_download(model, name) for name in names]
    return Path(paths[0]).parent


def converted(report: loadquant.Report) -> list[str]:
    return [layer["name"].removesuffix(".weight") for layer in report.layers if layer["format"]]


def round_trip(weights: Weights, format: str, scales: str = "search", **options: Any) -> Weights:
    """The layers that the model's recipe converts to `format`, as their consumer decodes them."""
    state = dict(weights)
    dialect = "comfy" if format in COMFY else "compressed-tensors"
    # Without `checked`, T5-base would stay as it is, because ComfyUI does not load it quantized.
    options |= {"format": format, "scales": scales, "dialect": dialect, "target": "none", "checked": True}
    report = loadquant.quantize_state_dict(state, **options)
    if dialect == "comfy":
        return {f"{layer}.weight": kitchen.decode(state, layer) for layer in converted(report)}
    decode = engines.decode_compressed_tensors
    return {f"{layer}.weight": decode(state, layer, report.config) for layer in converted(report)}


def weight_error(decoded: Weights, weights: Weights) -> float:
    difference = sum(float((decoded[name].float() - weights[name].float()).square().sum()) for name in decoded)
    return float((difference / sum(float(weights[name].float().square().sum()) for name in decoded)) ** 0.5)


def scale_rules(format: str) -> list[str]:
    return ["absmax", "search"] if format in SEARCHED else ["absmax"]


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def scored_windows(folder: Path) -> torch.Tensor:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    texts = [
        " ".join(text.split())[:10_000]
        for text in ((ROOT / "LICENSE-APACHE").read_text(), pydoc_data.topics.topics["types"])
    ]
    tokens = [tokenizer(text, verbose=False).input_ids[: WINDOW * WINDOWS_PER_TEXT] for text in texts]
    return torch.tensor(tokens).reshape(-1, 1, WINDOW)


class Reference:
    """SmolLM2 with its BF16 weights, run in F32. It is scored on the first `tokens` of each window."""

    def __init__(self, tokens: int = WINDOW) -> None:
        self.folder = download(SMOLLM)
        self.weights = load_file(self.folder / "model.safetensors")
        self.model: Any = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        self.windows = scored_windows(self.folder)[..., :tokens]
        self.expected = [self.model(window).logits.log_softmax(-1) for window in self.windows]

    def divergence(self, model: Any) -> float:
        """The mean over tokens of KL(reference || model), in nats."""
        total = 0.0
        for window, expected in zip(self.windows, self.expected):
            actual = model(window).logits.float().log_softmax(-1)
            total += float((expected.exp() * (expected - actual)).sum())
        return total / self.windows.numel()


def comfy_table() -> None:
    reference = Reference()
    print_header("format", "scales", "layers", "weight error", "KL")
    for format in COMFY:
        for scales in scale_rules(format):
            decoded = round_trip(reference.weights, format, scales)
            # Not strict, because the file lacks the output layer, which is tied to the embedding.
            reference.model.load_state_dict(reference.weights | decoded, strict=False)
            error = weight_error(decoded, reference.weights)
            print_row(format, scales, len(decoded), error, reference.divergence(reference.model))


def grouped_table() -> None:
    """The weight error beside that of comfy-kitchen's encoder, on every eighth layer: it is slow."""
    print_header("model", "format", "layers", "loadquant", "comfy-kitchen", "ratio")
    for model in (SMOLLM, FLAN_T5):
        weights = load_file(download(model) / "model.safetensors")
        for format in GROUPED:
            ours = dict(list(round_trip(weights, format, "search").items())[::8])
            theirs = {name: kitchen.decode(kitchen.encode("layer", weights[name], format), "layer") for name in ours}
            errors = weight_error(ours, weights), weight_error(theirs, weights)
            print_row(model.partition("/")[2], format, len(ours), *errors, errors[0] / errors[1])


def transformers_table() -> None:
    reference = Reference()
    print_header("format", "scales", "activations", "layers", "weight error", "KL")
    for format in ENGINE:
        for scales in scale_rules(format):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch) / "model"
                report = loadquant.convert(
                    reference.folder, folder, format=format, scales=scales, dialect="compressed-tensors", target="none"
                )
                model: Any = AutoModelForCausalLM.from_pretrained(folder)
                # The first call decodes the weights to BF16. F32 arithmetic then adds no error of its own.
                model(reference.windows[0, :, :1])
                for parameter in model.parameters():
                    parameter.data = parameter.data.float()
                divergence = reference.divergence(model)
                decoded = {f"{layer}.weight": model.get_submodule(layer).weight for layer in converted(report)}
                assert report.config is not None
                activations = "8 bits" if report.config["config_groups"]["group_0"]["input_activations"] else "float"
                error = weight_error(decoded, reference.weights)
                print_row(format, scales, activations, len(decoded), error, divergence)


def search_table() -> None:
    print_header("model", "format", "layers", "absmax error", "search error", "ratio")
    for model in [SMOLLM, FLAN_T5]:
        weights = load_file(download(model) / "model.safetensors")
        for format in SEARCHED:
            errors = []
            for scales in scale_rules(format):
                decoded = round_trip(weights, format, scales)
                errors.append(weight_error(decoded, weights))
            print_row(model.partition("/")[2], format, len(decoded), *errors, f"{errors[1] / errors[0]:.3f}")


def main() -> None:
    tables = {
        "comfy": comfy_table,
        "transformers": transformers_table,
        "search": search_table,
        "grouped": grouped_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    with torch.no_grad():
        for name in parser.parse_args().tables:
            tables[name]()


if __name__ == "__main__":
    main()
