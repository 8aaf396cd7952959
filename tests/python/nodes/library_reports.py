"""Captures the library's reports, from which the nodes make their own."""

import pytest

import loadquant


@pytest.fixture
def conversions(monkeypatch):
    """The report of each part that the nodes have passed to the library. A cache hit adds none."""
    reports, quantize = [], loadquant.quantize_state_dict

    def recording(tensors, **options):
        report = quantize(tensors, **options)
        if "measured" in options:  # The other calls merge LoRAs, or convert test layers.
            reports.append(report)
        return report

    monkeypatch.setattr(loadquant, "quantize_state_dict", recording)
    return reports


def assert_shows(text, report):
    """Checks that the nodes pass on the library's warnings, notes and lists of layers."""
    layers = report.details().splitlines()[len(str(report).splitlines()) :]
    assert layers and [line for line in (*report.warnings, *report.notes, *layers) if line not in text] == []
