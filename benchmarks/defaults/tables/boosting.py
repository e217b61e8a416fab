"""Gradient boosting, with what a careful analyst would give it of the graph."""

import itertools

import numpy as np
import torch
from torch_geometric.utils import remove_self_loops, to_scipy_sparse_matrix, to_undirected

from fmpgnn.experiments.training.objectives import Objective, oriented

GRID = {"max_leaf_nodes": (4, 12, 31), "max_features": (0.3, 1.0)}


def features(data, train_nodes):
    """The columns, their means over neighbours, the degree, and the neighbours' training labels."""
    edge_index, _ = remove_self_loops(to_undirected(data.edge_index))
    adjacency = to_scipy_sparse_matrix(edge_index, num_nodes=data.num_nodes).tocsr()

    def mean_over_neighbours(values, counted):
        with np.errstate(invalid="ignore"):  # Boosting takes NaN for a missing value.
            return adjacency @ np.where(counted, values, 0) / (adjacency @ counted.astype(float))

    x, everyone = data.x.numpy(), np.ones((data.num_nodes, 1), bool)
    y = data.y.numpy() if data.y.dim() == 2 else np.eye(int(data.y.max()) + 1)[data.y.numpy()]
    is_known = np.isin(np.arange(data.num_nodes), train_nodes)[:, None]
    counts = adjacency @ np.hstack([everyone, is_known]).astype(float)
    return np.hstack([x, mean_over_neighbours(x, everyone), counts, mean_over_neighbours(y, is_known)])


def scores(data, split, settings):
    """The validation and test scores of the trees that validate best."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    train, val, test = (nodes.numpy() for nodes in split)
    x, y, is_regression = features(data, train), data.y.flatten().numpy(), settings.task == "regression"

    def score(model, nodes):
        predicted = model.predict(x[nodes])[:, None] if is_regression else model.predict_proba(x[nodes])
        return Objective(settings.task).score(torch.from_numpy(predicted), data.y[nodes], settings.metric)

    kind = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    common = {"learning_rate": 0.05, "max_iter": 1000, "early_stopping": True, "n_iter_no_change": 30}
    models = [
        kind(random_state=0, **common, **dict(zip(GRID, values, strict=True)))
        for values in itertools.product(*GRID.values())
    ]
    for model in models:
        model.fit(x[train], y[train], X_val=x[val], y_val=y[val])
    best = max(models, key=lambda model: oriented(score(model, val), settings.metric))
    return score(best, val), score(best, test)
