"""The quantized embeddings and stacked experts, and the choice of a class for each kind of weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from . import _matmul, _peft, _peft_embeddings, _peft_experts, _routing, _transformers
from ._classes import change_class, combined
from ._kitchen import layout_of
from ._linear import QuantizedLinear, QuantizedMatmul
from ._quantized import QuantizedModule
from ._slots import Slot


class QuantizedEmbedding(QuantizedModule, torch.nn.Embedding):  # type: ignore[override]
    """An embedding that dequantizes only the rows that it looks up."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = _matmul.look_up(input, self.packed, self.layout, self.weight_dtype)
        return rows


class QuantizedExperts(QuantizedModule):
    """One matrix for each expert. This module takes the place, and the name, of the stacked parameter."""

    _is_hf_initialized = True  # transformers would otherwise try to initialize this like the parameter.
    loras: Sequence[_peft_experts.Factors] = ()  # PEFT sets these for the duration of a call.

    def multiply(self, inputs: torch.Tensor, expert_size: Any) -> torch.Tensor:
        """Multiplies the next `expert_size[e]` rows of `inputs` by expert `e`. Any remaining rows give zeros."""
        kind = inputs.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            inputs = inputs.to(torch.get_autocast_dtype(kind))
        counts = expert_size if isinstance(expert_size, torch.Tensor) else torch.tensor(expert_size, device="cpu")
        outputs: torch.Tensor = _matmul.experts(inputs, self.packed, counts, self.layout, False)
        for factors in self.loras:
            outputs = outputs + _peft_experts.update(inputs, counts, factors)
        return outputs

    def forward(self, inputs: torch.Tensor, expert_size: Any) -> torch.Tensor:
        return self.multiply(inputs, expert_size)

    # Models read these three from the parameter.
    shape: torch.Size

    @property
    def dtype(self) -> torch.dtype:
        return self.weight_dtype

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # This process may not have quantized a model itself.
        _transformers.register_experts(_run_mixture)
        _peft_experts.install()


def _run_mixture(module: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    mixture = module.mixture
    outputs: torch.Tensor = mixture.forward(module, mixture.project, *args, **kwargs)
    return outputs


class RoutedExperts(torch.nn.Module):
    """Replaces the forward pass of a mixture that does not use transformers' interface for experts."""

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return _run_mixture(self, *args, **kwargs)


def quantize_slot(slot: Slot, key: str, layout: str, packed: torch.Tensor) -> QuantizedModule:
    """Replaces the weight in `slot` by `packed`, and returns the quantized layer."""
    module: Any = slot.module
    original: Any = type(module)
    name = f"Quantized{original.__name__}"
    new: Any
    if slot.kind == "experts" and slot.name != "weight":
        # The stack gets a module of its own, because the stacks of one mixture may have different formats.
        new, module = QuantizedExperts, torch.nn.Module()
        module.weight = slot.weight
    elif slot.kind == "experts":
        new, module.original_class = combined(name, QuantizedExperts, original), original
    elif slot.kind == "embedding":
        # A subclass keeps its forward pass, which reaches ours through `super()`.
        new = QuantizedEmbedding if original is torch.nn.Embedding else combined(name, original, QuantizedEmbedding)
    elif slot.kind == "convolution":
        new = combined(name, QuantizedModule, original)  # The forward pass reads `weight`, which dequantizes it.
    else:
        new = QuantizedLinear if original is torch.nn.Linear else combined(name, QuantizedMatmul, original)
        module.out_features, module.in_features = slot.shape
    new.convert_in_place(module, key, layout, packed)
    if slot.kind == "experts":
        module.shape = torch.Size(layout_of(layout).weight_shape)
        _peft_experts.install()
        _peft.install_checks()
    elif slot.kind == "embedding":
        _peft_embeddings.import_and_install()
    if module is not slot.module:
        _take_over_forward(slot.host)
        delattr(slot.module, slot.name)
        slot.module.add_module(slot.name, module.train(slot.module.training))
    layer: QuantizedModule = module
    return layer


def _take_over_forward(host: Any) -> None:
    if "mixture" in vars(host):
        return
    host.mixture = _routing.mixture_of(host)
    if _routing.has_interface(host):
        _transformers.use_own_experts(host, _run_mixture)
    else:
        original: Any = type(host)
        host.original_class = original
        change_class(host, combined(original.__name__, RoutedExperts, original))
