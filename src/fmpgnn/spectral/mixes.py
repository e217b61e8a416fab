"""How a series' coefficient ``c`` meets a signal: ``x * c`` for a number or one a channel, else ``x @ c``."""

from collections.abc import Callable

import torch
from torch import Tensor

from fmpgnn.graph.dense import column_dots, inner, multiply_into
from fmpgnn.graph.memory import is_large, new_signal
from fmpgnn.graph.modes import is_recorded


def add_term(total: Tensor | None, x: Tensor, c: Tensor | float) -> Tensor:
    """``total`` plus the term, in the memory of ``total`` unless autograd is watching."""
    if isinstance(c, float):
        if total is not None:
            return total.add(x, alpha=c) if is_recorded(x, total) else total.add_(x, alpha=c)
        return x * c if is_recorded(x) or not is_large(x) else torch.mul(x, c, out=new_signal(x, x.shape))
    if is_recorded(x, c, total):
        term = x @ c if c.dim() == 2 else x * c
        return term if total is None else total + term
    if c.dim() == 2:
        return multiply_into(new_signal(x, x.shape) if total is None else total, x, c, add=total is not None)
    return torch.mul(x, c, out=new_signal(x, x.shape)) if total is None else total.addcmul_(x, c)


def coefficient_gradient(x: Tensor, c: Tensor) -> Callable[[Tensor], Tensor]:
    """From the gradient of a term to that of its ``c``."""
    if c.dim() == 0:
        entries = x.flatten()
        return lambda grad: torch.dot(entries, grad.flatten())
    return column_dots(x) if c.dim() == 1 else lambda grad: inner(x, grad)
