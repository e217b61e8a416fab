"""The operators that carry every layer, and their autograd.

With Chebyshev's ``T_k``, signals ``[N, ..., F]``, bands ``[R, N, ..., F]`` and a :class:`Series` ``c``::

    expand(S, x, c)[r] = Σ_k c[k, r] · T_k(S) x        reduce(S, u, c) = Σ_k T_k(S) Σ_r c[k, r] · u[r]

Each is the other's backward pass, which therefore stores no basis. ``S`` must be symmetric unless the series
is ``odd``; then ``T_k`` acts on its singular values. On a sharded graph, both take and give a process's rows.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from fmpgnn.ops.backends import PLAIN, choose
from fmpgnn.ops.matrix import SparseMatrix, as_columns
from fmpgnn.ops.modes import is_traced, without_autocast
from fmpgnn.ops.plain import Plain
from fmpgnn.ops.recurrence import Recurrence
from fmpgnn.ops.series import Series, Table


class LinearMap(Protocol):
    """A :class:`SparseMatrix`, or any constant map of two-dimensional signals."""

    @property
    def T(self) -> "LinearMap": ...

    def times(self, x: Tensor, backend: Any) -> Tensor: ...


def expand(
    matrix: SparseMatrix,
    x: Tensor,
    coefficients: Tensor | Table,
    *,
    odd: bool = False,
    side_by_side: bool = False,
) -> Tensor:
    run = _polynomial if matrix.layout.sharding is None else _sharded
    return run(matrix, x, Series(coefficients, odd, side_by_side), expands=True)


def reduce(matrix: SparseMatrix, bands: Tensor, coefficients: Tensor | Table, *, odd: bool = False) -> Tensor:
    run = _polynomial if matrix.layout.sharding is None else _sharded
    return run(matrix, bands, Series(coefficients, odd), expands=False)


def product(matrix: LinearMap, x: Tensor) -> Tensor:
    """One product along the first axis of ``x``, with a matrix of any shape."""
    backend, columns = choose(x), as_columns(x)
    values = matrix.values if isinstance(matrix, SparseMatrix) else None
    is_learned = x.requires_grad or (values is not None and values.requires_grad)
    if is_learned and isinstance(backend, Recurrence) and torch.is_grad_enabled():
        out = _Product.apply(columns, values, matrix, backend)
    else:
        out = matrix.times(columns, backend)
    return out if x.dim() == 2 else out.view(out.size(0), *x.shape[1:])


def mix(bands: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """``Σ_r bands[r] @ weights[r] + bias``."""
    return choose(bands).mix(bands, weights, bias)


def project(x: Tensor, weights: Tensor) -> Tensor:
    """``x @ weights[r]`` for each ``r``."""
    return choose(x).project(x, weights)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``, by a back end's faster kernel where it has one."""
    return choose(x).linear(x, weight, bias)


def _sharded(matrix: SparseMatrix, signal: Tensor, series: Series, expands: bool) -> Tensor:
    sharding, width = matrix.layout.sharding, signal.size(-1)
    assert sharding is not None
    if series.has_matrices:
        return _run(_ORDER_BY_ORDER, matrix, signal, series, expands)
    if series.values.dim() == 3:
        series = Series(series.like(signal)[..., sharding.own(width)], series.odd)
    node_axis = 0 if expands else 1
    out = _polynomial(matrix, sharding.to_channels(signal, node_axis), series, expands)
    return sharding.to_rows(out, width, 1 - node_axis)


class _OrderByOrder(Plain):
    """Matrix coefficients mix the channels, so each process gets its own rows back after every product."""

    def product(self, matrix: SparseMatrix, x: Tensor) -> Tensor:
        sharding = matrix.layout.sharding
        assert sharding is not None
        return sharding.to_rows(product(matrix, sharding.to_channels(x)), x.size(1))


_ORDER_BY_ORDER = _OrderByOrder()


def _polynomial(matrix: SparseMatrix, signal: Tensor, series: Series, expands: bool) -> Tensor:
    backend = choose(signal)
    is_learned = signal.requires_grad or series.values.requires_grad or matrix.values.requires_grad
    if is_learned and isinstance(backend, Recurrence) and torch.is_grad_enabled():
        return _Polynomial.apply(signal, series.coefficients, matrix.values, matrix, series, expands, backend)
    return _run(backend, matrix, signal, series, expands)


def _run(backend: Plain, matrix: SparseMatrix, signal: Tensor, series: Series, expands: bool) -> Tensor:
    return backend.expand(matrix, signal, series) if expands else backend.reduce(matrix, signal, series)


def _is_differentiated() -> bool:
    """Whether a backward pass needs derivatives of its own."""
    return torch.is_grad_enabled() or is_traced()


def _plain_gradients(ctx: Any, signal: Tensor, series: Series, grad: Tensor) -> list:
    """The gradients of the coefficients and of the matrix's values, with a history."""
    needed = ctx.needs_input_grad[1:3]
    if not any(needed):
        return [None, None]
    with torch.enable_grad():
        # Fresh views, since the signal may depend on the originals too.
        c, values = (tensor.view_as(tensor) for tensor in (series.like(signal), ctx.matrix.values))
        out = _run(PLAIN, ctx.matrix.with_values(values), signal, Series(c, series.odd), ctx.expands)
    wanted = [tensor for tensor, is_needed in zip((c, values), needed, strict=True) if is_needed]
    found = list(torch.autograd.grad(out, wanted, grad, create_graph=True, materialize_grads=True))
    return [found.pop(0) if is_needed else None for is_needed in needed]


def _expand_gradients(ctx: Any, x: Tensor, series: Series, grad: Tensor) -> tuple:
    _, needs_c, needs_values = ctx.needs_input_grad[:3]
    grad_c = grad_values = None
    if needs_values:
        grad_x, grad_values = ctx.backend.reduce_and_sample(ctx.matrix.T, grad, series.adjoint(), x)
    else:
        grad_x = ctx.backend.reduce(ctx.matrix.T, grad, series.adjoint())
    if needs_c:
        dots = ctx.backend.expand_and_dots(ctx.matrix, x, series, grad)[1]
        grad_c = dots.mT if series.has_matrices else dots
    return grad_x, grad_c, grad_values


def _reduce_gradients(ctx: Any, bands: Tensor, series: Series, grad: Tensor) -> tuple:
    _, needs_c, needs_values = ctx.needs_input_grad[:3]
    grad_values = ctx.backend.reduce_and_sample(ctx.matrix, bands, series, grad)[1] if needs_values else None
    if needs_c:
        return *ctx.backend.expand_and_dots(ctx.matrix.T, grad, series.adjoint(), bands), grad_values
    return ctx.backend.expand(ctx.matrix.T, grad, series.adjoint()), None, grad_values


class _Polynomial(torch.autograd.Function):
    """``expand`` or ``reduce``. ``c`` and ``values`` are arguments only so that autograd sees them."""

    @staticmethod
    def forward(
        ctx: Any,
        signal: Tensor,
        c: Tensor | Table,
        values: Tensor,
        matrix: SparseMatrix,
        series: Series,
        expands: bool,
        backend: Any,
    ) -> Tensor:
        ctx.matrix, ctx.odd, ctx.expands, ctx.backend = matrix, series.odd, expands, backend
        # The gradient of bands is laid out as they are, so that the product which made them needs no copy.
        ctx.side_by_side = not expands and signal.stride(0) == signal.size(-1)
        ctx.table = c if isinstance(c, Table) else None
        ctx.save_for_backward(signal if any(ctx.needs_input_grad[1:3]) else None, None if ctx.table else c)
        # Detached, since autograd forbids later in-place edits of a view made in here.
        return _run(backend, matrix, signal, series, expands).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        signal, coefficients = ctx.saved_tensors
        series = Series(ctx.table or coefficients, ctx.odd, ctx.side_by_side)
        if not ctx.expands:
            grad = grad.contiguous()
        with without_autocast(grad):
            if _is_differentiated():
                grad_signal = _polynomial(ctx.matrix.T, grad, series.adjoint(), not ctx.expands)
                gradients = (grad_signal, *_plain_gradients(ctx, signal, series, grad))
            elif ctx.expands:
                gradients = _expand_gradients(ctx, signal, series, grad)
            else:
                gradients = _reduce_gradients(ctx, signal, series, grad)
        return *gradients, None, None, None, None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor | None, matrix: LinearMap, backend: Any) -> Tensor:
        ctx.matrix, ctx.backend = matrix, backend
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        return matrix.times(x, backend).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        (x,), matrix, grad_values = ctx.saved_tensors, ctx.matrix, None
        with without_autocast(grad):
            grad_x = product(matrix.T, grad) if ctx.needs_input_grad[0] else None
            if x is not None and _is_differentiated():
                left, right = (x, grad) if matrix.transposed else (grad, x)
                grad_values = (left[matrix.layout.row] * right[matrix.layout.col]).sum(1)
            elif x is not None:
                grad_values = ctx.backend.sample(matrix, grad, x)
        return grad_x, grad_values, None, None
