"""The recurrences behind every polynomial of a sparse matrix.

They alternate ``S`` and ``Sᵀ``. That changes nothing for a symmetric matrix, and makes an odd series a
function of the singular values of any other. None holds more than a few terms of the basis, which is
Chebyshev's ``T_k(S)``, or with ``powers`` the cheaper ``Sᵏ``. Signals have their nodes on the first axis.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor

from fmpgnn.graph.sparse import SparseMatrix

# Adds the signal that multiplies one degree to a sum, whose memory it may use. The first sum is None.
AddTerm = Callable[[Tensor | None, int], Tensor]


def basis(matrix: SparseMatrix, x: Tensor, powers: bool, above: Tensor | None = None) -> Iterator[Tensor]:
    """The basis times ``x``, each term valid until two more are drawn; downwards from a term ``above``."""
    transpose, current, previous = matrix.T, x, above
    while True:
        yield current
        minus, spare = None if powers else previous, None if previous is x else previous
        following = matrix.recur(current, minus, 1 if minus is None else 2, spare)
        matrix, transpose, current, previous = transpose, matrix, following, current


def _partial_sums(matrix: SparseMatrix, order: int, add: AddTerm, powers: bool) -> Iterator[Tensor]:
    """Clenshaw's or Horner's ``b_K, …, b_1``, and then the sum of the series."""
    factors = (matrix, matrix.T)
    previous, current = None, add(None, order)
    yield current
    for degree in range(order - 1, -1, -1):
        minus, factor = None if powers else previous, 2 if degree and not powers else 1
        previous, current = current, add(factors[degree % 2].recur(current, minus, factor, previous), degree)
        yield current


def sum_series(matrix: SparseMatrix, order: int, add: AddTerm, powers: bool) -> Tensor:
    for partial_sum in _partial_sums(matrix, order, add, powers):
        total = partial_sum
    return total


def sum_and_values_gradient(
    matrix: SparseMatrix, order: int, add: AddTerm, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """A Chebyshev series, and the gradient of its inner product with ``grad`` in the matrix's values.

    The latter is ``Σ_k T_k(grad) b_(k+1)ᵀ`` at the entries, doubled for ``k > 0``. The basis comes upwards
    and Clenshaw's sums downwards. Rather than store either, this runs the basis to its top and back down,
    which is as stable as running it up.
    """
    total, sums = torch.zeros_like(matrix.values), _partial_sums(matrix, order, add, powers=False)
    for degree, term in zip(range(order - 1, -1, -1), _descending(matrix.T, grad, order), strict=False):
        left, right = (next(sums), term) if degree % 2 else (term, next(sums))
        total.add_(matrix.sample(left, right), alpha=2 if degree else 1)
    return next(sums), total


def _descending(matrix: SparseMatrix, x: Tensor, count: int) -> Iterator[Tensor]:
    """The first ``count`` terms of Chebyshev's basis, from the highest down."""
    if count > 1:
        below, top = deque(islice(basis(matrix, x, powers=False), count), maxlen=2)
        yield top
        downwards = basis(matrix.T if count % 2 else matrix, below, powers=False, above=top)
        del below, top
        yield from islice(downwards, count - 2)
    yield x
