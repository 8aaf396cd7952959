"""Adapters for torch and numpy, which describe existing tensors and allocate new ones."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, Optional, Protocol

from ._errors import ErrorCode, tensor_error
from ._ffi import DEVICE_CPU, DEVICE_CUDA, DTYPES, MAX_DIMENSIONS

# torch, numpy and ml_dtypes agree on these names.
_NUMBERS = {
    "bfloat16": DTYPES["BF16"],
    "float16": DTYPES["F16"],
    "float32": DTYPES["F32"],
    "float64": DTYPES["F64"],
    "float8_e4m3fn": DTYPES["F8_E4M3"],
    "float8_e5m2": DTYPES["F8_E5M2"],
    "float8_e8m0fnu": DTYPES["F8_E8M0"],
    "float8_e4m3fnuz": DTYPES["F8_E4M3FNUZ"],
    "float8_e5m2fnuz": DTYPES["F8_E5M2FNUZ"],
    "uint8": DTYPES["U8"],
    "int8": DTYPES["I8"],
    "uint16": DTYPES["U16"],
    "int16": DTYPES["I16"],
    "uint32": DTYPES["U32"],
    "int32": DTYPES["I32"],
    "uint64": DTYPES["U64"],
    "int64": DTYPES["I64"],
    "bool": DTYPES["BOOL"],
    "complex64": DTYPES["C64"],
}
DTYPE_NAMES = {number: name for name, number in _NUMBERS.items()}
_FLOATS = {DTYPES[name] for name in ("BF16", "F16", "F32", "F64")}

# An entry's address, byte length, shape, strides, dtype, device and ordinal. The address is 0 if the library cannot
# read the tensor in place. This is a plain tuple because a state dict can need 100,000 of them.
View = tuple[int, int, tuple[int, ...], Optional[tuple[int, ...]], int, int, int]


class Output(NamedTuple):
    """A tensor that a step writes."""

    name: str
    shape: tuple[int, ...]
    dtype: int
    device: int
    ordinal: int


class Framework(Protocol):
    def view(self, tensor: Any) -> View | None:
        """Describes a tensor without copying it. Returns None if the C ABI cannot represent it."""

    def unreadable_reason(self, tensor: Any) -> str | None:
        """Returns the reason why the library cannot read the tensor's values, or None if it can."""

    def resolved(self, tensor: Any) -> Any:
        """Returns the tensor, or a copy if its memory does not directly hold its values."""

    def output_dtype(self, output: Output) -> Any:
        """Returns the framework's dtype for `output`. Raises if the framework has no such dtype."""

    def empty(self, output: Output) -> Any:
        """Allocates a contiguous tensor for `output`."""

    def zeros(self, output: Output) -> Any:
        """Returns a tensor with the shape and dtype of `output` that uses no memory."""

    def float32(self, tensor: Any, copy: bool) -> Any:
        """Converts the tensor to float32."""

    def like(self, tensor: Any, model: Any) -> Any:
        """Converts the tensor to the dtype and device of `model`."""


def framework_of(value: object) -> Framework | None:
    kind: type = type(value)
    return _framework_of_type(kind)


@cache
def _framework_of_type(kind: type) -> Framework | None:
    # A caller that has a tensor has already imported its framework.
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if issubclass(kind, getattr(torch, "Tensor", ())):
        return Torch(torch, kind)
    if issubclass(kind, getattr(numpy, "ndarray", ())):
        return Numpy(numpy)
    return None


def holds_floats(value: object) -> bool:
    """Returns whether `value` is a floating-point tensor with at least 16 bits per value."""
    framework = framework_of(value)
    view = None if framework is None else framework.view(value)
    return view is not None and view[4] in _FLOATS


def cuda_stream(ordinal: int) -> int:
    """Returns torch's current CUDA stream. Only torch tensors can be on a GPU."""
    stream: int = sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream
    return stream


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the number of elements between the lowest and highest address, inclusive."""
    return 0 if 0 in shape else 1 + sum((size - 1) * abs(stride) for size, stride in zip(shape, strides))


def _dtype_in(module: Any, output: Output, advice: str) -> Any:
    """Returns the dtype for `output`. FP8 can fall back to uint8, because the layer's marker records the format."""
    name = DTYPE_NAMES.get(output.dtype, f"dtype {output.dtype}")
    if name.startswith("float8") and not hasattr(module, name):
        return module.uint8
    if not hasattr(module, name):
        raise tensor_error(
            output.name, f"the result would be {name}, which {module.__name__} does not support. {advice}"
        )
    return getattr(module, name)


class Torch:
    """The adapter for one torch tensor class."""

    def __init__(self, torch: Any, kind: Any) -> None:
        self._torch = torch
        self._numbers = {getattr(torch, name): number for name, number in _NUMBERS.items() if hasattr(torch, name)}
        # A class that takes over dispatch, such as DTensor, does not keep its values at `data_ptr`.
        self._is_wrapper = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        self._is_subclass = kind not in (torch.Tensor, torch.nn.Parameter)

    def view(self, tensor: Any) -> View | None:
        number = self._numbers.get(tensor.dtype)
        if number is None or tensor.is_nested:
            return None
        try:
            shape, size, count = tensor.size(), tensor.element_size(), tensor.numel()
        except (RuntimeError, ValueError):  # A lazy module's parameter has no shape yet.
            return None
        if len(shape) > MAX_DIMENSIONS or (self._is_subclass and self._is_quantized(tensor)):
            return None
        device, ordinal = (DEVICE_CUDA, tensor.get_device()) if tensor.is_cuda else (DEVICE_CPU, 0)
        if self._is_opaque(tensor) or tensor.is_neg() or tensor.is_conj():
            return 0, count * size, shape, None, number, device, ordinal
        if tensor.is_contiguous():
            return tensor.data_ptr(), count * size, shape, None, number, device, ordinal
        strides = tensor.stride()
        return tensor.data_ptr(), _span(shape, strides) * size, shape, strides, number, device, ordinal

    def _is_quantized(self, tensor: Any) -> bool:
        """Returns whether the tensor is a quantized subclass, such as those of torchao, quanto and comfy-kitchen."""
        if not self._is_wrapper and tensor.element_size() > 1:
            return False
        return any(inner.dtype != tensor.dtype for inner in self._inner_tensors(tensor))

    def _inner_tensors(self, tensor: Any) -> Iterator[Any]:
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
        for name in names:
            if isinstance(inner := getattr(tensor, name), self._torch.Tensor):
                yield inner
                # A DTensor may wrap a quantized tensor in turn.
                if hasattr(inner, "__tensor_flatten__"):
                    yield from self._inner_tensors(inner)

    def _is_opaque(self, tensor: Any) -> bool:
        return self._is_wrapper or tensor.layout is not self._torch.strided or not (tensor.is_cpu or tensor.is_cuda)

    def unreadable_reason(self, tensor: Any) -> str | None:
        if self._is_wrapper:
            return f"cannot read the data inside a {type(tensor).__name__}. Pass a plain tensor"
        if tensor.layout is not self._torch.strided:
            return f"the layout {tensor.layout} is not supported. Pass a dense tensor"
        if tensor.is_meta:
            return "a meta tensor has no data. Load the weights first"
        if self._is_opaque(tensor):
            return f"the device {tensor.device} is not supported. Move the tensor to the CPU or a CUDA device"
        if tensor.is_cuda and self._torch.version.hip:
            return "ROCm devices are not supported. Move the tensor to the CPU"
        # Sharding and offloading code frees a tensor's memory by resizing its storage.
        span = _span(tensor.size(), tensor.stride())
        if span and (tensor.storage_offset() + span) * tensor.element_size() > tensor.untyped_storage().nbytes():
            return "the tensor's storage has been freed or shrunk. Quantize before sharding or offloading the model"
        return None

    def resolved(self, tensor: Any) -> Any:
        return tensor.detach().resolve_neg().resolve_conj() if tensor.is_neg() or tensor.is_conj() else tensor

    def output_dtype(self, output: Output) -> Any:
        return _dtype_in(self._torch, output, "Upgrade torch")

    def empty(self, output: Output) -> Any:
        device = f"cuda:{output.ordinal}" if output.device == DEVICE_CUDA else "cpu"
        if output.device == DEVICE_CUDA and not self._torch.cuda.is_available():
            raise tensor_error(
                output.name,
                f"cannot put the result on {device}, because torch finds no GPU. Use device='cpu'",
                ErrorCode.CUDA,
            )
        return self._torch.empty(output.shape, dtype=self.output_dtype(output), device=device)

    def zeros(self, output: Output) -> Any:
        return self.empty(output._replace(shape=())).zero_().expand(output.shape)

    def float32(self, tensor: Any, copy: bool) -> Any:
        return tensor.detach().to(self._torch.float32, copy=copy)

    def like(self, tensor: Any, model: Any) -> Any:
        return tensor.to(model.device, model.dtype)


class Numpy:
    def __init__(self, numpy: Any) -> None:
        self._numpy = numpy
        # Reading `dtype.name` takes microseconds.
        self._number_of = cache(lambda dtype: _NUMBERS.get(dtype.name))

    def view(self, tensor: Any) -> View | None:
        number = self._number_of(tensor.dtype)
        if number is None or tensor.ndim > MAX_DIMENSIONS:
            return None
        shape, size = tensor.shape, tensor.itemsize
        if self._needs_copy(tensor):
            return 0, tensor.nbytes, shape, None, number, DEVICE_CPU, 0
        address = tensor.ctypes.data
        if tensor.flags.c_contiguous:
            return address, tensor.nbytes, shape, None, number, DEVICE_CPU, 0
        strides = tuple(stride // size for stride in tensor.strides)
        return address, _span(shape, strides) * size, shape, strides, number, DEVICE_CPU, 0

    def _needs_copy(self, tensor: Any) -> bool:
        """The C ABI requires little-endian values, and strides that are a whole number of elements."""
        if not tensor.dtype.isnative:
            return True
        return not tensor.flags.c_contiguous and any(stride % tensor.itemsize for stride in tensor.strides)

    def unreadable_reason(self, tensor: Any) -> str | None:
        masked = type(tensor) is not self._numpy.ndarray and self._numpy.ma.is_masked(tensor)
        return "the array has masked values. Fill them in first" if masked else None

    def resolved(self, tensor: Any) -> Any:
        return tensor.astype(tensor.dtype.newbyteorder("="), order="C") if self._needs_copy(tensor) else tensor

    def output_dtype(self, output: Output) -> Any:
        if output.device != DEVICE_CPU:
            raise tensor_error(output.name, "cannot put a numpy array on a GPU. Pass torch tensors")
        name = DTYPE_NAMES.get(output.dtype, "")
        if name.startswith(("bfloat", "float8")):
            return _dtype_in(_ml_dtypes() or self._numpy, output, "Install ml_dtypes, or use f16")
        return self._numpy.dtype(name) if name else _dtype_in(self._numpy, output, "Pass torch tensors")

    def empty(self, output: Output) -> Any:
        return self._numpy.empty(output.shape, self.output_dtype(output))

    def zeros(self, output: Output) -> Any:
        return self._numpy.broadcast_to(self._numpy.zeros((), self.output_dtype(output)), output.shape)

    def float32(self, tensor: Any, copy: bool) -> Any:
        return tensor.astype(self._numpy.float32, copy=copy)

    def like(self, tensor: Any, model: Any) -> Any:
        return tensor.astype(model.dtype, copy=False)


@cache
def _ml_dtypes() -> Any:
    try:
        return importlib.import_module("ml_dtypes")
    except ImportError:
        return None
