"""The linear flow ``dX/dt = Σ_r g_r(L) X Θ_r + β·X(0)`` in closed form.

Over a time ``h`` the solution is a function of ``L`` with matrix values, ``exp(hM) + β h φ(hM)``, where
``M(λ) = Σ_r g_r(λ) Θ_r`` and ``φ(z) = (eᶻ − 1)/z``. Its Chebyshev coefficients are computed in float64.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmpgnn.graph.modes import building, largest
from fmpgnn.graph.sparse import SparseMatrix
from fmpgnn.spectral.chebyshev import MAX_ORDER, Table, cosine_transform
from fmpgnn.spectral.exponential import exponential
from fmpgnn.spectral.frame import Frame
from fmpgnn.spectral.mixes import Mix
from fmpgnn.spectral.series import apply_series

MAX_STEPS = 10_000
# The series is this much closer than `tol`, so that its derivatives in Θ and T meet `tol` too.
_MARGIN = 50
# Largest h·‖M‖ in one substep, which bounds the order and the number of squarings.
_MAX_SPAN = 256.0


class Rates(NamedTuple):
    """Upper bounds over λ in [0, 2]."""

    growth: float  # On the growth rate of exp(tM).
    size: float  # On ‖M‖₂.
    spread: float  # On ‖M − μI‖₂ for a full M, where μ is the mean of its diagonal.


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
        theta = theta.detach()
        passes = self._probes.like(theta)
        if theta.dim() == 2:
            rates = passes @ theta
            return Rates(largest(rates), largest(rates.abs()), 0.0)
        if not largest(theta.abs()) < math.inf:
            return Rates(math.inf, math.inf, math.inf)
        # Only the symmetric part of M makes solutions grow. The skew part turns them.
        spectra = torch.linalg.eigvalsh((theta + theta.mT) / 2)
        growth = torch.maximum(passes * spectra[:, 0], passes * spectra[:, -1]).sum(1)
        turning = _norm_bound((theta - theta.mT) / 2)
        size, spread = (
            largest(passes.abs() @ (values.abs().amax(1) + turning))
            for values in (spectra, spectra - spectra.mean(1, keepdim=True))
        )
        return Rates(largest(growth), size, spread)

    def advance(
        self, matrix: SparseMatrix, x: Tensor, start: Tensor, theta: Tensor, beta: Tensor | None
    ) -> Tensor:
        """The state one unit of time after ``x``, where ``start`` is ``X(0)``.

        Callers fold the duration into ``theta`` and ``beta``.
        """
        steps, rates = self._plan(theta, x.dtype)
        coefficients = self._coefficients(theta / steps, None if beta is None else beta / steps, steps, rates)
        mix: Mix = "scale" if theta.dim() == 2 else "matrix"
        if beta is not None and steps == 1 and x is start:
            return apply_series(matrix, x, coefficients.sum(1).to(x.dtype), mix)
        carried, *sourced = coefficients.to(x.dtype).unbind(1)
        inflow = apply_series(matrix, start, sourced[0], mix) if sourced else None
        for _ in range(steps):
            x = apply_series(matrix, x, carried, mix)
            x = x if inflow is None else x + inflow
        return x

    def _plan(self, theta: Tensor, dtype: torch.dtype) -> tuple[int, Rates]:
        """The number of substeps, and the rates for the length of one."""
        if self.substeps is not None and self.is_static:
            return self.substeps, Rates(0.0, _MAX_SPAN, _MAX_SPAN)
        growth, size, spread = self.rates(theta)
        # A series rounds in proportion to its largest value on [0, 2], even where the graph has no
        # eigenvalue. So one substep may only grow as far as the dtype has digits to spare.
        spare = min(max(math.log(self.frame.tol / (16 * torch.finfo(dtype).eps)), 1.0), 8.0)
        needed = max(size / _MAX_SPAN, growth / spare, 1.0)
        check_steps(needed, "shorten time or shrink theta")
        steps = math.ceil(needed) if self.substeps is None else self.substeps
        return steps, Rates(growth / steps, size / steps, spread / steps)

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
            sizes = detached.abs().amax(-1) if theta.dim() == 2 else _norm_bound(detached)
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


def _norm_bound(matrices: Tensor) -> Tensor:
    """An upper bound on each matrix's spectral norm."""
    entries = matrices.abs()
    return (entries.sum(-1).amax(-1) * entries.sum(-2).amax(-1)).sqrt()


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
    generators = torch.tensordot(samples.passes.like(theta), theta, 1)
    return torch.tensordot(samples.transform.like(theta), propagators(generators, beta, rates, tol), 1)
