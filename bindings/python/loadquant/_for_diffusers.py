"""Keeps the import path that models pickled by version 0.2.0 refer to."""

from ._torch._for_diffusers import Quantizer as Quantizer
