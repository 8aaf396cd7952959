"""The ComfyUI nodes' own logic, with a mock of the few things that it asks of ComfyUI."""

import re
import weakref
from itertools import product
from pathlib import Path

import node_package  # noqa: F401
import pytest
import torch
from kitchen import ALL_FORMATS
from library_reports import assert_shows
from mock_host import BLACKWELL, FIRST, NORM, SECOND, Host, machine_with, noise, patched, quantized, weights
from refusals import refused
from sweeps import sampled
from tensors import assert_same_state, decisions, relative_error

import loadquant

# isort: split
from loadquant_nodes.fusing import rename_lazily
from loadquant_nodes.merging import Lora, attach
from loadquant_nodes.parts import Part, Patch, Place, Tracer, WatchedDict
from loadquant_nodes.planning import Settings, options_for
from loadquant_nodes.reporting import Card, Report
from loadquant_nodes.wording import format_label


def test_a_format_that_comfyui_cannot_load_is_refused(load):
    machine = machine_with({"fp8": BLACKWELL.timings["fp8"]})
    assert load(machine=machine, format="fp8")[0].is_converted
    with pytest.raises(loadquant.LoadquantError, match="nvfp4") as refusal:
        load(machine=machine, format="nvfp4")
    assert refusal.value.code == loadquant.ErrorCode.UNSUPPORTED


@pytest.mark.parametrize(("is_text_encoder", "speed"), [(True, "only-smaller"), (False, "faster")])
def test_a_text_encoder_is_never_called_faster(load, conversions, is_text_encoder, speed):
    _, report = load(part={"is_text_encoder": is_text_encoder}, format="mxfp8")
    assert conversions[0].speed == speed
    assert report.facts["Speed"]["tone"] == ("neutral" if is_text_encoder else "good")


@pytest.mark.parametrize(("unquantizable", "markers"), [({FIRST}, ["blocks.1.fc.comfy_quant"]), ({FIRST, SECOND}, [])])
def test_layers_that_comfyui_would_not_load_quantized_stay(load, unquantizable, markers):
    part, _ = load(part={"unquantizable": unquantizable})
    assert [key for key in part.tensors if key.endswith("comfy_quant")] == markers


@pytest.mark.parametrize("format", ["auto", "int8"])
def test_an_encoder_that_comfyui_loads_only_plain_is_reported_as_unsupported(load, format):
    part, report = load(part={"is_text_encoder": True, "unquantizable": {FIRST, SECOND}}, format=format)
    assert (report.outcomes, report.warnings, report.cards[0]["file"]) == (["not-supported"], [], "model.safetensors")
    assert_same_state(part.tensors, weights())


@pytest.mark.parametrize("name", ["refiner2.blocks.0.fc.weight", "blocks.[0].fc.weight"])
@pytest.mark.parametrize("is_held", [False, True])
def test_only_the_layer_that_comfyui_would_not_load_quantized_stays(load, name, is_held):
    source, held = weights() | {name: weights()[FIRST]}, name if is_held else FIRST
    part, _ = load(dict(source), part={"unquantizable": {held}}, recipe="all-linear", format="int8")
    assert {key for key in source if part.tensors[key].dtype != torch.int8} == {held, NORM}


@pytest.mark.parametrize("held", [FIRST, SECOND])
def test_a_budget_never_takes_a_layer_that_comfyui_would_not_load_quantized(load, conversions, held):
    source = weights() | {"blocks.2.fc.weight": noise(256, 256).bfloat16()}
    part, _ = load(source, part={"unquantizable": {held, "blocks.2.fc.weight"}}, budget="340kB")
    assert sum(key.endswith("comfy_quant") for key in part.tensors) == 1
    assert part.tensors[held].dtype == part.tensors["blocks.2.fc.weight"].dtype == torch.bfloat16
    assert "within-budget" in conversions[0].note_codes


def test_a_layer_of_an_unsupported_shape_gets_the_next_format(load, conversions):
    part, _ = load(weights() | {SECOND: noise(256, 264).bfloat16()})
    assert [part.tensors[key].dtype for key in (FIRST, SECOND)] == [torch.float8_e4m3fn, torch.int8]
    assert decisions(conversions[0])[SECOND]["code"] == "fallback"


def test_an_encoder_that_comfyui_loads_only_plain_is_decoded(load):
    source = quantized(weights(), "int8")
    part, _ = load(source, part={"is_text_encoder": True, "unquantizable": set(source)}, format="bf16")
    assert sorted(part.tensors) == sorted(weights())


def test_every_summary_comes_before_any_layer_list_and_minor_models_come_last():
    cards = [Card("<minor>", is_minor=True), Card("<first>", layers="<layers>"), Card("<second>", details=["<detail>"])]
    order = re.findall(r"<(\w+)>", str(Report.of(cards)))
    assert order == ["first", "second", "minor", "first", "layers", "second", "detail"]


def test_the_toast_has_the_facts_and_the_warnings_of_the_library_and_the_nodes(load):
    _, report = load(format="int8")
    toast = load.report.toast()
    assert toast["severity"] == "info" and all(it["value"] in str(toast["lines"]) for it in report.facts.values())
    _, report = load(format="int8", exclude="no-such-layer", part=patched({FIRST: noise(8, 8)}))
    toast = load.report.toast()
    assert report.warnings == ["unmatched-pattern", "lora-failed"] and toast["severity"] == "warn"
    assert all(message["text"] in "".join(toast["lines"]) for message in report.cards[0]["messages"])


@pytest.mark.parametrize(
    ("speed", "figure", "tone"), [(2.0, "2.0", "good"), (0.3, "3.3", "bad"), (1.01, None, "neutral")]
)
def test_a_card_has_the_sizes_the_measured_speed_and_the_quality(load, speed, figure, tone):
    _, report = load(machine=machine_with({"int8": {"speed": speed, "error": 0.03}}), format="int8")
    facts = report.facts
    assert re.findall(r"[\d.]+", facts["Size"]["value"]) == ["262.7", "133.7", "51"]
    assert report.cards[0]["bar"] == pytest.approx(0.51, abs=0.005)
    assert (re.findall(r"[\d.]+", facts["Speed"]["value"]), facts["Speed"]["tone"]) == ([figure] * bool(figure), tone)
    assert (facts["Quality"]["value"], facts["Quality"]["tone"]) == ("near-lossless", "good")


@pytest.mark.parametrize(("speed", "is_text_encoder", "warns"), [(0.04, False, 1), (0.8, False, 0), (0.04, True, 0)])
def test_a_much_slower_format_is_a_warning(load, speed, is_text_encoder, warns):
    machine = machine_with({"int8": {"speed": speed, "error": 0.03}})
    _, report = load(machine=machine, budget="60%", part={"is_text_encoder": is_text_encoder})
    assert (report.outcomes, report.warnings) == (["quantized"], ["much-slower"] * warns)


def test_the_warning_names_a_faster_format_of_the_same_size(load):
    machine = machine_with({"int8": {"speed": 0.04, "error": 0.02}, "mxfp8": {"speed": 0.9, "error": 0.03}})
    (warning,) = load(machine=machine, format="int8")[1].cards[0]["messages"]
    assert warning["code"] == "much-slower" and "mxfp8" in warning["text"]


@pytest.mark.parametrize(
    ("typed", "shown"), [("12", "12 GiB"), ("500mb", "500 MB"), ("100%", "100%"), ("gpu", "17.2 GB")]
)
def test_a_model_that_fits_is_reported_with_the_budget_and_the_unused_format(load, typed, shown):
    (card,) = load(format="nvfp4", budget=typed)[1].cards
    assert card["code"] == "within-budget" and shown in card["explanation"] and "nvfp4" in card["explanation"]


@pytest.mark.parametrize(
    ("name", "size", "quality"),
    [("int8", "50%", "near-lossless"), ("w4a8", "28%", "reduced"), ("nvfp4", "28%", "reduced")],
)
def test_a_menu_label_has_the_size_the_quality_and_the_name(name, size, quality):
    assert all(value in format_label(name) for value in (name, size, quality))


@pytest.mark.parametrize("is_text_encoder", [False, True])
def test_the_advice_to_choose_a_format_depends_on_the_kind_of_loader(load, is_text_encoder):
    machine, part = machine_with({}), {"is_text_encoder": is_text_encoder}
    own, proxy = (load(machine=machine, part=part, from_switch=is_proxy)[1].cards[0] for is_proxy in (False, True))
    assert own["code"] == proxy["code"] == "no-format" and own["explanation"] != proxy["explanation"]


def test_exclude_is_split_at_commas_outside_braces():
    part = Part("Model", Path("model"), {}, {})
    assert options_for(part, Settings(exclude=" a.*, b.{0,1}.*\nc,"), BLACKWELL)["exclude"] == ["a.*", "b.{0,1}.*", "c"]


def test_a_conversion_that_changes_the_detected_model_is_refused(load):
    with pytest.raises(loadquant.LoadquantError, match=r"model\.safetensors.*width\D+256\D+128"):
        load(part={"detect": lambda tensors: {"width": tensors[FIRST].shape[1]}}, format="nvfp4")


@pytest.mark.parametrize("failure", [lambda: None, lambda: None.unet_config], ids=["gives None", "raises"])
def test_a_conversion_after_which_detection_fails_is_refused(load, failure):
    part = {"detect": lambda tensors: tensors[FIRST].shape[1] == 256 or failure()}
    assert load(part=part, format="fp8")[0].is_converted
    with pytest.raises(loadquant.LoadquantError, match=r"model\.safetensors"):
        load(part=part, format="nvfp4")


def test_an_interrupt_stops_the_load(load, tmp_path):
    class Interrupted(Host):
        def check_interrupt(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(host=Interrupted(tmp_path), cache_gb=1)
    assert not list(tmp_path.glob("cache/*.safetensors"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_lora_is_merged_in_f32_into_converted_and_kept_weights_and_not_into_the_source(load, dtype):
    source = {key: tensor.to(dtype) for key, tensor in weights().items()}
    changes = {FIRST: noise(256, 256, scale=1e-4), NORM: noise(256)}
    part, _ = load(dict(source), part=patched(changes, 0.5), format="int8")
    expected = {**source, **{key: source[key].float() + 0.5 * change for key, change in changes.items()}}
    assert_same_state(part.tensors, quantized({**expected, NORM: expected[NORM].to(dtype)}, "int8"))
    assert_same_state(source, {key: tensor.to(dtype) for key, tensor in weights().items()})


def test_one_f32_copy_lives_at_a_time(load, tmp_path):
    copies = []

    class Counting(Host):
        def apply(self, patch, weight, key):
            assert all(copy() is None for copy in copies)
            copies.append(weakref.ref(weight))
            return weight

    load(part=patched({FIRST: None, SECOND: None, NORM: None}), host=Counting(tmp_path))
    assert len(copies) == 3


@pytest.mark.parametrize(
    ("stored", "requantize"),
    sampled(
        product(ALL_FORMATS, [False, True]),
        [*product(["fp8", "nvfp4", "int8", "int8-convrot", "w4a8"], [False]), ("int8-convrot", True)],
    ),
)
def test_a_layer_that_is_quantized_already_gets_the_lora(load, stored, requantize):
    change, source = noise(256, 256, seed=9), quantized(weights(), stored)
    part, report = load(dict(source), part=patched({FIRST: change}), format="mxfp8", requantize=requantize)
    loadquant.dequantize_state_dict(source)
    expected = quantized({FIRST: source[FIRST].float() + change}, "mxfp8" if requantize else stored)
    assert_same_state({key: tensor for key, tensor in part.tensors.items() if "0.fc" in key}, expected)
    assert "rounded-twice" in report.warnings


def test_fp8_without_scales_gets_the_lora_and_keeps_its_dtype(load):
    source = {key: (50 * tensor).to(torch.float8_e4m3fn) for key, tensor in weights().items()}
    changes = {FIRST: noise(256, 256, scale=1), NORM: noise(256, scale=1)}
    part, _ = load(dict(source), part=patched(changes))
    merged = {key: (source[key].float() + change).to(torch.float8_e4m3fn) for key, change in changes.items()}
    assert_same_state(part.tensors, source | merged)


@pytest.mark.parametrize("stored", ["bf16", "int8"])
def test_a_lora_widens_a_layer_before_the_plan(load, tmp_path, stored):
    class Widening(Host):
        def resizes(self, patch, weight, key):
            return True

        def apply(self, patch, weight, key):
            return torch.cat([weight, patch.change], 1)

    change = noise(256, 256, seed=9)
    part, _ = load(quantized(weights(), stored), part=patched({FIRST: change}), host=Widening(tmp_path), format="int8")
    assert part.tensors[FIRST].dtype == torch.int8
    loadquant.dequantize_state_dict(part.tensors)
    assert relative_error(part.tensors[FIRST], torch.cat([weights()[FIRST], change], 1)) < 0.02


@pytest.mark.parametrize("requantize", [False, True])
def test_smoothing_factors_are_applied_once(load, requantize):
    change, source = noise(256, 256, seed=9), quantized(weights(), "nvfp4")
    source |= {"blocks.0.fc.pre_quant_scale": torch.full((256,), 2.0), "blocks.0.fc.input_scale": torch.tensor(0.1)}
    part, _ = load(source, part=patched({FIRST: change}), format="mxfp8", requantize=requantize)
    assert not {"blocks.0.fc.pre_quant_scale", "blocks.0.fc.input_scale"} & part.tensors.keys()
    loadquant.dequantize_state_dict(part.tensors)
    assert relative_error(part.tensors[FIRST], 2 * weights()[FIRST] + change) < 0.15


@pytest.mark.parametrize("requantize", [False, True])
def test_a_lora_is_not_added_to_codes_whose_scale_has_no_marker(load, requantize):
    change, source = noise(256, 256, seed=9), weights() | quantized({FIRST: weights()[FIRST]}, "fp8")
    del source["blocks.0.fc.comfy_quant"]
    part, _ = load(source, part=patched({FIRST: change}), format="int8", requantize=requantize)
    loadquant.dequantize_state_dict(part.tensors)
    assert relative_error(part.tensors[FIRST], weights()[FIRST] + change) < 0.05


def test_a_lora_is_not_added_to_codes_that_were_cast_to_bf16(load):
    change, source = noise(256, 256, seed=9), quantized(weights(), "fp8")
    part, _ = load(source | {FIRST: source[FIRST].bfloat16()}, part=patched({FIRST: change}))
    loadquant.dequantize_state_dict(part.tensors)
    assert relative_error(part.tensors[FIRST], weights()[FIRST] + change) < 0.05


def test_a_lora_on_a_layout_that_cannot_be_decoded_is_refused(load):
    layer = {FIRST: torch.ones(256, 128, dtype=torch.uint8), FIRST + ".absmax": torch.ones(1024)}
    with refused(loadquant.ErrorCode.UNSUPPORTED, "model.safetensors", "style", FIRST):
        load(weights() | layer, part=patched({FIRST: noise(256, 128)}), format="int8")


def test_a_lora_is_not_skipped_for_lack_of_memory(load, tmp_path):
    class Full(Host):
        def apply(self, patch, weight, key):
            return torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(MemoryError, match=FIRST):
        load(part=patched({FIRST: None}), host=Full(tmp_path))


def test_a_patch_that_fails_is_reported_every_time(load):
    for _ in range(2):
        _, report = load(part=patched({FIRST: noise(8, 8)}), cache_gb=1)
        assert re.search(f"style.*{FIRST}.*shape mismatch", report)  # The last is what the host has logged.


def test_patches_find_their_rows_and_strength_and_the_rest_is_reported():
    model, encoder = Part("", Path(), {}, {}), Part("", Path(), {}, {}, is_text_encoder=True)
    places = {"qkv": Place(model, "file.qkv"), "k": Place(encoder, "in_proj", (0, 8, 8))}
    file = WatchedDict({"used.up": 1, "used.alpha": 2, "stray.up": 3})
    changes = {("qkv", (0, 4, 4)): file["used.up"], "k": file.get("used.alpha"), "absent.bias": 4}
    card = attach(Lora(Path("style"), 0.5, 0.25), changes, file.unread, places)
    assert model.patches == {"file.qkv": [Patch("style", 0.5, 1, (0, 4, 4))]}
    assert encoder.patches == {"in_proj": [Patch("style", 0.25, 2, (0, 8, 8))]}
    assert re.findall(r"\d+", card.headline) == ["2"] and card.details == ["stray.up", "absent.bias"]
    assert [warning["code"] for warning in card.warnings] == ["lora-partly-applied"]


UNET_KEYS = {"lora_unet_a.up", "diffusion_model.a.up", "transformer.a.up"}
ENCODER_KEYS = {
    "lora_te_a.up",
    "lora_te2_a.up",
    "lora_prior_te_a.up",
    "text_encoder_2.a.up",
    "text_encoders.t5xxl.a.up",
}


@pytest.mark.parametrize("is_text_encoder", [False, True])
@pytest.mark.parametrize(
    ("matches", "has_own_unread", "code", "warnings"),
    [
        (True, False, "lora-merged", []),
        (True, True, "lora-merged", ["lora-partly-applied"]),
        (False, False, "lora-for-other-loader", []),
        (False, True, "lora-not-applied", ["lora-mismatch"]),
    ],
)
def test_a_loader_does_not_warn_of_the_other_loaders_keys(is_text_encoder, matches, has_own_unread, code, warnings):
    own, other = (ENCODER_KEYS, UNET_KEYS) if is_text_encoder else (UNET_KEYS, ENCODER_KEYS)
    places = {"fc": Place(Part("", Path(), {}, {}, is_text_encoder=is_text_encoder), "fc")}
    card = attach(
        Lora(Path("style"), 1, 1), {"fc": 1} if matches else {}, other | own if has_own_unread else other, places
    )
    assert (card.code, [warning["code"] for warning in card.warnings]) == (code, warnings)
    assert card.details == (sorted(own) if has_own_unread else [])


def test_weights_are_traced_through_renames_and_splits():
    part = Part("", Path(), weights(), {}, prefix="model.")
    tracer = Tracer([part])
    [meta_tensors] = tracer.state_dicts()
    first = meta_tensors["model." + FIRST]
    places = tracer.places(
        {"renamed": meta_tensors["model." + NORM], "k": first[64:128], "turned": first.T, "new": first * 2}
    )
    assert {name: place[1:] for name, place in places.items()} == {"renamed": (NORM, None), "k": (FIRST, (0, 64, 64))}


def test_fused_weights_are_made_in_turn_and_the_source_is_not_written(load):
    def rename(tensors):
        tensors["out.weight"][:] = tensors["out.weight"].flip(0)
        result = {"head.weight": tensors.pop("out.weight"), NORM: tensors.pop("b.0.norm.weight")}
        for block in range(2):
            halves = [tensors.pop(f"b.{block}.{name}.weight") for name in "qk"]
            result[f"blocks.{block}.fc.weight"] = torch.cat(halves)
        return result

    def source():
        names = ["b.0.q", "b.0.k", "b.1.q", "b.1.k", "b.0.norm", "out"]
        return {f"{name}.weight": noise(128, 256, seed=seed).bfloat16() for seed, name in enumerate(names)}

    original = source()
    lazy = Part("", Path(), dict(original), {})
    with torch.inference_mode():
        rename_lazily(lazy, rename)
    assert lazy.tensors[FIRST].untyped_storage().nbytes() == 2 and lazy.tensors[NORM] is original["b.0.norm.weight"]
    part, _ = load(lazy.tensors, part={"deferred": lazy.deferred}, format="nvfp4")
    assert_same_state(part.tensors, quantized(rename(source()), "nvfp4"))
    assert_same_state(original, source())


def test_the_cache_hits_only_for_the_same_load(load, conversions, tmp_path):
    lora = tmp_path / "style"
    lora.write_bytes(b"one")

    def run(strength=1.0, **settings):
        changes = patched({FIRST: noise(256, 256)}, strength)
        conversions.clear()
        part, _ = load(part=changes, loras=(Lora(lora, strength, 1.0),), cache_gb=1, **settings)
        return part, not conversions

    (cold, was_hit), (warm, is_hit) = run(), run()
    assert (was_hit, is_hit, warm.metadata) == (False, True, {"config": "{}"})
    assert_same_state(warm.tensors, cold.tensors)
    assert not any([run(0.5)[1], run(format="fp8")[1], run(exclude="blocks.1.*")[1]])
    lora.write_bytes(b"another")
    assert not run()[1]


def test_a_cache_hit_repeats_the_measured_error_and_the_warnings(load, conversions):
    source = weights()
    source[FIRST][:, 0] = 1e5
    (cold, first), (warm, second) = (load(dict(source), format="fp8", cache_gb=1) for _ in range(2))
    (conversion,) = conversions
    assert "inaccurate" in conversion.warning_codes and conversion.error["worst_layer"] != FIRST
    assert_shows(first, conversion)
    assert (first.notes, second.notes) == (["cache-stored"], ["cache-hit"])
    assert first.warnings == second.warnings
    assert first.cards[0] | {"messages": []} == second.cards[0] | {"messages": []}
    assert cold.metadata == warm.metadata == {"config": "{}"}
