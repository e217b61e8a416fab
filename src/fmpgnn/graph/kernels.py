"""The native sparse kernels, on raw CSR arrays and without autograd."""

import functools
import warnings

import torch
from torch import Tensor

from fmpgnn.graph.memory import is_blocked, new_signal, row_blocks

USE_BAG = True
_SUM = 0  # The mode of embedding_bag.


@functools.cache
def _spend_beta_warning() -> None:
    # torch warns once in a process, at the first CSR tensor. Ours are no concern of the user's.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


def csr_tensor(rowptr: Tensor, col: Tensor, values: Tensor, num_cols: int) -> Tensor:
    _spend_beta_warning()
    size = (len(rowptr) - 1, num_cols)
    return torch.sparse_csr_tensor(rowptr, col, values, size, check_invariants=False)


def _suits_bag(rowptr: Tensor, col: Tensor, x: Tensor) -> bool:
    """Whether embedding_bag beats torch's CSR product. It does not in float64, or on long, narrow sums."""
    is_fast = USE_BAG and x.is_cpu and x.dtype == torch.float32
    return is_fast and (x.size(1) > 16 or col.numel() < 32 * rowptr.numel())


def product(rowptr: Tensor, col: Tensor, values: Tensor, x: Tensor) -> Tensor:
    """``A @ x`` for a two-dimensional ``x``."""
    if x.numel() == 0 or col.numel() == 0:
        return x.new_zeros(rowptr.numel() - 1, x.size(1))
    if not _suits_bag(rowptr, col, x):
        return csr_tensor(rowptr, col, values.detach().contiguous(), x.size(0)) @ x.detach().contiguous()
    # embedding_bag builds tables for its own backward pass unless both inputs are detached.
    x, values = x.detach() if x.requires_grad else x, values.detach() if values.requires_grad else values
    return torch.embedding_bag(x.contiguous(), col, rowptr, False, _SUM, False, values.contiguous(), True)[0]


def recur(
    rowptr: Tensor,
    col: Tensor,
    values: Tensor,
    x: Tensor,
    minus: Tensor | None,
    factor: int,
    spare: Tensor | None,
) -> Tensor:
    """``factor · A @ x − minus`` for a square ``A``; see :meth:`SparseMatrix.recur`."""
    if not is_blocked(x):
        out = product(rowptr, col, values, x)
        return out if minus is None and factor == 1 else _combine(out, minus, factor, out)
    out = new_signal(x, x.shape) if spare is None else spare
    for rows in row_blocks(x):
        pointers = rowptr[rows.start : rows.stop + 1]
        first, stop = int(pointers[0]), int(pointers[-1])
        block = product(pointers - first, col[first:stop], values[first:stop], x)
        _combine(block, None if minus is None else minus[rows], factor, out[rows])
    return out


def _combine(product: Tensor, minus: Tensor | None, factor: int, out: Tensor) -> Tensor:
    if minus is None:
        return torch.mul(product, factor, out=out)
    # lerp gives 2·product − minus in one pass over memory.
    return torch.sub(product, minus, out=out) if factor == 1 else torch.lerp(product, minus, -1, out=out)


def sampled_product(rowptr: Tensor, col: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The entries of ``left @ right.T`` at the stored positions."""
    zeros = left.new_zeros(col.numel())
    if left.numel() == 0 or col.numel() == 0:
        return zeros
    pattern = csr_tensor(rowptr, col, zeros, right.size(0))
    left, right = left.detach().contiguous(), right.detach().contiguous()
    return torch.sparse.sampled_addmm(pattern, left, right.T, beta=0.0).values().clone()


# torch.compile cannot trace CSR tensors, so it sees the kernels as opaque operators.
product_op = torch.library.custom_op("fmpgnn::product", product, mutates_args=())
product_op.register_fake(lambda rowptr, col, values, x: x.new_empty(rowptr.size(0) - 1, x.size(1)))
sampled_product_op = torch.library.custom_op("fmpgnn::sampled_product", sampled_product, mutates_args=())
sampled_product_op.register_fake(lambda rowptr, col, left, right: left.new_empty(col.size(0)))
