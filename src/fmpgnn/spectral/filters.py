"""Several fixed polynomials ``g_r`` of a graph's symmetric ``S``, all from one recurrence."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fmpgnn.graph.dense import linear, mix_bands
from fmpgnn.graph.memory import new_signal
from fmpgnn.graph.modes import is_recorded, is_traced, remember, without_autocast
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.graph.sparse import SparseMatrix
from fmpgnn.graph.tiny import suits_dense
from fmpgnn.spectral.chebyshev import Table
from fmpgnn.spectral.mixes import add_term
from fmpgnn.spectral.recurrence import AddTerm, basis, sum_and_values_gradient, sum_series
from fmpgnn.spectral.series import apply_series

# One signal for each function: separate tensors, or one with a first axis for them.
Bands = Tensor | Sequence[Tensor]


class _Polynomials(NamedTuple):
    rows: Sequence  # For each degree, the coefficient of each function.
    powers: bool

    def spread(self, matrix: SparseMatrix, x: Tensor, stacked: bool) -> Bands:
        whole = (
            new_signal(x, (len(self.rows[0]), *x.shape))
            if stacked and not is_recorded(x, matrix.values)
            else None
        )
        if whole is None:
            bands = [add_term(None, x, c) for c in self.rows[0]]
        else:
            bands = [torch.mul(x, c, out=band) for band, c in zip(whole.unbind(), self.rows[0], strict=True)]
        terms = basis(matrix, x, self.powers)
        next(terms)
        for row in self.rows[1:]:
            term = next(terms)
            bands = [add_term(band, term, c) for band, c in zip(bands, row, strict=True)]
        return whole if whole is not None else torch.stack(bands) if stacked else tuple(bands)

    def adding(self, bands: Bands) -> AddTerm:
        parts = bands.unbind() if isinstance(bands, Tensor) else bands

        def add(total: Any, degree: int) -> Tensor:
            for band, c in zip(parts, self.rows[degree], strict=True):
                total = add_term(total, band, c)
            return total

        return add

    def gather(self, matrix: SparseMatrix, bands: Bands) -> Tensor:
        return sum_series(matrix, len(self.rows) - 1, self.adding(bands), self.powers)

    def gather_with_gradient(
        self, matrix: SparseMatrix, bands: Bands, other: Tensor
    ) -> tuple[Tensor, Tensor]:
        return sum_and_values_gradient(matrix, len(self.rows) - 1, self.adding(bands), other)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, filters: "SparseFilters", stacked: bool, values: Tensor, x: Tensor) -> Bands:
        ctx.indices, ctx.polynomials, ctx.stacked = filters.matrix.indices, filters.polynomials, stacked
        ctx.save_for_backward(values, x if ctx.needs_input_grad[2] else None)
        return filters.polynomials.spread(filters.matrix, x, stacked)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        values, x = ctx.saved_tensors
        matrix, bands = SparseMatrix(values, values, *ctx.indices), [grad.contiguous() for grad in grads]
        arguments = (matrix, bands[0] if ctx.stacked else bands)
        with without_autocast(values):
            if x is None:
                return None, None, None, ctx.polynomials.gather(*arguments)
            grad_x, grad_values = ctx.polynomials.gather_with_gradient(*arguments, x)
        return None, None, grad_values, grad_x


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, filters: "SparseFilters", stacked: bool, values: Tensor, *bands: Tensor) -> Tensor:
        ctx.indices, ctx.polynomials, ctx.stacked = filters.matrix.indices, filters.polynomials, stacked
        ctx.save_for_backward(values, *(bands if ctx.needs_input_grad[2] else ()))
        # Detached, since autograd forbids later in-place edits of a view made in here.
        return filters.polynomials.gather(filters.matrix, bands[0] if stacked else bands).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        values, *bands = ctx.saved_tensors
        matrix, grad, grad_values = SparseMatrix(values, values, *ctx.indices), grad.contiguous(), None
        with without_autocast(grad):
            if bands:
                grad_values = ctx.polynomials.gather_with_gradient(
                    matrix, bands[0] if ctx.stacked else bands, grad
                )[1]
            grad_bands = ctx.polynomials.spread(matrix, grad, ctx.stacked)
        return None, None, grad_values, *([grad_bands] if ctx.stacked else grad_bands)


class SparseFilters:
    """The functions whose Chebyshev coefficients are the columns of ``table``.

    Both directions are each other's backward pass, which therefore stores no basis.
    """

    def __init__(self, matrix: SparseMatrix, table: Table) -> None:
        self.matrix, self.table = matrix, table
        if is_traced():
            rows = [row.unbind() for row in table.like(matrix.values).unbind()]
            self.polynomials = _Polynomials(rows, powers=False)
        else:
            self.polynomials = _Polynomials(*table.numbers(allow_powers=not is_recorded(matrix.values)))

    def spread(self, x: Tensor, *, stacked: bool = False) -> Any:
        """``g_r(S) x`` for each ``r``, in one tensor if ``stacked``."""
        if is_traced() or not is_recorded(self.matrix.values, x):
            return self.polynomials.spread(self.matrix, x, stacked)
        return _Spread.apply(self, stacked, self.matrix.values, x)

    def gather(self, bands: Bands) -> Tensor:
        """``Σ_r g_r(S) bands[r]``."""
        parts = [bands] if isinstance(bands, Tensor) else bands
        if is_traced() or not is_recorded(self.matrix.values, *parts):
            return self.polynomials.gather(self.matrix, bands)
        return _Gather.apply(self, isinstance(bands, Tensor), self.matrix.values, *parts)

    def mixed(self, x: Tensor, theta: Tensor) -> Tensor:
        """``Σ_r g_r(S) x Θ_r``, for diagonals ``[R, F]`` or matrices ``[R, in, out]``."""
        if theta.dim() == 2:
            powers = self.polynomials.powers
            return apply_series(self.matrix, x, self.table.like(x, powers) @ theta, powers=powers)
        # One dense product for each function rather than each degree, with the recurrence on the narrow side.
        if theta.size(1) > theta.size(2):
            return self.gather([linear(x, weight) for weight in theta.mT.unbind()])
        return mix_bands(self.spread(x), theta)


class DenseFilters:
    """The same functions on a tiny graph, multiplied out."""

    def __init__(self, filters: SparseFilters, num_nodes: int) -> None:
        values = filters.matrix.values
        identity = torch.eye(num_nodes, dtype=values.dtype, device=values.device)
        # Each matrix is symmetric, so one tensor serves all three arrangements.
        entries = torch.stack(filters.spread(identity), dim=1)
        self._interleaved, self._abreast = entries.flatten(0, 1), entries.flatten(1)
        self._stacked = self._abreast.T

    def spread(self, x: Tensor, *, stacked: bool = False) -> Any:
        return (self._stacked @ x).view(-1, *x.shape)

    def gather(self, bands: Bands) -> Tensor:
        return self._abreast @ (bands.flatten(0, 1) if isinstance(bands, Tensor) else torch.cat(list(bands)))

    def mixed(self, x: Tensor, theta: Tensor) -> Tensor:
        if theta.dim() == 2:
            return (self.spread(x) * theta.unsqueeze(1)).sum(0)
        if theta.size(1) > theta.size(2):
            return self.gather(torch.bmm(x.expand(theta.size(0), -1, -1), theta))
        return (self._interleaved @ x).view(x.size(0), -1) @ theta.flatten(0, 1)


Filters = SparseFilters | DenseFilters


def filters_for(
    graph: PreparedGraph, table: Table, x: Tensor, width: int | None = None, *, bands: bool = False
) -> Filters:
    """The quickest form of the functions for ``x``, or its ``bands``, if need be mixed down to ``width``."""
    if x.dim() == 2 + bands and suits_dense(
        graph, x, min(width or x.size(-1), x.size(-1)) * table.values.size(1)
    ):
        by_table: WeakKeyDictionary = graph.operator(("dense", x.dtype), WeakKeyDictionary)
        return remember(
            by_table,
            table,
            lambda: DenseFilters(SparseFilters(graph.normalized(x.dtype), table), graph.num_nodes),
        )
    return SparseFilters(graph.normalized(x.dtype), table)
