"""Time everything, and write one CSV file for each suite. Run it on an idle machine."""

import argparse
import csv
import os
from functools import partial
from pathlib import Path

import torch

from benchmarks.speed import (
    compiled,
    filters,
    layers,
    matrix,
    operators,
    papers,
    reading,
    report,
    sharded,
    targets,
)
from benchmarks.speed.timing import in_fresh_process

# Each suite is a list of jobs, and each job takes the device and yields rows.
SUITES = {
    "defaults": [partial(layers.steps, graph) for graph in layers.GRAPHS],
    "new-batches": [partial(layers.new_batches, name) for name in ("batch", "chains")],
    "epochs": [layers.epochs],
    "operators": [operators.rows],
    "matrix": [partial(matrix.cells, graph) for graph in matrix.GRAPHS],
    "closed-form": [partial(papers.closed_form, graph) for graph in ("cora", "squirrel")],
    "published-flode": [partial(papers.published_flode, *row) for row in papers.PUBLISHED],
    "polynomial-error": [partial(papers.polynomial_error, graph) for graph in ("cora", "chameleon")],
    "filters": [partial(filters.against_pygsp, graph) for graph in ("tolokers", "grid-40k", "heavy-50k")],
    "compiled": [compiled.rows],
    "reading": [partial(reading.rows, share) for share in (0.1, 1)],
    "sharded": [sharded.rows],
}


def measure(suite, device, folder):
    rows = []
    for number, job in enumerate(SUITES[suite], 1):
        print(f"{suite}: {number} of {len(SUITES[suite])}", flush=True)
        rows += in_fresh_process(job, device)
    with (folder / f"{suite}.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--output", type=Path, default="build/speed", help="default: %(default)s")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    os.environ.pop("FMPGNN_CACHE", None)  # First calls must factorise.
    os.environ["PYTHONWARNINGS"] = "ignore:Sparse"
    args.output.mkdir(parents=True, exist_ok=True)
    for suite in args.suites or SUITES:
        measure(suite, args.device, args.output)
    for name, table in report.tables(args.output).items():
        print(f"\n## {name}\n\n{table}")
    print(f"\n## targets\n\n{targets.table(report.cells_of(args.output / 'defaults.csv'), args.device.type)}")
