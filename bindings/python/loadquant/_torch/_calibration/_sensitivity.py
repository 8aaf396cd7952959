"""Measures how much a model's output changes for a relative error in each weight, from gradients.

Rounding adds independent noise to each weight, in proportion to its row's magnitude. A layer's output gets that noise
times the norm of each token, and passes it on to the model's output by its gradient. For a language model the gradient
is that of the cross-entropy of tokens that it samples itself, which gives the Fisher information and so the KL
divergence. For any other model it is that of the output times random noise, which gives the relative squared error.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import reduce
from typing import Any

import torch

from .._routing import Mixture
from .._sites import Site, Sites
from .._sketch import SIZE_LIMIT
from .._slots import CONVOLUTIONS, is_conv1d
from ._calls import Call, main_output
from ._device import free_bytes
from ._language import generates_text

PROBES = 16  # The number of random inputs from which the magnitudes of an expert's rows are estimated.
MEMORY_SHARE = 0.5  # The activations that a backward pass needs may take this share of the free memory.


def measure(model: torch.nn.Module, calls: Iterable[Call]) -> dict[str, float]:
    """Returns the sensitivity of each weight, by its key. It is empty if no backward pass is possible."""
    gradients, count = _Gradients(model), 0
    with ExitStack() as undo:
        gradients.observe(undo)
        for call in calls:
            try:
                gradients.add(call)
            except Exception:  # The model may lack memory, or have an operation without a gradient.
                break
            count += 1
    by_weight: dict[Site | int, float] = defaultdict(float)
    for site, total in gradients.totals.items():
        by_weight[_weight_identity(site)] += total / count
    found = {key: by_weight[_weight_identity(site)] for site, keys in gradients.keys.items() for key in keys}
    return {key: float(f"{value:.4g}") for key, value in found.items() if 0 < value < torch.finfo().max}


def _squared_norms(tokens: torch.Tensor) -> torch.Tensor:
    """Returns each token's squared norm. Outliers are limited, because calibrated rounding cancels their errors."""
    squares = tokens.detach().float().square().sum(-1, keepdim=True)
    sizes = squares[squares > 0]
    return squares.clamp(max=SIZE_LIMIT**2 * sizes.kthvalue(1 + len(sizes) // 4).values) if len(sizes) else squares


def _weight_identity(site: Site) -> Site | int:
    """Tied layers have one weight, whose errors add up."""
    own = {} if isinstance(site, tuple) else site._parameters
    weight = own.get("packed", own.get("weight"))
    return site if weight is None else id(weight)


class _Gradients:
    """Sums the squared gradients at each layer's output, weighted by the noise that rounding would add there."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._sites = model, Sites(model)
        self.keys = dict(self._sites.keys)
        for name, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, torch.nn.Embedding):
                self.keys[module] = [*self.keys.get(module, []), self._sites.key(f"{name}.weight")]
        self.totals: dict[Site, float] = defaultdict(float)
        self._sums: dict[Site, torch.Tensor] = {}
        self._row_squares: dict[Site, torch.Tensor] = {}
        # Adding this to each output makes the backward pass reach it, without computing any weight's gradient.
        self._zero = torch.zeros((), device="cpu", requires_grad=True)

    def observe(self, undo: ExitStack) -> None:
        for parameter in self._model.parameters():
            if parameter.requires_grad:
                undo.callback(parameter.requires_grad_(False).requires_grad_, True)
        self._sites.observe(self._project, undo)
        for site in self.keys:
            if not isinstance(site, tuple):
                undo.enter_context(site.register_forward_hook(self._on_output))

    def add(self, call: Call) -> None:
        self._sums = {}
        with torch.enable_grad(), self._memory_limit():
            loss, unit = self._loss(main_output(call.run(self._model), call).float())
        torch.autograd.grad(loss, self._zero)
        sums = {site: float(total) / unit for site, total in self._sums.items()}
        if not all(map(math.isfinite, sums.values())):
            raise OverflowError("the gradients are not finite")
        for site, total in sums.items():
            self.totals[site] += total

    def _loss(self, output: torch.Tensor) -> tuple[torch.Tensor, float]:
        """Returns a loss whose gradients are large enough for F16, and the number to divide their squares by."""
        if generates_text(self._model):
            logits = output.flatten(0, -2)
            sampled = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]
            return torch.nn.functional.cross_entropy(logits, sampled, reduction="sum"), 2.0 * len(logits)
        return (output * torch.randn_like(output)).sum() / output.detach().square().mean().sqrt(), output.numel()

    def _memory_limit(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Stops a forward pass before its activations fill the memory. On a CPU the process would be killed."""
        weights = [it for it in self._model.parameters() if type(it) is torch.nn.Parameter]
        counted = {weight.untyped_storage().data_ptr() for weight in weights}
        left = MEMORY_SHARE * free_bytes(weights[0].device)

        def count(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal left
            if type(tensor) is torch.Tensor and (storage := tensor.untyped_storage()).data_ptr() not in counted:
                counted.add(storage.data_ptr())
                left -= storage.nbytes()
            if left < 0:
                raise MemoryError("the activations do not fit")
            return tensor.detach()

        return torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)

    def _on_output(self, module: Any, args: tuple[Any, ...], output: object) -> torch.Tensor | None:
        if not isinstance(output, torch.Tensor) or not output.is_floating_point():
            return None
        if isinstance(module, torch.nn.Embedding):
            return self._watch(module, output, output.detach().float().square().mean(-1, keepdim=True))
        if not args or not isinstance(args[0], torch.Tensor):
            return None
        if module not in self._row_squares:
            weight = getattr(module, "weight", None)
            if not isinstance(weight, torch.Tensor) or weight.is_meta or not weight.is_floating_point():
                return None
            rows = (weight.T if is_conv1d(module) else weight).detach().flatten(1)
            squares = torch.linalg.vector_norm(rows, dim=1).float().square() / rows.shape[1]
            self._row_squares[module] = squares
        squares, inputs = self._row_squares[module], args[0]
        if isinstance(module, CONVOLUTIONS):
            patch = inputs.detach().float().square().mean() * self._sites.widths[module]
            return self._watch(module, output, squares.view(-1, *[1] * len(module.kernel_size)) * patch)
        is_product = output.shape == (*inputs.shape[:-1], len(squares))
        return self._watch(module, output, squares, _squared_norms(inputs)) if is_product else None

    def _project(self, mixture: Mixture, holder: Any, stack: str, rows: torch.Tensor, counts: torch.Tensor) -> Any:
        site, experts = (holder, stack), len(counts)
        if site not in self._row_squares:
            # Random inputs work for a quantized stack too, which is never decoded whole.
            with torch.no_grad():
                probes = torch.randn(experts * PROBES, rows.shape[-1]).to(rows)
                outputs = mixture.project(holder, stack, probes, torch.full_like(counts, PROBES))
            self._row_squares[site] = outputs.float().square().view(experts, PROBES, -1).mean(1) / rows.shape[-1]
        squares = self._row_squares[site].repeat_interleave(counts.to(rows.device), dim=0)
        squares = torch.nn.functional.pad(squares, (0, 0, 0, len(rows) - len(squares)))
        return self._watch(site, mixture.project(holder, stack, rows, counts), squares, _squared_norms(rows))

    def _watch(self, site: Site, output: torch.Tensor, *factors: torch.Tensor) -> torch.Tensor:
        def add(gradient: torch.Tensor) -> None:
            self._sums[site] = reduce(torch.mul, factors, gradient.float().square()).sum() + self._sums.get(site, 0)

        output = output + self._zero
        if output.requires_grad:
            output.register_hook(add)  # type: ignore[no-untyped-call]
        return output
