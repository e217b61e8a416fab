"""Elementwise steps of the layers, which on large CPU signals avoid fresh pages and temporaries."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmpgnn.graph.dense import column_dots
from fmpgnn.graph.memory import is_large, new_signal
from fmpgnn.graph.modes import has_hooks, is_recorded, is_traced

SHRINKS = {"soft": torch.ops.aten.softshrink, "hard": torch.ops.aten.hardshrink}


def _is_worthwhile(x: Tensor, other: Tensor) -> bool:
    return (
        not is_traced()
        and is_large(x)
        and x.dtype == other.dtype
        and x.dtype in (torch.float32, torch.float64)
    )


def add(x: Tensor, other: Tensor, act: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """``x + other``, which broadcast, and then through ``act`` if there is one."""
    if not (_is_worthwhile(x, other) and other.shape == x.shape[-other.dim() :]):
        return x + other if act is None else act(x + other)
    fuses = type(act) is torch.nn.ReLU and not has_hooks(act)
    out = _Add.apply(x, other, fuses)
    return out if fuses or act is None else act(out)


def scale(x: Tensor, gain: Tensor, shrink: str | None = None, threshold: float = 0.0) -> Tensor:
    """``x`` times one gain a channel, and then through one of ``SHRINKS`` if named."""
    if _is_worthwhile(x, gain):
        return _Scale.apply(x, gain, shrink, threshold)
    return x * gain if shrink is None else SHRINKS[shrink].default(x * gain, threshold)


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor, relu: bool) -> Tensor:
        out = torch.add(x, other, out=new_signal(x, x.shape))
        ctx.save_for_backward(out.relu_() if relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad = _where_nonzero(grad, *ctx.saved_tensors)
        return grad, grad, None  # Autograd sums over the axes that were broadcast.


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, shrink: str | None, threshold: float) -> Tensor:
        out = torch.mul(x, gain, out=new_signal(x, x.shape))
        if shrink is not None:
            SHRINKS[shrink].out(out, threshold, out=out)
        ctx.save_for_backward(x, gain, None if shrink is None else out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, gain, shrunk = ctx.saved_tensors
        grad = _where_nonzero(grad, shrunk)
        grad_gain = column_dots(x)(grad)
        if is_recorded(grad, gain):
            return grad * gain, grad_gain, None, None
        is_own = shrunk is not None and not torch.is_grad_enabled()
        return torch.mul(grad, gain, out=grad if is_own else new_signal(x, x.shape)), grad_gain, None, None


def _where_nonzero(grad: Tensor, out: Tensor | None) -> Tensor:
    """The gradient through a ReLU or a shrinkage, whose slope is 1 wherever its result is not 0."""
    if out is None:
        return grad
    if is_recorded(grad, out):
        return grad * (out != 0)
    return torch.ops.aten.hardshrink_backward.grad_input(grad, out, 0, grad_input=new_signal(out, out.shape))
