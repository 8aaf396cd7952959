"""Quantizes model weights while they load.

Where to start:
    LoadquantConfig: Quantizes inside `from_pretrained` of transformers or diffusers.
    quantize_model: Quantizes a torch module that is already loaded.
    quantize_state_dict: Quantizes a dict of tensors, for an engine that loads quantized weights.
    convert: Writes a quantized copy of a model file or folder.
    plan: Shows what would be quantized, without changing anything.

`help(loadquant.Options)` lists the options that these share. The package accepts torch tensors and numpy arrays, and
does not import either library until it is needed.
"""

from typing import TYPE_CHECKING

from . import integration as integration
from ._api import (
    convert,
    dequantize_state_dict,
    formats,
    inspect,
    model_files,
    plan,
    probe,
    quantize_state_dict,
    recipes,
)
from ._errors import ErrorCode, LoadquantError
from ._options import Options
from ._reports import Answer, FormatInfo, Layer, MeasuredError, Quality, Report, ReportSummary, Timing
from ._torch._api import quantize_model, record, time_formats
from ._torch._extra import require_torch_extra as _require_torch_extra
from ._torch._gguf import Gguf, read_gguf
from ._torch._shapes import try_shapes

if TYPE_CHECKING:
    from ._torch._config import LoadquantConfig as LoadquantConfig

__version__ = "0.3.0"

__all__ = [
    "Answer",
    "ErrorCode",
    "FormatInfo",
    "Gguf",
    "Layer",
    "LoadquantError",
    "MeasuredError",
    "Options",
    "Quality",
    "Report",
    "ReportSummary",
    "Timing",
    "__version__",
    "convert",
    "dequantize_state_dict",
    "formats",
    "inspect",
    "model_files",
    "plan",
    "probe",
    "quantize_model",
    "quantize_state_dict",
    "read_gguf",
    "recipes",
    "record",
    "time_formats",
    "try_shapes",
]


def __getattr__(name: str) -> object:
    """Imports `LoadquantConfig` on first use, because it imports torch. `import *` omits it for the same reason."""
    if name != "LoadquantConfig":
        raise AttributeError(f"module 'loadquant' has no attribute {name!r}")
    _require_torch_extra(name)
    from ._torch._config import LoadquantConfig

    return LoadquantConfig
