"""A resumable search for settings, on validation scores alone."""

import dataclasses
import logging
import os
import sqlite3
import statistics
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data

from fmpgnn.experiments.data.datasets import load_dataset
from fmpgnn.experiments.extras import require
from fmpgnn.experiments.settings import Settings, make_settings
from fmpgnn.experiments.settings.defaults import differences, task_name, with_inferred
from fmpgnn.experiments.storage import outputs
from fmpgnn.experiments.storage.results import data_digest, encoded
from fmpgnn.experiments.training.choice import candidates
from fmpgnn.experiments.training.loop import fit
from fmpgnn.experiments.training.objectives import oriented
from fmpgnn.experiments.training.spaces import expand, space_of
from fmpgnn.experiments.training.task import make_task
from fmpgnn.graph.validation import check_count
from fmpgnn.migrations.formats import FORMAT

# Epochs of a trial's first run at which it may be pruned. After that, only between runs.
_PRUNING_EPOCHS = (60, 150, 300)
# Only CUDA's allocator raises an error of its own class.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
_log = logging.getLogger("fmpgnn")


class _TooLarge(Exception):
    """Fails a trial. A pruned one would tell the search that its settings are poor."""


def tune(
    data: Data | None = None,
    *,
    trials: int = 100,
    runs: int = 3,
    finalists: int = 0,
    study: str | os.PathLike | None = None,
    output: str | os.PathLike | None = None,
    timeout: float | None = None,
    root: str | os.PathLike | None = None,
    device: str | torch.device = "cpu",
    progress: bool = True,
    start: dict[str, Any] | None = None,
    search: Sequence[str] | None = None,
    capture: bool = True,
    **given: Any,
) -> dict[str, Any]:
    """Search for the settings with the best mean validation score. Needs the ``tune`` extra.

    Args:
        data: A graph, as for :func:`train`; by default the benchmark that ``dataset`` names.
        trials: The number of trials that the study should hold in the end. One that runs out of memory is
            logged, and does not count.
        runs: Splits or seeds for each trial. Poor trials are pruned before they finish.
        finalists: This many of the best trials, and the first, run again on three times as many fresh seeds,
            which then decide. It pays where validation sets are small, and the best trial is mostly lucky.
        study: A SQLite file that keeps the trials, so that the search can be resumed.
        output: A file for the result, in the presets' format. Other work in it is renamed to ``FILE.1``.
        timeout: Seconds after which no further trial starts.
        root, device, progress, capture: As for :func:`train`.
        start: Settings for the first trial. By default the model's, or with ``best=True`` its preset.
        search: The names to search, in place of the model's usual ones.
        **given: ``model``, ``dataset``, ``paper``, ``best``, and any settings to hold fixed.

    Returns:
        The preset: ``settings`` to pass to :func:`train`, their crossed validation score ``val_mean``, the
        number of ``trials``, and the names ``searched``.

    Example:
        >>> from fmpgnn.experiments import train, tune
        >>> preset = tune(dataset="demo", model="mlp", trials=2, runs=1, num_epochs=5, progress=False)
        >>> len(train(runs=1, progress=False, **preset["settings"])["runs"])
        1
    """
    optuna = require("optuna", "tune")
    check_count("trials", trials)
    check_count("runs", runs)
    check_count("finalists", finalists, minimum=0)
    study_file, output_file = outputs.writable_paths(study=study, output=output)
    inferred = with_inferred((start or {}) | given, data)
    base = (
        candidates((start or {}) | given, data)[0] if inferred.get("tabular") else make_settings(**inferred)
    )
    defaults = make_settings(base.model, tabular=base.tabular)
    if data is None:
        data = load_dataset(base.dataset, root, base.split)
    space = {
        name: values
        for name, values in space_of(base, search).items()
        if not expand(name, values[0]).keys() & given
    }
    ladders = {name: _with_value(values, getattr(base, name, "start")) for name, values in space.items()}

    def settings_of(params: dict[str, int]) -> Settings:
        chosen = [expand(name, ladders[name][index]) for name, index in params.items()]
        return dataclasses.replace(base, **{name: value for part in chosen for name, value in part.items()})

    def objective(trial: Any) -> float:
        for name, ladder in ladders.items():
            if _is_ordered(ladder):
                trial.suggest_int(name, 0, len(ladder) - 1)
            else:
                trial.suggest_categorical(name, range(len(ladder)))
        settings = settings_of(trial.params)
        trial.set_user_attr("settings", settings.to_json())
        task, scores = make_task(data, settings, device), list[float]()

        def consider(step: int, value: float) -> None:
            trial.report(value, step)
            if trial.should_prune():
                raise optuna.TrialPruned

        def report(epoch: int, value: float) -> None:
            if not scores and epoch in _PRUNING_EPOCHS:
                consider(_PRUNING_EPOCHS.index(epoch), oriented(value, base.metric))

        for run in range(runs):
            if scores:
                consider(len(_PRUNING_EPOCHS) + run, statistics.fmean(scores))
            try:
                score = fit(task, settings, run, progress=False, capture=capture, report=report).crossed_val
            except (RuntimeError, MemoryError) as error:
                trial.set_user_attr("error", str(error))
                if _is_out_of_memory(error):
                    _log.warning(
                        "fmpgnn: trial %d ran out of memory: %s",
                        trial.number,
                        differences(settings, defaults),
                    )
                    raise _TooLarge from None
                if "CUDA error" in str(error):  # Every later trial would fail too.
                    raise
                raise optuna.TrialPruned from error  # Diverged.
            scores.append(oriented(score, base.metric))
        return statistics.fmean(scores)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    identity = {
        # Against the paper's settings, which no release changes, so that a study keeps its name.
        "settings": differences(base, make_settings(base.model, paper=True)),
        "space": ladders,
        "runs": runs,
        "data": data_digest(data),
    }
    kept = _open_study(optuna, study_file, f"{task_name(base)}_{data_digest(Data(), identity)[:12]}")
    states = optuna.trial.TrialState
    done = len(kept.get_trials(states=(states.COMPLETE, states.PRUNED)))
    # Seeded by the trials so far, or a resumed search would draw its first trials again.
    kept.sampler = optuna.samplers.TPESampler(seed=base.seed + done, n_startup_trials=min(10, trials // 4))
    if done == 0:
        kept.enqueue_trial(
            {name: ladder.index(getattr(base, name, "start")) for name, ladder in ladders.items()}
        )
    if done < trials:
        shows_bar = progress and sys.stderr.isatty()
        kept.optimize(objective, trials - done, timeout, catch=_TooLarge, show_progress_bar=shows_bar)
    finished = kept.get_trials(states=(states.COMPLETE, states.PRUNED))
    complete = [trial for trial in finished if trial.state == states.COMPLETE]
    if not complete:
        cause = kept.trials[-1].user_attrs.get("error")
        raise RuntimeError(f"no trial finished; the last ended with: {cause}")

    def fresh_score(trial: Any) -> float:
        key = f"fresh score of trial {trial.number}"
        if key not in kept.user_attrs:
            settings = dataclasses.replace(settings_of(trial.params), seed=base.seed + runs)
            task = make_task(data, settings, device)
            fits = (
                fit(task, settings, run, progress=False, capture=capture, report=lambda *_: None)
                for run in range(3 * runs)
            )
            kept.set_user_attr(
                key, oriented(statistics.fmean(fitted.crossed_val for fitted in fits), base.metric)
            )
        return kept.user_attrs[key]

    ranked = sorted(complete, key=lambda trial: -trial.value)
    winner = max([*ranked[:finalists], complete[0]], key=fresh_score) if finalists else ranked[0]
    preset: dict[str, Any] = {"format": FORMAT, "settings": differences(settings_of(winner.params), defaults)}
    # Or these would be inferred anew.
    if "task" in given:
        preset["settings"]["task"] = base.task
    if "tabular" in inferred:
        preset["settings"]["tabular"] = base.tabular
    preset["val_mean"] = oriented(fresh_score(winner) if finalists else winner.value, base.metric)
    preset |= {"trials": len(finished), "runs": runs, "searched": list(ladders)}
    if output_file is not None:
        outputs.write(output_file, encoded(preset))
    return preset


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(words in str(error) for words in _OUT_OF_MEMORY)


def _is_ordered(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def _with_value(values: tuple[Any, ...], value: Any) -> list[Any]:
    ladder = list(values) if value in values else [value, *values]
    return sorted(ladder) if _is_ordered(ladder) else ladder


def _open_study(optuna: Any, path: Path | None, name: str) -> Any:
    storage = None
    if path is not None:
        # Not a URL, whose quoting differs between versions of SQLAlchemy.
        connect = partial(sqlite3.connect, path, check_same_thread=False)
        try:
            with closing(connect()) as connection:
                (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.DatabaseError as error:
            verdict = str(error)
        if verdict != "ok":
            raise ValueError(
                f"{path} is damaged, or is not a study ({' '.join(verdict.split())}); name another file"
            )
        storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": connect})
    return optuna.create_study(
        storage=storage,
        study_name=name,
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
        load_if_exists=True,
    )
