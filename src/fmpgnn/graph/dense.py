"""Dense products, by the fastest kernel at hand."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmpgnn.graph.memory import is_large, new_signal, row_blocks
from fmpgnn.graph.modes import is_recorded, is_traced, onednn_linear, without_autocast

# torch's own product goes to MKL, which leaves AVX-512 unused on AMD processors.
USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Below this many multiplications, oneDNN's set-up costs more than it saves.
_ONEDNN_WORK = 2**22
# oneDNN compiles and keeps a kernel of about 1 MB for each shape, so it only ever gets round sizes.
_PADDING = 32


def _round_part(size: int) -> int:
    """``size`` cut to its four leading bits."""
    spare = max(size.bit_length() - 4, 0)
    return size >> spare << spare


def _suits_onednn(a: Tensor, columns: int) -> bool:
    return USE_ONEDNN and a.is_cpu and a.dtype == torch.float32 and a.numel() * columns >= _ONEDNN_WORK


def multiply_into(out: Tensor, x: Tensor, weight: Tensor, *, add: bool) -> Tensor:
    """Write or add ``x @ weight`` to ``out``, for many rows and a small ``weight``. Outside autograd."""
    rows, target = x.flatten(0, -2), out.flatten(0, -2)
    if not _suits_onednn(rows, weight.size(1)):
        target.addmm_(rows, weight, beta=add)
        return out
    for block in row_blocks(target):
        cut = block.start + _round_part(block.stop - block.start)
        head, tail = slice(block.start, cut), slice(cut, block.stop)
        (Tensor.add_ if add else Tensor.copy_)(target[head], onednn_linear(rows[head], weight.T))
        target[tail].addmm_(rows[tail], weight, beta=add)
    return out


def inner_products(x: Tensor) -> Callable[[Tensor], Tensor]:
    """``y ↦ x.T @ y`` for many ``y`` shaped like ``x``, over which one transposed copy pays off."""
    if torch.is_grad_enabled() or is_large(x) or not _suits_onednn(x, x.size(1)):
        return lambda y: x.T @ y.flatten(0, -2)
    cut = _round_part(len(x))
    head, tail = x[:cut].T.contiguous(), x[cut:].T

    def multiply(y: Tensor) -> Tensor:
        y = y.flatten(0, -2)
        return onednn_linear(head, y[:cut].T).addmm_(tail, y[cut:])

    return multiply


def mix_bands(bands: Tensor, weights: Tensor) -> Tensor:
    """``Σ_r bands[r] @ weights[r]``."""
    if is_traced():
        return torch.einsum("r...i,rio->...o", bands, weights)
    return _MixBands.apply(bands, weights)


class _MixBands(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bands: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(bands, weights)
        out = new_signal(bands, (*bands.shape[1:-1], weights.size(2)))
        for index in range(len(weights)):
            multiply_into(out, bands[index], weights[index], add=index > 0)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        bands, weights = ctx.saved_tensors
        grad, grad_bands, grad_weights = grad.contiguous(), None, None
        with without_autocast(grad):
            if ctx.needs_input_grad[0] and is_recorded(grad, weights):
                grad_bands = torch.stack([grad @ weight.T for weight in weights])
            elif ctx.needs_input_grad[0]:
                grad_bands = new_signal(bands, bands.shape)
                for index in range(len(weights)):
                    multiply_into(grad_bands[index], grad, weights[index].T, add=False)
            if ctx.needs_input_grad[1]:
                grad_weights = bands.flatten(1, -2).mT @ grad.flatten(0, -2).expand(len(bands), -1, -1)
        return grad_bands, grad_weights


class DenseMatrix:
    """A constant dense counterpart of :class:`SparseMatrix`, for two-dimensional signals."""

    def __init__(self, entries: Tensor, shape: tuple[int, int]) -> None:
        """``entries`` may be padded with zeros beyond ``shape``."""
        self.entries, self.shape = entries, shape

    @staticmethod
    def padded(entries: Tensor) -> "DenseMatrix":
        height, width = entries.shape
        return DenseMatrix(F.pad(entries, (0, -width % _PADDING, 0, -height % _PADDING)), (height, width))

    @property
    def T(self) -> "DenseMatrix":
        return DenseMatrix(self.entries.T, self.shape[::-1])

    def matmul(self, x: Tensor) -> Tensor:
        if is_traced() or not _suits_onednn(self.entries, x.size(1)):
            return self.entries[: self.shape[0], : self.shape[1]] @ x
        return _ConstantProduct.apply(self, x)


class _ConstantProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: DenseMatrix, x: Tensor) -> Tensor:
        ctx.matrix, entries = matrix, matrix.entries
        x = F.pad(x, (0, 0, 0, entries.size(1) - len(x)))
        # oneDNN would copy a transposed first factor, and the signal is the smaller one to copy.
        out = onednn_linear(entries, x.T) if entries.is_contiguous() else onednn_linear(x.T, entries).T
        return out[: matrix.shape[0]].contiguous().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        with without_autocast(grad):
            return None, ctx.matrix.T.matmul(grad)
