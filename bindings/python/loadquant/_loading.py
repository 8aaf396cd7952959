"""What the quantizers of diffusers and transformers share: one model's load, from its skeleton to its report."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping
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
    remove_quantization_config: Callable[[Any], None]
    conversion: Conversion | None = None

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        if isinstance(device_map, Mapping) and "disk" in device_map.values():
            raise LoadquantError("a device_map with the disk cannot be quantized; set a budget", ErrorCode.UNSUPPORTED)

    def begin(self, model: torch.nn.Module, in_float32: Collection[str], tied: Collection[str] = ()) -> None:
        """`in_float32` and `tied` are keys of weights. A skeleton shows neither."""
        config = self.quantization_config
        if self.pre_quantized and config.saved is None:
            raise LoadquantError("give LoadquantConfig to from_pretrained as quantization_config, not inside a config")
        if not self.pre_quantized and config.saved is not None:
            raise LoadquantError("this quantization_config describes another model's layers; make a LoadquantConfig")
        if self.pre_quantized:
            _saved.rebuild(model, config.saved, in_float32)
            return
        held = dict.fromkeys(tied, "it is tied to another weight")
        held |= dict.fromkeys(in_float32, "the model keeps it in float32")
        self.conversion = Conversion(model, {**config.options, "held": held | dict(config.options.get("held") or {})})

    def awaits(self, key: str) -> bool:
        return self.conversion is not None and self.conversion.awaits(key)

    def end(self, model: Any) -> None:
        conversion, self.conversion = self.conversion, None
        if conversion is None:
            return
        conversion.check_profile()
        model.loadquant_report = report = conversion.finish()
        if not report.converted:
            self.remove_quantization_config(model)  # It is saved as the float model that it is.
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
