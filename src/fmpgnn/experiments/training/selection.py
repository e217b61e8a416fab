"""The choice of a run's best epoch, on validation nodes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmpgnn.experiments.settings import Settings
from fmpgnn.experiments.training.objectives import Objective, oriented


class _Reading(NamedTuple):
    rank: tuple[float, float]  # The criterion, and the other figure to break ties. More is better.
    score: float


_UNSEEN = _Reading((-math.inf, 0.0), 0.0)


class Selection:
    def __init__(self, y: Tensor, objective: Objective, settings: Settings, crossed: bool) -> None:
        self._y, self._objective, self._settings = y, objective, settings
        self._best = _UNSEEN
        if crossed and len(y) < 2:
            raise ValueError("a search needs at least two validation nodes; label more nodes")
        # Alternate nodes in order of their target, so that the halves are alike.
        order = y.reshape(len(y), -1)[:, 0].argsort(stable=True)
        self._halves = [order[0::2], order[1::2]] if crossed else []
        self._half_best, self._other_half = [_UNSEEN] * 2, [0.0] * 2

    def _read(self, outputs: Tensor, y: Tensor) -> _Reading:
        score = self._objective.score(outputs, y, self._settings.metric)
        figures = (oriented(score, self._settings.metric), -float(self._objective.loss(outputs, y)))
        return _Reading(figures[::-1] if self._settings.select == "loss" else figures, score)

    @torch.no_grad()
    def improves(self, outputs: Tensor) -> bool:
        halves = [self._read(outputs[half], self._y[half]) for half in self._halves]
        for index, reading in enumerate(halves):
            if reading.rank > self._half_best[index].rank:
                self._half_best[index], self._other_half[index] = reading, halves[1 - index].score
        reading = self._read(outputs, self._y)
        is_better = reading.rank > self._best.rank
        if is_better:
            self._best = reading
        return is_better

    @property
    def score(self) -> float:
        """The score at the best epoch."""
        return self._best.score

    @property
    def crossed(self) -> float:
        """Each half's score at the other half's best epoch.

        The best score itself flatters settings that make training noisy, so a search must not compare it.
        """
        return sum(self._other_half) / 2
