"""MLP, GCN, GAT and APPNP from PyG's layers, with the call signature of our models."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import APPNP, GATConv, GCNConv, Linear
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from fmpgnn.experiments.settings import Settings, models
from fmpgnn.graph.adjacency import merge_entries
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.graph.signals import from_working, to_working
from fmpgnn.models.deep import Stack
from fmpgnn.models.dropout import dropout
from fmpgnn.models.encoder import Encoder
from fmpgnn.ops import Table, reduce
from fmpgnn.ops.sparse import csr_tensor

_HEADS = 8
_TELEPORT = 0.1


class Baseline(torch.nn.Module):
    def __init__(self, settings: Settings, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.kind, self.dropout = settings.model, settings.decoder_dropout
        self.flow = settings.flow if isinstance(settings, models.WithFlow) else None
        depth = 2 if self.kind == "appnp" else settings.num_layers
        hidden = (
            -(-settings.hidden_channels // _HEADS) * _HEADS
            if self.kind == "gat"
            else settings.hidden_channels
        )
        widths = [in_channels, *[hidden] * (depth - 1), out_channels]
        layers = [self._layer(*pair, is_last=i == depth - 1) for i, pair in enumerate(pairwise(widths))]
        # The first linear map is ours, so that baselines gain as much from sparse features.
        if self.kind in ("gcn", "gat"):
            layers[0].lin = Encoder(
                in_channels, widths[1], settings.input_dropout, settings.node_dropout, bias=False
            )
        else:
            layers[0] = Encoder(in_channels, widths[1], settings.input_dropout, settings.node_dropout)
        self.layers = torch.nn.ModuleList(layers)
        self.propagation = (
            APPNP(settings.num_layers, _TELEPORT, normalize=False) if self.kind == "appnp" else None
        )

    def _layer(self, in_channels: int, out_channels: int, is_last: bool) -> torch.nn.Module:
        if self.kind == "gcn":
            return GCNConv(in_channels, out_channels, normalize=False)
        if self.kind == "gat":
            heads = 1 if is_last else _HEADS
            return GATConv(in_channels, out_channels // heads, heads, dropout=self.dropout)
        return Linear(in_channels, out_channels)

    def forward(self, x: Tensor, graph: PreparedGraph) -> Tensor:
        if self.kind != "mlp":
            graph.check_whole(f"PyG's {self.kind}", "use one process, or the model deep-gcn")
        edges = (
            None if self.kind == "mlp" else graph.operator((self.kind, self.flow), lambda: self._edges(graph))
        )
        for index, layer in enumerate(self.layers):
            if index > 0:
                x = dropout(x.relu(), self.dropout, self.training)
            x = layer(x, edges) if self.kind in ("gcn", "gat") else layer(x)
        return x if self.propagation is None else self.propagation(x, edges)

    def _edges(self, graph: PreparedGraph) -> Tensor:
        """``edge_index`` for GAT. Otherwise a normalised CSR ``adj_t``, which is PyG's fastest form."""
        edge_index = graph.edge_index.flip(0) if self.flow == "target_to_source" else graph.edge_index
        if self.kind == "gat":
            return edge_index
        (source, target), weight = gcn_norm(edge_index, graph.edge_weight, graph.num_nodes)
        layout, slot = merge_entries(target, source, (graph.num_nodes,) * 2)
        values = weight.new_zeros(layout.col.shape).index_add(0, slot, weight)
        return csr_tensor(layout.by_row.rowptr.long(), layout.col.long(), values, graph.num_nodes)


class _Hop(torch.nn.Module):
    """A GCN's propagation, on the kernels that our own layers use."""

    _ONE_HOP = Table(torch.tensor([[0.0], [1.0]], device="cpu"))

    def __init__(self, settings: models.DeepGCNSettings) -> None:
        super().__init__()
        self.flow, self.exponent = settings.flow, settings.degree_exponent
        # As in DeepFLode, a gain for each direction and channel.
        self.gains = (
            torch.nn.Parameter(torch.full((2, settings.hidden_channels), 0.5))
            if settings.bidirectional
            else None
        )

    def forward(self, x: Tensor, graph: PreparedGraph, edge_weight: None) -> Tensor:
        signal = to_working(x)
        matrix = graph.normalized(signal.dtype, symmetric=False, exponent=self.exponent)
        matrix = matrix.T if self.flow == "target_to_source" else matrix
        out = reduce(matrix, signal.unsqueeze(0), self._ONE_HOP)
        if self.gains is not None:
            out = self.gains[0] * out + self.gains[1] * reduce(matrix.T, signal.unsqueeze(0), self._ONE_HOP)
        return from_working(out, x.dtype)


class _NoHop(torch.nn.Module):
    def forward(self, x: Tensor, graph: PreparedGraph, edge_weight: None) -> Tensor:
        return x


def deep_baseline(settings: Settings, widths: tuple[int, int, int], options: dict[str, Any]) -> Stack:
    """The network of ``DeepFMP``, with a GCN's layers or an MLP's."""
    if isinstance(settings, models.DeepGCNSettings):
        return Stack(widths, lambda: _Hop(settings), mixes=False, **options)
    return Stack(widths, _NoHop, mixes=False, **options)
