"""Sums over the graphs of a batch."""

import torch
from torch import Tensor

from fmpgnn.graph.modes import can_read
from fmpgnn.graph.validation import check_count, check_device, check_index_range


def sum_by_graph(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    """Sum ``[N, ...]`` to ``[G, ...]``, where ``batch`` names each node's graph; ``None`` is one graph."""
    if batch is None:
        return x.sum(0, keepdim=True)
    if batch.shape != x.shape[:1] or batch.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"batch must hold one integer for each of the {len(x)} nodes, "
            f"got shape {list(batch.shape)} and dtype {batch.dtype}"
        )
    check_device("batch", batch, "x", x)
    if size is None:
        size = int(batch.max()) + 1 if batch.numel() else 0
    else:
        check_count("size", size, minimum=0)
    if can_read(batch):
        check_index_range("batch", batch, size, "graphs")
    return x.new_zeros(size, *x.shape[1:]).index_add(0, batch, x)
