"""Models are quantized on the GPU while transformers loads them, and then run there."""

import copy
import importlib.util
import operator
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from benchmark import seconds_of
from device import Gpu
from rows import Mismatch, Row, attempt

import loadquant

PACKED_MODEL = Path(__file__).resolve().with_name("model")
PACKAGES = ["transformers", "accelerate", "comfy_kitchen"]
FORMATS = ["int8-convrot", "w4a8", "nvfp4", "mxfp8"]
TEXT = (
    "The lighthouse stood on a rock two miles from the shore. Every evening the keeper climbed its stairs, cleaned the "
    "lamp, and wrote down the weather. In winter the boat came only once a month, so he kept a garden in boxes."
)
# The most by which the output may differ from that of the decoded weights, for each format in which the inputs are
# rounded too. A wrong layout or scale gives about 1.
LIMITS = {"int8-convrot": 0.15, "w4a8": 0.15, "mxfp8": 0.25, "nvfp4": 0.6, "svdquant": 0.6}


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


class Subject:
    """A model's folder, and an input for it."""

    def __init__(self, gpu: Gpu, folder: Path, tokens: torch.Tensor) -> None:
        import transformers

        architectures = transformers.AutoConfig.from_pretrained(folder).architectures or []
        generates = any(name.endswith(("CausalLM", "LMHeadModel")) for name in architectures)
        self.auto_class: Any = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
        self.gpu, self.folder, self.tokens = gpu, folder, tokens.to(gpu.torch_device)
        self.original, self.seconds_to_load = self.load()

    def load(self, **arguments: Any) -> tuple[Any, float]:
        start, device = time.perf_counter(), self.gpu.torch_device
        model = self.auto_class.from_pretrained(self.folder, dtype=torch.bfloat16, device_map=device, **arguments)
        self.gpu.synchronize()
        return model, time.perf_counter() - start

    def output_of(self, model: Any) -> torch.Tensor:
        with torch.no_grad():
            output: torch.Tensor = model(self.tokens)[0]
        return output

    def describe(self, model: Any, seconds_to_load: float) -> str:
        seconds = statistics.median(seconds_of(self.gpu, lambda: self.output_of(model)))
        size = model.get_memory_footprint()
        return f"{size / 1e6:.1f} MB, loads in {seconds_to_load:.1f} s, runs in {seconds * 1e3:.1f} ms"

    def with_weights_of(self, quantized: Any) -> Any:
        """An ordinary model whose weights are the decoded ones."""
        model = copy.deepcopy(self.original)
        for name, parameter in model.named_parameters():
            found = operator.attrgetter(name)(quantized)
            # A quantized stack of experts is a module, in the place of its parameter.
            weight: Any = found.weight if isinstance(found, torch.nn.Module) else found
            parameter.data = weight.detach().clone()
        return model

    def check(self, format: str, options: dict[str, Any]) -> str:
        # With the stand-in, torch cannot time the formats on the GPU that the library sees.
        target = "auto" if self.gpu.is_real else "sm_120"
        config = loadquant.LoadquantConfig(format, backend="cuda", target=target, **options)
        model, seconds = self.load(quantization_config=config)
        report = model.loadquant_report
        # svdquant has no GPU encoder.
        if not report.converted or (report.work["cpu_layers"] and format != "svdquant") or report.work["gpu_failure"]:
            raise Mismatch(f"the GPU was to convert the layers, but the work was {report.work}:\n{report}")
        output = self.output_of(model)
        from_decoded = relative_error(output, self.output_of(self.with_weights_of(model)))
        if not from_decoded <= LIMITS[format]:
            raise Mismatch(f"the output is {from_decoded:.3f} from the decoded model's; the limit is {LIMITS[format]}")
        from_original = relative_error(output, self.output_of(self.original))
        errors = f"error {from_original:.3f}, or {from_decoded:.3f} from its decoded weights"
        return f"{report.converted} layers, {errors}; {self.describe(model, seconds)}"

    def rows(self, name: str, formats: list[str], calibration: object, **options: Any) -> Iterator[Row]:
        yield Row(f"{name} in BF16", "measured", self.describe(self.original, self.seconds_to_load))
        for format in formats:
            yield attempt(f"{name} {format}", self.check, format, options)
            yield attempt(f"{name} {format} calibrated", self.check, format, options | {"calibration": calibration})


def mixture_rows(gpu: Gpu, folder: Path) -> Iterator[Row]:
    """A small mixture of experts with random weights. Its budget cannot be met, so its embedding is quantized too."""
    import transformers

    width = 512 if gpu.is_real else 64
    sizes = {"hidden_size": width, "intermediate_size": width, "vocab_size": 4 * width, "num_hidden_layers": 2}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model("granitemoe", **sizes, **counts)
    auto_class: Any = transformers.AutoModelForCausalLM
    auto_class.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokens, *batches = torch.randint(sizes["vocab_size"], (5, 2, 256))
    formats = FORMATS if gpu.is_real else ["w4a8"]
    yield from Subject(gpu, folder, tokens).rows("experts", formats, batches, budget="1%")


def packed_model_rows(gpu: Gpu) -> Iterator[Row]:
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(PACKED_MODEL)
    subject = Subject(gpu, PACKED_MODEL, tokenizer(TEXT, return_tensors="pt").input_ids)
    yield from subject.rows("model", FORMATS if gpu.is_real else ["w4a8"], "auto")
    yield attempt("model svdquant calibrated", subject.check, "svdquant", {"calibration": "auto"})


def run(gpu: Gpu) -> Iterator[Row]:
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        yield Row("all", "skipped", f"it needs {', '.join(missing)}")
        return
    with tempfile.TemporaryDirectory() as folder:
        # An empty cache makes the first load time the formats, and the first calibrated one calibrate.
        os.environ |= {
            "XDG_CACHE_HOME": folder,
            "HF_HUB_OFFLINE": "1",
            "TQDM_DISABLE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        from loadquant._torch._kitchen import back_ends

        yield Row("comfy-kitchen's back ends", "measured", ", ".join(back_ends()))
        if PACKED_MODEL.exists():
            yield from packed_model_rows(gpu)
        elif gpu.is_real:
            yield Row("model", "skipped", "the checks were packed without --model")
        yield from mixture_rows(gpu, Path(folder, "mixture"))
