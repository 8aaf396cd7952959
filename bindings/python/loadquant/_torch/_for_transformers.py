"""The quantizer behind `from_pretrained` in transformers."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from . import _transformers
from ._extra import require_version
from ._loading import Loading, loader_variables, missing_layer_error, quantized_layers, saved_layer
from ._saved import METHOD
from ._stored_codes import StoredTensors
from ._ties import resolve_ties

CONFIG_BASE = QuantizationConfigMixin


def register(config_class: type) -> None:
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = config_class
    auto.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer


class Quantizer(Loading, HfQuantizer):
    # The first error is kept and raised later. transformers would only log it, and then raise one without the cause.
    failure: Exception | None = None
    _before_calibration: tuple[Any, Any] | None = None

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        require_version("transformers", transformers.__version__)
        state_dict = {} if checkpoint_files else _transformers.given_state_dict(loader_variables())
        if not self.pre_quantized:
            stored = StoredTensors()
            stored.expect(model)
            if checkpoint_files:
                self.check_download(checkpoint_files)
                stored.check_files(checkpoint_files)
            else:
                stored.check_state_dict(state_dict)
        # Only a budget quantizes tied weights, so an ordinary load need not compare them.
        is_tie_quantized = self.pre_quantized or self.quantization_config.options.get("budget") is not None
        ambiguous = resolve_ties(model, checkpoint_files or (), state_dict) if is_tie_quantized else ()
        ties = dict(model.all_tied_weights_keys)
        self.begin(model, _transformers.float32_keys(model), ties, ambiguous)
        self._before_calibration = model, checkpoint_files or ()

    def _calibrate_once(self) -> None:
        """Calibration cannot start while the model is being built, because new tensors go to the meta device then.

        The first call after that is one of the next two methods, depending on the version of transformers.
        """
        if (waiting := self._before_calibration) is not None:
            self._before_calibration = None
            self.calibrate(*waiting, _transformers.model_arguments)

    def get_weight_conversions(self) -> Any:
        self._calibrate_once()
        return super().get_weight_conversions()  # type: ignore[no-untyped-call]

    def update_weight_conversions(self, weight_conversions: list[Any], *more: Any, **named: Any) -> Any:
        """A saved model has its modules' own layout, so none of its tensors may be transposed, split or merged."""
        self._calibrate_once()
        if self.pre_quantized:
            return [conversion for conversion in weight_conversions if not hasattr(conversion, "operations")]
        return super().update_weight_conversions(weight_conversions, *more, **named)  # type: ignore[no-untyped-call]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        if self.failure is not None:
            raise self.failure
        for layer in quantized_layers(model) if self.pre_quantized else ():
            if not (layer.packed.is_meta or _transformers.is_loaded(layer.packed)):
                raise missing_layer_error(layer.key)
        self.end(model)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return saved_layer(model, param_name) is not None if self.pre_quantized else self.is_pending(param_name)

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if self.conversion is not None and self.conversion.is_pending(param_name):
            return self.conversion.bytes_per_value(param_name)
        is_layout = self.pre_quantized and saved_layer(model, param_name) is not None
        return 0 if is_layout else param.element_size()

    def get_quantize_ops(self) -> _Convert:
        return _Convert(self)

    def is_serializable(self) -> bool:
        return True


class _Convert:
    """Implements the `ConversionOps` interface.

    It is not a subclass, because transformers 4 lacks that class, and an import error here would also break diffusers.
    """

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *_: Any, **given: Any) -> dict[str, Any]:
        """Quantizes the planned weights and returns the others. One stored tensor may be split into several weights."""
        conversion, rest = self.quantizer.conversion, {}
        for key, value in input_dict.items():
            if conversion is not None and conversion.is_pending(key):
                try:
                    if self.quantizer.failure is None:
                        conversion.convert(key, value[0] if isinstance(value, list) else value)
                except Exception as failure:
                    self.quantizer.failure = failure
            elif conversion is None or not conversion.converted_with(key):
                rest[key] = value
                continue
            given["missing_keys"].difference_update([key, *conversion.converted_with(key)])
        return rest
