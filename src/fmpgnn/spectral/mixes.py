"""The ways in which a series' coefficient ``c`` meets a signal ``x``."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from fmpgnn.graph.dense import inner_products, multiply_into
from fmpgnn.graph.memory import is_large, new_signal, row_blocks
from fmpgnn.graph.modes import is_recorded

#   "scale"   x * c, for a number or one number a channel
#   "matrix"  x @ c
#   "spread"  one signal to len(c) bands
#   "gather"  len(c) bands to one signal
Mix = Literal["scale", "matrix", "spread", "gather"]
_ADJOINT: dict[Mix, Mix] = {"scale": "scale", "matrix": "matrix", "spread": "gather", "gather": "spread"}


def add_term(total: Tensor | None, x: Tensor, c: Tensor, mix: Mix) -> Tensor:
    """``total + mix(x, c)``, in the memory of ``total`` unless autograd is watching."""
    if mix == "spread":
        c = c.view(-1, *[1] * x.dim())
    if is_recorded(x, c, total):
        term = x @ c if mix == "matrix" else torch.tensordot(c, x, 1) if mix == "gather" else x * c
        return term if total is None else total + term
    if mix == "matrix":
        return multiply_into(new_signal(x, x.shape) if total is None else total, x, c, add=total is not None)
    for part, factor in zip(x.unbind(), c.unbind(), strict=True) if mix == "gather" else [(x, c)]:
        if total is None:
            total = torch.mul(
                part, factor, out=new_signal(x, (len(c), *x.shape) if mix == "spread" else part.shape)
            )
        else:
            total.addcmul_(part, factor)
    assert total is not None
    return total


def add_adjoint_term(total: Tensor | None, grad: Tensor, c: Tensor, mix: Mix) -> Tensor:
    return add_term(total, grad, c.T if mix == "matrix" else c, _ADJOINT[mix])


def coefficient_gradient(x: Tensor, c: Tensor) -> Callable[[Tensor], Tensor]:
    """From the gradient of ``mix(x, c)`` to that of ``c``, for ``"scale"`` and ``"matrix"``."""
    if c.dim() == 0:
        return lambda grad: torch.dot(x.flatten(), grad.flatten())
    if c.dim() == 2:
        return inner_products(x.flatten(0, -2))

    def per_channel(grad: Tensor) -> Tensor:
        rows, grad = x.flatten(0, -2), grad.flatten(0, -2)
        if not is_large(x):
            return _column_sums(rows * grad)
        return torch.stack([_column_sums(rows[block] * grad[block]) for block in row_blocks(rows)]).sum(0)

    return per_channel


def _column_sums(x: Tensor) -> Tensor:
    if len(x) < 1024 or not x.is_cpu:
        return x.sum(0)
    # torch would share the columns among its threads. Slabs of rows are three times faster.
    whole = len(x) - len(x) % 16
    sums = x[:whole].unflatten(0, (16, -1)).sum(1).sum(0)
    return sums if whole == len(x) else sums + x[whole:].sum(0)
