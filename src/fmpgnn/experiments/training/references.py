"""Plainer guesses, beside which a score says whether the model and the graph helped."""

import dataclasses
import statistics
from collections.abc import Callable

from torch_geometric.data import Data

from fmpgnn.experiments.data.encoding import encoding_of
from fmpgnn.experiments.settings import Settings
from fmpgnn.experiments.training.loop import Fit
from fmpgnn.experiments.training.objectives import Objective
from fmpgnn.experiments.training.task import Task, make_task


def constant_score(task: Task, settings: Settings, runs: int) -> float:
    """The mean test score of the best guess that is the same for every node."""
    scores = []
    for run in range(runs):
        train_nodes, _, test_nodes = task.split_of(run)
        objective = Objective.of(settings.task, task.y[train_nodes])
        outputs = objective.constant(task.y[train_nodes], task.num_outputs).expand(len(test_nodes), -1)
        scores.append(objective.score(outputs, task.y[test_nodes], settings.metric))
    return statistics.fmean(scores)


def score_without_graph(
    data: Data, task: Task, settings: Settings, runs: int, fit: Callable[[Task, Settings, int], Fit]
) -> float:
    """The mean test score of the same model where every node is alone, and no input comes from the graph."""
    encoding = encoding_of(data)
    if encoding is not None and encoding.features[0].get("is_degree"):
        return constant_score(task, settings, runs)
    settings = dataclasses.replace(settings, label_inputs=False, degree_input=False)
    alone = make_task(data, settings, task.y.device, task.graph.sharding is not None, keeps_edges=False)
    return statistics.fmean(fit(alone, settings, run).test_score(alone, settings, run) for run in range(runs))
