"""Between users' ``[..., N, F]`` features and the form that the products work on."""

import torch
from torch import Tensor


def working_dtype(x: Tensor) -> torch.dtype:
    """The real dtype in which to compute on ``x``: never below float32."""
    return torch.float64 if x.dtype in (torch.float64, torch.complex128) else torch.float32


def to_working(x: Tensor, first: int = 0) -> Tensor:
    """``x`` with its nodes on axis ``first``, contiguous, and in at least single precision."""
    if x.layout != torch.strided:
        x = x.to_dense()
    if x.dim() > first + 2:
        x = x.movedim(-2, first)
    return x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()


def from_working(x: Tensor, dtype: torch.dtype, first: int = 0) -> Tensor:
    """Undo :func:`to_working`."""
    if x.dim() > first + 2:
        x = x.movedim(first, -2)
    return x.to(dtype).contiguous()
