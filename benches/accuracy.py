"""Measures each format's weight error and KL divergence from the BF16 model, as the format's engine decodes it.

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
SCORED_TOKENS = 256  # Of each window.
GROUPED = ["w6a8", "w5a8", "w4a8", "w3a8"]
COMFY = ["int8-convrot", "int8", "fp8", "mxfp8", "fp8-e5m2", *GROUPED[:3], "nvfp4", "int4-convrot", "w3a8"]
ENGINE = ["fp8-channel", "mxfp8", "int8", "nvfp4", "w4a16", "mxfp4"]
SEARCHED = ["nvfp4", "int4-convrot", *GROUPED]

# The engines' decoders are the ones that the tests use.
sys.path.insert(0, str(ROOT / "tests" / "python"))
kitchen, engines = importlib.import_module("kitchen"), importlib.import_module("engines")

Weights = dict[str, torch.Tensor]


def download(model: str) -> Path:
    # The files are named one by one, because not every mirror of the hub lists a model's files.
    names = ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"]
    paths = [hf_hub_download(model, name) for name in names]
    return Path(paths[0]).parent


def converted(report: loadquant.Report) -> list[str]:
    return [layer["name"].removesuffix(".weight") for layer in report.layers if layer["format"]]


def round_trip(weights: Weights, format: str, scales: str = "search", **options: Any) -> Weights:
    """Quantizes the layers that the model's recipe selects, and returns them as their engine decodes them.

    The result also has the `pre_quant_scale` of each smoothed layer.
    """
    state = dict(weights)
    dialect = "comfy" if format in COMFY else "compressed-tensors"
    # Without `checked`, T5-base would not be quantized, because ComfyUI cannot load it that way.
    options |= {"format": format, "scales": scales, "dialect": dialect, "target": "none", "checked": True}
    report = loadquant.quantize_state_dict(state, **options)
    if dialect == "comfy":
        factors = {key: tensor for key, tensor in state.items() if key.endswith(".pre_quant_scale")}
        return {f"{layer}.weight": kitchen.decode(state, layer) for layer in converted(report)} | factors
    decode = engines.decode_compressed_tensors
    return {f"{layer}.weight": decode(state, layer, report.config) for layer in converted(report)}


def weight_error(decoded: Weights, weights: Weights) -> float:
    difference = sum(float((decoded[name].float() - weights[name].float()).square().sum()) for name in decoded)
    return float((difference / sum(float(weights[name].float().square().sum()) for name in decoded)) ** 0.5)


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

    def __init__(self, tokens: int = SCORED_TOKENS) -> None:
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
    weights, rows = reference.weights, {row["name"]: row for row in loadquant.formats()}
    print_header("Format", "Size, % of BF16", "Expected quality", "KL", "Weight error", "With `absmax`")
    for format in COMFY:
        decoded = round_trip(weights, format)
        # Not strict, because the file lacks the output layer, which is tied to the embedding.
        reference.model.load_state_dict(weights | decoded, strict=False)
        absmax = f"{weight_error(round_trip(weights, format, 'absmax'), weights):.1%}" if format in SEARCHED else ""
        described = f"{rows[format]['size']:.0%}", rows[format]["quality"]
        divergence, error = reference.divergence(reference.model), weight_error(decoded, weights)
        print_row(f"`{format}`", *described, f"{divergence:.3f}", f"{error:.1%}", absmax)


def encoders_table() -> None:
    """Compares the weight error with that of comfy-kitchen's encoder. That is slow, so it gets every eighth layer."""
    weights = load_file(download(SMOLLM) / "model.safetensors")
    print_header("Format", "loadquant", "comfy-kitchen")
    for format in [*GROUPED, "nvfp4"]:
        ours = dict(list(round_trip(weights, format).items())[::8])
        theirs = {name: kitchen.decode(kitchen.encode("layer", weights[name], format), "layer") for name in ours}
        print_row(f"`{format}`", *(f"{weight_error(decoded, weights):.2%}" for decoded in (ours, theirs)))


def transformers_table() -> None:
    reference = Reference()
    print_header("Format", "Activations", "KL", "Weight error")
    for format in ENGINE:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "model"
            report = loadquant.convert(reference.folder, folder, format=format, engine="transformers", target="none")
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
            print_row(f"`{format}`", activations, f"{divergence:.3f}", f"{error:.1%}")


def main() -> None:
    tables = {"comfy": comfy_table, "transformers": transformers_table, "encoders": encoders_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    with torch.no_grad():
        for name in parser.parse_args().tables:
            tables[name]()


if __name__ == "__main__":
    main()
