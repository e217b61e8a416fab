"""Result files: what they hold, and how an interrupted experiment finds its finished runs."""

import json
import os
import platform
import statistics
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

import fmpgnn
from fmpgnn.experiments.settings import Settings
from fmpgnn.experiments.settings.models import applicable
from fmpgnn.experiments.storage import outputs
from fmpgnn.files import digest
from fmpgnn.limits import MAX_DENSE_ENTRIES
from fmpgnn.migrations.formats import FORMAT, stored_settings

_PACKAGES = ("torch", "torch-geometric", "torchdiffeq", "numpy", "scipy")
_CONTENT = ("x", "edge_index", "edge_weight", "y", "train_mask", "val_mask", "test_mask")


def data_digest(data: Data, label: Any = None) -> str:
    """Identifies the graph's content, along with anything that JSON can hold."""
    tensors = [part for name in _CONTENT if name in data for part in _parts(data[name].detach().cpu())]
    arrays = [(t.float() if t.is_floating_point() else t).numpy() for t in tensors]
    return digest(json.dumps(label, sort_keys=True), *arrays)


def _parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_sparse and tensor.numel() > MAX_DENSE_ENTRIES:
        return [tensor.coalesce().indices(), tensor.coalesce().values()]
    return [tensor.to_dense()]


def encoded(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1).encode() + b"\n"


def read_json(path: Path, kind: str, *keys: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a {kind}: {error}") from None
    if not isinstance(content, dict) or not all(key in content for key in keys):
        raise ValueError(f"{path} is not a {kind}: it needs the keys {', '.join(keys)}")
    return content


def load_settings(path: str | os.PathLike) -> dict[str, Any]:
    """The settings in a preset or a result file of any release, to pass to :func:`train`.

    Example:
        >>> from importlib import resources
        >>> from fmpgnn.experiments import load_settings
        >>> load_settings(resources.files("fmpgnn.experiments") / "presets" / "fmp-mlp_cora.json")["update"]
        'mlp'
    """
    content = read_json(Path(path).expanduser(), "preset or result file", "settings")
    settings = stored_settings(content, path)
    # Earlier releases took any model's settings, and their results list them all.
    is_lenient = content.get("format", FORMAT) < 3 or "test_mean" in content
    return applicable(settings) if is_lenient else settings


def describe(settings: Settings, data_digest: str, device: torch.device, processes: int) -> dict[str, Any]:
    """All that two sets of runs must share to be one experiment."""
    return {
        "format": FORMAT,
        "settings": settings.to_json(),
        "data": data_digest,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processes": processes,
        "versions": {"python": platform.python_version(), "fmpgnn": fmpgnn.__version__}
        | {name: version(name) for name in _PACKAGES},
    }


class Record:
    """An experiment's finished ``runs`` and its ``notes``, which start from what its file holds of them."""

    def __init__(self, experiment: dict[str, Any], path: Path | None) -> None:
        self.experiment, self.path = experiment, path
        stored = _result_in(path.read_bytes(), experiment) if path is not None and path.exists() else {}
        self.runs: list[dict[str, Any]] = stored.get("runs", [])
        self.notes = {name: stored[name] for name in ("choice", "baselines") if name in stored}

    def summary(self, count: int) -> dict[str, Any]:
        """The result of the first ``count`` runs."""
        runs, settings = self.runs[:count], self.experiment["settings"]
        summary = {name: settings[name] for name in ("model", "dataset", "metric")}
        for part in ("test", "val"):
            scores = [run[part] for run in runs]
            summary |= {f"{part}_mean": statistics.fmean(scores), f"{part}_std": statistics.pstdev(scores)}
        return (
            summary
            | {"seconds": sum(run["seconds"] for run in runs), "runs": runs}
            | self.notes
            | self.experiment
        )

    def write(self) -> None:
        def supersedes(stored: bytes) -> bool:
            return 0 < len(_result_in(stored, self.experiment).get("runs", [])) <= len(self.runs)

        if self.path is not None:
            outputs.write(self.path, encoded(self.summary(len(self.runs))), supersedes)


def _result_in(content: bytes, experiment: dict[str, Any]) -> dict[str, Any]:
    """What a file holds if it is a result of this experiment; else nothing."""
    try:
        stored = json.loads(content)
        return stored if all(stored[key] == value for key, value in experiment.items()) else {}
    except (ValueError, LookupError, TypeError):
        return {}
