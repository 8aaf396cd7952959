"""Internal helpers that the ComfyUI nodes use. They are not public, and may change in any release."""

from ._errors import is_out_of_memory
from ._files import draft_file
from ._reports import ENOUGH_TOKENS
from ._torch._results import device_name, results_path
from ._torch._shapes import plan_with_working_shapes

__all__ = ["ENOUGH_TOKENS", "device_name", "draft_file", "is_out_of_memory", "plan_with_working_shapes", "results_path"]
