"""The choice of a model for a user's graph, by short trials on validation nodes."""

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any

from torch_geometric.data import Data

from fmpgnn.experiments.data.encoding import is_bag_of_words
from fmpgnn.experiments.settings import MODELS, Settings, make_settings
from fmpgnn.experiments.settings.defaults import differences
from fmpgnn.experiments.training.loop import Fit
from fmpgnn.experiments.training.task import Task

_FOR_COLUMNS: list[dict[str, Any]] = [
    {"model": "deep-wave", "tabular": True},
    {"model": "deep-fmp", "tabular": True},
    {"model": "deep-fmp", "tabular": True, "num_layers": 6},
]
_FOR_WORDS: list[dict[str, Any]] = [
    {"model": "fmp-ode"},
    {"model": "deep-fmp"},
    {"model": "deep-flode"},
]
_TRIAL_EPOCHS = 150
# Trials go on to further splits until they have scored this many validation nodes.
_ENOUGH_NODES, _MOST_TRIAL_RUNS = 600, 3


def candidates(given: dict[str, Any], data: Data | None) -> list[Settings]:
    """The settings to choose among, which all hold those ``given``. A named model leaves no choice."""
    if data is None or "model" in given or given.get("best") or given.get("paper"):
        return [make_settings(**given)]
    is_tabular = given["tabular"] if "tabular" in given else not is_bag_of_words(data)
    named = given.keys() - {"best", "paper"}
    options = [
        make_settings(**option | given)
        for option in (_FOR_COLUMNS if is_tabular else _FOR_WORDS)
        if named <= MODELS[option["model"]].fields().keys()
    ]
    return list(dict.fromkeys(options)) or [make_settings(**given)]


def trial_score(settings: Settings, task: Task, fit: Callable[[Task, Settings, int], Fit]) -> float:
    """The mean validation score of a few short runs."""
    brief = dataclasses.replace(settings, num_epochs=min(settings.num_epochs, _TRIAL_EPOCHS))
    runs = min(math.ceil(_ENOUGH_NODES / len(task.splits[0][1])), _MOST_TRIAL_RUNS)
    return statistics.fmean(fit(task, brief, run).val for run in range(runs))


def flags_of(settings: Settings, given: dict[str, Any]) -> str:
    """What names a candidate on a command line that holds the ``given`` settings already."""
    naming: dict[str, Any] = {"model": settings.model, "tabular": settings.tabular}
    named = make_settings(**given | naming)
    flags = [f"--{name} {value}" for name, value in differences(settings, named).items()]
    if settings.tabular and not given.get("tabular"):
        flags.append("--tabular")
    return " ".join(flags)
