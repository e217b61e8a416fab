"""Between users' ``[..., N, F]`` features and the form that the products work on."""

import math

import torch
from torch import Tensor


def working_dtype(x: Tensor) -> torch.dtype:
    """The real dtype in which to compute on ``x``: never below float32."""
    return torch.float64 if x.dtype in (torch.float64, torch.complex128) else torch.float32


def widened(x: Tensor) -> Tensor:
    """``x`` in at least single precision."""
    if x.is_complex():
        return x if x.dtype == torch.complex128 else x.to(torch.complex64)
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def to_working(x: Tensor, first: int = 0) -> Tensor:
    """``x`` with its nodes on axis ``first``, contiguous, and in at least single precision."""
    if x.layout != torch.strided:
        x = x.to_dense()
    if x.dim() > first + 2:
        x = x.movedim(-2, first)
    return widened(x).contiguous()


def sparse_or_working(x: Tensor) -> Tensor:
    return to_working(x) if x.layout == torch.strided else x


def from_working(x: Tensor, dtype: torch.dtype, first: int = 0) -> Tensor:
    """Undo :func:`to_working`."""
    if x.dim() > first + 2:
        x = x.movedim(first, -2)
    return (x if x.dtype == dtype else x.to(dtype)).contiguous()


def power_of_two_near(largest: Tensor) -> Tensor:
    """Divisors that bring the ``largest`` entries near 1 without rounding, so that squares stay in range."""
    exponents = torch.where(largest > 0, largest, 1.0).log2().floor()
    # The logarithm of the greatest number rounds up.
    return exponents.clamp(max=math.frexp(torch.finfo(largest.dtype).max)[1] - 1).exp2()


def unit_rows(x: Tensor) -> Tensor:
    """A real ``x`` with rows of length 1, at any scale. A row of zeros stays."""
    x = x / power_of_two_near(x.detach().abs().amax(-1, keepdim=True))
    squares = x.square().sum(-1, keepdim=True)
    return x * torch.where(squares > 0, squares, 1.0).rsqrt()


def as_complex(parts: Tensor) -> Tensor:
    """The complex numbers whose two parts are on the last axis."""
    # Dynamo fails to rebuild a complex view that crosses a graph break.
    if torch.compiler.is_compiling():
        return torch.complex(*parts.unbind(-1))
    return torch.view_as_complex(parts.contiguous())
