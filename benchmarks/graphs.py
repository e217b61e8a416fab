"""The graphs that the benchmarks run on, as ``(edge_index, num_nodes)``."""

import torch
from torch_geometric.utils import coalesce, grid, remove_self_loops, to_undirected

from fmpgnn.experiments import load_dataset


def heavy_tailed(num_nodes, num_edges, seed=0, exponent=0.7, directed=False):
    """Ends drawn with probability ∝ rank^-exponent, on shuffled nodes; about ``num_edges`` entries."""
    random = torch.Generator().manual_seed(seed)
    weights = torch.arange(1.0, num_nodes + 1) ** -exponent
    ends = torch.multinomial(weights, num_edges * (2 if directed else 1), replacement=True, generator=random)
    edge_index = torch.randperm(num_nodes, generator=random)[ends.view(2, -1)]
    return (coalesce if directed else to_undirected)(edge_index, num_nodes=num_nodes), num_nodes


def lattice(side):
    """A square grid in which each node has eight neighbours."""
    return remove_self_loops(grid(side, side)[0])[0], side * side


def small_graphs(seed=0, count=128, size=30):
    """A batch of graphs with a mean degree near 4."""
    ends = torch.randint(size, (2, count, 2 * size), generator=torch.Generator().manual_seed(seed))
    edge_index = (ends + size * torch.arange(count).unsqueeze(1)).flatten(1)
    return to_undirected(remove_self_loops(edge_index)[0], num_nodes=count * size), count * size


GENERATED = {
    "batch": small_graphs,
    "heavy-50k": lambda: heavy_tailed(50_000, 1_000_000),
    "grid-100k": lambda: lattice(316),
    "heavy-100k": lambda: heavy_tailed(100_000, 1_000_000),
    "heavy-1m": lambda: heavy_tailed(1_000_000, 10_000_000),
    "grid-1m": lambda: lattice(1000),
}


def load(name, undirected=True):
    if name in GENERATED:
        return GENERATED[name]()
    data = load_dataset(name)
    edge_index = to_undirected(data.edge_index, num_nodes=data.num_nodes) if undirected else data.edge_index
    return edge_index, data.num_nodes
