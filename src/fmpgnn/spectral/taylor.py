"""The linear flow as a Taylor series on the signal itself.

With many channels on few nodes, this costs less than the matrix exponentials of the closed form.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fmpgnn.spectral.rates import Rates

# A substep's terms reach at most e to this power times the state, which bounds their rounding errors.
_MAX_CANCELLATION = 2.0
_MAX_RADIUS = 8.0


class TaylorPlan(NamedTuple):
    """``steps`` times ``exp(centre) · exp(Z / steps − centre)``, each to degree ``terms``."""

    steps: int
    terms: int
    centre: float

    @staticmethod
    def of(rates: Rates, tol: float) -> "TaylorPlan":
        # The symmetric part's spectrum lies between these ends. Centring it halves the radius of diffusion.
        low, high = rates.turning - rates.size, max(rates.growth, 0.0)
        centre, radius = (low + high) / 2, (high - low) / 2 + rates.turning
        steps = math.ceil(max((centre + radius) / _MAX_CANCELLATION, radius / _MAX_RADIUS, 1))
        centre, radius = centre / steps, radius / steps
        terms, term = 1, math.exp(centre) * radius
        while terms < 2 * radius or term > tol / steps:
            terms += 1
            term *= radius / terms
        # The last term is then below the tolerance. It is there for the derivatives, as is the least degree.
        return TaylorPlan(steps, max(terms, 3), centre)

    def advance(self, derivative: Callable[[Tensor], Tensor], x: Tensor, inflow: Tensor | None) -> Tensor:
        """The solution of ``dX/dt = derivative(X) + inflow`` one unit of time after ``x``."""
        for _ in range(self.steps):
            # The terms of the series of exp(−centre·t)·X, and the share of the inflow in the next one.
            term, share = x, 1 / self.steps
            for degree in range(1, self.terms + 1):
                term = (term * (-self.centre / degree)).add(derivative(term), alpha=1 / (self.steps * degree))
                if inflow is not None:
                    term, share = term.add(inflow, alpha=share / degree), share * -self.centre / degree
                x = x + term
            x = x * math.exp(self.centre)
        return x
