"""The quantizer behind `from_pretrained` in diffusers."""

from __future__ import annotations

from typing import Any

import diffusers
import torch
from diffusers.quantizers import PipelineQuantizationConfig, auto  # type: ignore[attr-defined]
from diffusers.quantizers.base import DiffusersQuantizer

from . import _diffusers
from ._extra import require_version
from ._loading import Loading, loader_variables, missing_layer_error, saved_layer
from ._saved import METHOD
from ._stored_codes import StoredTensors

CONFIG_BASE = PipelineQuantizationConfig


def register(config_class: type) -> None:
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = config_class
    auto.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer


class Quantizer(Loading, DiffusersQuantizer):
    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: Any, **given: Any) -> None:
        require_version("diffusers", diffusers.__version__)
        # `from_single_file` omits this argument, and the base class would assume that the file is quantized.
        given.setdefault("pre_quantized", quantization_config.saved is not None)
        super().__init__(quantization_config, **given)
        self._stored = StoredTensors()
        self._has_started = False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if not self._has_started:
            files = _diffusers.source_files(loader_variables())
            self.check_download(files)
            self.begin(model, _diffusers.float32_keys(model), {})
            self.calibrate(model, files, _diffusers.model_arguments)
            self._stored.expect(model)
            self._has_started = True

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self.end(model)
        # If this flag is set, diffusers rejects every `.to(dtype=...)`, even its own. Our layers support casts.
        model.is_quantized = False

    def get_special_dtypes_update(self, model: Any, torch_dtype: Any) -> dict[str, Any]:
        """Returns a dtype of about the right size for each quantized weight, for `device_map="auto"`.

        Sizes are rounded up to a dtype, and the excess is subtracted from later layers to keep the total accurate.
        """
        self._process_model_before_weight_loading(model)  # `from_single_file` calls this method first.
        from accelerate.utils import CustomDtype

        sizes, dtypes, excess = {0.5: CustomDtype.INT4, 1.0: torch.int8, 2.0: torch.int16}, {}, 0.0
        for key, weight in model.named_parameters():
            if self.conversion is not None and self.conversion.is_pending(key):
                needed = self.conversion.bytes_per_value(key) - excess / weight.numel()
                size = min((size for size in sizes if size >= needed), default=max(sizes))
                dtypes[key], excess = sizes[size], (size - needed) * weight.numel()
        return dtypes

    def get_cuda_warm_up_factor(self) -> int:
        """diffusers preallocates the unquantized size divided by this, which must not exceed the quantized size."""
        return 16

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        if not self.pre_quantized:
            # A single file may hold text encoders too, which are not loaded here.
            denoiser = {key: value for key, value in state_dict.items() if key.startswith("model.diffusion_model.")}
            self._stored.check_state_dict(denoiser or state_dict)
        return state_dict

    def remove_quantization_config(self, model: Any) -> None:
        _diffusers.remove_quantization_config(model)

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        for key in missing_keys:
            if key.endswith(".packed"):
                raise missing_layer_error(key)
        return missing_keys

    def check_if_quantized_param(
        self, model: Any, param_value: Any, param_name: str, state_dict: Any, **_: Any
    ) -> bool:
        # Before diffusers 0.40, this is the only method that receives a shard's state dict.
        if not self.pre_quantized and param_name not in self._stored:
            self.maybe_update_state_dict(state_dict)
        return saved_layer(model, param_name) is not None if self.pre_quantized else self.is_pending(param_name)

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
