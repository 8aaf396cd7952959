"""What the quantizers of diffusers and transformers share: one model's load, from its skeleton to its report."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from .._api import model_files
from .._errors import ErrorCode, LoadquantError
from . import _saved
from ._linear import QuantizedLinear
from ._model import Conversion
from ._module_tree import Skeleton


class Loading:
    """It is mixed into each library's quantizer class."""

    quantization_config: Any
    pre_quantized: bool
    remove_quantization_config: Callable[[Any], None]
    conversion: Conversion | None = None
    devices: Sequence[torch.device] = ()

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        if not isinstance(device_map, Mapping):
            return
        if "disk" in device_map.values():
            raise LoadquantError("a device_map with the disk cannot be quantized; set a budget", ErrorCode.UNSUPPORTED)
        self.devices = [torch.device(device) for device in device_map.values()]

    def begin(self, model: torch.nn.Module, in_float32: Collection[str], ties: Mapping[str, str]) -> None:
        config = self.quantization_config
        if self.pre_quantized and config.saved is None:
            raise LoadquantError("give LoadquantConfig to from_pretrained as quantization_config, not inside a config")
        if not self.pre_quantized and config.saved is not None:
            raise LoadquantError("this quantization_config describes another model's layers; make a LoadquantConfig")
        if self.pre_quantized:
            _saved.rebuild(model, config.saved, in_float32)
            # Before loading onto a GPU, both libraries look up each key of the state dict as a parameter or a buffer.
            for layer in quantized_layers(model):
                layer._buffers["weight"] = None
            return
        self.conversion = Conversion(model, config.options, skeleton=Skeleton(in_float32, ties, self.devices))

    def check_download(self, paths: Iterable[object]) -> None:
        """Both libraries would take the zeros of an unfinished download for weights."""
        if self.pre_quantized or self.quantization_config.options.get("allow_inaccurate"):
            return
        checked: set[str] = set()
        for path in map(str, paths):
            if path.endswith(".safetensors") and path not in checked:
                checked.update(model_files(path).files)

    def awaits(self, key: str) -> bool:
        return self.conversion is not None and self.conversion.awaits(key)

    def end(self, model: Any) -> None:
        _replace_inference_tensors(model)
        conversion, self.conversion = self.conversion, None
        if conversion is None:
            for layer in quantized_layers(model):
                layer._buffers.pop("weight", None)
            return
        conversion.check_profile()
        model.loadquant_report = report = conversion.finish()
        if not report.converted:
            self.remove_quantization_config(model)  # It is saved as the float model that it is.
        # from_pretrained does not return the report, so the caller would not see these.
        if messages := [*report.warnings, *([] if report.converted else report.notes)]:
            warnings.warn(f"{type(model).__name__}: " + "\n".join(messages), stacklevel=2)

    @property
    def is_trainable(self) -> bool:
        return True  # Its adapters are.

    @property
    def is_compileable(self) -> bool:
        return True


def loader_variables() -> Mapping[str, Any]:
    """The local variables of the library's loading method. It does not show a quantizer all that it loads from."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name not in ("from_pretrained", "from_single_file"):
        frame = frame.f_back
    return {} if frame is None else frame.f_locals


@torch.inference_mode(False)
def _replace_inference_tensors(model: torch.nn.Module) -> None:
    """A model that is loaded in inference mode can then run with gradients. Ties stay, and no data is copied."""
    replaced: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, old in [*module._parameters.items(), *module._buffers.items()]:
            is_plain = type(old) in (torch.Tensor, torch.nn.Parameter)
            if old is None or not (is_plain and old.layout == torch.strided and old.is_inference()):
                continue
            if old not in replaced:
                new = torch.empty(0, dtype=old.dtype, device=old.device)
                new.set_(old.untyped_storage(), old.storage_offset(), old.shape, old.stride())
                replaced[old] = torch.nn.Parameter(new, old.requires_grad) if name in module._parameters else new
                vars(replaced[old]).update(vars(old))
            setattr(module, name, replaced[old])


def quantized_layers(model: torch.nn.Module) -> list[QuantizedLinear]:
    return [layer for layer in model.modules() if isinstance(layer, QuantizedLinear)]


def saved_layer(model: torch.nn.Module, key: str) -> QuantizedLinear | None:
    """The quantized layer whose `weight` has this key."""
    name, _, own = key.rpartition(".")
    layer = model.get_submodule(name) if own == "weight" else None
    return layer if isinstance(layer, QuantizedLinear) else None


def lacking(key: str) -> LoadquantError:
    """Both libraries would go on without a tensor that a file lacks."""
    return LoadquantError(f"{key}: the config has it quantized, and the file lacks it", ErrorCode.INVALID_FILE, key)
