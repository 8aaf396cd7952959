"""Every model that ComfyUI has, in every format, by the library and by the nodes. ComfyUI itself is the judge."""

import gc
from dataclasses import replace
from pathlib import Path

import comfy.model_detection
import comfy.sd
import made_up_timings
import pytest
import without_data
from every_model import specimen_of
from graph import nodes_module
from sweeps import sampled

import loadquant
from comfyui_catalogue import diffusion, encoders, savings, trial
from comfyui_catalogue.savings import COMFY_FORMATS
from comfyui_catalogue.specimen import empty, name_in, quietly, stored_tensors

conversion, loading = nodes_module("conversion"), nodes_module("loading")

LABELS = diffusion.labels() + encoders.labels()


@pytest.fixture(autouse=True)
def files(monkeypatch, use_timings):
    """The tensors and metadata of each file, by its name, on a machine that multiplies every format."""
    files = {}
    use_timings(made_up_timings.BLACKWELL)
    monkeypatch.setattr(loading.HOST, "read", lambda path: tuple(map(dict, files[path.name])))
    nodes_module("survey").loads_int8_embeddings()  # Its trial needs data, and its answer is kept for later tests.
    monkeypatch.setattr(loadquant, "quantize_state_dict", without_data.quantize_state_dict)
    monkeypatch.setattr(comfy.sd, "CLIP", without_data.Clip)
    monkeypatch.setattr(comfy.sd, "VAE", without_data.Vae)
    with quietly():
        yield files


@pytest.fixture(autouse=True)
def garbage_is_collected_once():
    """Python would search each model that is built many times over, which takes a tenth of the time."""
    gc.disable()
    yield
    gc.collect(0)
    gc.enable()


def test_every_model_has_a_specimen():
    assert set(map(name_in, LABELS)) == diffusion.names() | encoders.names()


@pytest.mark.parametrize("label", sampled(LABELS, ["WAN21_T2V", "T5_XXL/UMT5"]))
def test_a_converted_model_is_detected_as_before_and_loads_quantized(label, files):
    specimen = specimen_of(label)
    detected, part = specimen.detect(specimen.tensors), surveyed(specimen, files)
    found, converted = [], {}
    for format in COMFY_FORMATS:
        by_library = dict(specimen.tensors)
        report = without_data.quantize_state_dict(by_library, format=format, target="sm_120")
        converted[format] = report.converted
        assert len(marked_weights(by_library)) == report.converted
        found += [f"library, {format}: {fault}" for fault in faults(specimen, detected, by_library)]
        try:
            by_nodes = converted_by_nodes(part, format)
        except loadquant.LoadquantError as error:
            found.append(f"nodes, {format}: {error}")
            continue
        # ComfyUI would say the same of the same file. An encoder is judged beside files that are not converted.
        if layout(by_nodes) != layout(by_library):
            found += [f"nodes, {format}: {fault}" for fault in faults(specimen, detected, by_nodes)]
        if report.converted and not marked_weights(by_nodes):
            found.append(f"nodes, {format}: nothing is converted")
    assert not found, "\n".join(found)
    # To convert nothing would pass all of the above.
    assert converted["fp8"] or not savings.block_linears(specimen, set()) or not trial.quantized_layers(specimen)


@pytest.mark.parametrize("label", sampled(LABELS, ["WAN21_T2V"]))
def test_svdquant_layers_load_with_their_branch(label):
    specimen = specimen_of(label)
    tensors = dict(specimen.tensors)
    report = without_data.quantize_state_dict(tensors, format="svdquant", profile_pending=True, target="sm_86")
    assert faults(specimen, specimen.detect(specimen.tensors), tensors) == []
    assert report.converted or not loadquant.plan(specimen.tensors, format="int4-convrot", target="sm_86").converted


@pytest.mark.parametrize("label", sampled(encoders.labels(), ["T5_XXL/UMT5"]))
def test_a_budget_selects_the_embeddings_that_load_quantized(label):
    specimen = specimen_of(label)
    tensors = dict(specimen.tensors)
    without_data.quantize_state_dict(tensors, format="int8-convrot", target="none", budget="1B", include="*")
    assert faults(specimen, specimen.detect(specimen.tensors), tensors) == []
    # Another version of ComfyUI may load more of them than the catalogue knows.
    loading = trial.embeddings(specimen, trial.quantized_layers(specimen))
    assert bool(trial.embeddings(specimen, marked_weights(tensors))) == bool(loading)


def surveyed(specimen, files):
    """The part that the nodes' loader would convert. It does not depend on the format."""
    if specimen.kind == "diffusion":
        files["model"] = without_data.with_vectors(specimen.tensors), specimen.metadata
        load, place = loading.DiffusionLoad(Path("model"), conversion.Settings()), 0
    else:
        route = specimen.routes[0]
        together, place = (*route.before, specimen.tensors, *route.after), len(route.before)
        files.update({f"encoder-{index}": (tensors, {}) for index, tensors in enumerate(together)})
        load = loading.TextEncoderLoad(tuple(map(Path, files)), route.clip_type.name, conversion.Settings())
    parts = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "convert", lambda part, *_: parts.append(part) or loading.Card())
        load.convert()
    return parts[place]


def converted_by_nodes(part, format):
    copy = replace(part, tensors=dict(part.tensors), metadata=dict(part.metadata))
    conversion.convert(copy, conversion.Settings(format=format), loading.HOST)
    return copy.prefixed()


def marked_weights(tensors):
    return [key.removesuffix(trial.MARKER) + ".weight" for key in tensors if key.endswith(trial.MARKER)]


def layout(tensors):
    return {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}


def faults(specimen, detected, tensors):
    try:
        if specimen.detect(tensors) != detected:
            return ["ComfyUI detects another model, or none"]
        weights = marked_weights(tensors)
        loaded = specimen.load(tensors) if weights else {}
    except Exception as error:  # Noted like the rest, so that one format does not hide the others.
        return [f"ComfyUI raises {error!r}"]
    plain = [key for key in weights if not loaded.get(key)]
    return [f"{len(plain)} of {len(weights)} layers do not load quantized, such as {plain[0]}"] if plain else []


@pytest.mark.parametrize("name", sampled(sorted(diffusion.names()), ["WAN21_T2V"]))
def test_a_checkpoint_gives_the_outputs_of_the_stock_loader(name, files, monkeypatch):
    specimen = specimen_of(name)
    without_data.reuse_network(monkeypatch, specimen.model)
    tensors = checkpoint(specimen)
    files["checkpoint"] = tensors, specimen.metadata
    stock = comfy.sd.load_state_dict_guess_config(dict(tensors), metadata=specimen.metadata)
    ours = loading.CheckpointLoad(Path("checkpoint"), conversion.Settings(format="int4-convrot")).load()
    assert type(ours[0].model.model_config) is type(stock[0].model.model_config)
    for output, expected in zip((ours[0].model, *ours[1:3]), (stock[0].model, *stock[1:3])):
        assert (output is None) == (expected is None)
        assert output is None or expected.given.keys() <= output.given.keys()


class EveryKey(dict):
    """Makes a config that looks for its text encoder in the file find the first that it knows."""

    def __contains__(self, key):
        return True

    def __missing__(self, key):
        return empty(1, 1)


def checkpoint(specimen):
    """The model with a VAE and its text encoders, under the names that ComfyUI saves them with."""
    config = specimen.model.model_config
    own = {key: tensor for key, tensor in specimen.tensors.items() if key not in specimen.beside}
    is_bare = comfy.model_detection.unet_prefix_from_state_dict(own) == ""
    prefix = "" if is_bare else "model.diffusion_model."
    tensors = {prefix + key: tensor for key, tensor in without_data.with_vectors(own).items()} | specimen.beside
    tensors |= config.process_vae_state_dict_for_saving({"decoder.blocks.0.fc.weight": empty(1024, 1024)})
    if target := config.clip_target(state_dict=EveryKey()):
        tensors |= config.process_clip_state_dict_for_saving(stored_tensors(without_data.Clip(target).cond_stage_model))
    return tensors
