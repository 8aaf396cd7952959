"""A file without data for each model of the ComfyUI under test. Each is built once, when a test first needs it."""

import gc
from functools import cache

import comfy.supported_models
from startup import long_lived

from comfyui_catalogue import catalogue, diffusion, encoders
from comfyui_catalogue.specimen import name_in, quietly, stored_tensors

_built = {}


def every_specimen():
    gc.collect()
    with long_lived():
        specimens = catalogue.every_specimen()
    _built.update({specimen.label: specimen for specimen in specimens})
    return specimens


def specimen_of(label):
    if label not in _built:
        gc.collect()
        with long_lived(), quietly():
            _built[label] = _encoder(label) if label in encoders.SEEDS else _diffusion_model(label)
    return _built[label]


def tensors_of(label):
    """Cheaper than the specimen, for which ComfyUI tries an encoder in every type of loader."""
    return _encoder_file(label) if label in encoders.SEEDS else specimen_of(label).tensors


def _diffusion_model(label):
    (config,) = (model for model in comfy.supported_models.models if model.__name__ == name_in(label))
    return diffusion._grow(label, config, diffusion.SEEDS[label], full_depth=False)


@cache
def _encoder_file(label):
    seed = encoders.SEEDS[label]
    with quietly():
        return seed.publish(stored_tensors(encoders._build(seed)))


def _encoder(label):
    partners = {other for _, *labels in encoders.COMBINATIONS if label in labels for other in labels}
    files = {other: _encoder_file(other) for other in {label, *partners} & set(encoders.labels())}
    return encoders.EncoderSpecimen(label, files[label], encoders._routes(label, files), encoders.SEEDS[label])
