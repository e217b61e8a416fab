"""Activations by name."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.nn.resolver import activation_resolver


def activation(act: str | Callable[[Tensor], Tensor] | None) -> Callable[[Tensor], Tensor] | None:
    if act is None or callable(act):
        return act
    try:
        return activation_resolver(str(act))
    except ValueError:
        names = ", ".join(repr(name.lower()) for name in torch.nn.modules.activation.__all__)
        raise ValueError(f"unknown act={act!r}; pass a module, None, or one of {names}") from None
