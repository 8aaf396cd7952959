"""Models that version 0.2.0 pickled name this module."""

from ._torch._for_diffusers import Quantizer as Quantizer
