"""What only the text of a printed report shows. Other tests of plans check codes and values."""

import pytest
from tensors import random_weight

import loadquant


@pytest.mark.parametrize(
    ("source", "target", "speed", "summary"),
    [
        (None, "sm_120", "faster", "Smaller and faster"),
        (None, "sm_86", "only-smaller", "Only smaller"),
        ("nvfp4", "sm_120", "faster", "Faster"),
        ("nvfp4", "sm_86", "only-smaller", "Neither smaller nor faster"),
    ],
)
def test_the_second_line_calls_a_model_smaller_only_if_it_shrinks(source, target, speed, summary):
    state = {"fc.weight": random_weight(256, 256)}
    if source:
        loadquant.quantize_state_dict(state, recipe="all-linear", format=source)
    report = loadquant.plan(state, recipe="all-linear", format="mxfp8", requantize=True, target=target)
    assert (report.speed, report.bytes_after > report.bytes_before) == (speed, bool(source))
    assert str(report).splitlines()[1].startswith(summary)


def test_warnings_follow_the_summary_with_a_missed_budget_first():
    report = loadquant.plan({"fc.weight": random_weight(256, 256)}, recipe="all-linear", target="sm_120", budget="1B")
    assert report.warning_codes == ["over-budget", "unknown-model"]
    assert str(report).splitlines()[2:4] == [f"Warning: {warning}" for warning in report.warnings]
