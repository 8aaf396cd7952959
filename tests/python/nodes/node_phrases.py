"""The wording that the tests of the nodes depend on, here and in tests/comfyui. No other file of theirs has any.

The nodes' own messages have no codes. A test that checks for a phrase's absence also checks a case that has it.
"""

# The start of a line.
WARNING = "Warning"

# Why a model was converted, or was not.
CONVERTED_ONLY_TO_FIT = "converted only because it would not fit"
STORED_FORMAT_IS_SLOW = "is slow here"
STORED_FORMAT_IS_FAST = "which is fast"
STORED_FORMAT_FITS = "and it fits the budget"
NOT_LOADED_QUANTIZED = "ComfyUI does not load it quantized"
LOADED_AS_STOCK = "Loaded as stock"
COMPARISON_REFERENCE = "the reference of a comparison"

# Notes on a conversion.
ENCODERS_AT_FULL_PRECISION = "text encoders at full precision"
ROUNDED_AGAIN = "rounded again for a LoRA"
ROUNDED_WITHOUT_PROFILE = "rounded without the profile"
CACHE_STORE = "Stored in the cache."
CACHE_HIT = "Loaded from the cache."

# The sidebar in the browser.
SWITCH_NOT_USED = "did not use the switch"


def converted_to(format):
    """From the first line of the library's report. Only for a server, whose models a test cannot inspect."""
    return f"to {format}"


def first_line(report):
    return report.partition("\n")[0]


def warnings_in(report):
    return [line for line in report.splitlines() if line.startswith(WARNING)]
