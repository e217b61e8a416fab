"""The linear flow ``dX/dt = Σ_r g_r(L) X Θ_r + β·X(0)`` in closed form.

Over a time ``h`` the solution is a function of ``L`` with matrix values, ``exp(hM) + β h φ(hM)``, where
``M(λ) = Σ_r g_r(λ) Θ_r`` and ``φ(z) = (eᶻ − 1)/z``. Its Chebyshev coefficients are computed in float64.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmpgnn.graph.modes import building, is_recorded, largest
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.graph.sparse import SparseMatrix
from fmpgnn.spectral.chebyshev import MAX_ORDER, Table, as_powers, cosine_transform
from fmpgnn.spectral.exponential import exponential
from fmpgnn.spectral.filters import filters_for
from fmpgnn.spectral.frame import Frame
from fmpgnn.spectral.rates import Rates, bound_rates, norm_bound
from fmpgnn.spectral.series import apply_series
from fmpgnn.spectral.taylor import TaylorPlan

MAX_STEPS = 10_000
# The series is this much closer than `tol`, so that its derivatives in Θ and T meet `tol` too.
_MARGIN = 50
# Largest h·‖M‖ in one substep, which bounds the order and the number of squarings.
_MAX_SPAN = 256.0
# Measured costs in dense multiplications: of the matrix exponentials for each channel cubed, of one sparse
# multiplication, and of the calls in one evaluation of the right-hand side.
_EXPONENTIALS_COST = 700
_SPARSE_COST = 8
_CALLS_COST = 2**22


class Samples(NamedTuple):
    passes: Table  # g_r at the Chebyshev nodes, [nodes, 1 + K]
    transform: Table


@functools.lru_cache(maxsize=64)
def _samples(frame: Frame, num_nodes: int) -> Samples:
    with building():
        nodes, transform = cosine_transform(num_nodes, num_nodes)
        return Samples(Table(frame.passes(1 - nodes).T.contiguous()), Table(transform))


def _nodes_for(order: int) -> int:
    # The coefficients past `order` show the error, and keep aliasing below it.
    return order + order // 16 + 3


def check_steps(steps: float, remedy: str) -> None:
    if not steps <= MAX_STEPS:
        raise RuntimeError(
            f"the ODE needs {steps:.3g} steps, over the step limit of {MAX_STEPS:,}; "
            f"{remedy} (a NaN or infinity in theta or time also ends here)"
        )


class LinearFlow:
    """Chooses substeps and order for the current parameters, and applies the series."""

    def __init__(self, frame: Frame, substeps: int | None) -> None:
        self.frame, self.substeps = frame, substeps
        self.least_order = len(frame.fit_passes(tighten=8).values) - 1
        self._probes = _samples(frame, max(32, _nodes_for(self.least_order))).passes
        self._fixed_samples = None if frame.order is None else _samples(frame, _nodes_for(frame.order))

    @property
    def is_static(self) -> bool:
        """Whether no choice depends on the parameters, so that nothing is read back from the device."""
        return self._fixed_samples is not None and self.substeps is not None

    def rates(self, theta: Tensor) -> Rates:
        return bound_rates(self._probes.like(theta), theta)

    def advance(
        self, graph: PreparedGraph, x: Tensor, start: Tensor, theta: Tensor, beta: Tensor | None
    ) -> Tensor:
        """The state one unit of time after ``x``, where ``start`` is ``X(0)``.

        Callers fold the duration into ``theta`` and ``beta``.
        """
        matrix, rates = graph.normalized(x.dtype), self._checked_rates(theta)
        if theta.dim() == 3 and self.substeps is None and self.frame.order is None:
            plan = TaylorPlan.of(rates, self.frame.tol / _MARGIN)
            if (
                plan.steps * plan.terms * self._term_cost(matrix, x, theta)
                < _EXPONENTIALS_COST * x.size(-1) ** 3
            ):
                table = self.frame.fit_passes(tighten=_MARGIN * max(rates.size, 1.0))
                filters, theta = filters_for(graph, table, x), theta.to(x.dtype)
                inflow = None if beta is None else start * beta.to(x.dtype)
                return plan.advance(filters, x, theta, inflow)

        steps, coefficients = self.series(theta, beta, rates, x.dtype)
        powers = None
        if theta.dim() == 2 and not self.is_static and self._suits_powers(matrix):
            powers = as_powers(coefficients)
        apply = functools.partial(apply_series, matrix, powers=powers is not None)
        coefficients = coefficients if powers is None else powers
        if beta is not None and steps == 1 and x is start:
            return apply(x, coefficients.sum(1).to(x.dtype))
        carried, *sourced = coefficients.to(x.dtype).unbind(1)
        inflow = apply(start, sourced[0]) if sourced else None
        for _ in range(steps):
            x = apply(x, carried)
            x = x if inflow is None else x + inflow
        return x

    def _suits_powers(self, matrix: SparseMatrix) -> bool:
        # The derivatives in Θ carry the filters as factors, so these must keep their digits too.
        return not is_recorded(matrix.values) and self.frame.fit_passes(tighten=8).numbers(True)[1]

    def _term_cost(self, matrix: SparseMatrix, x: Tensor, theta: Tensor) -> int:
        """The cost of one evaluation of the right-hand side, in dense multiplications."""
        sparse = _SPARSE_COST * self.least_order * matrix.values.numel() * math.prod(x.shape[1:])
        return _CALLS_COST + sparse + x.numel() * theta.size(0) * theta.size(1)

    def _checked_rates(self, theta: Tensor) -> Rates:
        if self.substeps is not None and self.is_static:
            return Rates(0.0, _MAX_SPAN * self.substeps, _MAX_SPAN * self.substeps)
        rates = self.rates(theta)
        check_steps(rates.size / _MAX_SPAN, "shorten time or shrink theta")
        return rates

    def series(
        self, theta: Tensor, beta: Tensor | None, rates: Rates, dtype: torch.dtype
    ) -> tuple[int, Tensor]:
        """The number of substeps, and the coefficients for one."""
        # A series rounds in proportion to its largest value on [0, 2], even where the graph has no
        # eigenvalue. So one substep may only grow as far as the dtype has digits to spare.
        spare = min(max(math.log(self.frame.tol / (16 * torch.finfo(dtype).eps)), 1.0), 8.0)
        needed = max(rates.size / _MAX_SPAN, rates.growth / spare, 1.0)
        check_steps(needed, "shorten time or shrink theta")
        steps = math.ceil(needed) if self.substeps is None else self.substeps
        if steps > 1:
            theta, beta = theta / steps, None if beta is None else beta / steps
        return steps, self._coefficients(theta, beta, steps, rates.over(steps))

    def _coefficients(self, theta: Tensor, beta: Tensor | None, steps: int, rates: Rates) -> Tensor:
        """``[order + 1, 1 or 2, ...]``: the series of ``exp(M)``, and with ``beta`` that of ``β φ(M)``."""
        if self._fixed_samples is not None:
            return _interpolate(self._fixed_samples, theta, beta, rates, 0.0)[: self.least_order + 1]
        target = self.frame.tol / (_MARGIN * steps)
        # A first guess, from measured orders. The coefficients themselves decide.
        stretch = 1 + 0.38 * math.sqrt(min(rates.size, 64)) + 0.15 * min(max(rates.growth, 0), 8)
        order = math.ceil(max(self.least_order, 2) * stretch)
        while True:
            order = min(order, MAX_ORDER)
            coefficients = _interpolate(_samples(self.frame, _nodes_for(order)), theta, beta, rates, target)
            detached = coefficients.detach()
            sizes = detached.abs().amax(-1) if theta.dim() == 2 else norm_bound(detached)
            sizes = sizes.sum(1)
            # Sizes at the level of float64 rounding say nothing about the error.
            tails = (sizes - 1e-14 * sizes.amax()).clamp(min=0).flip(0).cumsum(0)
            # At the highest order, most of the margin is given up rather than the result.
            needed = int(largest((tails > target * (10 if order == MAX_ORDER else 1)).sum())) - 1
            if needed <= order:
                # At Θ = 0 order 0 is exact, but its gradient would ignore the graph.
                return coefficients[: max(needed, self.least_order) + 1]
            if order == MAX_ORDER:
                raise RuntimeError(
                    f"no polynomial up to order {MAX_ORDER} follows the ODE to tol={self.frame.tol:g}; "
                    "raise tol or substeps, or set order"
                )
            order = max(needed, order + order // 2)


def propagators(generators: Tensor, beta: Tensor | None, rates: Rates, tol: float) -> Tensor:
    """``[n, 1 or 2, ...]``: ``exp(M)`` for ``n`` diagonals or matrices, and with ``beta`` also ``β φ(M)``."""
    diagonal = generators.dim() == 2
    exp, phi = exponential(
        generators, rates.size, rates.spread, tol, diagonal=diagonal, with_phi=beta is not None
    )
    if beta is None or phi is None:
        return exp.unsqueeze(1)
    return torch.stack([exp, phi * (beta if diagonal else beta.unsqueeze(-1))], dim=1)


def _interpolate(samples: Samples, theta: Tensor, beta: Tensor | None, rates: Rates, tol: float) -> Tensor:
    generators = _combine(samples.passes, theta)
    return _combine(samples.transform, propagators(generators, beta, rates, tol))


def _combine(weights: Table, parts: Tensor) -> Tensor:
    return (weights.like(parts) @ parts.flatten(1)).unflatten(1, parts.shape[1:])
