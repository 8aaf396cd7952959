"""Measures real models whose size is mostly embeddings, convolutions, `Conv1D` layers or stacked experts.

Each row is one `from_pretrained`, in a process of its own. A quantizer that is not installed is skipped.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import pydoc_data.topics
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module, util
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from accuracy import ROOT, SMOLLM, print_header, print_row
from modules import fast_matmuls, held_bytes

import loadquant

PEERS = ["sdnq int8", "sdnq uint4", "bitsandbytes int8", "bitsandbytes nf4"]
QUESTION = "In one sentence, why is the sky blue?"


class Subject(NamedTuple):
    repository: str
    loader: Any
    dtype: torch.dtype
    settings: list[str]  # A loadquant budget or format, or one of PEERS.
    output: Callable[[Any, str, int], torch.Tensor]  # Given the model, its repository and a number of tokens.
    has_logits: bool = True


def token_ids(repository: str, count: int) -> torch.Tensor:
    """Returns two windows of text, one legal and one technical."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    texts = (ROOT / "LICENSE-APACHE").read_text(), pydoc_data.topics.topics["compound"]
    return torch.tensor([tokenizer(" ".join(text.split())[: 8 * count]).input_ids[:count] for text in texts])


def first_output(model: Any, repository: str, count: int) -> Any:
    return model(token_ids(repository, count))[0]


def speech_logits(model: Any, repository: str, count: int) -> Any:
    """The audio is a rising tone with noise, and the decoder reads text."""
    seconds = torch.arange(5 * 16_000) / 16_000
    audio = torch.sin(2000 * seconds**2) + 0.1 * torch.randn(len(seconds), generator=torch.Generator().manual_seed(0))
    extractor = transformers.WhisperFeatureExtractor()  # type: ignore[no-untyped-call]
    features = extractor(audio.numpy(), sampling_rate=16_000, return_tensors="pt")
    return model(features.input_features, decoder_input_ids=token_ids(repository, min(count, 448))[:1]).logits


def predicted_noise(model: Any, *_: object) -> Any:
    """The inputs are smooth random images, with as much noise as four steps of the schedule have."""
    random, steps = torch.Generator().manual_seed(0), torch.tensor([50, 300, 600, 950])
    images = torch.nn.functional.interpolate(torch.rand(4, 3, 6, 6, generator=random) * 2 - 1, 32, mode="bicubic")
    noisy = diffusers.DDPMScheduler().add_noise(images, torch.randn(images.shape, generator=random), steps)  # type: ignore[attr-defined,no-untyped-call]
    return model(noisy, steps).sample


_CAUSAL, _F32, _SMALL = transformers.AutoModelForCausalLM, torch.float32, ["30%", *PEERS]
SUBJECTS = {
    "gpt2": Subject("openai-community/gpt2", _CAUSAL, _F32, _SMALL, first_output),
    "minilm": Subject(
        "sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, _F32, _SMALL, first_output, False
    ),
    "whisper": Subject(
        "openai/whisper-tiny", transformers.WhisperForConditionalGeneration, _F32, _SMALL, speech_logits
    ),
    "ddpm": Subject("google/ddpm-cifar10-32", diffusers.UNet2DModel, _F32, _SMALL, predicted_noise, False),
    "smollm": Subject(SMOLLM, _CAUSAL, torch.bfloat16, ["120MB", "100MB"], first_output),
    "granite": Subject("ibm-granite/granite-3.1-1b-a400m-instruct", _CAUSAL, torch.bfloat16, ["w4a8"], first_output),
}


def config_for(setting: str, subject: Subject) -> Any:
    package, _, kind = setting.partition(" ")
    if package == "sdnq":
        return import_module("sdnq").SDNQConfig(weights_dtype=kind, quant_conv=True, quant_embedding=True)
    if package == "bitsandbytes":
        library = diffusers if subject.loader is diffusers.UNet2DModel else transformers
        options = {"load_in_8bit": True} if kind == "int8" else {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
        return library.BitsAndBytesConfig(**options)
    # Naming the target skips the tests of the machine, which only the first load on it runs.
    if setting[0].isdigit():
        return loadquant.LoadquantConfig(budget=package, calibration=kind or None, target="none")
    return loadquant.LoadquantConfig(setting, target="none")


def anonymous_bytes() -> int:
    """Returns the memory that the process holds, without mapped files."""
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


@contextmanager
def sampled_memory() -> Iterator[list[int]]:
    # Memory that was freed before the fork would otherwise be reused without being counted.
    ctypes.CDLL(None).malloc_trim(0)
    samples, done = [anonymous_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(anonymous_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


class Result(NamedTuple):
    held: int
    seconds: float
    peak: int
    output: Any
    answer: str


@torch.no_grad()
def measure(name: str, setting: str | None, tokens: int) -> Result:
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    subject = SUBJECTS[name]
    options = {} if setting is None else {"quantization_config": config_for(setting, subject)}
    options["torch_dtype" if subject.loader is diffusers.UNet2DModel else "dtype"] = subject.dtype
    with sampled_memory() as samples:
        start = time.perf_counter()
        model = subject.loader.from_pretrained(subject.repository, **options)
        seconds = time.perf_counter() - start
    held, answer = held_bytes(model), ""
    # The outputs are computed in float32, so that BF16's own rounding is not counted.
    if subject.dtype != torch.float32:
        torch.nn.Module.float(model)
    with fast_matmuls():
        output = subject.output(model, subject.repository, tokens).float().numpy()
        if name == "granite" and setting is not None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(subject.repository)
            chat = f"<|start_of_role|>user<|end_of_role|>{QUESTION}<|end_of_text|>\n"
            prompt = tokenizer(chat + "<|start_of_role|>assistant<|end_of_role|>", return_tensors="pt")
            ids = model.generate(**prompt, max_new_tokens=24, do_sample=False)
            answer = str(tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))
    return Result(held, seconds, max(samples) - samples[0], output, answer)


def in_own_process(name: str, setting: str | None, tokens: int) -> Result:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, name, setting, tokens).result()


def error_of(output: torch.Tensor, expected: torch.Tensor, has_logits: bool) -> str:
    if not has_logits:
        return f"{(output - expected).norm() / expected.norm():.2%} (L2)"
    # As in accuracy.py, the first half of each window is only context.
    ours, theirs = (logits[:, logits.shape[1] // 2 :].log_softmax(-1) for logits in (output, expected))
    return f"{(theirs.exp() * (theirs - ours)).sum(-1).mean():.4f} (KL)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SUBJECTS), help=f"any of: {', '.join(SUBJECTS)}")
    parser.add_argument("--tokens", type=int, default=512, help="the length of each of the two texts")
    parser.add_argument(
        "--settings", nargs="+", help='budgets or formats instead of the usual rows. "100MB auto" is calibrated'
    )
    arguments = parser.parse_args()
    # A forked process cannot use its parent's threads, so the parent must start none.
    threads = torch.get_num_threads()
    print_header("Model", "Quantizer", "Memory", "Share", "Output error", "Load time", "Peak while loading")
    for name in arguments.models:
        subject, original = SUBJECTS[name], in_own_process(name, None, arguments.tokens)
        for setting in arguments.settings or subject.settings:
            if setting in PEERS and util.find_spec(setting.split()[0]) is None:
                print(f"Skipped {setting}, which is not installed", file=sys.stderr)
                continue
            label = setting if setting in PEERS else f"**loadquant** {setting}"
            try:
                result = in_own_process(name, setting, arguments.tokens)
            except Exception as failure:
                if setting not in PEERS:
                    raise
                print_row(name, label, f"fails with {type(failure).__name__}", *[""] * 4)
                continue
            torch.set_num_threads(1)
            error = error_of(torch.from_numpy(result.output), torch.from_numpy(original.output), subject.has_logits)
            torch.set_num_threads(threads)
            sizes = f"{result.held / 1e6:.1f} MB", f"{result.held / original.held:.1%}"
            print_row(name, label, *sizes, error, f"{result.seconds:.1f} s", f"{result.peak / 1e6:.0f} MB")
            if result.answer:
                print(f"{QUESTION} {result.answer!r}", file=sys.stderr)


if __name__ == "__main__":
    main()
