"""The generated tasks. Each graph has features ``x``, and a target ``y`` at the nodes that are ``asked``."""

import functools
from itertools import combinations, pairwise

import numpy as np
import torch
from scipy.sparse.csgraph import shortest_path
from torch_geometric.data import Data
from torch_geometric.utils import to_scipy_sparse_matrix, to_undirected

COUNTS = {"train": 1024, "val": 256, "test": 256, "larger": 256}
SIZES, LARGER_SIZES = (20, 50), (51, 100)
RINGS = {f"ring {hops}": hops for hops in (5, 15, 30)}
TASKS = ("distance", "eccentricity", *RINGS)
NUM_LABELS, NOISE = 5, 0.1


def path(size, rng=None):
    return list(pairwise(range(size)))


def lattice(rows, columns):
    nodes = np.arange(rows * columns).reshape(rows, columns).tolist()
    return [edge for line in (*nodes, *zip(*nodes, strict=True)) for edge in pairwise(line)]


def ladder(size, rng):
    return lattice(2, size // 2)


def grid(size, rng):
    rows = int(rng.integers(3, 6))
    return lattice(rows, size // rows)


def tree(size, rng):
    return [(int(rng.integers(node)), node) for node in range(1, size)]


def caterpillar(size, rng):
    spine = int(rng.integers(size // 3, 2 * size // 3))
    return path(spine) + [(int(rng.integers(spine)), leaf) for leaf in range(spine, size)]


def ring_of_cliques(size, rng):
    members = int(rng.integers(3, 6))
    cliques = np.arange(size - size % members).reshape(-1, members).tolist()
    links = [(clique[-1], following[0]) for clique, following in pairwise([*cliques, cliques[0]])]
    return links + [edge for clique in cliques for edge in combinations(clique, 2)]


FAMILIES = (path, ladder, grid, tree, caterpillar, ring_of_cliques)


def _edge_index(edges):
    return to_undirected(torch.tensor(edges).T)


def marked_graph(task, sizes, rng):
    """One node is marked. Each node is asked how far away that is, or how far the farthest node is."""
    family = FAMILIES[rng.integers(len(FAMILIES))]
    edge_index = _edge_index(family(int(rng.integers(*sizes, endpoint=True)), rng))
    distances = torch.from_numpy(shortest_path(to_scipy_sparse_matrix(edge_index).tocsr())).float()
    size = len(distances)
    marked = int(rng.integers(size))
    x = torch.stack([torch.ones(size), (torch.arange(size) == marked).float()], 1)
    y = distances[marked] if task == "distance" else distances.amax(1)
    return Data(x, edge_index, y=y, asked=torch.ones(size, dtype=torch.bool))


def labelled_ring(hops, size, rng):
    """Node 0 shows a label, and the node ``hops`` away is asked for it. Noise makes each ring a new one."""
    label = int(rng.integers(NUM_LABELS))
    x = torch.from_numpy(rng.normal(0, NOISE, (size, NUM_LABELS))).float()
    x[0, label] += 1
    edge_index = _edge_index([*path(size), (size - 1, 0)])
    return Data(x, edge_index, y=torch.tensor([label]), asked=torch.arange(size) == hops)


def generate(task, part, count):
    """``count`` graphs, the same on every call. The ``"larger"`` have about twice the nodes."""
    rng, is_larger = np.random.default_rng(list(COUNTS).index(part)), part == "larger"
    if task in RINGS:
        hops = RINGS[task]
        return [labelled_ring(hops, (4 if is_larger else 2) * hops, rng) for _ in range(count)]
    return [marked_graph(task, LARGER_SIZES if is_larger else SIZES, rng) for _ in range(count)]


@functools.cache
def parts(task):
    return {part: generate(task, part, count) for part, count in COUNTS.items()}
