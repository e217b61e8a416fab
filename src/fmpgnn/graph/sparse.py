"""A sparse matrix whose product is differentiable, to any order, in both factors."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.index import index2ptr

from fmpgnn.graph import kernels
from fmpgnn.graph.modes import is_recorded, without_autocast
from fmpgnn.graph.sorting import compact, sort_with_order


class Layout:
    """Where a matrix and its transpose keep their entries, in CSR form.

    ``order`` takes values from the matrix's order to the transpose's. It is ``None`` for a symmetric
    layout, which only ever holds symmetric values.
    """

    def __init__(self, row: Tensor, col: Tensor, shape: tuple[int, int], *, symmetric: bool = False) -> None:
        """``row`` and ``col`` list distinct entries, sorted by row and then by column."""
        limit = max(row.numel(), *shape)
        self.row, self.col = compact(row, limit), compact(col, limit)
        self.rowptr = index2ptr(self.row, shape[0])
        self.order: Tensor | None = None
        self.rowptr_t, self.col_t = self.rowptr, self.col
        if not symmetric:
            row_t, order = sort_with_order(self.col, shape[1])
            self.order = compact(order, limit)
            self.rowptr_t, self.col_t = index2ptr(row_t, shape[1]), self.row.index_select(0, order)

    def matrix(self, values: Tensor) -> "SparseMatrix":
        values_t = values if self.order is None else values.index_select(0, self.order)
        return SparseMatrix(values, values_t, self.rowptr, self.col, self.rowptr_t, self.col_t)


class SparseMatrix:
    """A CSR matrix beside its transpose, so that no backward pass has to sort."""

    def __init__(
        self, values: Tensor, values_t: Tensor, rowptr: Tensor, col: Tensor, rowptr_t: Tensor, col_t: Tensor
    ) -> None:
        self.values, self.values_t = values, values_t
        self.indices = (rowptr, col, rowptr_t, col_t)

    @property
    def T(self) -> "SparseMatrix":
        rowptr, col, rowptr_t, col_t = self.indices
        return SparseMatrix(self.values_t, self.values, rowptr_t, col_t, rowptr, col)

    def with_values(self, values: Tensor, values_t: Tensor) -> "SparseMatrix":
        return SparseMatrix(values, values_t, *self.indices)

    def matmul(self, x: Tensor) -> Tensor:
        """Multiply along the first axis of ``x``, which may have any number of further axes."""
        # A method, because Dynamo cannot trace the @ operator of a class.
        if x.dim() != 2:
            return self.matmul(as_columns(x)).view(self.indices[0].size(0) - 1, *x.shape[1:])
        if not is_recorded(self.values, x):
            return kernels.product(self.indices[0], self.indices[1], self.values, x)
        if not is_recorded(self.values):
            return ConstantProduct.apply(self, x)
        return _Product.apply(x, *_distinct(self.values, self.values_t, *self.indices))

    def recur(self, x: Tensor, minus: Tensor | None, factor: int, spare: Tensor | None) -> Tensor:
        """``factor · A @ x − minus`` for a factor of 1 or 2. It may use the memory of ``spare``."""
        if is_recorded(self.values, x, minus):
            product = self.matmul(x) if factor == 1 else factor * self.matmul(x)
            return product if minus is None else product - minus
        rowptr, col = self.indices[:2]
        # While gradients are on, some other operation may have saved `spare`.
        spare = None if torch.is_grad_enabled() else spare
        if x.dim() == 2:
            return kernels.recur(rowptr, col, self.values, x, minus, factor, spare)
        minus, spare = (None if signal is None else as_columns(signal) for signal in (minus, spare))
        return kernels.recur(rowptr, col, self.values, as_columns(x), minus, factor, spare).view(x.shape)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """``left @ right.T`` at this matrix's entries: the gradient of ``values``."""
        left, right = as_columns(left), as_columns(right)
        if not is_recorded(left, right):
            return kernels.sampled_product(self.indices[0], self.indices[1], left, right)
        return _SampledProduct.apply(*_distinct(left, right, *self.indices))


def as_columns(x: Tensor) -> Tensor:
    return x.reshape(x.size(0), math.prod(x.shape[1:]))


def _distinct(*tensors: Tensor) -> tuple[Tensor, ...]:
    # Dynamo refuses an autograd.Function that gets one tensor twice, as from a symmetric matrix.
    return tuple(t.view_as(t) for t in tensors) if torch.compiler.is_compiling() else tensors


def _map_by_loop(apply: Callable[..., Tensor], size: int, in_dims: tuple, args: tuple) -> tuple[Tensor, int]:
    members = [
        apply(*(arg if dim is None else arg.select(dim, i) for arg, dim in zip(args, in_dims, strict=True)))
        for i in range(size)
    ]
    return torch.stack(members), 0


class ConstantProduct(torch.autograd.Function):
    """``matrix.matmul(x)`` for any constant matrix with a ``T``: quick to call, but not traceable."""

    @staticmethod
    def forward(ctx: Any, matrix: Any, x: Tensor) -> Tensor:
        ctx.matrix = matrix
        # Detached, since autograd forbids later in-place edits of a view made in here.
        return matrix.matmul(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        with without_autocast(grad):
            return None, ctx.matrix.T.matmul(grad)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        x: Tensor,
        values: Tensor,
        values_t: Tensor,
        rowptr: Tensor,
        col: Tensor,
        rowptr_t: Tensor,
        col_t: Tensor,
    ) -> Tensor:
        kernel = kernels.product_op if torch.compiler.is_compiling() else kernels.product
        return kernel(rowptr, col, values, x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        x, *matrix = inputs
        ctx.save_for_backward(x if matrix[0].requires_grad else None, *matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, *parts = ctx.saved_tensors
        matrix = SparseMatrix(*parts)
        grad_x = matrix.T.matmul(grad) if ctx.needs_input_grad[0] else None
        grad_values = matrix.sample(grad, x) if ctx.needs_input_grad[1] else None
        return grad_x, grad_values, None, None, None, None, None

    @staticmethod
    def vmap(info: Any, in_dims: tuple, x: Tensor, *matrix: Tensor) -> tuple[Tensor, int]:
        if in_dims[1] is not None:
            return _map_by_loop(_Product.apply, info.batch_size, in_dims, (x, *matrix))
        return SparseMatrix(*matrix).matmul(x.movedim(in_dims[0], 1)), 1


class _SampledProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        left: Tensor, right: Tensor, rowptr: Tensor, col: Tensor, rowptr_t: Tensor, col_t: Tensor
    ) -> Tensor:
        kernel = kernels.sampled_product_op if torch.compiler.is_compiling() else kernels.sampled_product
        return kernel(rowptr, col, left, right)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        left, right, *indices = ctx.saved_tensors
        # Only second derivatives come here. `grad` is not symmetric even where the matrix is.
        matrix = SparseMatrix(grad, grad[indices[1].argsort(stable=True)], *indices)
        return matrix.matmul(right), matrix.T.matmul(left), None, None, None, None

    @staticmethod
    def vmap(info: Any, in_dims: tuple, *args: Tensor) -> tuple[Tensor, int]:
        return _map_by_loop(_SampledProduct.apply, info.batch_size, in_dims, args)
