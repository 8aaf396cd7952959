"""Runs SGLang's own matchers on our configs, from its source. SGLang is neither installed nor started.

source    extracts single definitions from a package's files and runs them
engines   the names under which SGLang asks about a model's layers, and its answers
"""
