"""Apply ``Σ_k T_k(S) x c_k`` with learned coefficients: numbers, one number a channel, or matrices."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fmpgnn.graph.modes import is_recorded, is_traced, without_autocast
from fmpgnn.graph.sparse import SparseMatrix
from fmpgnn.spectral.mixes import add_term, coefficient_gradient
from fmpgnn.spectral.recurrence import AddTerm, basis, sum_and_values_gradient, sum_series

Terms = Sequence[Tensor | None]


def apply_series(
    matrix: SparseMatrix, x: Tensor, coefficients: Tensor, *, odd: bool = False, powers: bool = False
) -> Tensor:
    """The series with ``coefficients[k]`` at degree ``k``, or at degree ``2k + 1`` if ``odd``.

    With ``powers`` they multiply ``Sᵏ``, and the matrix must be constant.
    """
    if is_traced() or not is_recorded(x, coefficients, matrix.values):
        return _evaluate(matrix, x, _by_degree(coefficients, odd), powers)
    return _Series.apply(x, coefficients, matrix.values, matrix.values_t, matrix, odd, powers)


def _by_degree(coefficients: Tensor, odd: bool) -> Terms:
    terms = coefficients.unbind(0)
    return [entry for term in terms for entry in (None, term)] if odd else terms


def _adding(x: Tensor, terms: Terms) -> AddTerm:
    def add(total: Any, degree: int) -> Tensor:
        term = terms[degree]
        return total if term is None else add_term(total, x, term)

    return add


def _evaluate(matrix: SparseMatrix, x: Tensor, terms: Terms, powers: bool) -> Tensor:
    return sum_series(matrix, len(terms) - 1, _adding(x, terms), powers)


class _Series(torch.autograd.Function):
    """The backward pass is built from differentiable steps, so it has derivatives of its own."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, coefficients: Tensor, values: Tensor, values_t: Tensor, matrix: SparseMatrix,
        odd: bool, powers: bool,
    ) -> Tensor:  # fmt: skip
        ctx.indices, ctx.odd, ctx.powers = matrix.indices, odd, powers
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, coefficients, values, values_t)
        # Detached, since autograd forbids later in-place edits of a view made in here.
        return _evaluate(matrix, x, _by_degree(coefficients, odd), powers).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, coefficients, values, values_t = ctx.saved_tensors
        needs_x, needs_coefficients, needs_values = ctx.needs_input_grad[:3]
        matrix, grad = SparseMatrix(values, values_t, *ctx.indices), grad.contiguous()
        grad_x, grad_values = None, None
        # One tensor from the start, as small ones made between the large would fragment the heap.
        grad_terms = grad.new_empty(coefficients.shape) if needs_coefficients else None
        with without_autocast(grad):
            if needs_values:
                terms = _by_degree(coefficients, ctx.odd)
                grad_values = sum_and_values_gradient(matrix, len(terms) - 1, _adding(x, terms), grad)[1]
            if needs_x or needs_coefficients:
                if needs_coefficients:
                    term_gradient = coefficient_gradient(x, coefficients[0])
                every = basis(matrix.T, grad, ctx.powers)
                used = islice(every, 1, None, 2) if ctx.odd else every
                for index, (c, basis_term) in enumerate(zip(coefficients.unbind(), used, strict=False)):
                    if needs_x:
                        grad_x = add_term(grad_x, basis_term, c.T if c.dim() == 2 else c)
                    if grad_terms is not None:
                        grad_terms[index] = term_gradient(basis_term)
        return grad_x, grad_terms, grad_values, None, None, None, None
