"""The quantized replacements for `torch.nn.Linear` and layers like it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .._errors import ErrorCode, tensor_error
from . import _matmul
from ._quantized import QuantizedModule


class QuantizedMatmul(QuantizedModule):
    """The forward pass of a linear layer. It is combined with `torch.nn.Linear`, a subclass of it, or `Conv1D`."""

    in_features: int

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.is_nested:
            return self._forward_nested(input)
        if input.shape[-1] != self.in_features:
            cause = f"the input has {input.shape[-1]} features, but the layer expects {self.in_features}"
            raise tensor_error(self.key, cause, ErrorCode.INVALID_ARGUMENT)
        if not input.is_floating_point():
            cause = (
                f"the input must be floating point, not {input.dtype}. "
                "Cast it to the dtype of the layer's `weight`, not of `packed`"
            )
            raise tensor_error(self.key, cause, ErrorCode.INVALID_ARGUMENT)
        # This runs for every token, so it uses the fastest ways to get the device type and the parameters.
        kind = "cuda" if input.is_cuda else "cpu" if input.is_cpu else input.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            input = input.to(torch.get_autocast_dtype(kind))
        own: dict[str, Any] = self._parameters
        packed = own["packed"] if "packed" in own else self.packed  # noqa: SIM401 (That would evaluate both.)
        bias: Any = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        if bias is not None and bias.dtype != input.dtype:
            bias = bias.to(input.dtype)
        return _matmul.linear(input, packed, bias, self.layout)

    def _forward_nested(self, input: Any) -> torch.Tensor:
        """Handles the nested tensors that `torch.nn.TransformerEncoder` creates from a padded batch."""
        multiply = partial(QuantizedMatmul.forward, self)  # The layer's own `forward` may be wrapped by a hook.
        if input.layout == torch.jagged:
            return torch.nested.nested_tensor_from_jagged(multiply(input.values()), input.offsets(), input.lengths())
        parts = input.unbind()
        outputs = torch.split(multiply(torch.cat(parts)), [len(part) for part in parts])
        return torch.nested.as_nested_tensor(list(outputs))


class QuantizedLinear(QuantizedMatmul, torch.nn.Linear):  # type: ignore[override]
    """A quantized `torch.nn.Linear`."""
