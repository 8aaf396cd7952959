"""Models that version 0.2.0 pickled name this module."""

from ._torch._config import LoadquantConfig as LoadquantConfig
from ._torch._config import _Method as _Method
