"""Converts a small model, has transformers load the result, and compares that with the model."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

import loadquant

from .small_models import Specimen, inputs_for

# The largest relative error of a weight in each format, with a margin. A wrong layout or scale gives about 1.
WEIGHT_ERRORS = {
    "fp8-channel": 0.04,
    "fp8-block": 0.04,
    "mxfp8": 0.04,
    "nvfp4": 0.12,
    "w4a16": 0.12,
    "mxfp4": 0.15,
    "int8": 0.02,
    "fp8": 0.04,
}
FORMATS = list(WEIGHT_ERRORS)
# Errors add up over the layers, and the activations are rounded too.
OUTPUT_OVER_WEIGHT_ERROR = 4


def relative_error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-30))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    with contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
        yield


@dataclass
class Trial:
    """A specimen in BF16, saved in `folder`."""

    specimen: Specimen
    model: Any
    folder: Path

    def convert(self, format: str, **options: Any) -> tuple[loadquant.Report, Path]:
        output = self.folder.with_name("converted")
        options = {"dialect": "compressed-tensors", "target": "none"} | options
        if format == "fp8":
            options["profile"] = self.even_profile()
        return loadquant.convert(self.folder, output, overwrite=True, format=format, **options), output

    def budget_between_8_and_4_bits(self, share: float, engine: str) -> int:
        """Returns the budget that saves `share` of what 4 bits would save over 8."""
        options: dict[str, Any] = {"engine": engine, "recipe": "serving", "target": "none"}
        wide, narrow = (loadquant.plan(self.folder, format=it, **options).bytes_after for it in ["int8", "nvfp4"])
        return int(wide - share * (wide - narrow))

    def even_profile(self) -> Path:
        """A profile that covers every matrix in the file with uniform inputs, so it only conveys their magnitude."""
        tensors: dict[str, torch.Tensor] = {}
        for key, weight in load_file(self.folder / "model.safetensors").items():
            if weight.ndim == 2:
                width = weight.shape[1]
                parts = {"energy": torch.ones(width), "directions": torch.zeros(width, 1)}
                parts |= {"amax": torch.tensor(4.0), "tokens": torch.tensor(4096)}
                tensors |= {f"{kind}/{key}": part for kind, part in parts.items()}
        path = self.folder.with_name("profile.safetensors")
        save_file(tensors, path, {"loadquant.profile": "1"})
        return path

    def fault(self, folder: Path, format: str) -> str | None:
        """Describes what is wrong, if anything, with the model that transformers loads from `folder`."""
        inputs = inputs_for(self.model)
        try:
            with quietly():
                loaded, keys = self.specimen.model_class.from_pretrained(folder, output_loading_info=True)
                error = relative_error(loaded(**inputs).logits, self.model(**inputs).logits)
        except Exception as failure:
            return f"it raises {failure!r:.200}"
        if any(keys.values()):
            return f"its keys do not match: {keys!r:.200}"
        if not 0 < error < OUTPUT_OVER_WEIGHT_ERROR * WEIGHT_ERRORS[format]:
            return f"its output has an error of {error:.3}"
        # The first call has dequantized the weights. Check them all, because some barely affect the output.
        weights = loaded.state_dict()
        for name, weight in self.model.state_dict().items():
            if name in weights and not relative_error(weights[name], weight) < WEIGHT_ERRORS[format]:
                return f"{name} is wrong"
        return None


@contextlib.contextmanager
def trial_of(specimen: Specimen) -> Iterator[Trial]:
    with TemporaryDirectory() as temporary:
        with quietly():
            model, folder = specimen.build(), Path(temporary, "source")
            specimen.save(model, folder)
        yield Trial(specimen, model, folder)
