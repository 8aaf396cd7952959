"""The layer that takes a linear layer's place."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch

from .._errors import ErrorCode, tensor_error
from . import _peft, _product, _transformers
from ._kitchen import layout_of
from ._layout import ALIGNMENT
from ._read_only import ReadOnlyWeight, refusal


class QuantizedLinear(torch.nn.Linear):
    """Its codes and scales are the parameter `packed`.

    In a state dict its `weight` is the text of its layout. No float layer has that shape, so a loader that does not
    know this class stops, where it would fill a missing weight with noise.
    """

    key: str
    layout: str
    weight_dtype: torch.dtype
    packed: torch.nn.Parameter

    @classmethod
    def become(cls, linear: torch.nn.Linear, key: str, layout: str, packed: torch.Tensor) -> None:
        """In place, so that whatever refers to the layer or hooks it still does."""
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
            cause = f"its input is {input.shape[-1]} wide, not {self.in_features}"
            raise tensor_error(self.key, cause, ErrorCode.INVALID_ARGUMENT)
        if not input.is_floating_point():
            cause = f"its input is {input.dtype}; the layer computes in the dtype of `weight`, not of `packed`"
            raise tensor_error(self.key, cause, ErrorCode.INVALID_ARGUMENT)
        # This runs for each token, so it takes the quickest ways to the device's type and to the parameters.
        kind = "cuda" if input.is_cuda else "cpu" if input.is_cpu else input.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            input = input.to(torch.get_autocast_dtype(kind))
        own: dict[str, Any] = self._parameters
        packed = own["packed"] if "packed" in own else self.packed  # noqa: SIM401 (That would evaluate both.)
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        if bias is not None and bias.dtype != input.dtype:
            bias = bias.to(input.dtype)
        return _product.linear(input, packed, bias, self.layout)

    def _forward_nested(self, input: Any) -> torch.Tensor:
        """`torch.nn.TransformerEncoder` makes such a tensor of a padded batch."""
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
            decoded: torch.Tensor = _product.decode(packed, layout, dtype)
            return decoded
        _peft.install_checks()  # PEFT reads the weight when it adds an adapter.
        like = torch.empty(self.out_features, self.in_features, dtype=dtype, device="meta")
        weight: ReadOnlyWeight = ReadOnlyWeight(
            self.key, like, packed.device, partial(_product.decode, packed, layout, dtype)
        )
        weight.source = packed
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, torch.Tensor) and value.dtype == torch.uint8:  # As transformers loads a saved one.
            self.check_layout(value)
        elif not (isinstance(value, ReadOnlyWeight) and value.source is self.packed):  # PEFT assigns it its own.
            raise refusal(self.key)

    def check_layout(self, stored: torch.Tensor) -> None:
        # diffusers may have cast it to floats.
        if stored.ndim != 1 or not torch.equal(stored.to("cpu", torch.uint8), self._layout_tensor()):
            cause = "the layer is quantized, and the state dict has it in another format or shape"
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
            raise tensor_error(self.key, "it is quantized, and its bytes cannot be cast; use .to(dtype), not .type")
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
