"""Reports and other results from the library. They hold no native memory, so they can be copied and pickled."""

from __future__ import annotations

import json
from ctypes import c_void_p
from functools import cached_property
from typing import Any, TypedDict, TypeVar

from . import _ffi

# The library's threshold for a profile. Its own count may be for another model in the same file.
ENOUGH_TOKENS = 1024


class OutputError(TypedDict):
    """The expected relative L2 error of a layer's output, without calibration (`plain`) and with it (`guided`)."""

    plain: float
    guided: float


class ProfileUse(TypedDict):
    """How many layers a profile covers (`guided`), misses (`lacking`) and smooths, and a typical layer's tokens."""

    guided: int
    lacking: int
    smoothed: int
    tokens: int


class _OptionalLayerFields(TypedDict, total=False):
    cause: str  # The code of the underlying reason, if there is one.
    source_format: str  # The layer's format in the input, if it is already quantized in a supported format.
    source_is_full_precision: bool  # Whether the input marks the layer's activations as unquantized.
    output_error: OutputError  # Present after the layer has been calibrated.


class Layer(_OptionalLayerFields):
    """An entry of `Report.layers`.

    `format` is the weight's new format, or None if the weight is unchanged. `reason` explains the choice to people, and
    `code` is a stable identifier for it.
    """

    name: str
    format: str | None
    reason: str
    code: str


class FormatInfo(TypedDict):
    """An entry of `formats()`.

    Keys:
        name, aliases: The values that the `format` argument accepts.
        bits: The bits per value, without scales.
        is_float: True for the unquantized formats, such as bf16.
        size: The size of a weight relative to BF16.
        typical_error: The relative L2 error on trained weights.
        quality: "near-lossless", "high", "medium", "reduced" or "low".
        width_multiple: A layer's input width must be a multiple of this.
        dialects: The storage conventions that support the format.
        marker: The format's name in ComfyUI, or None.
        automatic: Whether "auto" or a budget can choose the format.
        needs_profile: Whether the format can only be used with a profile.
    """

    name: str
    aliases: list[str]
    bits: int
    is_float: bool
    size: float
    typical_error: float
    quality: str
    width_multiple: int
    dialects: list[str]
    marker: str | None
    automatic: bool
    needs_profile: bool


class LeftOut(TypedDict):
    """A file or folder in the input that was not copied to the output."""

    name: str
    reason: str


class KeptQuantized(TypedDict):
    """A group of layers that are unchanged because they are already quantized, all in one layout."""

    layout: str
    bits: int | None
    layers: int
    is_fast: bool


class MeasuredError(TypedDict):
    """The median (`typical`) and maximum (`worst`) relative L2 error of the weights, from a few rows of each."""

    typical: float
    worst: float
    worst_layer: str


class Quality(TypedDict):
    """The change of a model's output on inputs that calibration did not use. Lower is better, and 0 is no change.

    `metric` is "kl" for a language model: the mean KL divergence of its predictions, in nats. For any other model it is
    "relative-error": the relative L2 error of its output.
    """

    metric: str
    value: float


class ReportSummary(TypedDict):
    """The sentences at the start of a report's text. Their wording may change between releases."""

    result: str
    speed: str | None
    quality: str | None
    calibration: str | None
    unquantized: str | None


class Timing(TypedDict, total=False):
    """The result of `time_formats` for one format.

    It has either `speed` (relative to the unquantized layer; above 1 is faster) and `error` (the relative error of the
    output), or `failure`, which says why the format does not work.
    """

    speed: float
    error: float
    failure: str


class Answer:
    """A result from the library. Print it for readable text, or read its fields as attributes or items."""

    def __init__(self, handle: c_void_p) -> None:
        self._text: bytes = _ffi.library().lq_report_text(handle)
        self._json: bytes = _ffi.library().lq_report_json(handle)

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return self.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """Returns all fields as a new, JSON-compatible dict."""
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
        expected_quality: "near-lossless", "high", "medium", "reduced" or "low", or None if nothing is quantized.
        quality: With the `calibration` argument, the measured change of the model's output. Otherwise None.
        error: The measured error of the weights, or None until a layer has been quantized.
        layers: The format chosen for each weight, and the reason.
        warnings, notes: Messages for the user. `warning_codes` and `note_codes` hold a stable code for each.
    """

    _details: bytes | None = None  # A report that an earlier release pickled has only its text.
    summary: ReportSummary
    speedup: float | None
    faster_format: str | None
    expected_quality: str | None
    converted: int
    engine: str
    recipe: str
    bytes_before: int
    bytes_after: int
    engines: list[str]  # The serving engines that can load the result.
    error: MeasuredError | None  # None until a layer has been quantized.
    kept: dict[str, int]  # The bytes that are not quantized, by reason code.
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
    def quality(self) -> Quality | None:
        return self._fields.get("quality")

    def _set_quality(self, quality: Quality, sentence: str) -> None:
        """Replaces the library's estimate in the text with a measurement."""
        estimate = str(self.summary["quality"]).encode()
        self._text = self._text.replace(estimate, sentence.encode())
        self._details = self._details and self._details.replace(estimate, sentence.encode())
        self._fields.update(quality=quality, summary={**self.summary, "quality": sentence})
        self._json = json.dumps(self._fields).encode()

    @property
    def config(self) -> dict[str, Any] | None:
        """The `quantization_config` that a serving engine needs to load the result, or None."""
        return self._fields.get("config")


AnswerType = TypeVar("AnswerType", bound=Answer)


def ask(kind: type[AnswerType], function: str, *arguments: object) -> AnswerType:
    """Calls a C function whose last two arguments are report and error outputs, and returns the report."""
    with _ffi.owned("lq_report_free") as handle:
        _ffi.call(function, *arguments, handle)
        return kind(handle)
