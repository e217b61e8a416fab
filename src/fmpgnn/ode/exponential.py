"""``exp(M)`` and ``φ(M) = (exp(M) − I) / M`` for many small matrices, with no inverse."""

import math

import torch
from torch import Tensor

from fmpgnn.ode.rates import Rates
from fmpgnn.ops import Table

_INVERSE_FACTORIALS = [
    Table(
        torch.tensor(
            [1 / math.factorial(k + shift) for k in range(16)], dtype=torch.float64, device="cpu"
        ).view(4, 4)
    )
    for shift in (0, 1)
]


def propagators(generators: Tensor, beta: Tensor | None, rates: Rates, tol: float) -> Tensor:
    """``[n, 1 or 2, ...]``: ``exp(M)`` for ``n`` diagonals or matrices, and with ``beta`` also ``β φ(M)``."""
    diagonal = generators.dim() == 2
    exp, phi = exponential(
        generators, rates.size, rates.deviation, tol, diagonal=diagonal, with_phi=beta is not None
    )
    if beta is None or phi is None:
        return exp.unsqueeze(1)
    return torch.stack([exp, phi * (beta if diagonal else beta.unsqueeze(-1))], dim=1)


def exponential(
    rates: Tensor, norm: float, deviation: float, tol: float, *, diagonal: bool, with_phi: bool
) -> tuple[Tensor, Tensor | None]:
    """Both functions of ``[n, d]`` diagonals or ``[n, d, d]`` matrices.

    ``norm`` bounds the matrices' norms, and ``deviation`` their norms without the mean of the diagonal.
    """
    if diagonal:
        return rates.exp(), _phi(rates) if with_phi else None
    # Scaling and squaring under autograd, as the backward pass of torch.linalg.matrix_exp is far slower.
    if not with_phi:
        # A multiple of the identity factors out, and near the heat start it is most of the matrix.
        mean = rates.detach().diagonal(dim1=1, dim2=2).mean(1).view(-1, 1, 1)
        squarings = _squarings(deviation, tol)
        exp = _taylor((rates - mean * _identity(rates)) / 2**squarings, shift=0) * (mean / 2**squarings).exp()
        for _ in range(squarings):
            exp = exp @ exp
        return exp, None
    squarings = _squarings(norm, tol)
    scaled = rates / 2**squarings
    phi = _taylor(scaled, shift=1)
    exp = torch.baddbmm(_identity(rates), scaled, phi)
    for _ in range(squarings):
        phi, exp = torch.baddbmm(phi, phi, exp, beta=0.5, alpha=0.5), exp @ exp
    return exp, phi


def _squarings(norm: float, tol: float) -> int:
    # Taylor's error is radius¹⁶ / 16!, which the squarings multiply by norm / radius.
    radius = min(max((tol * math.factorial(16) / (100 * max(norm, 1.0))) ** (1 / 15), 1.0), 3.0)
    return math.ceil(math.log2(max(norm / radius, 1.0)))


def _phi(z: Tensor) -> Tensor:
    # The quotient's derivative cancels near 0, where the series takes over.
    small = z.abs() < 1e-3
    safe = torch.where(small, 1.0, z)
    return torch.where(small, 1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z / 120))), safe.expm1() / safe)


def _identity(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.size(-1), dtype=matrices.dtype, device=matrices.device)


def _taylor(m: Tensor, shift: int) -> Tensor:
    """``Σ_k mᵏ / (k + shift)!`` to degree 15 in six products (Paterson and Stockmeyer)."""
    square = m @ m
    powers = torch.stack([_identity(m).expand_as(m), m, square, square @ m])
    *blocks, total = torch.tensordot(_INVERSE_FACTORIALS[shift].like(m), powers, 1).unbind(0)
    fourth = square @ square
    for block in reversed(blocks):
        total = torch.baddbmm(block, total, fourth)
    return total
