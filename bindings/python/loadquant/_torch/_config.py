"""`LoadquantConfig`. Importing this module registers loadquant with diffusers and transformers."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Mapping
from enum import Enum
from importlib import import_module, util
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .._errors import ErrorCode, LoadquantError
from .._options import Options, Recipe
from ._api import Calibration
from ._diffusers import PipelineConfig
from ._extra import upgrade_advice
from ._loading import PipelineCalibration
from ._model import calibration_inputs, check_options
from ._saved import METHOD

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._calibration._cache import Calibrated
    from ._calibration._inputs import Inputs


def _libraries() -> list[ModuleType]:
    """Imports the integration for each installed library. One that is too old is skipped, so the other still works."""
    found = []
    missing = "LoadquantConfig requires diffusers or transformers. Run: pip install diffusers transformers accelerate"
    for name in filter(util.find_spec, ("diffusers", "transformers")):
        try:
            found.append(import_module(f"._for_{name}", __package__))
        except ImportError:
            advice = upgrade_advice(name, import_module(name).__version__)
            if advice is None:
                raise
            missing = advice
    if not found:
        raise LoadquantError(missing)
    return found


_LIBRARIES = _libraries()


class _Method(str, Enum):
    """diffusers requires `quant_method` to be an enum."""

    LOADQUANT = METHOD


# Each library requires a subclass of its own config class.
class LoadquantConfig(PipelineConfig, *(library.CONFIG_BASE for library in _LIBRARIES)):  # type: ignore[misc]
    """A `quantization_config` for transformers and diffusers that quantizes each weight as it is loaded.

    The whole unquantized model is never in memory. Each loaded model has its report in `model.loadquant_report`.

    Args:
        format, recipe, calibration, **options: As in `quantize_model`.
        components: The components of a diffusers pipeline to quantize. The default is its denoisers and text encoders.

    Example:
        model = AutoModelForCausalLM.from_pretrained(name, quantization_config=LoadquantConfig("int8"))
        print(model.loadquant_report)
    """

    calibration: Inputs | None = None
    calibrated: Calibrated | None = None  # For a pipeline's component, the result of calibrating the pipeline.

    def __init__(
        self,
        format: str | None = "auto",
        *,
        recipe: Recipe | None = "auto",
        calibration: Calibration = None,
        components: str | Collection[str] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.options = {"format": format, "recipe": recipe, **options}
        check_options(self.options)
        self.calibration = calibration_inputs(calibration, self.options)
        self._pipeline = PipelineCalibration()
        self.quant_method = _Method.LOADQUANT
        self.components_to_quantize = [components] if isinstance(components, str) else components
        self.saved: Mapping[str, Any] | None = None  # The config of a model that was saved quantized.

    def for_component(self, name: str) -> LoadquantConfig:
        if self.calibration is None:
            return self
        own = self.without_calibration()
        own.calibrated = self._pipeline.result(self, name)
        return own

    def without_calibration(self) -> LoadquantConfig:
        plain = copy.copy(self)
        plain.calibration, plain.calibrated, plain._pipeline = None, None, PipelineCalibration()
        return plain

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], **_: object) -> LoadquantConfig:
        if not isinstance(saved.get("layouts"), list):
            raise LoadquantError(
                "the model's quantization_config is damaged: 'layouts' is missing. Quantize the original model again",
                ErrorCode.INVALID_FILE,
            )
        config = cls()
        config.saved = saved
        return config

    def to_dict(self) -> dict[str, Any]:
        """Omits the options, because they may contain paths and diffusers sends this dict to the Hub."""
        return dict(self.saved or {"quant_method": METHOD, "layouts": []})

    def to_json_string(self, use_diff: bool = True) -> str:
        return json.dumps(self.to_dict(), indent=2)

    to_diff_dict = to_dict

    def __repr__(self) -> str:
        shown = self.options if self.calibration is None else {**self.options, "calibration": self.calibration}
        return f"LoadquantConfig({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


for _library in _LIBRARIES:
    _library.register(LoadquantConfig)
