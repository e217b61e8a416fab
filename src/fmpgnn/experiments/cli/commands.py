"""What each command does with its flags."""

import io
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data

from fmpgnn.experiments import plots
from fmpgnn.experiments.cli import predictions
from fmpgnn.experiments.cli.check import check
from fmpgnn.experiments.data.arrays import read_graph
from fmpgnn.experiments.data.datasets import load_dataset
from fmpgnn.experiments.data.tables import read_tables
from fmpgnn.experiments.settings import make_settings
from fmpgnn.experiments.settings.models import FIELDS, applicable
from fmpgnn.experiments.storage import outputs
from fmpgnn.experiments.storage.results import load_settings
from fmpgnn.experiments.training.choice import candidates
from fmpgnn.experiments.training.classifier import Classifier, load_model
from fmpgnn.experiments.training.objectives import shown
from fmpgnn.experiments.training.processes import Processes
from fmpgnn.experiments.training.runs import train
from fmpgnn.experiments.training.tuning import tune

_TABLE_FLAGS = {"target", "ignore", "categories", "id", "ends", "weight", "drop_unknown"}


def _line(result: dict[str, Any]) -> str:
    figures = " ± ".join(shown(result[key], result["metric"]) for key in ("test_mean", "test_std"))
    runs = f"{len(result['runs'])} runs, {result['seconds']:.0f} s"
    graph = result["dataset"] or "your graph"
    return f"{result['model']} on {graph}: test {result['metric']} {figures} ({runs})"


def _own_graph(options: dict[str, Any], **reading: Any) -> Data | None:
    """The graph in the files that ``options`` name, if they name any. It takes those options out."""
    nodes, edges, file = (options.pop(name) for name in ("nodes", "edges", "data"))
    reading |= {name: options.pop(name) for name in _TABLE_FLAGS if name in options}
    if sum(map(bool, (nodes or edges, file, options.get("dataset")))) > 1:
        raise ValueError("give one graph: --nodes and --edges, or --data, or --dataset")
    if bool(nodes) != bool(edges):
        raise ValueError("--nodes and --edges go together")
    if nodes:
        data = read_tables(nodes, edges, **reading)
    elif unused := sorted(reading.keys() & _TABLE_FLAGS):
        raise ValueError(f"--{unused[0]} goes with --nodes, which was not given")
    elif file:
        data = read_graph(file)
    else:
        return None
    # Not on standard output, where predict writes its table.
    print(f"read {data.num_nodes:,} nodes and {data.num_edges:,} edges", file=sys.stderr)
    return data


def _graph_and_start(options: dict[str, Any], preset: Path | None) -> tuple[Data | None, dict[str, Any]]:
    start = {} if preset is None else load_settings(preset)
    if "model" in options and "model" in start:
        start = applicable(start | {"model": options["model"]})
    if (options["nodes"] or options["data"]) and start.get("dataset"):
        # These describe the benchmark, not the method.
        start = {
            name: value
            for name, value in start.items()
            if name not in ("dataset", "task", "metric", "split", "lcc")
        }
    return _own_graph(options, task=(start | options).get("task")), start


def _baseline_line(result: dict[str, Any]) -> str:
    baselines = result["baselines"]
    own = statistics.fmean(run["test"] for run in result["runs"][: baselines["runs"]])
    own_text, no_graph, constant = (
        shown(score, result["metric"]) for score in (own, baselines["no_graph"], baselines["constant"])
    )
    runs = "run" if baselines["runs"] == 1 else f"{baselines['runs']} runs"
    return (
        f"in the first {runs}: this model {own_text}, with no graph {no_graph}, a constant guess {constant}"
    )


def _print_settings(settings: dict[str, Any]) -> None:
    print("\n".join(f"{name}: {value}" for name, value in settings.items()))


def run_train(verbose: bool, preset: Path | None, distributed: bool = False, **options: Any) -> None:
    data, start = _graph_and_start(options, preset)
    flags = {name: options.pop(name) for name in ("model", "paper", "best", *FIELDS) if name in options}
    given, speaks = start | flags, Processes(distributed, options["device"]).is_first
    settings, *others = candidates(given, data)
    settings.check_flags(flags)
    if data is not None and speaks:
        splits = "your own splits" if "train_mask" in data else "drawn splits of 60, 20 and 20 %"
        print(f"{settings.task} on {len(data.x):,} nodes with {data.num_features:,} features; {splits}")
    if verbose and speaks and not others:
        _print_settings(settings.to_json())
    options.setdefault("baselines", data is not None)
    result = train(data, distributed=distributed, **options, **given)
    if speaks:
        if verbose and others:
            _print_settings(result["settings"])
        if options["baselines"]:
            print(_baseline_line(result))
        print(_line(result))


def run_tune(verbose: bool, preset: Path | None, study: Path | None, **options: Any) -> None:
    data, start = _graph_and_start(options, preset)
    found = tune(data, study=study or outputs.in_cache("studies.db"), start=start, **options)
    score = shown(found["val_mean"], make_settings(**found["settings"]).metric)
    print(f"best validation score {score} after {found['trials']} trials, with")
    print("\n".join(f"  {name}: {value}" for name, value in found["settings"].items()))


def _model_and_graph(checkpoint: Path, device: torch.device, **options: Any) -> tuple[Classifier, Data]:
    classifier = load_model(checkpoint, device)
    if options["nodes"] and classifier.encoding is None:
        raise ValueError(f"{checkpoint} was not trained on tables, so it knows no columns; pass --data")
    data, settings = _own_graph(options, encoding=classifier.encoding), classifier.settings
    if data is None:
        data = load_dataset(options["dataset"] or settings.dataset, options["root"], settings.split)
    return classifier, data


def run_predict(embeddings: bool, **options: Any) -> None:
    classifier, data = _model_and_graph(**options)
    ids, task = data.ids if options["nodes"] else list(map(str, range(len(data.x)))), classifier.settings.task
    if embeddings:
        lines = predictions.embedding_lines(ids, classifier.embed(data))
    elif options["nodes"] or options["data"] or task != "classification":
        lines = predictions.prediction_lines(ids, classifier.predict(data), task, classifier.encoding)
    else:
        lines = predictions.benchmark_lines(ids, classifier.predict(data))
    sys.stdout.writelines(lines)


def run_plot(output: Path, **options: Any) -> None:
    (path,) = outputs.writable_paths(output=output)
    assert path is not None
    classifier, data = _model_and_graph(**options)
    figure = plots.model_summary(classifier.model, *classifier.inputs(data))
    figure.savefig(picture := io.BytesIO(), format=output.suffix[1:] or "png", dpi=110)
    outputs.write(path, picture.getvalue())
    print(f"wrote {output}")


def run_demo(device: torch.device) -> None:
    print("A generated graph of 1,200 nodes, in which 19 edges in 20 join different classes.")
    models = ("fmp-ode", "fmp-mlp", "flode", "mlp", "gcn")
    results = [train(dataset="demo", model=model, runs=3, device=device) for model in models]
    print("", *map(_line, results), sep="\n")


def run_check(device: torch.device) -> None:
    if failures := check(device):
        raise RuntimeError(f"the check failed for: {'; '.join(failures)}")
