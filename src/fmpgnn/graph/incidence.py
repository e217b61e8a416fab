"""``tr(xᵀ (I − S) x)`` as a sum of squares, which keeps its digits however smooth ``x`` is."""

import torch
from torch import Tensor

from fmpgnn.graph.adjacency import Adjacency
from fmpgnn.ops.backends import choose
from fmpgnn.ops.modes import can_read


class Incidence:
    """The terms of that sum, before squaring: ``√(|a_ij| / 2) · (x_i / √d_i − sign(a_ij) · x_j / √d_j)``."""

    def __init__(self, adjacency: Adjacency, edge_weight: Tensor | None, dtype: torch.dtype) -> None:
        weights = adjacency.weights(None if edge_weight is None else edge_weight.detach())
        row_scale, col_scale = adjacency.scales(weights, torch.float64)
        row, col = adjacency.layout.row, adjacency.layout.col
        roots = row_scale.new_full(row.shape, 0.5**0.5) if weights is None else (weights.abs() / 2).sqrt()
        # The edges leave out half of ‖x_i‖² for each of a node's degrees that is zero.
        nodes = torch.arange(adjacency.num_nodes, dtype=row.dtype, device=row.device)
        unreached = (((row_scale == 0).double() + (col_scale == 0)) / 2).sqrt()
        # Selecting has a data-dependent size, and pays only where the result is kept.
        if edge_weight is None and can_read(row):
            nodes, unreached = nodes[unreached > 0], unreached[unreached > 0]
            if adjacency.symmetric:
                upper = (row < col).nonzero().squeeze(1)
                row, col, roots = (t.index_select(0, upper) for t in (row, col, roots * 2**0.5))
        heads = torch.cat([roots * row_scale.index_select(0, row), unreached])
        signed_roots = roots if weights is None or not adjacency.signed else roots * weights.sign()
        tails = torch.cat([-signed_roots * col_scale.index_select(0, col), torch.zeros_like(unreached)])
        self._num_nodes = adjacency.num_nodes
        self._ends = torch.stack([torch.cat([row, nodes]), torch.cat([col, nodes])], dim=1)
        self._values = torch.stack([heads.to(dtype), tails.to(dtype)], dim=1)

    @property
    def owners(self) -> Tensor:
        """The node on whose account each term goes."""
        return self._ends[:, 0]

    def squares(self, x: Tensor) -> Tensor:
        """Each term's square, summed over the channels: ``[terms, ...]``. They have no gradient."""
        if x.size(0) != self._num_nodes:  # A kernel trusts the ends.
            raise ValueError(f"a signal of {x.size(0)} rows does not fit a graph of {self._num_nodes} nodes")
        return choose(x).pair_squares(self._ends, self._values, x.detach())
