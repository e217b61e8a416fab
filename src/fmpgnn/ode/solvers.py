"""The same ODE as :mod:`fmpgnn.ode.closed_form`, stepped by torchdiffeq."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmpgnn.limits import MAX_STEPS
from fmpgnn.ode.closed_form import ClosedForm
from fmpgnn.ode.rates import check_steps
from fmpgnn.ops import SparseMatrix, Table
from fmpgnn.ops.modes import largest, refuse_export
from fmpgnn.ops.sharding import Sharding
from fmpgnn.spectral.filters import filter_and_mix

# Each adaptive method's first step, as a share of its longest.
ADAPTIVE_METHODS = {
    "dopri5": 0.375,
    "dopri8": 1.0,
    "bosh3": 0.125,
    "fehlberg2": 0.125,
    "adaptive_heun": 0.125,
}
# Each fixed-step method's default step, in units of 1 / ‖M‖.
FIXED_STEPS = {
    "euler": 0.02,
    "midpoint": 0.05,
    "heun2": 0.05,
    "heun3": 0.1,
    "rk4": 0.2,
    "explicit_adams": 0.1,
    "implicit_adams": 0.1,
    "fixed_adams": 0.1,
}
# These iterate to a tolerance within each step.
IMPLICIT_METHODS = ("implicit_adams", "fixed_adams")
# The adjoint recovers the state backwards, which amplifies errors by exp(‖M‖·t). A stored state resets them.
_CHECKPOINT_SPAN = 2.0


@dataclass(frozen=True)
class Solver:
    closed_form: ClosedForm
    method: str
    rtol: float
    atol: float
    step_size: float | None
    adjoint: bool

    @torch.compiler.disable(reason="torchdiffeq's loops depend on the data: use method='exact'")
    def advance(
        self,
        matrix: SparseMatrix,
        x: Tensor,
        start: Tensor,
        theta: Tensor,
        beta: Tensor | None,
        duration: Tensor | float,
    ) -> Tensor:
        """As :meth:`ClosedForm.advance`, with the ``duration`` that ``theta`` and ``beta`` include.

        The solver always runs from 0 to 1, so a learned or zero duration is no special case.
        """
        refuse_export("torchdiffeq's steps follow the data, so use method='exact'")
        # Here, since it loads much of scipy. Imported during an export, its tables would be fakes for ever.
        import torchdiffeq

        size = self.closed_form.rates(theta).size
        check_steps(size / _CHECKPOINT_SPAN, "shorten time or shrink theta")
        table, theta = self.fit(size), theta.to(x.dtype)
        inflow = None if beta is None else start * beta.to(x.dtype)
        if x.numel() == 0:
            return x + filter_and_mix(matrix, table, x, theta)
        # Fresh nodes of the autograd graph: the adjoint would count twice an input that depends on another.
        theta = theta.view_as(theta)
        parameters = [theta] if inflow is None else [theta, inflow]
        if matrix.values.requires_grad:
            parameters.append(matrix.values.view_as(matrix.values))
            matrix = matrix.with_values(parameters[-1])

        def derivative(_: Tensor, state: Tensor) -> Tensor:
            change = filter_and_mix(matrix, table, state, theta)
            return change if inflow is None else change + inflow

        options, step = self._options(size, largest(torch.as_tensor(duration, dtype=torch.float64).abs()))
        # Checkpoints lie on the grid of a fixed-step method, since it interpolates linearly between steps.
        gap = step * max(_CHECKPOINT_SPAN / max(size, 1e-9) // step, 1) if self.adjoint else 1.0
        stops = [k * gap for k in range(max(math.ceil(1 / gap - 1e-9), 1))] + [1.0]
        times = torch.tensor(stops, dtype=torch.float64, device=x.device)
        if self.method in ADAPTIVE_METHODS:
            options["step_t"] = times  # Some methods interpolate far less accurately than they step.
        settings: dict[str, Any] = {"rtol": self.rtol, "atol": self.atol, "options": options}
        if self.adjoint:
            settings["adjoint_params"] = parameters
        if matrix.layout.sharding is not None:
            settings |= self._in_step(matrix.layout.sharding, options)
        integrate = torchdiffeq.odeint_adjoint if self.adjoint else torchdiffeq.odeint
        try:
            states = integrate(derivative, x, times, method=self.method, **settings)
        except AssertionError as error:
            raise RuntimeError(
                f"the ODE overflowed or passed its step limit under method={self.method!r} "
                f"({str(error).partition(':')[0]}); check x for NaN, shorten time, or loosen rtol and atol"
            ) from None
        # A copy, since the adjoint needs the states and the caller may edit the result in place.
        return states[-1].clone()

    def _in_step(self, sharding: Sharding, options: dict[str, Any]) -> dict[str, Any]:
        """Settings under which all processes of a sharded graph take the same steps."""
        if self.method in IMPLICIT_METHODS:
            raise ValueError(
                f"method={self.method!r} cannot work on a sharded graph, as each process would stop "
                "iterating by itself; use 'exact', or an explicit method"
            )

        def norm(error: Tensor) -> Tensor:
            return (sharding.total(error.square().sum()) / (sharding.num_nodes * error[0].numel())).sqrt()

        def adjoint_norm(errors: tuple[Tensor, ...]) -> Tensor:
            return sharding.from_each(torch.stack([error.square().mean() for error in errors])).amax().sqrt()

        backwards = {"adjoint_options": options | {"norm": adjoint_norm}} if self.adjoint else {}
        return {"options": options | {"norm": norm}} | backwards

    def fit(self, size: float) -> Table:
        """The filters to integrate. Their error builds up in proportion to the ``size`` of the parameters."""
        return self.closed_form.frame.fit_passes(tighten=4 * max(size, 1.0))

    def _options(self, size: float, duration: float) -> tuple[dict[str, Any], float]:
        """torchdiffeq's options and the typical step, on the interval [0, 1]."""
        if self.method in ADAPTIVE_METHODS:
            # The error control sees only the state, so a cap keeps steps stable for the gradient as well.
            # torchdiffeq's own first step is differentiated, and gives NaN when the derivative is zero.
            step = _CHECKPOINT_SPAN / max(size, _CHECKPOINT_SPAN)
            return {
                "first_step": step * ADAPTIVE_METHODS[self.method],
                "max_step": 1.1 * step,
                "max_num_steps": MAX_STEPS,
            }, step
        if self.step_size is None:
            step = 1 / math.ceil(max(size, duration, 1e-9) / FIXED_STEPS[self.method])
        else:
            step = self.step_size / max(duration, self.step_size)
        check_steps(1 / step, "raise step_size or shorten time")
        # Past order 4, Adams methods are stable only for far shorter steps.
        return {"step_size": step} | ({"max_order": 5} if "adams" in self.method else {}), step
