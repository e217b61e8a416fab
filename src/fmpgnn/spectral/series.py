"""Apply a Chebyshev series of a sparse matrix, ``Σ_k T_k(S) mix(x, c_k)``.

The recurrence alternates ``S`` and ``Sᵀ``. That changes nothing for a symmetric matrix, and makes an odd
series a function of the singular values of any other. No pass, forward or backward, holds more than a few
terms of the basis. Signals have their nodes on the first axis, after the bands if there are any.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fmpgnn.graph.dense import mix_bands
from fmpgnn.graph.modes import is_traced, without_autocast
from fmpgnn.graph.sparse import SparseMatrix
from fmpgnn.spectral.mixes import Mix, add_adjoint_term, add_term, coefficient_gradient

Terms = Sequence[Tensor | None]


def apply_series(
    matrix: SparseMatrix, x: Tensor, coefficients: Tensor, mix: Mix, *, odd: bool = False
) -> Tensor:
    """The series with ``coefficients[k]`` at degree ``k``, or at degree ``2k + 1`` if ``odd``.

    Coefficients that spread or gather must be constants.
    """
    if is_traced():
        return _evaluate(matrix, x, _by_degree(coefficients, odd), mix)
    return _Series.apply(x, coefficients, matrix.values, matrix.values_t, matrix, mix, odd)


def _by_degree(coefficients: Tensor, odd: bool) -> Terms:
    terms = coefficients.unbind(0)
    return [entry for term in terms for entry in (None, term)] if odd else terms


def _basis(matrix: SparseMatrix, x: Tensor, above: Tensor | None = None) -> Iterator[Tensor]:
    """``T_0 x, T_1 x, …``, each valid until two more are drawn; downwards if given the term ``above``."""
    transpose, current, previous = matrix.T, x, above
    while True:
        yield current
        following = matrix.recur(current, previous, 1 if previous is None else 2, overwrite=previous is not x)
        matrix, transpose, current, previous = transpose, matrix, following, current


def _clenshaw(matrix: SparseMatrix, x: Tensor, terms: Terms, mix: Mix) -> Iterator[Tensor]:
    """Clenshaw's partial sums ``b_K, …, b_1``, and then the sum of the series."""
    factors = (matrix, matrix.T)
    assert terms[-1] is not None
    previous, current = None, add_term(None, x, terms[-1], mix)
    yield current
    for degree in range(len(terms) - 2, -1, -1):
        following = factors[degree % 2].recur(current, previous, 2 if degree else 1, overwrite=True)
        term = terms[degree]
        previous, current = current, following if term is None else add_term(following, x, term, mix)
        yield current


def _evaluate(matrix: SparseMatrix, x: Tensor, terms: Terms, mix: Mix) -> Tensor:
    # Either way, the sparse products see one signal rather than all the bands.
    total = None
    if mix == "spread":
        basis = _basis(matrix, x)
        for term in terms:
            assert term is not None
            total = add_term(total, next(basis), term, mix)
    else:
        for partial_sum in _clenshaw(matrix, x, terms, mix):
            total = partial_sum
    assert total is not None
    return total


def _values_gradient(matrix: SparseMatrix, x: Tensor, grad: Tensor, terms: Terms, mix: Mix) -> Tensor:
    """``Σ_k T_k(grad) b_(k+1)ᵀ`` at the matrix's entries, doubled for ``k > 0``.

    The basis comes upwards and Clenshaw's sums downwards. Rather than store either, this runs the basis to
    its top and back down, which is as stable as running it up.
    """
    order = len(terms) - 1
    total = torch.zeros_like(matrix.values)
    if order == 0:
        return total
    below, top = deque(islice(_basis(matrix.T, grad), order + 1), maxlen=2)
    downwards = _basis(matrix.T if order % 2 else matrix, below, top)
    del below, top
    sums = _clenshaw(matrix, x, terms, mix)
    for degree, basis_term, partial_sum in zip(range(order - 1, -1, -1), downwards, sums, strict=False):
        left, right = (partial_sum, basis_term) if degree % 2 else (basis_term, partial_sum)
        total.add_(matrix.sample(left, right), alpha=2 if degree else 1)
    return total


class _Series(torch.autograd.Function):
    """The backward pass is built from differentiable steps, so it has derivatives of its own."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, coefficients: Tensor, values: Tensor, values_t: Tensor, matrix: SparseMatrix,
        mix: Mix, odd: bool,
    ) -> Tensor:  # fmt: skip
        ctx.indices, ctx.mix, ctx.odd = matrix.indices, mix, odd
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, coefficients, values, values_t)
        # Detached, since autograd forbids later in-place edits of a view made in here.
        return _evaluate(matrix, x, _by_degree(coefficients, odd), mix).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, coefficients, values, values_t = ctx.saved_tensors
        needs_x, needs_coefficients, needs_values = ctx.needs_input_grad[:3]
        matrix, mix, grad = SparseMatrix(values, values_t, *ctx.indices), ctx.mix, grad.contiguous()
        terms = _by_degree(coefficients, ctx.odd)
        grad_x, grad_terms, grad_values = None, [], None
        with without_autocast(grad):
            if mix == "spread":
                grad_x = _evaluate(matrix, grad, terms, "gather") if needs_x else None
                grad_values = _values_gradient(matrix, grad, x, terms, "gather") if needs_values else None
                return grad_x, None, grad_values, None, None, None, None
            if needs_values:
                grad_values = _values_gradient(matrix, x, grad, terms, mix)
            if needs_x or needs_coefficients:
                term_gradient = coefficient_gradient(x, coefficients[0]) if needs_coefficients else None
                for term, basis_term in zip(terms, _basis(matrix.T, grad), strict=False):
                    if term is not None and needs_x:
                        grad_x = add_adjoint_term(grad_x, basis_term, term, mix)
                    if term is not None and term_gradient is not None:
                        grad_terms.append(term_gradient(basis_term))
        return grad_x, torch.stack(grad_terms) if grad_terms else None, grad_values, None, None, None, None


def apply_mixed(matrix: SparseMatrix, x: Tensor, table: Tensor, theta: Tensor) -> Tensor:
    """``Σ_r g_r(S) x Θ_r``, for the functions ``g_r`` whose coefficients are the columns of ``table``."""
    if theta.dim() == 2:
        return apply_series(matrix, x, table @ theta, "scale")
    # One dense product for each function rather than each degree, with the recurrence on the narrow side.
    count, in_channels, out_channels = theta.shape
    if in_channels > out_channels:
        mixed = (x @ theta.transpose(0, 1).flatten(1)).unflatten(-1, (count, out_channels))
        return apply_series(matrix, mixed.movedim(-2, 0).contiguous(), table, "gather")
    return mix_bands(apply_series(matrix, x, table, "spread"), theta)
