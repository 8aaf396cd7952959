"""The quantized replacement for `torch.nn.Linear`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch

from .._errors import ErrorCode, tensor_error
from . import _matmul, _peft, _transformers
from ._kitchen import layout_of
from ._layout import ALIGNMENT
from ._read_only import ReadOnlyWeight, read_only_error


class QuantizedLinear(torch.nn.Linear):
    """A linear layer whose quantized weight and scales are stored in the parameter `packed`.

    Reading `weight` gives the dequantized values, which are read-only. In a state dict, `weight` holds the layout's
    JSON instead. A loader that does not know this class then fails on the shape, whereas it would initialize a missing
    weight randomly.
    """

    key: str
    layout: str
    weight_dtype: torch.dtype
    packed: torch.nn.Parameter

    @classmethod
    def convert_in_place(cls, linear: torch.nn.Linear, key: str, layout: str, packed: torch.Tensor) -> None:
        """Converts `linear` to this class in place, so that existing references and hooks keep working."""
        dtype = linear.weight.dtype
        del linear.weight
        linear.__class__ = cls
        vars(linear).update(key=key, layout=layout, weight_dtype=dtype)
        # accelerate's hooks keep the method that they wrap.
        for name, value in list(vars(linear).items()):
            if getattr(value, "__func__", None) is torch.nn.Linear.forward:
                vars(linear)[name] = MethodType(cls.forward, linear)
        linear.packed = torch.nn.Parameter(packed, requires_grad=False)
        if not packed.is_meta:
            _transformers.mark_loaded(linear.packed)
        _peft.install_checks()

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
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        if bias is not None and bias.dtype != input.dtype:
            bias = bias.to(input.dtype)
        return _matmul.linear(input, packed, bias, self.layout)

    def _forward_nested(self, input: Any) -> torch.Tensor:
        """Handles the nested tensors that `torch.nn.TransformerEncoder` creates from a padded batch."""
        multiply = partial(QuantizedLinear.forward, self)  # The layer's own `forward` may be wrapped by a hook.
        if input.layout == torch.jagged:
            return torch.nested.nested_tensor_from_jagged(multiply(input.values()), input.offsets(), input.lengths())
        parts = input.unbind()
        outputs = torch.split(multiply(torch.cat(parts)), [len(part) for part in parts])
        return torch.nested.as_nested_tensor(list(outputs))

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        packed, layout, dtype = self.packed, self.layout, self.weight_dtype
        if torch.compiler.is_compiling():
            decoded: torch.Tensor = _matmul.decode(packed, layout, dtype)
            return decoded
        _peft.install_checks()  # PEFT reads the weight when it adds an adapter.
        like = torch.empty(self.out_features, self.in_features, dtype=dtype, device="meta")
        weight: ReadOnlyWeight = ReadOnlyWeight(
            self.key, like, packed.device, partial(_matmul.decode, packed, layout, dtype)
        )
        weight.source = packed
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        # transformers assigns the layout when it loads a saved model.
        elif isinstance(value, torch.Tensor) and value.dtype == torch.uint8:
            self.check_layout(value)
        # PEFT reassigns a layer's own weight.
        elif not (isinstance(value, ReadOnlyWeight) and value.source is self.packed):
            raise read_only_error(self.key)

    def check_layout(self, stored: torch.Tensor) -> None:
        # diffusers may have cast it to floats.
        if stored.ndim != 1 or not torch.equal(stored.to("cpu", torch.uint8), self._layout_tensor()):
            cause = (
                "the state dict has a different format or shape than this quantized layer. "
                "Load the weights before quantizing, or quantize both models with the same options"
            )
            raise tensor_error(self.key, cause, ErrorCode.INVALID_TENSOR)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={layout_of(self.layout).format}"

    def _layout_tensor(self) -> torch.Tensor:
        # An odd length would misalign what follows it in a file.
        text = self.layout.encode()
        return torch.frombuffer(bytearray(text + b" " * (-len(text) % ALIGNMENT)), dtype=torch.uint8)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        def dtype_after(dtype: torch.dtype) -> torch.dtype:
            return fn(torch.empty(0, dtype=dtype, device=self.packed.device)).dtype

        if dtype_after(torch.int8) != torch.int8:
            raise tensor_error(self.key, ".type() would corrupt this quantized layer. Use .to(dtype) instead")
        self.weight_dtype = dtype_after(self.weight_dtype)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self._layout_tensor()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **more: Any) -> None:
        if f"{prefix}weight" in state_dict:
            self.check_layout(state_dict[f"{prefix}weight"])
        others = {key: value for key, value in state_dict.items() if key != f"{prefix}weight"}
        super()._load_from_state_dict(others, prefix, *rest, **more)
