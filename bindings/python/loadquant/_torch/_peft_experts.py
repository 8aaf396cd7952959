"""Makes PEFT's LoRA work on quantized experts.

PEFT adapts stacked experts as a parameter (`target_parameters`), by adding the whole update to it in each call. A
quantized stack is a module instead. So PEFT is shown a parameter while it chooses its targets, and the update is
applied to the tokens as two small matmuls.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from importlib import import_module
from typing import Any

import torch

from ._kitchen import layout_of
from ._peft import quantized_stack

# A LoRA on stacked experts: the factors [experts, rank, in] and [experts, out, rank], and the scale.
Factors = tuple[torch.Tensor, torch.Tensor, float]


@cache
def install() -> None:
    """Wraps PEFT's functions, if it is installed. It is imported now, because nothing reaches us before it runs."""
    with suppress(ImportError, AttributeError):  # An older PEFT cannot adapt parameters.
        wrapper = import_module("peft.tuners.lora.layer").ParamWrapper
        wrapper._activate_lora = _with_quantized_experts(wrapper._activate_lora)
        tuner = import_module("peft.tuners.tuners_utils").BaseTuner
        tuner.inject_adapter = _showing_parameters(tuner.inject_adapter)
        conversion: Any = import_module("peft.utils.transformers_weight_conversion")
        original = conversion.convert_peft_config_for_transformers
        conversion.convert_peft_config_for_transformers = _showing_parameters(original)


def _showing_parameters(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        model = inspect.signature(function).bind(*args, **kwargs).arguments.get("model")
        with ExitStack() as undo:
            for holder in list(model.modules()) if isinstance(model, torch.nn.Module) else ():
                for name in ["weight", *holder._modules]:
                    if name not in holder._parameters and (stack := quantized_stack(holder, name)) is not None:
                        holder._parameters[name] = stack.weight
                        undo.callback(holder._parameters.pop, name)
                        if stack is not holder:
                            undo.callback(holder._modules.update, {name: holder._modules.pop(name)})
            return function(*args, **kwargs)

    return wrapped


def _with_quantized_experts(original: Callable[..., Any]) -> Callable[..., Any]:
    @contextmanager
    def activate(wrapper: Any, adapters: list[str]) -> Iterator[None]:
        stack = quantized_stack(wrapper.get_base_layer(), wrapper.parameter_name)
        if stack is None:
            with original(wrapper, adapters):
                yield
            return
        stack.loras = [_factors(wrapper, name, stack) for name in adapters if name in wrapper.lora_A]
        try:
            yield
        finally:
            del stack.loras

    return activate


def _factors(wrapper: Any, adapter: str, stack: Any) -> Factors:
    layout, first, second = layout_of(stack.layout), wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
    experts = layout.shape[0]
    first, second = first.unflatten(0, (experts, -1)), second.unflatten(1, (-1, experts)).permute(2, 0, 1)
    is_product = getattr(wrapper, "_did_swap_in_out_features", False)
    # PEFT's update of the parameter is either `second @ first` or the transpose of that.
    down, up = (first, second) if is_product != layout.is_transposed else (second.mT, first.mT)
    return down, up, wrapper.scaling[adapter]


def update(inputs: torch.Tensor, counts: torch.Tensor, factors: Factors) -> torch.Tensor:
    """Returns what a LoRA adds to the outputs, where the next `counts[e]` rows of `inputs` belong to expert `e`."""
    down, up, scale = factors
    ends, rows = counts.to(inputs.device).cumsum(0), torch.arange(inputs.shape[0], device=inputs.device)[:, None]
    is_own = (rows < ends) & (rows >= ends - counts.to(inputs.device))
    inner = torch.einsum("ti,eri->ter", inputs.to(down.dtype), down) * is_own[..., None]
    return (torch.einsum("ter,eor->to", inner, up) * scale).to(inputs.dtype)
