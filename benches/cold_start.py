"""Times `from_pretrained` at 4 bits from a file that is not cached, beside other quantizers and a plain BF16 load.

Each load runs in a new process, after its imports. It ends when all the model's weights are in memory. A quantizer that
is not installed is skipped. Prints a table of docs/performance.md. Linux only.
"""

from __future__ import annotations

import argparse
import mmap
import multiprocessing
import statistics
import sys
import tempfile
import time
from importlib import import_module, util
from pathlib import Path
from typing import Any

import torch
import transformers
from accuracy import download, print_header, print_row
from loading import evict, touch_free_memory
from modules import Quantizer, fast_matmuls, held_bytes, plain_tensors, quantizers, timed_load

import loadquant

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Four of Llama 3 8B's blocks.
WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "num_hidden_layers": 4}


def cases() -> list[Quantizer]:
    def ours(setting: str, **options: Any) -> Quantizer:
        return Quantizer("loadquant", setting, "loadquant", lambda: loadquant.LoadquantConfig(**options))

    plain, *others = [
        it for it in quantizers() if it.setting in ("BF16", "INT4", "NF4", "UINT4") and it.name != "quanto"
    ]
    # The other quantizers leave stacked experts in BF16.
    like_the_others = ours("`w4a8`, without the experts", format="w4a8", exclude="experts")
    return [plain, ours("`w4a8`", format="w4a8"), ours("`nvfp4`", format="nvfp4"), like_the_others, *others]


def write_wide_model(folder: Path) -> Path:
    config = transformers.AutoConfig.for_model("llama", vocab_size=4096, **WIDE)
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    noise = torch.randn(max(weight.numel() for weight in model.parameters())).mul_(0.02).bfloat16()
    state = {key: noise[: weight.numel()].view(weight.shape).clone() for key, weight in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=state)
    return folder


def cold_load(index: int, folder: Path, is_run: bool) -> tuple[float, float]:
    """Returns the seconds and the model's bytes. With `is_run`, it then checks that the model runs."""
    quantizer, weights = cases()[index], folder / "model.safetensors"
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    import_module(quantizer.package)
    quantizer.config()
    touch_free_memory(2 * weights.stat().st_size)
    evict(weights)
    start = time.perf_counter()
    model = timed_load(quantizer, folder)[0]
    # A weight that is left as it is stays mapped, and is read only when it is touched.
    for tensor in (tensor for weight in model.parameters() for tensor in plain_tensors(weight)):
        torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[:: mmap.PAGESIZE].sum()
    seconds, size = time.perf_counter() - start, held_bytes(model)
    with torch.no_grad(), fast_matmuls():
        if is_run and not model(torch.tensor([[1]])).logits.isfinite().all():
            raise RuntimeError(f"{quantizer.name}'s model gives a NaN or an infinity")
    return seconds, size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the table has their medians")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure; left as it was")
    parser.add_argument("--only", default="", metavar="TEXT", help="measure only the quantizers with this in the name")
    arguments = parser.parse_args()
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["cold_start", "transformers.modeling_utils"])
    print_header("Quantizer", "Granite", "Memory", "Wide model", "Memory")
    with (
        tempfile.TemporaryDirectory(prefix="loadquant-bench-", dir=arguments.folder) as temporary,
        processes.Pool(1, maxtasksperchild=1) as pool,
    ):
        folders = download(GRANITE), write_wide_model(Path(temporary))
        for index, quantizer in enumerate(cases()):
            if arguments.only not in quantizer.name or util.find_spec(quantizer.package) is None:
                print(f"Skipped {quantizer.name}", file=sys.stderr)
                continue
            cells = []
            for folder in folders:
                results = [pool.apply(cold_load, (index, folder, number == 0)) for number in range(arguments.rounds)]
                seconds, size = map(statistics.median, zip(*results))
                cells += [f"{seconds:.1f} s", f"{size / 1e6:.0f} MB"]
            print_row(f"{quantizer.name} {quantizer.setting}", *cells)


if __name__ == "__main__":
    main()
