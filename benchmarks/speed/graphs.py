"""The graphs that the benchmarks run on."""

import math
from functools import partial

import torch
from scipy.spatial import KDTree
from torch_geometric.data import Batch, Data
from torch_geometric.utils import coalesce, to_undirected

from fmpgnn.experiments import load_dataset


def heavy_tailed(num_nodes, num_edges, seed=0, exponent=0.7, directed=False):
    """Ends drawn with probability ∝ rank^-exponent, on shuffled nodes; about ``num_edges`` entries."""
    random = torch.Generator().manual_seed(seed)
    weights = torch.arange(1.0, num_nodes + 1) ** -exponent
    ends = torch.multinomial(weights, num_edges * (2 if directed else 1), replacement=True, generator=random)
    edge_index = torch.randperm(num_nodes, generator=random)[ends.view(2, -1)]
    edge_index = (coalesce if directed else to_undirected)(edge_index, num_nodes=num_nodes)
    return Data(edge_index=edge_index, num_nodes=num_nodes)


def grid(*sides):
    """A lattice with one side for each dimension."""
    nodes = torch.arange(math.prod(sides)).view(sides)
    links = [
        torch.stack([nodes.narrow(axis, start, side - 1).flatten() for start in (0, 1)])
        for axis, side in enumerate(sides)
    ]
    return Data(edge_index=to_undirected(torch.cat(links, dim=1)), num_nodes=nodes.numel())


def small_graphs(count=128, size=30, seed=0):
    """A batch of connected graphs with a mean degree near 4: each is a random tree with chords."""
    random = torch.Generator().manual_seed(seed)

    def one():
        children = torch.arange(1, size)
        tree = torch.stack([children, (torch.rand(size - 1, generator=random) * children).long()])
        chords = torch.randint(size, (2, size), generator=random)
        edges = torch.cat([tree, chords[:, chords[0] != chords[1]]], dim=1)
        return Data(edge_index=to_undirected(edges), num_nodes=size)

    return Batch.from_data_list([one() for _ in range(count)])


def chains(count=128, seed=0):
    """A batch like one of peptides: trees of 60 to 240 nodes, each joined to one of the three before it."""
    random = torch.Generator().manual_seed(seed)

    def one(size):
        children = torch.arange(1, size)
        parents = (children - torch.randint(1, 4, children.shape, generator=random)).clamp(min=0)
        return Data(edge_index=to_undirected(torch.stack([children, parents])), num_nodes=size)

    return Batch.from_data_list(
        [one(int(size)) for size in torch.randint(60, 240, (count,), generator=random)]
    )


def points(count, neighbours=6, seed=0):
    """Random points of the unit square, in no order, each linked to its nearest."""
    places = torch.rand(count, 2, generator=torch.Generator().manual_seed(seed)).numpy()
    nearest = torch.from_numpy(KDTree(places).query(places, neighbours + 1)[1][:, 1:])
    edge_index = torch.stack([torch.arange(count).repeat_interleave(neighbours), nearest.flatten()])
    return Data(edge_index=to_undirected(edge_index), num_nodes=count)


GENERATED = {
    "batch": small_graphs,
    "chains": chains,
    "points-300k": partial(points, 300_000),
    "grid-40k": partial(grid, 200, 200),
    "heavy-50k": partial(heavy_tailed, 50_000, 1_000_000),
    "grid-1M": partial(grid, 1000, 1000),
    "heavy-1M": partial(heavy_tailed, 1_000_000, 10_000_000),
}


def load(name, undirected=True):
    if name in GENERATED:
        return GENERATED[name]()
    data = load_dataset(name)
    if undirected:
        data.edge_index = to_undirected(data.edge_index, num_nodes=data.num_nodes)
    return data
