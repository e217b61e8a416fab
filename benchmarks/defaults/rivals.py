"""PyG's layers with their own parameters and starts, on our sparse products.

That makes the scoreboard several times quicker. The tests compare each with the layer that it stands for.
"""

import torch
from torch_geometric import nn as pyg

from fmpgnn.graph.adjacency import merge_entries
from fmpgnn.graph.features import linear_map
from fmpgnn.graph.inputs import graph_of
from fmpgnn.ops import product


def _smooth(x, edges, self_loops=True):
    return product(graph_of(x, edges, None).normalized(x.dtype, self_loops=self_loops), x)


def _neighbour_mean(x, edges):
    graph = graph_of(x, edges, None)

    def build():
        source, target = graph.edge_index
        layout, _ = merge_entries(target, source, (graph.num_nodes,) * 2)
        return layout.matrix(1 / target.bincount()[layout.row])

    return product(graph.operator("mean", build), x)


class Linear(torch.nn.Linear):
    def forward(self, x, edges=None):
        return linear_map(x, self.weight) + self.bias


class GCNConv(pyg.GCNConv):
    def forward(self, x, edges):
        return _smooth(linear_map(x, self.lin.weight), edges) + self.bias


class SAGEConv(pyg.SAGEConv):
    def forward(self, x, edges):
        neighbours = _neighbour_mean(linear_map(x, self.lin_l.weight), edges)
        return neighbours + self.lin_l.bias + linear_map(x, self.lin_r.weight)


class LGConv(pyg.LGConv):
    def forward(self, x, edges):
        return _smooth(x, edges, self_loops=False)


class APPNP(pyg.APPNP):
    def forward(self, x, edges):
        state = x
        for _ in range(self.K):
            state = _smooth(state, edges).lerp(x, self.alpha)
        return state
