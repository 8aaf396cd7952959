"""The library's answers. They hold no native memory, so they can be copied and pickled."""

from __future__ import annotations

import json
from ctypes import c_void_p
from functools import cached_property
from typing import Any, TypedDict, TypeVar

from . import _ffi


class OutputError(TypedDict):
    """The relative L2 error that a layer's output is expected to have, without the profile and with it."""

    plain: float
    guided: float


class ProfileUse(TypedDict):
    """How many layers the profile guides and lacks, and the tokens that it has for a typical one."""

    guided: int
    lacking: int
    tokens: int


class _OptionalLayerFields(TypedDict, total=False):
    cause: str  # The code of the reason behind `code`, where there is one.
    source_format: str  # If it is quantized in the input, in one of our formats.
    source_is_full_precision: bool  # If its marker there leaves the activations in floats.
    output_error: OutputError  # Once a profile has guided its rounding.


class Layer(_OptionalLayerFields):
    """The decision on one matrix. `format` is None if it stays as it is."""

    name: str
    format: str | None
    reason: str
    code: str


class FormatInfo(TypedDict):
    """A row of the table of formats."""

    name: str
    aliases: list[str]
    bits: int
    is_float: bool
    size: float  # The size of a weight relative to BF16.
    typical_error: float  # The relative L2 error on trained weights.
    quality: str  # "near-lossless", "high", "good", "reduced" or "low".
    width_multiple: int
    dialects: list[str]
    marker: str | None  # Its name in ComfyUI's markers.
    automatic: bool  # Whether `auto` or a budget may choose it.


class LeftOut(TypedDict):
    """A file or folder of the input's that the output lacks."""

    name: str
    reason: str


class KeptQuantized(TypedDict):
    """The layers of one layout that stay because they are quantized already."""

    layout: str
    bits: int | None
    layers: int
    is_fast: bool


class MeasuredError(TypedDict):
    """The relative L2 error of the quantized weights, from a few rows of each: the median and the largest."""

    typical: float
    worst: float
    worst_layer: str


class ReportSummary(TypedDict):
    """The sentences at the start of a report's text. Their wording may change between releases."""

    result: str
    speed: str | None
    quality: str | None
    calibration: str | None
    unquantized: str | None


class Timing(TypedDict, total=False):
    """A format's speed over the unquantized layer and its output's relative error, or else why it does not work."""

    speed: float
    error: float
    failure: str


class Answer:
    """Prints as text for people, and gives the keys of its JSON as attributes and items."""

    def __init__(self, handle: c_void_p) -> None:
        self._text: bytes = _ffi.library().lq_report_text(handle)
        self._json: bytes = _ffi.library().lq_report_json(handle)

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return self.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """A fresh copy of the JSON."""
        fields: dict[str, Any] = json.loads(self._json)
        return fields

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._fields:
            raise AttributeError(f"{type(self).__name__} has no field {key!r}")
        return self._fields[key]

    def __str__(self) -> str:
        return self._text.decode()

    __repr__ = __str__


class Report(Answer):
    """The result of a conversion, or of a plan for one.

    `print(report)` shows a short summary, and `print(report.details())` also lists the layers. The wording of both may
    change, so programs should read the attributes or `to_dict()`. A report can be copied and pickled.

    Attributes:
        converted: The number of converted layers.
        bytes_before, bytes_after: The total size of the tensors.
        speedup: How many times as fast the quantized layers run (below 1 is slower), or None if they were not timed.
        expected_quality: "near-lossless", "high", "good", "reduced" or "low", or None if nothing is quantized.
        error: The measured error of the weights, or None until a layer has been quantized.
        layers: The format chosen for each weight, and the reason.
        warnings, notes: Messages for the user. `warning_codes` and `note_codes` hold a stable code for each.
    """

    _details: bytes | None = None  # A report that an earlier release pickled has only its text.
    summary: ReportSummary
    speedup: float | None
    expected_quality: str | None
    converted: int
    engine: str
    recipe: str
    bytes_before: int
    bytes_after: int
    engines: list[str]  # In an engine dialect, those that load the result.
    error: MeasuredError | None  # None until a layer has been quantized.
    kept: dict[str, int]  # The bytes that stay in floats, by the code of the reason.
    kept_quantized: list[KeptQuantized]
    layers: list[Layer]
    left_out: list[LeftOut]
    notes: list[str]
    note_codes: list[str]
    profile: ProfileUse | None
    warnings: list[str]
    warning_codes: list[str]

    def __init__(self, handle: c_void_p) -> None:
        super().__init__(handle)
        self.converted = _ffi.library().lq_report_converted(handle)
        self._details = _ffi.library().lq_report_details(handle)

    def details(self) -> str:
        """Returns the summary, followed by the layers grouped by format and reason."""
        return (self._details or self._text).decode()

    @property
    def config(self) -> dict[str, Any] | None:
        """The quantization config that an engine dialect's loader needs, or None."""
        return self._fields.get("config")


AnswerType = TypeVar("AnswerType", bound=Answer)


def ask(kind: type[AnswerType], function: str, *arguments: object) -> AnswerType:
    """Calls a function whose last arguments are a report and an error."""
    with _ffi.owned("lq_report_free") as handle:
        _ffi.call(function, *arguments, handle)
        return kind(handle)
