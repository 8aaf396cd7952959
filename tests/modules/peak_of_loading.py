"""Prints the peak anonymous memory while diffusers or transformers loads a model. Run it in its own process."""

import ctypes
import gc
import json
import re
import sys
import threading
from pathlib import Path

import diffusers
import torch
import transformers
from diffusion_models import FLUX

from loadquant import LoadquantConfig


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def write(library, folder, width):
    with torch.device("meta"):
        if library == "diffusers":
            model = diffusers.FluxTransformer2DModel(
                **FLUX.config | {"num_attention_heads": width // 64, "num_layers": 4}
            )
        else:
            sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 12, "vocab_size": 256}
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))
    for parameter in model.bfloat16().to_empty(device="cpu").parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-1]))
    model.save_pretrained(folder)
    return type(model), max(parameter.nbytes for parameter in model.parameters())


def main(library, folder):
    config = LoadquantConfig("int8-convrot", target="none")
    # A first, small load imports what a load needs.
    kind, _ = write(library, folder / "small", 256)
    kind.from_pretrained(folder / "small", quantization_config=config)
    _, layer = write(library, folder / "large", 1024)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Prevent the load from reusing memory that was freed after writing the model.
    samples, done = [anonymous_bytes()], threading.Event()

    def watch():
        while not done.wait(0.0005):
            samples.append(anonymous_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    model = kind.from_pretrained(folder / "large", dtype=torch.bfloat16, quantization_config=config)
    done.set()
    watcher.join()
    sizes = {"source": model.loadquant_report.bytes_before, "quantized": model.loadquant_report.bytes_after}
    print(json.dumps({"peak": max(samples) - samples[0], "layer": layer, **sizes}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
