"""Splitting a long list of cases into a sample for every run, and the rest for `.ci/full`."""

import pytest


def sampled(cases, sample):
    """The cases for `parametrize`, with all but those in `sample` marked as a sweep."""
    cases = list(cases)
    assert all(case in cases for case in sample), f"the sample {sample} is not among the cases"
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[] if case in sample else pytest.mark.sweep)
        for case in cases
    ]
