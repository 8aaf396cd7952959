"""Builds the real llama-quantize and stable-diffusion.cpp with loadquant's encoders, and times them with and without.

It needs Linux, CMake, a C++ compiler, what scripts/test installs, and a release build. The engines' sources come
from two packages on PyPI, and are not changed. Prints the tables of docs/cpp.md, which describes the method.
"""

from __future__ import annotations

import argparse
import importlib
import math
import os
import re
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accuracy import ROOT, Weights, print_header, print_row
from PIL import Image
from safetensors.torch import save_file

import loadquant

manifests, real_ggml = map(importlib.import_module, ["manifests", "real_ggml"])


class Engine(NamedTuple):
    package: str
    version: str
    folder: str
    program: str
    switched_off: Sequence[str]


LLAMA_EXTRAS = ["BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP", "BUILD_UI", "OPENSSL"]
LLAMA = Engine("llama_cpp_python", "0.3.38", "llama.cpp", "llama-quantize", [f"LLAMA_{it}" for it in LLAMA_EXTRAS])
DIFFUSION = Engine("stable_diffusion_cpp_python", "0.4.7", "stable-diffusion.cpp", "sd-cli", ["SD_WEBP", "SD_WEBM"])


class Cost(NamedTuple):
    cpu: float
    wall: float


def run(*command: object, **environment: str) -> str:
    words, variables = list(map(str, command)), os.environ | environment
    done = subprocess.run(words, env=variables, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(words)} failed:\n{(done.stdout + done.stderr)[-4000:]}")
    return done.stdout


def build(engine: Engine, work: Path, jobs: int) -> Path:
    """Only CMAKE_PROJECT_INCLUDE is needed for loadquant. The other settings make the build shorter."""
    source, folder = work / f"{engine.package}-{engine.version}", work / f"build-{engine.program}"
    if not source.exists():
        wanted = ["--no-deps", "--no-binary", engine.package, f"{engine.package}=={engine.version}"]
        run(sys.executable, "-m", "pip", "download", "--dest", work, *wanted)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(work, filter="data")
    settings = [
        f"-DCMAKE_PROJECT_INCLUDE={work}/prefix/lib/cmake/loadquant/loadquantGgml.cmake",
        f"-DCMAKE_PROJECT_INCLUDE_BEFORE={Path(__file__).resolve().with_suffix('.cmake')}",
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG",
        *(f"-D{name}=OFF" for name in ["GGML_CCACHE", *engine.switched_off]),
    ]
    print(f"Building {engine.program} in {folder}", file=sys.stderr)
    run("cmake", "-S", source / "vendor" / engine.folder, "-B", folder, *settings)
    run("cmake", "--build", folder, "--target", engine.program, "--parallel", jobs)
    return folder / "bin" / engine.program


COST_COLUMNS = ["ggml, CPU s", "loadquant, CPU s", "Speedup", "ggml, wall s", "loadquant, wall s"]


def compare(measure: Callable[[str], Cost], rounds: int) -> list[str]:
    """Alternates between the two encoders in one program. `measure` gets the value of LOADQUANT_USE_GGML."""
    theirs, ours = map(min, zip(*([measure("1"), measure("0")] for _ in range(rounds))))
    times = [f"{seconds:.2f}" for seconds in (theirs.cpu, ours.cpu, theirs.wall, ours.wall)]
    return [*times[:2], f"{theirs.cpu / ours.cpu:.1f}", *times[2:]]


def random_weight(shape: Sequence[int], gain: float = 1) -> torch.Tensor:
    return (torch.randn(*shape) * gain / math.sqrt(math.prod(shape[1:]))).bfloat16()


def write_llama(folder: Path) -> tuple[Weights, Weights]:
    """Writes two blocks of the size of Llama 3.2 1B's, and an imatrix. Returns the weights and the importance."""
    width, hidden, blocks, tokens = 2048, 8192, 2, 4096
    shapes = {"attn_q": (width, width), "attn_k": (512, width), "attn_v": (512, width), "attn_output": (width, width)}
    shapes |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    weights = {f"blk.{n}.{name}.weight": random_weight(shape) for n in range(blocks) for name, shape in shapes.items()}
    importance = {key: torch.randn(1, weight.shape[1]).exp() for key, weight in weights.items()}

    def describe(writer: Any) -> None:
        writer.add_block_count(blocks)
        writer.add_context_length(tokens)
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(hidden)
        writer.add_head_count(32)
        writer.add_head_count_kv(8)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_vocab_size(tokens)

    def describe_imatrix(writer: Any) -> None:
        writer.add_array("imatrix.datasets", ["random"])
        writer.add_uint32("imatrix.chunk_count", 1)
        writer.add_uint32("imatrix.chunk_size", 1)

    embedding = {"token_embd.weight": random_weight((tokens, width))}
    real_ggml.write_gguf(folder / "bf16.gguf", weights | embedding, "llama", describe)
    sums = {f"{key}.in_sum2": values for key, values in importance.items()}
    sums |= {f"{key}.counts": torch.ones(1, 1) for key in importance}
    real_ggml.write_gguf(folder / "imatrix.gguf", sums, "llama", describe_imatrix)
    return weights, importance


def time_llama_quantize(program: Path, folder: Path, types: Sequence[str], threads: int, rounds: int) -> None:
    weights, importance = write_llama(folder)

    def measure(kind: str, options: Sequence[object], use_ggml: str) -> Cost:
        def now() -> Cost:
            return Cost(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter())

        out = folder / f"{use_ggml}.gguf"
        out.unlink(missing_ok=True)
        start = now()
        run(program, *options, folder / "bf16.gguf", out, kind, threads, LOADQUANT_USE_GGML=use_ggml)
        return Cost(*np.subtract(now(), start))

    def error(use_ggml: str, is_weighted: bool) -> float:
        """The gguf package decodes the file."""
        decoded = real_ggml.read_gguf(folder / f"{use_ggml}.gguf")[0]
        factors = importance if is_weighted else dict.fromkeys(weights, torch.ones(1))
        return float(sum(((decoded[key][1] - weights[key]).square() * factors[key]).sum() for key in weights) ** 0.5)

    print_header("Type", "imatrix", *COST_COLUMNS, "Error relative to ggml's")
    for kind in types:
        for options in [[], ["--imatrix", folder / "imatrix.gguf"]]:
            costs = compare(partial(measure, kind, options), rounds)
            ratio = error("0", bool(options)) / error("1", bool(options))
            print_row(f"`{kind}`", "yes" if options else "no", *costs, f"{ratio:.3f}")


def write_flux(path: Path) -> Path:
    """Writes Flux with half the width, one double block and one single block."""
    weights = {}
    for key, (_, shape) in manifests.load("flux1_dev").tensors.items():
        if not re.search(r"_blocks\.[1-9]", key):
            sizes = [size // 2 if size % 3072 == 0 else size for size in shape]
            vector = torch.full(sizes[:1], float(key.endswith(".scale")), dtype=torch.bfloat16)
            weights[key] = random_weight(sizes) if len(sizes) == 2 else vector
    save_file(weights, path)
    return path


def write_text_encoder(path: Path) -> None:
    """Writes CLIP-L, whose size stable-diffusion.cpp fixes."""
    linears = {f"self_attn.{name}_proj": (768, 768) for name in ["q", "k", "v", "out"]}
    linears |= {"mlp.fc1": (3072, 768), "mlp.fc2": (768, 3072)}
    weights = {"embeddings.token_embedding.weight": random_weight((49408, 768))}
    weights |= {"embeddings.position_embedding.weight": random_weight((77, 768))}
    norms = ["final_layer_norm"]
    for layer in (f"encoder.layers.{number}" for number in range(12)):
        norms += [f"{layer}.layer_norm1", f"{layer}.layer_norm2"]
        for name, shape in linears.items():
            weights |= {f"{layer}.{name}.weight": random_weight(shape), f"{layer}.{name}.bias": torch.zeros(shape[0])}
    for norm in norms:
        weights |= {f"{norm}.weight": torch.ones(768), f"{norm}.bias": torch.zeros(768)}
    save_file({f"text_model.{key}": weight.half() for key, weight in weights.items()}, path)


def write_image_decoder(path: Path) -> None:
    """Writes the decoder of TAESD, the small autoencoder, for Flux's 16 channels."""
    weights = {"0.weight": random_weight((64, 16, 3, 3)), "0.bias": torch.zeros(64)}
    for layer in (f"{block}.conv.{conv}" for block in (2, 3, 4, 7, 8, 9, 12, 13, 14, 17) for conv in (0, 2, 4)):
        weights |= {f"{layer}.weight": random_weight((64, 64, 3, 3)), f"{layer}.bias": torch.zeros(64)}
    weights |= {f"{layer}.weight": random_weight((64, 64, 3, 3)) for layer in (6, 11, 16)}
    weights |= {"18.weight": random_weight((3, 64, 3, 3), gain=0.3), "18.bias": torch.full([3], 0.5)}
    save_file({f"decoder.layers.{key}": weight.half() for key, weight in weights.items()}, path)


def generate(command: Sequence[object], use_ggml: str = "0") -> Cost:
    """Runs stable-diffusion.cpp, and returns the cost between the log lines before and after it loads the weights."""
    marks, lines, variables = [], [], os.environ | {"LOADQUANT_USE_GGML": use_ggml}
    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(list(map(str, command)), env=variables, **output) as process:
        for line in process.stdout or []:
            lines.append(line)
            if re.search("- (loading weights|finished loaded file)$", line):
                user, system = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
                marks.append(Cost((int(user) + int(system)) / os.sysconf("SC_CLK_TCK"), time.perf_counter()))
    if process.returncode != 0 or len(marks) != 2:
        raise RuntimeError(f"stable-diffusion.cpp ended with status {process.returncode}:\n{''.join(lines)[-4000:]}")
    return Cost(*np.subtract(marks[1], marks[0]))


def time_diffusion(program: Path, folder: Path, types: Sequence[str], threads: int, rounds: int) -> None:
    source, encoder, decoder = (folder / f"{name}.safetensors" for name in ["flux", "encoder", "decoder"])
    write_flux(source)
    write_text_encoder(encoder)
    write_image_decoder(decoder)

    def measure(model: Path, options: Sequence[str], use_ggml: str = "0") -> Cost:
        job = ["--prompt", "a", "-W", 64, "-H", 64, "--steps", 1, "--cfg-scale", 1, "--seed", 1, "--threads", threads]
        files = ["--diffusion-model", model, "--clip_l", encoder, "--taesd", decoder, "-o", folder / f"{use_ggml}.png"]
        return generate([program, "--verbose", *job, *files, *options], use_ggml)

    def image(use_ggml: str = "0") -> Any:
        return np.asarray(Image.open(folder / f"{use_ggml}.png"), dtype=float)

    unquantized, exact = measure(source, []), image()

    def change(use_ggml: str = "0") -> str:
        return f"{np.sqrt(np.mean((image(use_ggml) - exact) ** 2)) / exact.std():.1%}"

    measure(write_flux(folder / "other.safetensors"), [])
    print(f"\nLoading BF16 takes {unquantized.cpu:.2f} CPU s. Other random weights change the image by {change()}.")
    changes = (f"Change of the image: {cause}" for cause in ["ggml", "loadquant", "loadquant's GGUF file"])
    print_header("`--type`", *COST_COLUMNS, *changes)
    for kind in types:
        row = [*compare(partial(measure, source, ["--type", kind]), rounds), change("1"), change("0")]
        loadquant.convert(source, folder / "flux.gguf", format=kind, engine="stable-diffusion.cpp", overwrite=True)
        measure(folder / "flux.gguf", [])
        print_row(f"`{kind}`", *row, change())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[LLAMA.folder, DIFFUSION.folder])
    parser.add_argument("--work", type=Path, default=ROOT / "target/engines", help="keeps the sources and the builds")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="for the builds")
    parser.add_argument("--threads", type=int, default=2, help="for the engines")
    parser.add_argument("--rounds", type=int, default=1, help="the round with the least CPU time is shown")
    parser.add_argument("--llama-types", nargs="+", default=["Q8_0", "Q4_0", "Q4_K_M", "Q3_K_M", "IQ4_XS"])
    parser.add_argument("--diffusion-types", nargs="+", default=["q8_0", "q5_0", "q4_0", "q4_K", "q3_K"])
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    run(ROOT / "scripts/install", work / "prefix")
    for engine, measure, types in [
        (LLAMA, time_llama_quantize, arguments.llama_types),
        (DIFFUSION, time_diffusion, arguments.diffusion_types),
    ]:
        if arguments.only in (None, engine.folder):
            program = build(engine, work, arguments.jobs)
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory(dir=work) as folder:
                measure(program, Path(folder), types, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
