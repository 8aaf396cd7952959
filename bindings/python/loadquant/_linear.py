"""Keeps the import path that models pickled by version 0.2.0 refer to."""

from ._torch._linear import QuantizedLinear as QuantizedLinear
