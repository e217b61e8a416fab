"""Dense products, by the fastest kernel at hand."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmpgnn.graph.memory import is_large, new_signal, round_down, row_blocks
from fmpgnn.graph.modes import (
    convolution_inner,
    is_recorded,
    is_traced,
    layer_norm_dots,
    onednn_linear,
    without_autocast,
)
from fmpgnn.graph.sparse import ConstantProduct

# torch's own product goes to MKL, which leaves AVX-512 unused on AMD processors.
USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Below this many multiplications, oneDNN's set-up costs more than it saves.
_ONEDNN_WORK = 2**22
# oneDNN compiles and keeps a kernel of about 1 MB for each shape, so it only ever gets round sizes.
_PADDING = 32
# From this many entries, sums of products gain from a fused kernel.
_FUSED_DOTS = 2**16
_DOT_ROWS = 2**14


def _suits_onednn(a: Tensor, columns: int) -> bool:
    return USE_ONEDNN and a.is_cpu and a.dtype == torch.float32 and a.numel() * columns >= _ONEDNN_WORK


def multiply_into(out: Tensor, x: Tensor, weight: Tensor, *, add: bool) -> Tensor:
    """Write or add ``x @ weight`` to ``out``, for many rows and a small ``weight``. Outside autograd."""
    rows, target = x.flatten(0, -2), out.flatten(0, -2)
    if not _suits_onednn(rows, weight.size(1)):
        target.addmm_(rows, weight, beta=add)
        return out
    for block in row_blocks(target):
        cut = block.start + round_down(block.stop - block.start)
        head, tail = slice(block.start, cut), slice(cut, block.stop)
        (Tensor.add_ if add else Tensor.copy_)(target[head], onednn_linear(rows[head], weight.T))
        target[tail].addmm_(rows[tail], weight, beta=add)
    return out


def inner(x: Tensor, y: Tensor) -> Tensor:
    """``x.T @ y`` over all leading axes."""
    x, y = x.flatten(0, -2), y.flatten(0, -2)
    if is_recorded(x, y) or not _suits_onednn(x, y.size(1) // 2):
        return x.T @ y
    cut = round_down(x.size(0))
    return convolution_inner(x[:cut], y[:cut]).addmm_(x[cut:].T, y[cut:])


def column_dots(x: Tensor) -> Callable[[Tensor], Tensor]:
    """``y ↦ (x * y)`` summed over all leading axes, for many ``y``."""
    rows = x.flatten(0, -2)
    if torch.is_grad_enabled() or not x.is_cpu or x.numel() < _FUSED_DOTS:
        return lambda y: (rows * y.flatten(0, -2)).sum(0)
    # In blocks, since the kernel adds row after row and a long sum would lose digits.
    blocks = rows.split(_DOT_ROWS)
    zeros, ones = x.new_zeros(len(blocks[0])), x.new_ones(len(blocks[0]))

    def dots(y: Tensor) -> Tensor:
        pairs = zip(blocks, y.flatten(0, -2).split(_DOT_ROWS), strict=True)
        return functools.reduce(
            Tensor.add_, [layer_norm_dots(a, b, zeros[: len(a)], ones[: len(a)]) for a, b in pairs]
        )

    return dots


def mix_bands(bands: Sequence[Tensor], weights: Tensor) -> Tensor:
    """``Σ_r bands[r] @ weights[r]``."""
    if not is_traced() and (is_large(bands[0]) or _suits_onednn(bands[0], weights.size(2))):
        return _MixBands.apply(weights, *bands)
    total = None
    for band, weight in zip(bands, weights.unbind(), strict=True):
        rows = band.flatten(0, -2)
        total = rows @ weight if total is None else torch.addmm(total, rows, weight)
    assert total is not None
    return total if bands[0].dim() == 2 else total.view(*bands[0].shape[:-1], weights.size(2))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``, by the faster kernel where there is one."""
    is_plain = not (is_traced() or torch.is_autocast_enabled("cpu")) and x.layout == torch.strided
    if not (is_plain and x.dtype == weight.dtype and _suits_onednn(x, weight.size(0))):
        return F.linear(x, weight, bias)
    out = _MixBands.apply(weight.T.unsqueeze(0), x)
    return out if bias is None else out.add_(bias)


class _MixBands(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, *bands: Tensor) -> Tensor:
        ctx.save_for_backward(weights, *bands)
        out = new_signal(weights, (*bands[0].shape[:-1], weights.size(2)))
        for index, band in enumerate(bands):
            multiply_into(out, band, weights[index], add=index > 0)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        weights, *bands = ctx.saved_tensors
        grad, (needs_weights, *needs_bands) = grad.contiguous(), ctx.needs_input_grad
        with without_autocast(grad):
            grad_weights = torch.stack([inner(band, grad) for band in bands]) if needs_weights else None
            pairs = zip(weights.mT.split(1), needs_bands, strict=True)
            return grad_weights, *(mix_bands([grad], weight) if needed else None for weight, needed in pairs)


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
        entries = self.entries
        if is_traced() or not _suits_onednn(entries, x.size(1)):
            return entries[: self.shape[0], : self.shape[1]] @ x
        if is_recorded(x):
            return ConstantProduct.apply(self, x)
        x = F.pad(x, (0, 0, 0, entries.size(1) - len(x)))
        # oneDNN would copy a transposed first factor, and the signal is the smaller one to copy.
        out = onednn_linear(entries, x.T) if entries.is_contiguous() else onednn_linear(x.T, entries).T
        return out[: self.shape[0]].contiguous()
