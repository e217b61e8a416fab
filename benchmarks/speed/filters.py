"""A heat kernel by ``graph_filter``, against PyGSP's Chebyshev filtering at an equal error."""

import itertools
from functools import partial

import numpy as np
import pygsp
import torch
from torch_geometric.utils import to_scipy_sparse_matrix

from benchmarks.speed import graphs
from benchmarks.speed.timing import race
from fmpgnn import graph_filter, prepare

TIME = 5


def against_pygsp(name, device):
    data = graphs.load(name)
    pygsp.utils.build_logger("pygsp.graphs.graph").setLevel("ERROR")
    adjacency = to_scipy_sparse_matrix(data.edge_index, num_nodes=data.num_nodes).tocsr().astype(float)
    graph = pygsp.graphs.Graph(adjacency, lap_type="normalized")
    graph.estimate_lmax()
    theirs = pygsp.filters.Filter(graph, lambda eigenvalues: np.exp(-TIME * eigenvalues)).filter
    edge_index = data.edge_index.to(device)
    ours = partial(graph_filter, response=lambda eigenvalues: torch.exp(-TIME * eigenvalues))
    for width in (1, 64):
        x = torch.randn(data.num_nodes, width, device=device)
        signal, truth = x.double().cpu().numpy(), ours(x.double(), edge_index, tol=1e-10).cpu().numpy()
        error = np.linalg.norm(ours(x, edge_index).cpu().numpy() - truth)
        # Orders come in whole steps, so PyGSP may be a little less exact than we are.
        order = next(
            order
            for order in itertools.count(2)
            if np.linalg.norm(theirs(signal, order=order).reshape(truth.shape) - truth) < 1.5 * error
        )
        contenders = {
            "plain": partial(ours, x, edge_index),
            "prepared": partial(ours, x, prepare(edge_index, num_nodes=data.num_nodes)),
            "PyGSP": partial(theirs, signal, order=order),
        }
        plain, prepared, rival = (reading.seconds for reading in race(contenders).values())
        yield {
            "Graph": name,
            "Channels": width,
            "ms": f"{plain * 1e3:.1f}",
            "Against PyGSP": f"{rival / plain:.1f}×",
            "On a prepared graph": f"{rival / prepared:.1f}×",
        }
