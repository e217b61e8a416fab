"""Explicit Euler steps ``x ← x + Σ_d S_d^α x W_d``, where ``S_d`` is ``S`` or ``Sᵀ``.

Step sizes and the equation's factor are folded into the ``W``, which are vectors (diagonal) or matrices.
Signals have their nodes first, and stay real until a complex ``W`` meets them.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fmpgnn.fractional.powers import Power, on_parts
from fmpgnn.fractional.whole_power import whole_power
from fmpgnn.graph.signals import unit_rows
from fmpgnn.ops import linear, product
from fmpgnn.ops.contract import LinearMap

if TYPE_CHECKING:
    from fmpgnn.fractional.svd.factors import Eigenbasis


class Step(NamedTuple):
    power: Tensor  # The gains of the singular values, or the coefficients of their polynomial.
    weights: dict[bool, Tensor]  # W for each direction; the key says whether S is transposed.
    row_scales: Tensor | None = None  # On the power's result, if that is the power of a scaled S.


class Scheme(NamedTuple):
    steps: Sequence[Step]
    residual: bool
    normalize: bool
    real_result: bool  # Only the real part is wanted, which halves the last products.


def _mix(x: Tensor, weight: Tensor) -> Tensor:
    if weight.dim() == 1:
        return x * weight
    if weight.is_complex() and not x.is_complex():
        return torch.view_as_complex(
            linear(x, torch.view_as_real(weight).flatten(1).T).unflatten(-1, (-1, 2))
        )
    return linear(x, weight.to(x.dtype).T)


def _times(matrix: LinearMap, x: Tensor) -> Tensor:
    return on_parts(lambda parts: product(matrix, parts), x)


def _scale_rows(x: Tensor, gains: Tensor) -> Tensor:
    return on_parts(lambda parts: parts * gains.view(-1, *[1] * (parts.dim() - 1)), x)


def _real(x: Tensor) -> Tensor:
    return x.real.contiguous()


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else term + total


def step_on_nodes(x: Tensor, scheme: Scheme, power: Power) -> Tensor:
    """Take the steps one by one, with ``power(real signal, step.power, transposed)``."""
    for index, step in enumerate(scheme.steps):
        if index > 0 and scheme.normalize:
            x = on_parts(unit_rows, x)
        ends_real = scheme.real_result and index == len(scheme.steps) - 1
        total = (x.real if ends_real else x) if scheme.residual else None
        for transposed, weight in step.weights.items():

            def apply(parts: Tensor, step: Step = step, transposed: bool = transposed) -> Tensor:
                out = power(parts, step.power, transposed)
                return out if step.row_scales is None else _scale_rows(out, step.row_scales)

            # S and W commute, so the product with S goes to whichever side of W is real.
            if ends_real and x.is_complex():
                total = _add(total, apply(_real(_mix(x, weight))))
            else:
                total = _add(total, _mix(on_parts(apply, x), weight.real if ends_real else weight))
        assert total is not None
        x = total
    return x


def exact_power(left: LinearMap, right: LinearMap, x: Tensor, gains: Tensor, transposed: bool) -> Tensor:
    if transposed:
        left, right = right, left
    return product(left, _scale_rows(product(right.T, x), gains))


def step_in_singular_basis(
    x: Tensor, scheme: Scheme, left: LinearMap, right: LinearMap, coupling: LinearMap
) -> Tensor:
    """The same steps, without normalisation, at one small product each instead of two large ones.

    The state is ``x + U·a + V·b``. ``S`` reads it through ``Vᵀ`` and adds to ``a``; ``Sᵀ`` reads it through
    ``Uᵀ`` and adds to ``b``. Both readings follow from the additions and ``coupling = VᵀU``.
    """
    writes = {False: left, True: right}
    couplings = {False: coupling, True: coupling.T}
    directions = list(scheme.steps[0].weights)
    readings = {d: _times(writes[not d].T, x) for d in directions}
    sums: dict[bool, Tensor] = {}
    for index, step in enumerate(scheme.steps):
        changes = {d: _mix(_scale_rows(readings[d], step.power), step.weights[d]) for d in directions}
        sums = {d: _add(sums.get(d), changes[d]) for d in directions} if scheme.residual else changes
        if index < len(scheme.steps) - 1:
            for d in directions:
                seen = _add(changes.get(not d), _times(couplings[d], changes[d]))
                readings[d] = readings[d] + seen if scheme.residual else seen
    total = (x.real if scheme.real_result else x) if scheme.residual else None
    for d in directions:
        total = _add(total, _times(writes[d], _real(sums[d]) if scheme.real_result else sums[d]))
    assert total is not None
    return total


def step_in_eigenbasis(x: Tensor, scheme: Scheme, basis: "Eigenbasis") -> Tensor:
    """The same steps for a symmetric ``S`` and diagonal ``W``, where they multiply out to one filter."""
    if all(step is scheme.steps[0] for step in scheme.steps):
        response = whole_power(_response(scheme.steps[0], scheme.residual), len(scheme.steps))
    else:
        response = functools.reduce(torch.mul, [_response(step, scheme.residual) for step in scheme.steps])
    if scheme.real_result and not x.is_complex():
        response = response.real
    if scheme.residual:
        response = response - 1
    change = _times(basis.vectors.T, x) * response.view(response.size(0), *[1] * (x.dim() - 2), x.size(-1))
    change = _times(basis.vectors, _real(change) if scheme.real_result else change)
    if not scheme.residual:
        return change
    return change + (x.real if scheme.real_result else x)


def _response(step: Step, residual: bool) -> Tensor:
    """One step's gain for each eigenvalue and channel."""
    weight, *others = step.weights.values()
    weight = sum(others, weight)
    gains = on_parts(lambda parts: step.power.unsqueeze(1) @ parts, weight.unsqueeze(0))
    return gains + 1 if residual else gains
