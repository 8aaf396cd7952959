"""Keeps the import path that models pickled by version 0.2.0 refer to."""

from ._torch._config import LoadquantConfig as LoadquantConfig
from ._torch._config import _Method as _Method
