"""The choice of a model for a user's graph, by short trials on validation nodes."""

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any

from torch_geometric.data import Data

from fmpgnn.experiments.data.encoding import is_bag_of_words
from fmpgnn.experiments.settings import MODELS, Settings, make_settings
from fmpgnn.experiments.settings.defaults import differences, with_inferred
from fmpgnn.experiments.training.loop import Fit
from fmpgnn.experiments.training.objectives import error_of
from fmpgnn.experiments.training.task import Task

# Adam's decay shrinks what the data says little about, such as a rare category. It suits noisy targets.
_CAUTIOUS = {"optimizer": "Adam", "weight_decay": 0.005, "filter_decay": 0.0, "input_dropout": 0.1}
# In the order of preference.
_FOR_COLUMNS: list[dict[str, Any]] = [
    {"model": "deep-wave", "tabular": True} | _CAUTIOUS,
    {"model": "deep-wave", "tabular": True},
    {"model": "deep-flode", "tabular": True, "skip": True},
    {"model": "fmp-ode", "tabular": False},
    {"model": "deep-fmp", "tabular": True, "num_layers": 6},
]
_FOR_WORDS: list[dict[str, Any]] = [{"model": model} for model in ("fmp-ode", "deep-fmp", "deep-flode")]
# A later candidate must lower the error by this share. Less is mostly luck, and not worth its time.
MARGIN = 0.02
_TRIAL_EPOCHS = 150
# Trials go on to further splits until they have scored this many validation nodes.
_ENOUGH_NODES, _MOST_TRIAL_RUNS = 600, 3


def candidates(given: dict[str, Any], data: Data | None) -> list[Settings]:
    """The settings to choose among, which all hold those ``given``. A named model leaves no choice."""
    inferred = with_inferred(given, data)
    if data is None or "model" in given or given.get("best") or given.get("paper"):
        return [make_settings(**inferred)]
    names = given.keys() - {"best", "paper"}
    options = [
        make_settings(**inferred | option | given)
        for option in (_FOR_COLUMNS if given.get("tabular", not is_bag_of_words(data)) else _FOR_WORDS)
        if names <= MODELS[option["model"]].fields().keys()
    ]
    return list(dict.fromkeys(options)) or [make_settings(**inferred)]


def winner(scores: dict[Settings, float]) -> Settings:
    errors = {settings: error_of(score, settings.metric) for settings, score in scores.items()}
    least = min(errors.values())
    return next(settings for settings, error in errors.items() if error * (1 - MARGIN) <= least)


def trial_score(settings: Settings, task: Task, fit: Callable[[Task, Settings, int], Fit]) -> float:
    """The mean validation score of a few short runs."""
    brief = dataclasses.replace(settings, num_epochs=min(settings.num_epochs, _TRIAL_EPOCHS))
    runs = min(math.ceil(_ENOUGH_NODES / len(task.splits[0][1])), _MOST_TRIAL_RUNS)
    return statistics.fmean(fit(task, brief, run).val for run in range(runs))


def flags_of(settings: Settings, given: dict[str, Any], data: Data) -> str:
    """What names a candidate on a command line that holds the ``given`` settings already."""
    options = with_inferred(given | {"model": settings.model}, data)
    named: dict[str, Any] = {"model": settings.model}
    if options.get("tabular", False) != settings.tabular:
        named["tabular"] = settings.tabular
    named |= differences(settings, make_settings(**options | named))
    return " ".join(_flag(name, value) for name, value in named.items())


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name} {value}"
