"""Chebyshev coefficients of functions on [−1, 1]."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmpgnn.graph.modes import building, largest, remember

MAX_ORDER = 2048
_GRID = 4 * MAX_ORDER
# Plain powers save a pass over memory at each degree. They stand in for a series up to this order, if their
# coefficients sum to at most this many times the series' own, which bounds the growth of rounding errors.
_MAX_POWER = 24
_MAX_POWER_GROWTH = 4.0


class Table:
    """Constant numbers, converted once to each dtype and device that asks.

    Unlike a buffer, a table stays out of ``state_dict`` and keeps its digits through ``.half()``.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._converted: dict[Hashable, Any] = {}

    def like(self, x: Tensor, powers: bool = False) -> Tensor:
        """The values; with ``powers``, those of :meth:`numbers`."""
        if torch.compiler.is_compiling():
            return self.values.to(x.device, x.dtype)
        return remember(
            self._converted,
            (x.device, x.dtype, powers),
            lambda: (
                torch.tensor(self.numbers(powers)[0], dtype=x.dtype, device=x.device)
                if powers
                else self.values.to(x.device, x.dtype)
            ),
        )

    def numbers(self, allow_powers: bool) -> tuple[list[list[float]], bool]:
        """A table of Chebyshev coefficients as Python numbers, and whether they now multiply powers."""

        def convert() -> tuple[list[list[float]], bool]:
            powers = as_powers(self.values) if allow_powers else None
            return (self.values if powers is None else powers).tolist(), powers is not None

        return remember(self._converted, allow_powers, convert)

    def __reduce__(self) -> tuple:
        return Table, (self.values,)


@functools.cache
def _power_coefficients() -> Table:
    """Column ``k`` holds the coefficients of ``T_k`` in powers."""
    columns = [np.polynomial.chebyshev.cheb2poly(row) for row in np.eye(_MAX_POWER + 1)]
    with building():
        padded = np.stack([np.pad(column, (0, _MAX_POWER + 1 - len(column))) for column in columns], axis=1)
        return Table(torch.from_numpy(padded))


def as_powers(coefficients: Tensor) -> Tensor | None:
    """The float64 series ``[order + 1, ...]`` in powers, unless that would cost digits."""
    count = coefficients.size(0)
    if count > _MAX_POWER + 1:
        return None
    series = coefficients.flatten(1)
    powers = _power_coefficients().like(series)[:count, :count] @ series
    sizes = [numbers.detach().abs().sum(0) for numbers in (powers, series)]
    # A function that is next to nothing may lose digits of its own.
    excess = sizes[0] - _MAX_POWER_GROWTH * sizes[1].clamp(min=0.25)
    return powers.view(coefficients.shape) if largest(excess) <= 0 else None


def cosine_transform(num_nodes: int, num_terms: int) -> tuple[Tensor, Tensor]:
    """Chebyshev nodes, and the matrix that takes values at them to the first coefficients."""
    degrees = torch.arange(num_nodes, dtype=torch.float64, device="cpu")
    angles = (degrees + 0.5) * (math.pi / num_nodes)
    transform = torch.outer(degrees[:num_terms], angles).cos() * (2 / num_nodes)
    transform[0] /= 2
    return angles.cos(), transform


def truncations(function: Callable[[Tensor], Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Series of order 0, 1, … ``MAX_ORDER`` for a ``function`` from points to ``[R, points]``.

    Yields the coefficients, ``[order + 1, R]``, then the series' values and the function's on a fine
    grid that includes both ends.
    """
    angles = torch.linspace(0, math.pi, _GRID + 1, dtype=torch.float64, device="cpu")
    exact = function(angles.cos())
    # The cosine transform is the Fourier transform of the even extension.
    coefficients = torch.fft.rfft(torch.cat([exact, exact[:, 1:-1].flip(1)], dim=1)).real.T / _GRID
    coefficients[0] /= 2
    fitted = torch.zeros_like(exact)
    for order in range(MAX_ORDER + 1):
        fitted = fitted.addr(coefficients[order], (order * angles).cos())
        yield coefficients[: order + 1], fitted, exact
