"""Run the scoreboard, and add each run to its suite's CSV file. Runs that the file holds are not repeated."""

import argparse
import csv
import multiprocessing
import os
from pathlib import Path

import torch
from torch_geometric import seed_everything
from tqdm import tqdm

from benchmarks.defaults.nodes import load
from benchmarks.defaults.report import tables
from benchmarks.defaults.suites import HELD_OUT, SUITES


def _run(job):
    suite, arguments = job
    torch.set_num_threads(1)
    seed_everything(arguments["run"])
    val, test = SUITES[suite][0](**arguments)
    return suite, arguments | {"val": round(val, 2), "test": round(test, 2)}


def _missing(suite, folder):
    path, runs = folder / f"{suite}.csv", SUITES[suite][1]
    if not path.exists():
        path.write_text(",".join([*runs[0], "val", "test"]) + "\n", encoding="utf-8")
    with path.open(encoding="utf-8", newline="") as file:
        done = {tuple(row[:-2]) for row in csv.reader(file)}
    return [(suite, run) for run in runs if tuple(map(str, run.values())) not in done]


def measure(suites, folder, final, workers):
    jobs = [job for suite in suites for job in _missing(suite, folder)]
    jobs = [job for job in jobs if final or job[1].get("graph") not in HELD_OUT]
    for graph in {arguments.get("graph", "cora") for _, arguments in jobs}:
        load(graph)  # So that no two workers process one dataset.
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        for suite, row in tqdm(pool.imap_unordered(_run, jobs), total=len(jobs), disable=None):
            with (folder / f"{suite}.csv").open("a", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow(row.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument(
        "--final", action="store_true", help="run the held-out graphs too, and print test scores"
    )
    parser.add_argument("--output", type=Path, default="build/defaults", help="default: %(default)s")
    parser.add_argument("--workers", type=int, help="runs at a time; by default one for each core")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    os.environ["PYTHONWARNINGS"] = "ignore:Sparse"
    args.output.mkdir(parents=True, exist_ok=True)
    measure(args.suites or SUITES, args.output, args.final, args.workers)
    for name, table in tables(args.output, "test" if args.final else "val").items():
        print(f"\n## {name}\n\n{table}")
