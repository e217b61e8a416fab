"""Where settings start from: the model's defaults, those for tables, the paper's, or a preset."""

import json
from importlib import resources
from typing import Any

import torch
from torch_geometric.data import Data

from fmpgnn.experiments.data.datasets import SCORED_BY_AUC, canonical_name
from fmpgnn.experiments.data.encoding import encoding_of, is_bag_of_words
from fmpgnn.experiments.data.targets import METRICS, task_of
from fmpgnn.experiments.settings.common import Settings
from fmpgnn.experiments.settings.models import applicable, class_of, settings_of
from fmpgnn.migrations.formats import PAPER_SETTINGS

DEFAULT_MODEL = "fmp-ode"
# Each model takes those that it has. A few columns that each matter need no dropout, unlike a bag of words.
TABULAR = {
    "label_inputs": True,
    "degree_input": True,
    "quantile_inputs": True,
    "hidden_channels": 32,
    "input_dropout": 0.0,
    "decoder_dropout": 0.3,
    "norm": "layer_norm",
    "hops": 8,
    "optimizer": "AdamW",
    "weight_decay": 0.01,
    "averaging": 0.9,
    "select": "loss",
    "patience": 50,
    "eval_every": 2,
    "ensemble": True,
}
# Settings that change the graph or its labels, and so the task, rather than the method.
_VARIANTS = ("split", "undirected", "lcc")


def make_settings(
    model: str = DEFAULT_MODEL,
    dataset: str | None = None,
    *,
    paper: bool = False,
    best: bool = False,
    **given: Any,
) -> Settings:
    """The model's defaults or its ``paper``'s, then the shipped preset if ``best``, then those ``given``."""
    kind = class_of(model)
    dataset = None if dataset is None else canonical_name(str(dataset))
    chosen: dict[str, Any] = {"model": kind.model} | kind.defaults
    if dataset in SCORED_BY_AUC:
        chosen["metric"] = "roc_auc"
    if given.get("tabular") is True:
        chosen = applicable(chosen | TABULAR)
    if paper:
        chosen |= PAPER_SETTINGS.get(kind.model, {})
    if best:
        chosen |= _find_preset(kind.model, dataset, given)
    chosen |= given | {"dataset": dataset}
    if chosen.get("task") in METRICS:
        chosen.setdefault("metric", METRICS[chosen["task"]][0])
    return settings_of(**chosen)


def with_inferred(given: dict[str, Any], data: Data | None) -> dict[str, Any]:
    """The ``given`` settings, and what the data suggests for ``task`` and ``tabular``."""
    if data is None or not isinstance(data.y, torch.Tensor) or data.y.numel() < 2:
        return given
    encoding = encoding_of(data)
    if encoding is None:
        return {"task": task_of(data.y.detach().cpu().to_dense())} | given
    if given.get("task", encoding.task) != encoding.task:
        raise ValueError(
            f"the table was read for task={encoding.task!r}; pass task={given['task']!r} to read_tables"
        )
    is_tabular = not (is_bag_of_words(data) or given.get("paper") or given.get("best"))
    return {"task": encoding.task, "tabular": is_tabular} | given


def differences(settings: Settings, start: Settings) -> dict[str, Any]:
    """The model, and the settings that differ from ``start``."""
    unchanged = start.to_json()
    changed = {name: value for name, value in settings.to_json().items() if value != unchanged[name]}
    return {"model": settings.model} | changed


def task_name(settings: Settings) -> str:
    """Names the model and the task, as in ``flode_cora_geom-gcn_lcc``."""
    parts = [settings.model, settings.dataset or "custom"]
    if settings.split != "public":
        parts.append(settings.split)
    return "_".join(parts + [name for name in ("undirected", "lcc") if getattr(settings, name)])


def presets() -> dict[str, dict[str, Any]]:
    """The shipped presets by task name."""
    files = sorted(
        resources.files("fmpgnn.experiments").joinpath("presets").iterdir(), key=lambda file: file.name
    )
    return {file.name.removesuffix(".json"): json.loads(file.read_bytes()) for file in files}


def _find_preset(model: str, dataset: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """The preset that best agrees with the task's given settings, and the plainest of those."""
    tuned = [preset["settings"] for preset in presets().values() if preset["settings"]["model"] == model]
    candidates = [settings for settings in tuned if settings["dataset"] == dataset]
    if not candidates:
        known = ", ".join(sorted({settings["dataset"] for settings in tuned})) or "none"
        raise ValueError(
            f"no preset for {model} on {dataset} (there are: {known}); drop -b, or run fmpgnn tune"
        )

    def distance(settings: dict[str, Any]) -> tuple[int, int]:
        task = {name: settings.get(name, getattr(Settings, name)) for name in _VARIANTS}
        disagreements = sum(given.get(name, value) != value for name, value in task.items())
        return disagreements, sum(value != getattr(Settings, name) for name, value in task.items())

    return min(candidates, key=distance)
