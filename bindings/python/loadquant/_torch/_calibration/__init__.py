"""Calibrates a model from one argument: runs it, records a profile, and measures the quantized result."""
