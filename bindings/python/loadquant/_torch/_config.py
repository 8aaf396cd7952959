"""`LoadquantConfig`. Importing this module makes loadquant known to diffusers and transformers."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from enum import Enum
from importlib import import_module, util
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .._errors import ErrorCode, LoadquantError
from .._options import Options, Recipe
from ._diffusers import PipelineConfig
from ._extra import upgrade_advice
from ._model import check_options
from ._saved import METHOD

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _libraries() -> list[ModuleType]:
    """One that is too old to be extended must not break the other's loads."""
    found = []
    missing = "LoadquantConfig is for diffusers or transformers: pip install diffusers transformers accelerate"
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
    """diffusers wants an enum."""

    LOADQUANT = METHOD


# Each library insists on a class of its own.
class LoadquantConfig(PipelineConfig, *(library.CONFIG_BASE for library in _LIBRARIES)):  # type: ignore[misc]
    """A `quantization_config` for `from_pretrained`: each weight is converted as it is read.

    It takes the options of `quantize_model`. Of a pipeline it converts the `components`, which are by default its
    denoisers and text encoders. Each model gets its report as `loadquant_report`.
    """

    def __init__(
        self,
        format: str | None = "auto",
        *,
        recipe: Recipe | None = "auto",
        components: str | Collection[str] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.options = {"format": format, "recipe": recipe, **options}
        check_options(self.options)
        self.quant_method = _Method.LOADQUANT
        self.components_to_quantize = [components] if isinstance(components, str) else components
        self.saved: Mapping[str, Any] | None = None  # The config of a model that was saved quantized.

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], **_: object) -> LoadquantConfig:
        if not isinstance(saved.get("layouts"), list):
            raise LoadquantError("the model's quantization_config has no layouts", ErrorCode.INVALID_FILE)
        config = cls()
        config.saved = saved
        return config

    def to_dict(self) -> dict[str, Any]:
        """Without the options: they may hold paths, and diffusers sends this to the Hub."""
        return dict(self.saved or {"quant_method": METHOD, "layouts": []})

    def to_json_string(self, use_diff: bool = True) -> str:
        return json.dumps(self.to_dict(), indent=2)

    to_diff_dict = to_dict

    def __repr__(self) -> str:
        return f"LoadquantConfig({', '.join(f'{name}={value!r}' for name, value in self.options.items())})"


for _library in _LIBRARIES:
    _library.register(LoadquantConfig)
