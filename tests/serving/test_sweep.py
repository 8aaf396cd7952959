"""Small models of transformers' own classes: each gives its BF16 output, or is refused or warned of by name."""

import json
from pathlib import Path

import pytest
from sweeps import sampled

import loadquant
from transformers_catalogue import names, sweep
from transformers_catalogue.small_models import SPECIMENS
from transformers_catalogue.trial import FORMATS, WEIGHT_ERRORS, trial_of

ROOT = Path(__file__).resolve().parents[2]
FACTS = json.loads((ROOT / "src/engine/serving/transformers.json").read_text())
RENAMES = json.loads((ROOT / "src/engine/serving/transformers_names.json").read_text())
SPECIMEN_OF = {specimen.model_type: specimen for specimen in SPECIMENS}
ADVICE = "if transformers has changed, run `python scripts/transformers_catalogue`, then build the library again"


def outcome(trial, format, **options):
    """Checks the report against what transformers does, and returns whether that works."""
    try:
        report, folder = trial.convert(format, **options)
    except loadquant.LoadquantError as refusal:
        assert refusal.code == loadquant.ErrorCode.UNSUPPORTED and "transformers" in str(refusal)
        report, folder = trial.convert(format, recipe="serving", **options)
        assert "engine-cannot-load" in report.warning_codes
    fault = trial.fault(folder, format)
    messages = zip(report.warning_codes, report.warnings, strict=True)
    warnings = [text for code, text in messages if code == "engine-cannot-load" and "transformers" in text]
    assert ("transformers" in report.engines, not warnings) == (fault is None,) * 2, f"{format}: {fault}; {ADVICE}"
    assert not {"unknown-model", "unknown-layer"} & set(report.warning_codes)
    return fault is None


def check_a_budget_with_two_formats(trial):
    counts = []
    # All experts change format together, so a mixture may need the tighter budget to get both formats.
    for share in [0.25, 0.7]:
        budget = trial.budget_between_8_and_4_bits(share, "transformers")
        report, folder = trial.convert("auto", engine="transformers", budget=budget)
        formats = {layer["format"] for layer in report.layers} - {None}
        assert trial.fault(folder, max(formats, key=WEIGHT_ERRORS.get)) is None
        counts.append(len(formats))
    # Llama 4 loads only with all its experts quantized, so a budget gives it one format.
    assert max(counts) == (1 if trial.specimen.model_type.startswith("llama4") else 2)


@pytest.mark.parametrize("model_type", sampled(SPECIMEN_OF, ["t5", "mixtral"]))
def test_no_model_is_silently_wrong(model_type):
    specimen, facts = SPECIMEN_OF[model_type], FACTS["architectures"][model_type]
    with trial_of(specimen) as trial:
        assert [format for format in FORMATS if not outcome(trial, format)] == facts["fails"], ADVICE
        assert sweep.quantized_layers(trial) == facts["layers"]
        # Now float layers lie among quantized ones of the same name.
        outcome(trial, "fp8-channel", keep_first=1)
        if not {"fp8-channel", "w4a16"} & set(facts["fails"]):
            check_a_budget_with_two_formats(trial)
        if sweep.has_experts(facts):
            outcome(trial, "int8", exclude="experts")
        listed = next((row for row in RENAMES if model_type in row["model_types"]), {})
        for field, found in names.names_of(trial.model)._asdict().items():
            assert set(found) <= set(map(tuple, listed.get(field, []))), ADVICE


def test_the_sweep_is_broad_and_the_docs_have_its_table():
    assert list(FACTS["architectures"]) == [specimen.model_type for specimen in SPECIMENS]
    assert sum("fp8-channel" not in row["fails"] for row in FACTS["architectures"].values()) >= 50
    assert sweep.table(FACTS) in (ROOT / "docs/engines.md").read_text()
