"""Derives src/engine/serving/transformers*.json from the installed transformers.

names          the layers whose module names differ from their keys in the file
small_models   a small random model of each tested architecture; a new one needs a line here
trial          converts one model, loads the result, and compares it with the original
sweep          the trials of every model, as the library's data and as the table of the docs
"""
