"""The forward passes of transformers' mixtures of experts, written so that each expert sees only its own tokens.

Each one sorts the tokens by expert, and multiplies them through a `project` function. That works on quantized and
unquantized stacks alike, because a budget may quantize only some, and it lets a recording see each expert's inputs.

A row whose id is the number of experts, or higher, belongs to no expert. Such rows are sorted last, are in no expert's
count, and add nothing to the result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

# `project(holder, stack, rows, counts)` multiplies the next `counts[e]` rows by expert `e` of `holder`'s `stack`. Any
# remaining rows give zeros.
Project = Callable[[torch.nn.Module, str, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Mixture:
    """Describes a module with stacked experts."""

    forward: Callable[..., torch.Tensor]  # Its arguments are the module, a `Project`, and those of the original.
    stacks: Mapping[str, bool]  # Maps each stack's name to whether it is stored as [experts, in, out].
    holder: str = ""  # The submodule that has the stacks, if the module itself does not.
    experts: int | None = None  # The number of experts, if the stacks are 2-D and so do not show it.

    def as_matrices(self, stack: str, weight: torch.Tensor) -> torch.Tensor:
        """Returns a view of an unquantized stack as [experts, out, in]."""
        weight = weight if self.experts is None else torch.unflatten(weight, 0, (self.experts, -1))
        return weight.mT if self.stacks[stack] else weight

    def project(self, holder: Any, stack: str, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Implements `Project` for a quantized or unquantized stack."""
        # A stack named `weight` is quantized by converting its holder in place.
        if stack == "weight" and hasattr(holder, "packed"):
            return holder.multiply(rows, counts)  # type: ignore[no-any-return]
        weight = getattr(holder, stack)
        # Any other quantized stack is a module that has replaced the parameter.
        if isinstance(weight, torch.nn.Module):
            return weight(rows, counts)  # type: ignore[no-any-return]
        # An unquantized stack is still a parameter.
        sizes, matrices = counts.tolist(), self.as_matrices(stack, weight)
        *shares, rest = torch.split(rows, [*sizes, rows.shape[0] - sum(sizes)])
        outputs = [torch.nn.functional.linear(own, matrix) for own, matrix in zip(shares, matrices.unbind())]
        return torch.cat([*outputs, outputs[0].new_zeros(rest.shape[0], matrices.shape[1])])


def has_interface(module: torch.nn.Module) -> bool:
    """Returns whether the module's class is decorated with transformers' `use_experts_implementation`."""
    return "is_transposed" in vars(module) and "has_bias" in vars(module) and hasattr(type(module), "_apply_gate")


def mixture_of(module: Any) -> Mixture | None:
    """Recognizes a module with stacked experts, whether or not it is quantized."""
    if has_interface(module):
        first = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
        return Mixture(_standard, {first: module.is_transposed, "down_proj": module.is_transposed})
    # Custom code may reuse a class's name for something else, and a subclass may have another forward pass.
    original = getattr(module, "original_class", type(module))
    name = original.__name__ if original.__module__.startswith("transformers.models.") else ""
    if name == "LongcatFlashExperts" and not hasattr(module, "zero_expert_num"):
        return Mixture(_standard, {"gate_up_proj": False, "down_proj": False})
    if name == "Llama4TextExperts":
        return Mixture(_llama4, {"gate_up_proj": True, "down_proj": True})
    # Older versions of transformers swap the two sides of these matrices, and do not use `.T`.
    if name == "DbrxExperts" and "T" in type(module.mlp).forward.__code__.co_names:
        return Mixture(_dbrx, {"w1": False, "v1": False, "w2": True}, "mlp", module.num_experts)
    if name.endswith("ParallelExperts"):  # JetMoE, and Granite in older versions.
        return Mixture(_presorted, {"weight": False})
    return None


def _sorted_by_expert(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the order that sorts the rows by expert, and each expert's count."""
    ids, order = ids.reshape(-1).clamp(max=experts).long().sort(stable=True)
    return order, ids.new_zeros(experts + 1).scatter_add(0, ids, torch.ones_like(ids))[:experts]


def _weighted_sum(
    outputs: torch.Tensor, order: torch.Tensor, weights: torch.Tensor, hidden_states: torch.Tensor
) -> torch.Tensor:
    """Returns the sorted outputs to their tokens, and adds up those of each token."""
    outputs = torch.empty_like(outputs).index_copy(0, order, outputs).view(-1, weights.shape[-1], outputs.shape[-1])
    total = (outputs * weights.reshape(-1, weights.shape[-1], 1)).sum(1)
    return total.to(hidden_states.dtype).view(*hidden_states.shape[:-1], outputs.shape[-1])


def _standard(
    module: Any, project: Project, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    experts, has_gate = module.down_proj.shape[0], getattr(module, "has_gate", True)
    order, counts = _sorted_by_expert(top_k_index, experts)
    ids = top_k_index.reshape(-1)[order].long()
    # Biases and norms need a valid index even for a row without an expert. That row is zeroed at the end.
    has_expert, index = ids < experts, ids.clamp(max=experts - 1)

    def linear(stack: str, rows: torch.Tensor) -> torch.Tensor:
        outputs = project(module, stack, rows, counts)
        return outputs + getattr(module, f"{stack}_bias")[index] if getattr(module, "has_bias", False) else outputs

    rows = hidden_states.flatten(0, -2)[order // top_k_index.shape[-1]]
    if not has_gate:
        rows = module.act_fn(linear("up_proj", rows))
    elif hasattr(module, "_apply_gate"):
        rows = module._apply_gate(linear("gate_up_proj", rows))
    else:
        gate, up = linear("gate_up_proj", rows).chunk(2, dim=-1)
        rows = module.act_fn(gate) * up
    rows = linear("down_proj", rows)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, index)
    return _weighted_sum(rows * has_expert[:, None], order, top_k_weights, hidden_states)


def _dbrx(
    module: Any, project: Project, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    mlp, (order, counts) = module.mlp, _sorted_by_expert(top_k_index, module.num_experts)
    rows = hidden_states.flatten(0, -2)[order // top_k_index.shape[-1]]
    rows = mlp.activation_fn(project(mlp, "w1", rows, counts)) * project(mlp, "v1", rows, counts)
    return _weighted_sum(project(mlp, "w2", rows, counts), order, top_k_weights, hidden_states)


def _llama4(module: Any, project: Project, hidden_states: torch.Tensor) -> torch.Tensor:
    """Llama 4 passes every token to every expert, as zeros where the router did not choose that expert."""
    experts, rows = module.num_experts, hidden_states.reshape(-1, module.hidden_size)
    owners = torch.arange(experts, device=rows.device).repeat_interleave(rows.shape[0] // experts)
    order, counts = _sorted_by_expert(torch.where(rows.ne(0).any(1), owners, experts), experts)
    gate, up = project(module, "gate_up_proj", rows[order], counts).chunk(2, dim=-1)
    outputs = project(module, "down_proj", up * module.act_fn(gate), counts)
    return torch.empty_like(outputs).index_copy(0, order, outputs)


def _presorted(module: Any, project: Project, inputs: torch.Tensor, expert_size: Any) -> torch.Tensor:
    return project(module, "weight", inputs, torch.as_tensor(expert_size, device="cpu"))
