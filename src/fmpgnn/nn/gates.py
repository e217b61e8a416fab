"""The gates of ``mixing="gated"``: one learned weight for each path.

::

    γ = start · exp(z) / √‖u‖        u = share · exp(z)        z = 3 · tanh(7 · raw / 3)

They move fast, to settle in the few epochs before the matrices have fitted the labels. They are bounded, so
that one large step of an optimiser cannot shut a path for good. And they compete: free gates would all grow
together, which undoes weight decay.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fmpgnn.graph.signals import widened
from fmpgnn.ops import Table
from fmpgnn.ops.modes import building

_RATE, _BOUND = 7.0, 3.0


class _Gate(NamedTuple):
    start: float
    share: float  # Relative to the others: how much its growth lowers them.


_OWN = _Gate(0.85, 1.0)
_NEAR = _Gate(0.6, 0.25)
_FARTHEST = _Gate(0.55, 0.35)
# Beside a skip, which carries the node itself.
_OWN_BESIDE_SKIP = _Gate(0.3, 0.3)
_SKIP = _Gate(0.6, 0.8)


@functools.cache
def constants(num_paths: int, has_skip: bool) -> tuple[Table, Table]:
    """``log share²`` and ``log(start / share)``, for shares of unit length."""
    paths = [_OWN_BESIDE_SKIP if has_skip else _OWN, *[_NEAR] * (num_paths - 2), _FARTHEST]
    with building():
        starts, shares = torch.tensor(paths + [_SKIP] * has_skip, dtype=torch.float64, device="cpu").T
        shares = shares / shares.norm()
        return Table(2 * shares.log()), Table((starts / shares).log())


def values(raw: Tensor, tables: tuple[Table, Table]) -> Tensor:
    """The gates, as ``γ = start / share · (u² · u² / ‖u‖²)^¼``, which takes few operations."""
    raw = widened(raw)
    log_squared_shares, log_ratios = tables[0].like(raw), tables[1].like(raw)
    log_squares = log_squared_shares.add(torch.tanh(raw * (_RATE / _BOUND)), alpha=2 * _BOUND)
    return log_ratios.add(log_squares + log_squares.log_softmax(0), alpha=0.25).exp()
