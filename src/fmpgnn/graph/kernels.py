"""The two native sparse kernels, on raw CSR arrays and without autograd."""

import functools
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

# Devices where embedding_bag beats torch's sparse CSR product.
BAG_DEVICES = {"cpu"}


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


def product(rowptr: Tensor, col: Tensor, values: Tensor, x: Tensor) -> Tensor:
    """``A @ x`` for a two-dimensional ``x``."""
    if x.numel() == 0 or col.numel() == 0:
        return x.new_zeros(rowptr.numel() - 1, x.size(1))
    # embedding_bag builds tables for its own backward pass unless both inputs are detached.
    x, values = x.detach().contiguous(), values.detach().contiguous()
    if x.device.type in BAG_DEVICES:
        return F.embedding_bag(
            col, x, rowptr, mode="sum", per_sample_weights=values, include_last_offset=True
        )
    return csr_tensor(rowptr, col, values, x.size(0)) @ x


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
