"""Repeated runs of one experiment."""

import functools
import logging
import os
import statistics
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data
from tqdm import tqdm

from fmpgnn.experiments.data.datasets import load_dataset
from fmpgnn.experiments.data.encoding import encoding_of
from fmpgnn.experiments.settings import Settings
from fmpgnn.experiments.storage import outputs, results
from fmpgnn.experiments.training import choice, references
from fmpgnn.experiments.training.classifier import Classifier, load_model
from fmpgnn.experiments.training.loop import Diverged, Fit, fit, widths_of
from fmpgnn.experiments.training.networks import build_model
from fmpgnn.experiments.training.objectives import oriented, shown
from fmpgnn.experiments.training.processes import Processes
from fmpgnn.experiments.training.task import Task, make_task
from fmpgnn.graph.validation import check_count

_BASELINE_RUNS = 3
_log = logging.getLogger("fmpgnn")


def train(
    data: Data | None = None,
    *,
    runs: int = 10,
    json: str | os.PathLike | None = None,
    save: str | os.PathLike | None = None,
    root: str | os.PathLike | None = None,
    device: str | torch.device = "cpu",
    progress: bool = True,
    distributed: bool = False,
    capture: bool = True,
    baselines: bool = False,
    **given: Any,
) -> dict[str, Any]:
    """Train a model on the nodes several times, and score each run's best epoch on the test nodes.

    Args:
        data: A graph with ``x`` and ``y``: classes, columns of zeros and ones, or numbers, with −1 or NaN
            where unknown. Its three masks are ``[N]`` or ``[N, splits]``; without them, ten splits are drawn.
            By default the benchmark that ``dataset`` names.
        runs: Run ``i`` takes split ``i`` (cyclically) and the seed ``seed + i``.
        json: A result file, written after each run. The same call resumes from it. Other work in this file
            or in ``save`` is renamed to ``FILE.1``.
        save: A file for the model with the best validation score, and with ``ensemble`` the other runs' too;
            :func:`load_model` reads it. If a run's model is gone since an earlier call, it is trained again,
            and the result holds its new scores.
        root: The datasets' folder, as for :func:`load_dataset`.
        device: Where to train.
        progress: Print each run's scores, and on a terminal show progress bars.
        distributed: Shard the graph over all processes of ``torch.distributed``, which each make this call.
            The first prints, and writes the files.
        capture: On a GPU, replay each step from a CUDA graph, as :func:`captured` does.
        baselines: Also score a constant guess, and the same model with no graph, on the first three runs.
        **given: ``model``, ``dataset``, ``best=True`` for the shipped preset, ``paper=True`` for the
            paper's network, and any other setting. With ``data`` and no ``model``, short trials on validation
            nodes choose one.

    Returns:
        The result file's content, with ``test_mean`` and ``test_std`` in percent, or for an error in the
        target's units.

    Example:
        >>> from fmpgnn.experiments import load_dataset, train
        >>> result = train(load_dataset("demo"), model="fmp-ode", runs=2, num_epochs=20, progress=False)
        >>> len(result["runs"]), result["metric"]
        (2, 'accuracy')
    """
    check_count("runs", runs)
    options, device = choice.candidates(given, data), torch.device(device)
    processes = Processes(distributed, device)
    result_file, model_file = processes.on_first(lambda: outputs.writable_paths(json=json, save=save))
    if data is None:
        data = load_dataset(options[0].dataset, root, options[0].split)
    trainer = _Trainer(data, device, processes, progress and processes.is_first, capture)
    records = {settings: trainer.record_of(settings, runs, result_file) for settings in options}
    begun = [settings for settings in options if records[settings].runs]
    settings, outcome = (begun[0], {}) if begun else trainer.choose(options, given)
    experiment = _Experiment(trainer, settings, records[settings], runs, saves=model_file is not None)
    experiment.record.notes |= {"choice": outcome} if outcome else {}
    experiment.finish_runs()
    if model_file is not None:
        experiment.save(model_file)
    if baselines:
        experiment.score_baselines()
    if json is None and experiment.record.path is not None and processes.is_first:
        experiment.record.path.unlink(missing_ok=True)
    return experiment.record.summary(runs)


class _Trainer:
    """The graph, and how one call trains on it under any settings."""

    def __init__(self, data: Data, device: torch.device, processes: Processes, progress: bool, capture: bool):
        self.data, self.processes = data, processes
        self._device, self._progress, self._capture = device, progress, capture

    @functools.cached_property
    def _digest(self) -> str:
        return results.data_digest(self.data)

    def task(self, settings: Settings) -> Task:
        task = make_task(self.data, settings, self._device, sharded=self.processes.size > 1)
        with torch.random.fork_rng([]):
            build_model(settings, *widths_of(task, settings))  # Refuses bad settings even if no run is left.
        return task

    def fit(self, task: Task, settings: Settings, run: int) -> Fit:
        return fit(task, settings, run, progress=self._progress, capture=self._capture)

    def say(self, line: str) -> None:
        if self._progress:
            with suppress(BrokenPipeError):  # A reader who has left is no reason to lose the runs.
                print(line, flush=True)

    def record_of(self, settings: Settings, runs: int, result_file: Path | None) -> results.Record:
        experiment = results.describe(settings, self._digest, self._device, self.processes.size)
        self.processes.check_same("data or settings", [self._digest, experiment["settings"], runs])
        return self.processes.on_first(
            lambda: results.Record(experiment, result_file or _scratch_file(experiment, ".json"))
        )

    def choose(self, options: list[Settings], given: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
        """The best of the ``options``, and for the result its flags and each one's validation score."""
        if len(options) == 1:
            return options[0], {}
        flags, scores = {settings: choice.flags_of(settings, given, self.data) for settings in options}, {}
        for number, settings in enumerate(options, 1):
            try:
                scores[settings] = choice.trial_score(settings, self.task(settings), self.fit)
                outcome = f"validation {shown(scores[settings], settings.metric)}"
            except Diverged:
                if number == len(options) and not scores:
                    raise
                outcome = "no finite loss"
            self.say(f"trial {number}/{len(options)}: {outcome} with {flags[settings]}")
        winner = choice.winner(scores)
        self.say(f"chose {flags[winner]}, the first within {choice.MARGIN:.0%} of the least error")
        trials = {flags[settings]: score for settings, score in scores.items()}
        return winner, {"chosen": flags[winner], "trials": trials}


class _Experiment:
    """The runs of one model."""

    def __init__(
        self, trainer: _Trainer, settings: Settings, record: results.Record, num_runs: int, saves: bool
    ) -> None:
        self.record = record
        self._trainer, self._settings, self._num_runs = trainer, settings, num_runs
        self._task, self._saves_all = trainer.task(settings), saves and settings.ensemble
        self._models: dict[int, Classifier] = {}

    def finish_runs(self) -> None:
        for run in range(len(self.record.runs), self._num_runs):
            self._train(run)

    def save(self, path: Path) -> None:
        # A run may date from before an interruption. Its seed need not bring the same model back on a GPU, so
        # it is scored anew, after which another may be the best.
        while missing := [run for run in self._runs_to_save() if run not in self._models]:
            self._restore(missing[0])
        best, *others = (self._models[run] for run in self._runs_to_save())
        best.others = others
        self._trainer.processes.on_first(lambda: best.save(path))
        for run in range(self._num_runs):
            if (spare := self._spare_file(run)) is not None:
                spare.unlink(missing_ok=True)

    def _runs_to_save(self) -> list[int]:
        """The best run first."""
        runs, best = range(self._num_runs), self._best_of(range(self._num_runs))
        if not self._settings.ensemble:
            return [best]
        if "train_mask" in self._trainer.data:
            # Another split's model has learned from the nodes that the user will test this one on.
            return [best, *(run for run in runs if run != best and self._split(run) == self._split(best))]
        return [best, *(run for run in runs if run != best)]

    def _split(self, run: int) -> int:
        return self._task.split_numbers[run % len(self._task.splits)]

    def _spare_file(self, run: int) -> Path | None:
        """Where a member of an ensemble waits out an interruption."""
        if not self._saves_all or self._trainer.processes.size > 1:
            return None
        column_names = repr(encoding_of(self._trainer.data))
        return _scratch_file([self.record.experiment, self.record.runs[run], column_names], ".pt")

    def _restore(self, run: int) -> None:
        if (spare := self._spare_file(run)) is not None and spare.exists():
            self._models[run] = load_model(spare)
        else:
            self._train(run)

    def score_baselines(self) -> None:
        task, settings, trainer = self._task, self._settings, self._trainer
        runs = min(self._num_runs, _BASELINE_RUNS)
        if self.record.notes.get("baselines", {}).get("runs") == runs:
            return
        trainer.say("training the same model with no graph")
        self.record.notes["baselines"] = {
            "runs": runs,
            "no_graph": references.score_without_graph(trainer.data, task, settings, runs, trainer.fit),
            "constant": references.constant_score(task, settings, runs),
        }
        trainer.processes.on_first(self.record.write)

    def _best_of(self, runs: Iterable[int]) -> int:
        return max(
            sorted(runs), key=lambda run: oriented(self.record.runs[run]["val"], self._settings.metric)
        )

    def _train(self, run: int) -> None:
        task, settings, start = self._task, self._settings, time.perf_counter()
        fitted = self._trainer.fit(task, settings, run)
        scores = {
            "split": self._split(run),
            "seed": settings.seed + run,
            "val": fitted.val,
            "test": fitted.test_score(task, settings, run),
            "epoch": fitted.epoch,
        }
        if run == len(self.record.runs) or not scores.items() <= self.record.runs[run].items():
            seconds = round(time.perf_counter() - start, 2)
            self._enter(run, scores | {"seconds": seconds, "threads": torch.get_num_threads()})
        data = self._trainer.data
        self._models[run] = Classifier(
            fitted.model,
            settings,
            widths_of(task, settings),
            data.x.size(1),
            task.statistics,
            fitted.objective,
            encoding_of(data),
            self._split(run),
        )
        if (spare := self._spare_file(run)) is not None:
            self._models[run].save(spare)
        if not self._saves_all:
            best = self._best_of(self._models)
            self._models = {best: self._models[best]}

    def _enter(self, run: int, entry: dict[str, Any]) -> None:
        done, processes = self.record.runs, self._trainer.processes
        if run == len(done):
            done.append(entry)
        else:
            done[run] = entry
            if processes.is_first:
                _log.warning("fmpgnn: run %d was trained again for its model, and has new scores", run + 1)
        processes.on_first(self.record.write)
        val, test = (shown(entry[part], self._settings.metric) for part in ("val", "test"))
        line = f"run {run + 1}/{self._num_runs}: validation {val}, test {test}, epoch {entry['epoch']}"
        if (runs_left := self._num_runs - len(done)) > 0:
            seconds = runs_left * statistics.fmean(each["seconds"] for each in done)
            line += f"; about {tqdm.format_interval(seconds)} left"
        self._trainer.say(line)


def _scratch_file(identity: object, suffix: str) -> Path | None:
    """Where finished work waits out an interruption."""
    return outputs.in_cache("runs", results.data_digest(Data(), identity) + suffix)
