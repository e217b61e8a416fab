"""From a list of edges to a normalised adjacency matrix."""

import torch
from torch import Tensor

from fmpgnn.graph.sparse import Layout, SparseMatrix, compact


def merge_entries(
    row: Tensor, col: Tensor, shape: tuple[int, int], *, symmetric: bool
) -> tuple[Layout, Tensor]:
    """The layout of the distinct entries, and the slot in it of each given entry."""
    width = max(shape[1], 1)
    limit = shape[0] * width
    keys, slot = compact(col, limit).add(compact(row, limit), alpha=width).unique(return_inverse=True)
    distinct_row = keys.div(width, rounding_mode="trunc")
    layout = Layout(distinct_row, keys.sub(distinct_row, alpha=width), shape, symmetric=symmetric)
    return layout, compact(slot, keys.numel())


class Adjacency:
    """All that the edges fix of ``S = D_in^-½ A D_out^-½``; the weights come with each call.

    ``a_ij`` is the summed weight of the edges j → i. ``symmetric`` takes ``max(A, Aᵀ)``, and
    ``self_loops`` gives a loop of weight 1 to each node that has none.
    """

    def __init__(self, edge_index: Tensor, num_nodes: int, *, symmetric: bool, self_loops: bool) -> None:
        source, target = compact(edge_index, num_nodes)
        loops = torch.arange(num_nodes if self_loops else 0, dtype=source.dtype, device=source.device)
        if self_loops:
            lacks_loop = torch.ones_like(loops, dtype=torch.bool)
            loops = loops[lacks_loop.index_fill_(0, edge_index[0][source == target], False)]
        rows, cols = ([target, source], [source, target]) if symmetric else ([target], [source])
        shape = (num_nodes, num_nodes)
        self.layout, slot = merge_entries(
            torch.cat([*rows, loops]), torch.cat([*cols, loops]), shape, symmetric=symmetric
        )
        # One tensor of slots for each direction in which the caller's edges count.
        *self.edge_slots, self.loop_slots = slot.split([source.numel()] * len(rows) + [loops.numel()])
        self.num_nodes, self.symmetric = num_nodes, symmetric

    def _sums(self, per_edge: Tensor | None) -> list[Tensor]:
        zeros = torch.zeros_like(self.layout.col, dtype=torch.float64)
        per_edge = zeros.new_ones(self.edge_slots[0].shape) if per_edge is None else per_edge.double()
        return [zeros.index_add(0, slots, per_edge) for slots in self.edge_slots]

    def weights(self, edge_weight: Tensor | None) -> Tensor:
        """The entries of ``A``, in float64 so that a hub's degree is summed without loss."""
        sums = self._sums(edge_weight)
        merged = torch.maximum(sums[0], sums[1]) if self.symmetric else sums[0]
        return merged.index_fill(0, self.loop_slots.long(), 1.0)

    def scales(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The diagonals of ``D_in^-½`` and ``D_out^-½``, with 0 for a zero degree."""

        def inverse_root(index: Tensor) -> Tensor:
            degree = weights.new_zeros(self.num_nodes).index_add(0, index, weights)
            # Replacing zeros before the root keeps the gradient finite.
            return torch.where(degree > 0, degree, 1.0).rsqrt() * (degree > 0)

        row_scale = inverse_root(self.layout.row)
        return row_scale, row_scale if self.symmetric else inverse_root(self.layout.col)

    def normalized(
        self, edge_weight: Tensor | None, edge_mask: Tensor | None, dtype: torch.dtype
    ) -> SparseMatrix:
        """``S``, each entry scaled by the mean ``edge_mask`` of the caller's edges that fall on it."""
        weights = self.weights(edge_weight)
        row_scale, col_scale = self.scales(weights)
        values = (
            row_scale.index_select(0, self.layout.row) * col_scale.index_select(0, self.layout.col) * weights
        )
        if edge_mask is not None:
            total, count = (torch.stack(self._sums(per_edge)).sum(0) for per_edge in (edge_mask, None))
            values = values * torch.where(count > 0, total / count.clamp(min=1), 1.0)
        return self.layout.matrix(values.to(dtype))
