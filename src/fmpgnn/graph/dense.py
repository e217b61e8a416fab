"""A constant dense matrix, multiplied by the fastest kernel at hand."""

from typing import Any

import torch
from torch import Tensor

from fmpgnn.graph.modes import is_traced, onednn_linear

# Below this many multiplications, oneDNN's set-up costs more than it saves.
_ONEDNN_WORK = 2**22


class DenseMatrix:
    """The dense counterpart of :class:`SparseMatrix`, for two-dimensional signals."""

    def __init__(self, entries: Tensor) -> None:
        self.entries = entries

    @property
    def T(self) -> "DenseMatrix":
        return DenseMatrix(self.entries.T)

    def matmul(self, x: Tensor) -> Tensor:
        if is_traced() or not _suits_onednn(self.entries, x):
            return self.entries @ x
        return _Product.apply(self.entries, x)


def _suits_onednn(entries: Tensor, x: Tensor) -> bool:
    # torch's own product goes to MKL, which leaves AVX-512 unused on AMD processors.
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and entries.numel() * x.size(1) >= _ONEDNN_WORK
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkldnn.is_available()
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, entries: Tensor, x: Tensor) -> Tensor:
        ctx.entries = entries
        if entries.is_contiguous():
            return onednn_linear(entries, x.T)
        # oneDNN would copy a transposed first factor, and the signal is the smaller one to copy.
        return onednn_linear(x.T, entries).T.contiguous().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, DenseMatrix(ctx.entries.T).matmul(grad)
