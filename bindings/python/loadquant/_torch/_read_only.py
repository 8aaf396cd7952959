"""The `weight` of a quantized layer, which is dequantized on each read and raises on any write.

A write to a dequantized copy, such as fusing a LoRA, would otherwise be lost silently.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._errors import LoadquantError, tensor_error
from . import _transformers


def read_only_error(key: str) -> LoadquantError:
    return tensor_error(
        key,
        "cannot modify a quantized weight, because requantizing would lose most of a small change. "
        "Make the change before quantize_model, or list the layer in exclude",
    )


class ReadOnlyWeight(torch.Tensor):
    key: str
    decode: Callable[[], torch.Tensor]
    source: torch.Tensor | None = None  # The packed parameter, or None if this is a view of the weight.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, key: str, like: torch.Tensor, device: torch.device, decode: Callable[[], torch.Tensor]) -> Any:
        weight: Any = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        weight.key, weight.decode = key, decode
        _transformers.mark_loaded(weight)
        return weight

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"ReadOnlyWeight({self.key}, {tuple(self.shape)}, {self.dtype})"

    # These four do not go through the dispatcher.
    def numpy(self, *, force: bool = False) -> Any:
        values = self.decode().numpy(force=force)
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self.decode().tolist()

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.decode().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decode().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def untyped_storage(self) -> NoReturn:
        raise tensor_error(self.key, "a quantized weight has no storage. Use .clone() to get its values")

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, _: torch.Tensor) -> None:
        raise read_only_error(self.key)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = {**{argument.name: value for argument, value in zip(function._schema.arguments, args)}, **kwargs}
        for argument in function._schema.arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                for tensor in tree_leaves(given.get(argument.name)):
                    if isinstance(tensor, cls):
                        raise read_only_error(tensor.key)
        plain_args, plain_kwargs = tree_map_only(cls, lambda weight: weight.decode(), (args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        if function.is_view and isinstance(args[0], cls):
            return tree_map_only(torch.Tensor, lambda view: cls(args[0].key, view, view.device, lambda: view), result)
        return result
