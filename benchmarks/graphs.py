"""The graphs that the benchmarks run on, as ``(edge_index, num_nodes)``."""

import torch
from torch_geometric.utils import coalesce, to_undirected

from fmpgnn.experiments import load_dataset


def heavy_tailed(num_nodes, num_edges, seed=0, exponent=0.7, directed=False):
    """Ends drawn with probability ∝ rank^-exponent, on shuffled nodes; about ``num_edges`` entries."""
    random = torch.Generator().manual_seed(seed)
    weights = torch.arange(1.0, num_nodes + 1) ** -exponent
    ends = torch.multinomial(weights, num_edges * (2 if directed else 1), replacement=True, generator=random)
    edge_index = torch.randperm(num_nodes, generator=random)[ends.view(2, -1)]
    return (coalesce if directed else to_undirected)(edge_index, num_nodes=num_nodes), num_nodes


def load(name, undirected=True):
    if name == "heavy-50k":
        return heavy_tailed(50_000, 1_000_000)
    data = load_dataset(name)
    edge_index = to_undirected(data.edge_index, num_nodes=data.num_nodes) if undirected else data.edge_index
    return edge_index, data.num_nodes
