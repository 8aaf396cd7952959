"""The quantizer behind `from_pretrained` in diffusers."""

from __future__ import annotations

from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.pipe_quant_config import PipelineQuantizationConfig

from ._loading import Loading, lacking, saved_layer
from ._saved import METHOD

CONFIG_BASE = PipelineQuantizationConfig


def register(config_class: type) -> None:
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = config_class
    auto.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer


class Quantizer(Loading, DiffusersQuantizer):
    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: Any, **given: Any) -> None:
        # `from_single_file` does not say, and the default is that the file is quantized.
        given.setdefault("pre_quantized", quantization_config.saved is not None)
        super().__init__(quantization_config, **given)

    def _process_model_before_weight_loading(self, model: Any, keep_in_fp32_modules: Any = None, **_: Any) -> None:
        names = set(keep_in_fp32_modules or ())
        self.begin(model, {key for key in model.state_dict() if names.intersection(key.split("."))})

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self.end(model)

    def remove_quantization_config(self, model: Any) -> None:
        others = {key: value for key, value in model.config.items() if key != "quantization_config"}
        model._internal_dict = FrozenDict(others)  # type: ignore[no-untyped-call]
        model.is_quantized = False

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        for key in missing_keys:
            if key.endswith(".packed"):
                raise lacking(key)
        return missing_keys

    def check_if_quantized_param(self, model: Any, param_value: Any, param_name: str, *_: Any, **__: Any) -> bool:
        return saved_layer(model, param_name) is not None if self.pre_quantized else self.awaits(param_name)

    def create_quantized_param(self, model: Any, value: torch.Tensor, key: str, device: Any, *_: Any, **__: Any) -> Any:
        if self.conversion is not None:
            self.conversion.convert(key, value, device)
        elif (layer := saved_layer(model, key)) is not None:
            layer.check_layout(value)

    @property
    def supports_parallel_loading(self) -> bool:
        return False  # The library has its own threads.

    @property
    def is_serializable(self) -> bool:
        return True
