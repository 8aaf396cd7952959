"""What the quantizers of diffusers and transformers share: one model's load, from its skeleton to its report."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from . import _saved
from ._errors import ErrorCode, LoadquantError
from ._linear import QuantizedLinear
from ._model import Conversion


class Loading:
    """It is mixed into each library's quantizer class."""

    quantization_config: Any
    pre_quantized: bool
    conversion: Conversion | None = None

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        if isinstance(device_map, Mapping) and "disk" in device_map.values():
            raise LoadquantError("a device_map with the disk cannot be quantized; set a budget", ErrorCode.UNSUPPORTED)

    def begin(self, model: torch.nn.Module, held: Mapping[str, str]) -> None:
        config = self.quantization_config
        if not self.pre_quantized:
            held = {**held, **(config.options.get("held") or {})}
            self.conversion = Conversion(model, {**config.options, "held": held})
        elif config.saved is None:
            raise LoadquantError("give LoadquantConfig to from_pretrained as quantization_config, not inside a config")
        else:
            _saved.rebuild(model, config.saved)

    def awaits(self, key: str) -> bool:
        return self.conversion is not None and self.conversion.awaits(key)

    def end(self, model: Any) -> None:
        conversion, self.conversion = self.conversion, None
        if conversion is None:
            return
        conversion.check_profile()
        model.loadquant_report = report = conversion.finish()
        # Nobody is handed the report, so what it would have them know is said.
        if report.warnings or not report.converted:
            warnings.warn(f"{type(model).__name__}: " + str(report).partition("\n\n")[0], stacklevel=2)

    @property
    def is_trainable(self) -> bool:
        return True  # Its adapters are.

    @property
    def is_compileable(self) -> bool:
        return True


def saved_layer(model: torch.nn.Module, key: str) -> QuantizedLinear | None:
    """The quantized layer whose `weight` has this key."""
    name, _, own = key.rpartition(".")
    layer = model.get_submodule(name) if own == "weight" else None
    return layer if isinstance(layer, QuantizedLinear) else None


def lacking(key: str) -> LoadquantError:
    """Both libraries would go on without a tensor that a file lacks."""
    return LoadquantError(f"{key}: the config has it quantized, and the file lacks it", ErrorCode.INVALID_FILE, key)
