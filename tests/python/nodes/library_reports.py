"""Captures the library's reports, which have codes, behind the text that the nodes show."""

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
    assert [line for line in str(report).splitlines() if line not in text] == []
