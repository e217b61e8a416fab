"""Bounds on the generator ``M(λ) = Σ_r g_r(λ) Θ_r``, from which every solver plans its steps."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmpgnn.graph.modes import largest


class Rates(NamedTuple):
    """Upper bounds over λ in [0, 2]."""

    growth: float  # On the growth rate of exp(tM).
    size: float  # On ‖M‖₂.
    spread: float  # On ‖M − μI‖₂ for a full M, where μ is the mean of its diagonal.
    turning: float = 0.0  # On the norm of the skew part of M.

    def over(self, steps: int) -> "Rates":
        return Rates(*(rate / steps for rate in self))


def bound_rates(passes: Tensor, theta: Tensor) -> Rates:
    """``passes`` holds the ``g_r`` at probes of λ, ``[probes, R]``."""
    theta = theta.detach()
    if theta.dim() == 2:
        rates = passes @ theta
        return Rates(largest(rates), largest(rates.abs()), 0.0)
    scale = largest(theta.abs())
    if not scale < math.inf:
        return Rates(math.inf, math.inf, math.inf)
    # Bounds need few digits. Entries of at most 1 keep all powers inside float32.
    unit, passes = (theta / (2 * scale or 1.0)).float(), passes * scale
    # Only the symmetric part of M makes solutions grow. The skew part turns them.
    spectra, skew = torch.linalg.eigvalsh(unit + unit.mT).double(), unit - unit.mT
    square = skew @ skew
    turning = norm_bound(square @ square).double() ** 0.25
    growth = torch.maximum(passes * spectra[:, 0], passes * spectra[:, -1]).sum(1)
    extents = [
        values.abs().amax(1) + turning for values in (spectra, spectra - spectra.mean(1, keepdim=True))
    ]
    return Rates(largest(growth), *(largest(passes.abs() @ extent) for extent in (*extents, turning)))


def norm_bound(matrices: Tensor) -> Tensor:
    """An upper bound on each matrix's spectral norm."""
    entries = matrices.abs()
    return (entries.sum(-1).amax(-1) * entries.sum(-2).amax(-1)).sqrt()
