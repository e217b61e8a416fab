"""Checks that all processes of a sharded graph make the same call, before any waits for another."""

import math

import torch
from torch import Tensor

from fmpgnn.ops.sharding import Sharding

# Learned weights may differ by rounding from one device to the next.
_WEIGHT_TOLERANCE = 1e-4


@torch.compiler.disable
def check_same_call(sharding: Sharding, x: Tensor, edge_weight: Tensor | None) -> None:
    """Raise on every process if one has the wrong rows, or if their signals or weights do not match."""
    form = [x.size(-2), x.size(-1), math.prod(x.shape[:-2]), x.element_size()]
    own = torch.tensor([*form, *_fingerprint(edge_weight)], dtype=torch.float64, device=x.device)
    calls, needed = sharding.from_each(own).tolist(), sharding.lengths(sharding.num_nodes)
    _, *first_form, first_count, first_norm, first_sum = calls[0]
    for rank, (rows, *own_form, count, norm, weighted_sum) in enumerate(calls):
        if rows != needed[rank]:
            raise ValueError(
                f"process {rank} passed {rows:.0f} rows, but holds {needed[rank]} of the sharded graph's "
                f"{sharding.num_nodes} nodes; pass x[graph.rows]"
            )
        if own_form != first_form:
            raise ValueError(
                f"x differs between processes 0 and {rank} in its width, its leading axes or its dtype; "
                "each must pass its rows of one signal"
            )
        distance = abs(norm - first_norm) + abs(weighted_sum - first_sum)
        if count != first_count or distance > _WEIGHT_TOLERANCE * first_norm:
            raise ValueError(
                f"edge_weight differs between processes 0 and {rank}; each must pass the weights of all edges"
            )
        if not math.isfinite(norm):
            raise ValueError(f"edge_weight holds NaN or an infinity on process {rank}; it must be finite")


def _fingerprint(edge_weight: Tensor | None) -> list[float]:
    if not isinstance(edge_weight, Tensor):
        return [-1, 0, 0]
    weights = edge_weight.detach().flatten().double()
    probe = torch.arange(len(weights), dtype=weights.dtype, device=weights.device).cos()
    return [len(weights), *torch.stack([weights.norm(), weights @ probe]).tolist()]
