"""Finds the places where a module multiplies its inputs by a weight, so that calibration can observe them."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any, Union

import torch

from .._errors import LoadquantError
from . import _routing
from ._slots import CONVOLUTIONS, is_conv1d

# A layer, or a module and the name of its stacked experts.
Site = Union[torch.nn.Module, tuple[torch.nn.Module, str]]
# Replaces `Mixture.project`. It receives the mixture, followed by that method's arguments.
Project = Callable[[_routing.Mixture, torch.nn.Module, str, torch.Tensor, torch.Tensor], torch.Tensor]


class Sites:
    """A model's linear layers, convolutions and stacked experts, and their keys in a profile."""

    def __init__(self, model: torch.nn.Module, prefix: str = "", convolutions: bool = True) -> None:
        self.prefix = prefix
        self.keys: dict[Site, list[str]] = {}  # A module that is used in several places has several keys.
        self.widths: dict[torch.nn.Module, int] = {}  # Every site but the stacked experts.
        self._mixtures: dict[torch.nn.Module, _routing.Mixture] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            stem = f"{name}." if name else ""
            if (mixture := _routing.mixture_of(module)) is not None:
                self._mixtures[module] = mixture
                for stack in mixture.stacks:
                    path = f"{mixture.holder}.{stack}".strip(".").removesuffix("weight").rstrip(".")
                    key = self.key(f"{stem}{path}.weight" if path else f"{stem}weight")
                    self.keys.setdefault((module.get_submodule(mixture.holder), stack), []).append(key)
            elif (width := _input_width(module, convolutions)) is not None:
                self.widths[module] = width
                self.keys.setdefault(module, []).append(self.key(f"{stem}weight"))
        if not self.keys:
            raise LoadquantError(f"this {type(model).__name__} has no linear layers to record")

    def key(self, name: str) -> str:
        """Returns the profile key, which is the same whether or not the module is compiled."""
        return self.prefix + name.replace("_orig_mod.", "")

    def observe(self, project: Project, undo: ExitStack) -> None:
        """Makes hooks work until `undo` is closed, and multiplies the experts by `project`, where no hook can see."""
        # Code that is compiled already would not call hooks.
        if hasattr(torch.compiler, "set_stance"):
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module, mixture in self._mixtures.items():
            # accelerate's hook must stay outside, because it loads offloaded weights.
            attributes = vars(module)
            name = "_old_forward" if "_old_forward" in attributes else "forward"
            if name in attributes:
                undo.callback(attributes.update, {name: attributes[name]})
            else:
                undo.callback(attributes.pop, name, None)
            attributes[name] = MethodType(_forward_with(mixture, project), module)


def _forward_with(mixture: _routing.Mixture, project: Project) -> Callable[..., torch.Tensor]:
    def forward(module: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        return mixture.forward(module, partial(project, mixture), *args, **kwargs)

    return forward


def _input_width(module: Any, convolutions: bool) -> int | None:
    """Returns the number of inputs that each output of a layer has, or None if the layer is not recorded."""
    if isinstance(module, CONVOLUTIONS):
        is_matmul = convolutions and module.groups == 1 and not module.transposed
        return module.in_channels * math.prod(module.kernel_size) if is_matmul else None
    # Quantized layers have all sorts of classes, but they keep this attribute.
    width = module.nx if is_conv1d(module) else getattr(module, "in_features", None)
    return width if isinstance(width, int) else None
