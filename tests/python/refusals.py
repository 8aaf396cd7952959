"""Checking an error by its code and the data in its message, whatever its wording."""

import contextlib
import re

import pytest

from loadquant import LoadquantError


def occurrences(message, value):
    """How often a message has a name or number whole: `int8` is not in `int8-convrot`, nor 99 in 199."""
    start = "" if str(value).startswith(".") else r"(?<![\w-])"
    return len(re.findall(rf"{start}{re.escape(str(value))}(?![\w-])", str(message)))


def assert_mentions(message, *values):
    missing = [value for value in values if not occurrences(message, value)]
    assert not missing, f"{missing} not in: {message}"


def assert_suggests(message, near, far):
    """A message may list every choice, so a suggestion shows as one more mention than another choice gets."""
    assert occurrences(message, near) > occurrences(message, far), message


def without_numbers(message):
    """What is left of a message is the same for two failures with one cause."""
    return re.sub(r"\d+", "", str(message))


@contextlib.contextmanager
def refused(code, *values, tensor=None):
    """The block must raise an error that has this code, blames this tensor or none, and mentions these values."""
    with pytest.raises(LoadquantError) as caught:
        yield caught
    error = caught.value
    assert (error.code, error.tensor) == (code, tensor), f"code {error.code}, tensor {error.tensor}: {error}"
    assert_mentions(error, *values, *([tensor] if tensor else []))
