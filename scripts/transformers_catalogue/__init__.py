"""Derives src/engine/serving/transformers*.json from the installed transformers.

names          the layers whose modules are called otherwise than their keys
small_models   a small random model of each tested architecture; a new one needs a line here
trial          converts one, loads the result, and compares
sweep          the trials of every model, as the library's data and as the table of the docs
"""
