"""A graph that is an input of an exported program, and so is prepared by that program's own operations."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from fmpgnn.graph.adjacency import Adjacency
from fmpgnn.graph.prepared import PreparedGraph, T
from fmpgnn.ops.edge_list import EdgeList
from fmpgnn.ops.modes import outside_export
from fmpgnn.ops.plain import sum_into


class _Adjacency(Adjacency):
    """With no choice that depends on the edges' values."""

    def __init__(self, edge_index: Tensor, num_nodes: int, *, symmetric: bool, self_loops: bool) -> None:
        self.num_nodes, self.symmetric, self._edge_index = num_nodes, symmetric, edge_index
        self._built, self._has_duplicates = {}, True
        nodes = torch.arange(num_nodes, device=edge_index.device)
        # Looked up, so that an index past the nodes is an error and not another pair's key.
        source, target = (nodes.index_select(0, ends) for ends in edge_index.unbind())
        self._loops = nodes.new_zeros(0)
        if self_loops:
            self._loops = (sum_into(num_nodes, source, (source == target).long()) == 0).nonzero().squeeze(1)
        pairs = [(target, source), *[(source, target)] * symmetric, (self._loops, self._loops)]
        keys, slots = torch.cat([row * num_nodes + col for row, col in pairs]).unique(return_inverse=True)
        self._given_slots = slots.split([row.size(0) for row, _ in pairs])
        row = keys.div(num_nodes, rounding_mode="floor")
        self.layout = EdgeList(row, keys - row * num_nodes, num_nodes, symmetric=symmetric)

    def _slots(self) -> tuple[Tensor, ...]:
        return self._given_slots


class ExportedGraph(PreparedGraph):
    def shared(self, key: Hashable, build: Callable[[], T]) -> T:
        with outside_export():
            return build()

    def adjacency(self, *, symmetric: bool, self_loops: bool) -> Adjacency:
        if (key := (symmetric, self_loops)) not in self._shared:
            self._shared[key] = _Adjacency(
                self.edge_index, self.num_nodes, symmetric=symmetric, self_loops=self_loops
            )
        return self._shared[key]
