"""The library's catalogue of ComfyUI's models agrees with the ComfyUI under test."""

import json
from pathlib import Path

import comfyui_version
import pytest
import startup
from every_model import every_specimen, specimen_of
from packaging.version import Version

from comfyui_catalogue import catalogue, diffusion, encoders, recognition, trial
from comfyui_catalogue.specimen import quietly

TEXT = (Path(__file__).resolve().parents[2] / "src/engine/comfyui/catalogue.json").read_text(encoding="utf-8")
CATALOGUE = json.loads(TEXT)
KNOWN = {name for model in CATALOGUE["models"] for name in model["names"]}
OURS, THEIRS = Version(CATALOGUE["version"]), Version(comfyui_version.__version__)
ADVICE = f"The catalogue is of ComfyUI {OURS}, and this is {THEIRS}."
if THEIRS >= OURS:
    ADVICE += f" Run `python scripts/comfyui_catalogue {startup.CHECKOUT}`, then build the library again."


def test_no_model_or_format_is_missing():
    """Another release may have dropped one, so only one direction holds for every version."""
    assert sorted((diffusion.names() | encoders.names()) - KNOWN) == [], ADVICE
    assert sorted(set(catalogue.own_algorithms()) - set(CATALOGUE["algorithms"])) == [], ADVICE


@pytest.mark.sweep
def test_the_catalogue_says_what_comfyui_does():
    if THEIRS == OURS:
        derived = catalogue.as_text(catalogue.derive(every_specimen()))
        assert derived.splitlines() == TEXT.splitlines(), ADVICE
    else:
        with quietly():
            assert disagreements(CATALOGUE, every_specimen()) == [], ADVICE


def disagreements(known, models):
    """Where the catalogue `known` contradicts ComfyUI, on the models and layers that both have."""
    found, families, loads = [], {}, {}
    for specimen in models:
        entry = catalogue.recognise(known, specimen.tensors)
        if entry is None or specimen.name not in entry["names"]:
            found.append(f"{specimen.label} is taken for {entry and entry['names']}")
            continue
        family = families[entry["family"]] = known["families"][entry["family"]]
        asked, detected = recognition.matrices_asked(specimen), specimen.detect(specimen.tensors)
        for heading, dimension in ("columns_read", recognition.COLUMNS), ("rows_read", recognition.ROWS):
            unlisted = [key for key in asked if key not in family.get(heading, ())]
            if unlisted and recognition.detect_resized(specimen, unlisted, dimension) != detected:
                found.append(f"{specimen.label}: {heading} lacks one of {unlisted}")
        # A layer counts as quantized only if it is so in every model of its family.
        for key, is_quantized in trial.load_all_marked(specimen).items():
            loads[entry["family"], key] = loads.get((entry["family"], key), True) and is_quantized
    for (name, key), is_quantized in loads.items():
        if catalogue.listing(families[name], key) == ("plain" if is_quantized else "quantized"):
            found.append(f"{name}: {key} loads {'quantized' if is_quantized else 'plain'}")
    return found


def test_each_kind_of_wrong_fact_is_noticed():
    """Across versions the check is lenient, so this shows that it is not empty."""
    specimen = specimen_of("WAN21_T2V")
    name = catalogue.recognise(CATALOGUE, specimen.tensors)["family"]
    family = CATALOGUE["families"][name]

    def found_with(**changes):
        with quietly():
            return "\n".join(disagreements(CATALOGUE | changes, [specimen]))

    assert found_with() == ""
    assert "taken for None" in found_with(models=[])
    assert "rows_read lacks" in found_with(families={name: family | {"rows_read": []}})
    assert "loads quantized" in found_with(families={name: family | {"plain": family["quantized"]}})

    specimen = specimen_of("T5_BASE/UMT5")
    name = catalogue.recognise(CATALOGUE, specimen.tensors)["family"]
    assert found_with() == ""
    assert "loads plain" in found_with(families={name: {"quantized": CATALOGUE["families"][name]["plain"]}})
