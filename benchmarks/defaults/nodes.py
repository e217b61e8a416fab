"""Node classification on clean and on corrupted graphs, under the standard recipe or another optimiser."""

import functools

import torch
import torch.nn.functional as F
from torch.optim import SGD, Adam, AdamW
from torch_geometric.transforms import NormalizeFeatures
from torch_geometric.utils import negative_sampling, to_undirected

from benchmarks.defaults.networks import build
from fmpgnn import prepare
from fmpgnn.experiments import load_dataset
from fmpgnn.experiments.data.datasets import SCORED_BY_AUC
from fmpgnn.experiments.training.objectives import Objective

EPOCHS = 200
STANDARD = "Adam 0.01 with decay"
OPTIMISERS = {
    "SGD 0.01": functools.partial(SGD, lr=0.01, momentum=0.9),
    "SGD 0.1": functools.partial(SGD, lr=0.1, momentum=0.9),
    "Adam 0.001": functools.partial(Adam, lr=0.001),
    "Adam 0.01": functools.partial(Adam, lr=0.01),
    "Adam 0.3": functools.partial(Adam, lr=0.3),
    "AdamW 0.01": functools.partial(AdamW, lr=0.01),
    STANDARD: functools.partial(Adam, lr=0.01, weight_decay=5e-4),
}
score = Objective("classification").score


@functools.lru_cache(maxsize=1)
def load(graph):
    data = load_dataset(graph)
    data.edge_index = to_undirected(data.edge_index, num_nodes=data.num_nodes)
    return data


def prepared(data, features):
    """A copy with ``"raw"`` or ``"normalised"`` features, sparse where that is quicker, and its graph."""
    data = data.clone() if features == "raw" else NormalizeFeatures()(data.clone())
    if data.x.count_nonzero() < 0.12 * data.x.numel():
        data.x = data.x.to_sparse()
    data.graph = prepare(data.edge_index, num_nodes=data.num_nodes)
    return data


def best_epoch(history):
    """The scores of the first epoch that has the best validation score."""
    return max(history, key=lambda scores: scores[0])


def fit(network, data, run, metric="accuracy", epochs=EPOCHS, optimiser=STANDARD):
    masks = (data[f"{part}_mask"].view(data.num_nodes, -1) for part in ("train", "val", "test"))
    train, *scored = (mask[:, run % mask.size(1)].nonzero().squeeze(1) for mask in masks)
    optimizer = OPTIMISERS[optimiser](network.parameters(), fused=True)
    history = []
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(network.train()(data.x, data.graph)[train], data.y[train]).backward()
        optimizer.step()
        with torch.no_grad():
            logits = network.eval()(data.x, data.graph)
        history.append([score(logits[nodes], data.y[nodes], metric) for nodes in scored])
    return best_epoch(history)


def classify(network, graph, features, width, run, depth=None, optimiser=STANDARD):
    data = prepared(load(graph), features)
    metric = "roc_auc" if graph in SCORED_BY_AUC else "accuracy"
    return fit(build(network, data, width, depth), data, run, metric, optimiser=optimiser)


def corrupted(data, kind, ratio):
    """Random new edges, or flipped feature bits: ``ratio`` times as many as there are edges or ones."""
    data = data.clone()
    if kind == "edges":
        count = int(ratio * data.num_edges)
        added = negative_sampling(data.edge_index, data.num_nodes, count, force_undirected=True)
        data.edge_index = to_undirected(torch.cat([data.edge_index, added], 1), num_nodes=data.num_nodes)
    else:
        data.x = torch.where(torch.rand_like(data.x) < ratio * data.x.mean(), 1 - data.x, data.x)
    return data


def classify_noisy(network, kind, ratio, run):
    data = prepared(corrupted(load("cora"), kind, ratio), "raw")
    return fit(build(network, data, 16), data, run)
