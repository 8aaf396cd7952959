"""A file without data for each model of the ComfyUI under test. They are built once for all the tests."""

import atexit
import gc
from functools import cache

from comfyui_catalogue import catalogue


@cache
def specimens():
    """By label."""
    # They are millions of small objects that all stay, so looking through them for garbage only costs time.
    gc.collect()
    gc.disable()
    try:
        return {specimen.label: specimen for specimen in catalogue.every_specimen()}
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # Some extensions complain at length of objects that are never freed.
        gc.enable()
