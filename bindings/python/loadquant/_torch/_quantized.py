"""What all quantized layers share: the packed parameter, the read-only `weight`, and the state dict."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._errors import ErrorCode, tensor_error
from . import _matmul, _peft, _peft_embeddings, _transformers
from ._classes import change_class
from ._kitchen import layout_of
from ._layout import ALIGNMENT
from ._read_only import ReadOnlyWeight, read_only_error


class QuantizedModule(torch.nn.Module):
    """A layer whose quantized weight and scales are stored in the parameter `packed`.

    Reading `weight` gives the dequantized values, which are read-only. In a state dict, `weight` holds the layout's
    JSON instead. A loader that does not know this class then fails on the shape, whereas it would initialize a missing
    weight randomly.
    """

    key: str
    layout: str
    weight_dtype: torch.dtype
    packed: torch.nn.Parameter
    is_tied_copy = False  # Whether transformers saves this weight under another layer's name.
    is_loading_adapter = False  # While this is set, the state dict has the weight's values, as an adapter does.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Calling the class creates an unquantized layer. PEFT does so to create the factors of a LoRA."""
        if not (args or kwargs):  # Copying and unpickling pass no arguments.
            return super().__new__(cls)
        return next(base for base in cls.__mro__ if not issubclass(base, QuantizedModule))(*args, **kwargs)

    @classmethod
    def convert_in_place(cls, module: Any, key: str, layout: str, packed: torch.Tensor) -> None:
        """Converts `module` to this class. If `packed` is a parameter, the layer shares it with its other owners."""
        dtype = module.weight.dtype
        del module.weight
        change_class(module, cls)
        vars(module).update(key=key, layout=layout, weight_dtype=dtype)
        is_shared = isinstance(packed, torch.nn.Parameter)
        module.packed = packed if is_shared else torch.nn.Parameter(packed, requires_grad=False)
        if not packed.is_meta:
            _transformers.mark_loaded(module.packed)
        _peft.install_checks()
        _peft_embeddings.install()

    @property
    def weight(self) -> torch.Tensor:
        packed, layout, dtype = self.packed, self.layout, self.weight_dtype
        if torch.compiler.is_compiling():
            decoded: torch.Tensor = _matmul.decode(packed, layout, dtype)
            return decoded
        _peft.install_checks()  # PEFT reads the weight when it adds an adapter.
        _peft_embeddings.install()
        like = torch.empty(layout_of(layout).weight_shape, dtype=dtype, device="meta")
        weight: ReadOnlyWeight = ReadOnlyWeight(
            self.key, like, packed.device, partial(_matmul.decode, packed, layout, dtype)
        )
        weight.source = packed
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, ReadOnlyWeight) and value.source is self.packed:
            pass  # PEFT reassigns a layer's own weight.
        # transformers assigns the stored `weight` when it loads a saved model or an adapter.
        elif isinstance(value, torch.Tensor) and (value.dtype == torch.uint8 or self.is_loading_adapter):
            self._check_stored_weight(value)
        else:
            raise read_only_error(self.key)

    def _check_stored_weight(self, stored: torch.Tensor) -> None:
        if self.is_loading_adapter and stored.ndim > 1:
            _peft_embeddings.check_unchanged(self, stored)
        else:
            self.check_layout(stored)

    def check_layout(self, stored: torch.Tensor) -> None:
        # diffusers may have cast it to floats.
        if stored.ndim != 1 or not torch.equal(stored.to("cpu", torch.uint8), self._layout_tensor()):
            cause = (
                "the state dict has a different format or shape than this quantized layer. "
                "Load the weights before quantizing, or quantize both models with the same options"
            )
            raise tensor_error(self.key, cause, ErrorCode.INVALID_TENSOR)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={layout_of(self.layout).format}".removeprefix(", ")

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
        if self.is_loading_adapter:
            destination[f"{prefix}weight"] = self.weight
        elif not self.is_tied_copy:
            destination[f"{prefix}weight"] = self._layout_tensor()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **more: Any) -> None:
        if f"{prefix}weight" in state_dict:
            self._check_stored_weight(state_dict[f"{prefix}weight"])
        others = {key: value for key, value in state_dict.items() if key != f"{prefix}weight"}
        super()._load_from_state_dict(others, prefix, *rest, **more)
