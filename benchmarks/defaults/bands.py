"""Logistic regression on features that a transform has propagated beforehand, on the graphs as they load."""

import functools

import torch
import torch.nn.functional as F
from torch_geometric.transforms import SIGN

from benchmarks.defaults.nodes import score
from fmpgnn.experiments import load_dataset
from fmpgnn.transforms import AddFramelets

TRANSFORMS = {
    "No transform": lambda data: data.x,
    "SIGN(2)": lambda data: torch.cat([(out := SIGN(2)(data)).x, out.x1, out.x2], 1),
    "AddFramelets": lambda data: AddFramelets()(data).x,
}


@functools.lru_cache(maxsize=1)
def _features(network, graph):
    data = load_dataset(graph)
    return data, TRANSFORMS[network](data)


def classify(network, graph, run):
    """The summed loss plus half the squared weights, which is scikit-learn's default."""
    data, x = _features(network, graph)
    train, *scored = (data[f"{part}_mask"].view(len(x), -1)[:, run] for part in ("train", "val", "test"))
    model, seen = torch.nn.Linear(x.size(1), int(data.y.max()) + 1).double(), x[train].double()
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=300, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(seen), data.y[train], reduction="sum") + model.weight.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(objective)
    return [score(model(x[nodes].double()), data.y[nodes], "accuracy") for nodes in scored]
