"""When a graph is so small that one dense product costs less than the calls that make up a recurrence."""

import math

from torch import Tensor

from fmpgnn.graph.modes import is_traced
from fmpgnn.graph.prepared import PreparedGraph

MAX_NODES = 256
_MAX_WORK = 2**23


def suits_dense(graph: PreparedGraph, x: Tensor, columns: int) -> bool:
    """Whether to filter ``x`` with matrices that are multiplied out once, into that many ``columns``."""
    size = graph.num_nodes
    return (
        not is_traced()
        and size <= MAX_NODES
        and 0 < size * size * columns <= _MAX_WORK
        and x.is_cpu
        and graph.is_fixed
        # The zeros of a dense matrix would carry a NaN to every node, in other graphs of a batch too.
        and math.isfinite(abs(x.sum().item()))
    )
