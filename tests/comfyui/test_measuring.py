"""The machine test, really run on the CPU device through ComfyUI's own layers."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import comfy.ops
import made_up_timings
import pytest
import torch
from graph import WEIGHT_ERROR, forward, nodes_module, quantized_weights, run, stock_output
from small_models import TEXT_WIDTH, WIDTH, path_of, saved, t5, wan
from tensors import chosen, relative_error

from loadquant._torch import _timing

measuring = nodes_module("measuring")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def unmeasured(use_timings, monkeypatch, tmp_path):
    """The layer is small and briefly timed. The server's tests run with the real settings."""
    use_timings(None)
    monkeypatch.setattr(_timing, "SIDES", (256,))
    monkeypatch.setattr(_timing, "SECONDS_EACH", 0)
    monkeypatch.setattr(_timing, "LEAST_ROUNDS", 1)
    monkeypatch.setattr(measuring.folder_paths, "get_system_user_directory", lambda _: tmp_path)
    measuring.timings_on.cache_clear()
    yield
    measuring.timings_on.cache_clear()


def test_every_format_works_and_the_report_shows_it(tmp_path):
    model, report = run("LoadquantDiffusionLoader", unet_name=saved(wan))
    timings = measuring.machine(CPU).timings
    assert list(timings) == measuring.formats() and len(timings) >= 7
    for format, timing in timings.items():
        assert 0.7 * WEIGHT_ERROR[format] < timing["error"] < 0.03 + 2 * WEIGHT_ERROR[format]
        assert re.search(rf"{format}: .*{timing['error']:.1%}", report)
    is_faster = measuring.machine(CPU).has_faster
    assert bool(quantized_weights(model.model)) == is_faster
    assert relative_error(forward(model), stock_output(wan)) <= (0.04 if is_faster else 0)
    (record,) = tmp_path.glob("timings-*.json")
    assert json.loads(record.read_text()) == timings


def test_it_runs_once_for_each_version_of_the_software(monkeypatch):
    first = measuring.machine(CPU)
    measuring.timings_on.cache_clear()
    monkeypatch.setattr(comfy.ops, "disable_weight_init", None)
    assert measuring.machine(CPU) == first
    measuring.timings_on.cache_clear()
    monkeypatch.setattr(measuring.comfyui_version, "__version__", "99.0.0")
    assert not measuring.machine(CPU).working


def test_each_format_is_announced_while_it_is_tested_and_only_the_first_time(monkeypatch, caplog):
    status, layer, shown = nodes_module("status"), measuring._layer, []
    monkeypatch.setattr(measuring, "_layer", lambda *arguments: shown.append(status._activity) or layer(*arguments))
    measuring.machine(CPU)
    steps, total = list(dict.fromkeys(shown)), len(measuring.formats())
    assert [re.findall(r"\d+", step)[:2] for step in steps] == [[str(n + 1), str(total)] for n in range(total)]
    measuring.timings_on.cache_clear()
    measuring.machine(CPU)
    assert [caplog.text.count(step) for step in steps] == [1] * total and status._activity is None


def test_a_named_format_loads_although_the_test_runs_out_of_memory(monkeypatch):
    def full(*_):
        raise torch.cuda.OutOfMemoryError("the card is full")

    with monkeypatch.context() as patch:
        patch.setattr(measuring, "_layer", full)
        model, report = run("LoadquantDiffusionLoader", unet_name=saved(wan), format="int8")
    assert quantized_weights(model.model) and "the card is full" in report
    assert "int8" in measuring.machine(CPU).working


def test_the_cpu_is_timed_on_a_machine_with_an_nvidia_card(monkeypatch):
    monkeypatch.setattr(measuring.management, "is_nvidia", lambda: True)
    assert list(measuring.machine(CPU).working) == measuring.formats()


def test_a_format_that_raises_or_is_wrong_in_comfyui_is_not_offered(monkeypatch, conversions):
    load = comfy.ops._load_quantized_module

    def faulty(module, super_load, state, prefix, *rest, **options):
        marker = json.loads(bytes(state[f"{prefix}comfy_quant"].tolist())) if f"{prefix}comfy_quant" in state else {}
        if marker.get("convrot"):
            # As a ComfyUI from before the rotation would read it.
            state[f"{prefix}comfy_quant"] = torch.tensor(list(b'{"format": "int8_tensorwise"}'), dtype=torch.uint8)
        elif marker.get("format") == "int8_tensorwise":
            raise NotImplementedError("no integer product on this device")
        load(module, super_load, state, prefix, *rest, **options)

    monkeypatch.setattr(comfy.ops, "_load_quantized_module", faulty)
    # Any 8-bit format fits this budget, and int8-convrot would be the first choice.
    budget = path_of("diffusion_models", saved(wan)).stat().st_size * 8 // 10
    model, report = run("LoadquantDiffusionLoader", unet_name=saved(wan), budget=f"{budget}B")
    timings = measuring.machine(CPU).timings
    failures = {format: timing["failure"] for format, timing in timings.items() if "failure" in timing}
    assert failures.keys() == {"int8", "int8-convrot"} and all(failure in report for failure in failures.values())
    assert "NotImplementedError" in failures["int8"] and "NotImplementedError" not in failures["int8-convrot"]
    formats = set(chosen(conversions[0]).values())
    assert quantized_weights(model.model) and formats.isdisjoint(failures)


@pytest.fixture
def products(monkeypatch):
    """The format and the shape of each layer that has been multiplied. Those of the MLP's width go wrong in MXFP8."""
    seen, load = [], comfy.ops._load_quantized_module

    def check(layer, _, output):
        seen.append((getattr(layer, "quant_format", None), layer.out_features, layer.in_features))
        return output.roll(1, -1) if seen[-1] == ("mxfp8", WIDTH, 4 * WIDTH) else output

    def watching(module, *rest, **options):
        module.register_forward_hook(check)
        load(module, *rest, **options)

    monkeypatch.setattr(comfy.ops, "_load_quantized_module", watching)
    real = measuring.machine(CPU)
    made_up = made_up_timings.timings({"mxfp8": 2.5, "int8-convrot": 2})
    timings = {format: made_up[format] for format in real.timings}
    monkeypatch.setattr(measuring, "machine", lambda _: replace(real, timings=timings))
    seen.clear()
    return seen


def formats_of(model):
    layers = quantized_weights(model.model)
    return {name.partition("blocks.0.")[2]: model.model.get_submodule(name).quant_format for name in layers}


@pytest.mark.parametrize(("format", "instead"), [("auto", "int8_tensorwise"), ("mxfp8", None)])
def test_a_shape_that_goes_wrong_gets_the_next_format_and_is_tried_once(products, format, instead):
    model, _ = run("LoadquantDiffusionLoader", unet_name=saved(wan), format=format)
    assert (formats_of(model)["ffn.0"], formats_of(model).get("ffn.2")) == ("mxfp8", instead)
    shapes = [(WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    assert products == [*(("mxfp8", *shape) for shape in shapes), *[(instead, *shapes[1])] * bool(instead)]
    products.clear()
    again, _ = run("LoadquantDiffusionLoader", unet_name=saved(wan), format=format)
    assert formats_of(again) == formats_of(model) and not products
    assert relative_error(forward(model), stock_output(wan)) < 0.04


def test_a_text_encoders_embedding_is_not_tried_as_a_product(products, small_text_encoders):
    inputs = {"clip_name": saved(t5, "text_encoders"), "type": "mochi", "format": "int8", "budget": "1MB"}
    clip, _ = run("LoadquantTextEncoderLoader", **inputs)
    assert "t5xxl.transformer.shared" in quantized_weights(clip.cond_stage_model)
    assert products and max(rows for _, rows, _ in products) == TEXT_WIDTH


def test_a_shape_that_is_known_to_fail_is_never_run(products, monkeypatch):
    kernels = SimpleNamespace(fails=lambda _format, _rows, width: width > 2 * WIDTH)
    monkeypatch.setattr(measuring, "_cuda_kernels", lambda _: kernels)
    model, _ = run("LoadquantDiffusionLoader", unet_name=saved(wan), format="int8")
    assert "ffn.0" in formats_of(model) and "ffn.2" not in formats_of(model)
    assert {width for *_, width in products} == {WIDTH}
