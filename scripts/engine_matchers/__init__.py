"""Runs vLLM's and SGLang's own matchers on our configs, from their source. Neither engine is installed or started.

source    extracts single definitions from a package's files and runs them
engines   the names under which each engine asks about a model's layers, and its answers
"""
