"""Run the declared search and score its winners, or repeat one of the papers' tables.

Each core takes one model on one graph at a time. Work that the output holds is not repeated.
"""

import argparse
import json
import multiprocessing
import os
from pathlib import Path

import torch

from benchmarks.tuned.declaration import FINAL_RUNS, SEARCHES
from benchmarks.tuned.published import PAPERS
from benchmarks.tuned.search import RESULTS, search
from fmpgnn.experiments import load_dataset, load_settings, train
from fmpgnn.experiments.settings import make_settings
from fmpgnn.experiments.settings.defaults import presets


def score(name, folder):
    """The test scores of a shipped preset, unless the folder has them."""
    path, settings = folder / f"{name}.json", presets()[name]["settings"]
    if path.exists():
        stored = json.loads(path.read_bytes())
        if make_settings(**load_settings(path)) != make_settings(**settings):
            path.unlink()  # That of a preset which the search has replaced.
        elif len(stored["runs"]) == FINAL_RUNS:
            return stored
    return train(runs=FINAL_RUNS, json=path, progress=False, **settings)


def _job(job):
    name, own, folder = job
    torch.set_num_threads(1)  # The thread count changes the rounding, and with it the figures.
    torch.set_flush_denormal(True)
    if own is not None:
        search(name.partition("_")[2], own)
    result = score(name, folder)
    return f"{name}: {result['test_mean']:.2f} ± {result['test_std']:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--graphs", nargs="+", choices=SEARCHES, default=SEARCHES, help="by default all")
    which.add_argument("--paper", choices=PAPERS, help="train this network's table anew, in build/tuned")
    parser.add_argument("--workers", type=int, help="by default one for each core")
    args = parser.parse_args()
    os.environ.pop("FMPGNN_CACHE", None)  # The seconds include the SVD.
    if args.paper:
        (folder := Path("build/tuned")).mkdir(parents=True, exist_ok=True)
        jobs = [(f"{args.paper}_{task}", None, folder) for task in PAPERS[args.paper]]
    else:
        jobs = [
            (f"{own['model']}_{task}", own, RESULTS) for task in args.graphs for own in SEARCHES[task].models
        ]
    for task in {name.partition("_")[2] for name, _, _ in jobs}:
        # So that no two workers process one dataset.
        load_dataset(task.partition("_")[0], split="geom-gcn" if "geom-gcn" in task else "public")
    with multiprocessing.get_context("spawn").Pool(args.workers, maxtasksperchild=1) as pool:
        for line in pool.imap_unordered(_job, jobs):
            print(line, flush=True)
