"""Train with no model named, and train its rivals. Rows that the output holds are not repeated."""

import argparse
import statistics
from pathlib import Path

import torch

from benchmarks import runs
from benchmarks.defaults.tables import boosting, graphs
from fmpgnn.experiments import load_dataset, train
from fmpgnn.experiments.settings import make_settings
from fmpgnn.experiments.training.task import make_task

OUR_MODELS = ("fmp-ode", "fmp-mlp", "flode", "deep-fmp", "deep-wave", "deep-flode")
# Otherwise three. These test on 37 nodes and on 2,500.
RUNS = {"Texas": 10, "Minesweeper": 1}


def _row(result):
    chosen = result.get("choice", {}).get("chosen", "")
    return {
        "metric": result["metric"],
        "val": result["val_mean"],
        "test": result["test_mean"],
        "chosen": chosen,
    }


def _boosted(data, count):
    settings = make_settings(task=data.encoding.task)
    splits = make_task(data, settings, "cpu").splits[:count]
    scores = [boosting.scores(data, split, settings) for split in splits]
    val, test = map(statistics.fmean, zip(*scores, strict=True))
    return {"metric": settings.metric, "val": val, "test": test, "chosen": ""}


def measure(graph, method):
    options = {"runs": RUNS.get(graph, 3), "progress": False}
    if graph in graphs.DOWNLOADED:
        data = graphs.downloaded(graph)
        return _boosted(data, options["runs"]) if method == "boosting" else _row(train(data, **options))
    dataset = graphs.BENCHMARKS[graph]
    options["metric"] = make_settings(dataset=dataset).metric
    if method == "default":
        return _row(train(graphs.as_tables(dataset), **options))
    # A factorisation of 10,000 nodes takes minutes.
    options |= {"solver": "polynomial"} if (method, graph) == ("flode", "Minesweeper") else {}
    return _row(train(load_dataset(dataset), model=method, **options))


def main(arguments=None):
    jobs = [(graph, method) for graph in graphs.DOWNLOADED for method in ("default", "boosting")]
    jobs += [(graph, method) for graph in graphs.BENCHMARKS for method in ("default", *OUR_MODELS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=("default", "boosting", *OUR_MODELS))
    parser.add_argument("--output", type=Path, default="build/tables/suite.csv", help="default: %(default)s")
    args = parser.parse_args(arguments)
    for graph, method in jobs:
        job = {"graph": graph, "method": method}
        if method in (args.methods or [method]) and not runs.is_done(args.output, **job):
            row = measure(graph, method)
            runs.record(args.output, job | row | {part: round(row[part], 3) for part in ("val", "test")})


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    main()
