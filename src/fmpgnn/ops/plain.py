"""The plain back end: out-of-place torch operations, which every transform and tracer can follow."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fmpgnn.ops.matrix import Csr, SparseMatrix, as_columns
from fmpgnn.ops.modes import is_exporting
from fmpgnn.ops.series import Series

SHRINKS = {"soft": F.softshrink, "hard": F.hardshrink}
# Numbers that pair_squares makes at a time: they stay in cache, and memory does not grow as edges × channels.
_CHUNK, _GPU_CHUNK = 2**19, 2**26


class Plain:
    """Autograd differentiates this back end by itself. The others give the same results."""

    def product(self, matrix: SparseMatrix, x: Tensor) -> Tensor:
        """``matrix @ x`` for a two-dimensional ``x``."""
        short, chunks, owners = matrix.rows
        out = _row_sums(short, x)
        return out if chunks is None else add_rows(out, owners, _row_sums(chunks, x))

    def dense_product(self, padded: Tensor, shape: tuple[int, int], x: Tensor) -> Tensor:
        """``matrix @ x`` for a large matrix of that ``shape``, which zeros pad."""
        return padded[: shape[0], : shape[1]] @ x

    def pair_sums(self, ends: Tensor, weights: Tensor, x: Tensor) -> Tensor:
        """For each pair of ``ends``, the weighted sum of those two rows of ``x``."""
        return (x[ends] * weights.unsqueeze(-1)).sum(1)

    def pair_squares(self, ends: Tensor, weights: Tensor, x: Tensor) -> Tensor:
        """The squares of :meth:`pair_sums`, summed over the channels: ``[pairs, ...]``."""
        columns = as_columns(x)

        def squares(ends: Tensor, weights: Tensor) -> Tensor:
            return self.pair_sums(ends, weights, columns).view(ends.size(0), *x.shape[1:]).square().sum(-1)

        if torch.compiler.is_compiling():
            return squares(ends, weights)
        step = max((_CHUNK if x.is_cpu else _GPU_CHUNK) // max(columns.size(1), 1), 1)
        return torch.cat(list(map(squares, ends.split(step), weights.split(step))))

    def expand(self, matrix: SparseMatrix, x: Tensor, series: Series) -> Tensor:
        c, terms = series.like(x), [x]
        for degree in range(1, series.order + 1):
            moved = self._along_nodes(matrix if degree % 2 else matrix.T, terms[-1])
            terms.append(moved if degree == 1 else 2 * moved - terms[-2])
        terms = terms[1::2] if series.odd else terms
        return torch.stack([_weighted_sum(terms, column) for column in c.unbind(1)])

    def reduce(self, matrix: SparseMatrix, bands: Tensor, series: Series) -> Tensor:
        c, parts = series.like(bands), list(bands.unbind())
        current, previous = _weighted_sum(parts, c[-1]), None
        for degree in range(series.order - 1, -1, -1):
            following = self._along_nodes(matrix.T if degree % 2 else matrix, current)
            if degree > 0:
                following = 2 * following
            if previous is not None:
                following = following - previous
            if (row := series.row_at(degree)) is not None:
                following = following + _weighted_sum(parts, c[row])
            current, previous = following, current
        return current

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def mix(self, bands: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        """``Σ_r bands[r] @ weights[r] + bias``, in one product."""
        return self.linear(bands.movedim(0, -2).flatten(-2), weights.flatten(0, 1).T, bias)

    def project(self, x: Tensor, weights: Tensor) -> Tensor:
        """``x @ weights[r]`` for each ``r``, in one product."""
        return side_by_side(lambda weight: self.linear(x, weight.T, None), weights)

    def shrink(self, bands: Tensor, gains: Tensor, mode: str, threshold: float) -> Tensor:
        """Each band times its ``gains``, and all but the first then through one of ``SHRINKS``."""
        scaled = bands * gains.view(gains.size(0), *[1] * (bands.dim() - 2), gains.size(1))
        low, highs = scaled.split([1, gains.size(0) - 1])
        return torch.cat([low, SHRINKS[mode](highs, threshold)])

    def square(self, x: Tensor) -> Tensor:
        return x.square()

    def _along_nodes(self, matrix: SparseMatrix, x: Tensor) -> Tensor:
        return self.product(matrix, x.flatten(1)).reshape(x.shape)


def side_by_side(times: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
    """``times(weights[r])`` for each ``r``, from one call on all their columns."""
    count, _, width = weights.shape
    return times(weights.movedim(0, 1).flatten(1)).unflatten(-1, (count, width)).movedim(-2, 0)


def _row_sums(csr: Csr, x: Tensor) -> Tensor:
    assert csr.row is not None
    terms = x.index_select(0, csr.col) * csr.values.unsqueeze(1)
    return sum_into(csr.num_rows, csr.row, terms)


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """``total.index_add(0, index, rows)``."""
    if not is_exporting():
        return total.index_add(0, index.long(), rows)
    # index_add becomes ONNX's ScatterND, whose threads in onnxruntime race on a repeated index.
    return total.scatter_add(0, index.long().view(-1, *[1] * (rows.dim() - 1)).expand_as(rows), rows)


def sum_into(size: int, index: Tensor, rows: Tensor) -> Tensor:
    return add_rows(rows.new_zeros(size, *rows.shape[1:]), index, rows)


def _weighted_sum(signals: list[Tensor], weights: Tensor) -> Tensor:
    first, *others = [
        x @ c if c.dim() == 2 else x * c for x, c in zip(signals, weights.unbind(), strict=True)
    ]
    for term in others:
        first = first + term
    return first
