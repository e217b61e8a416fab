"""Train each layer on each generated task, on one thread. Runs that the output holds are not repeated."""

import argparse
from itertools import product
from pathlib import Path

import torch

from benchmarks import runs
from benchmarks.defaults.reach import tasks, training
from benchmarks.defaults.reach.layers import LAYERS


def measure(task, layer, seed):
    graphs = tasks.parts(task)
    # A first step compiles kernels, which is no part of training.
    training.train(LAYERS[layer], task, graphs["train"][: training.BATCH_SIZE], epochs=1)
    torch.manual_seed(seed)
    network, seconds = training.train(LAYERS[layer], task, graphs["train"])
    scores = {part: round(training.score(network, graphs[part]), 3) for part in ("val", "test", "larger")}
    parameters = sum(parameter.numel() for parameter in network.parameters())
    return {"parameters": parameters, "seconds": round(seconds, 1)} | scores


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=tasks.TASKS, default=tasks.TASKS)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=LAYERS)
    parser.add_argument("--seeds", type=int, default=2, help="how many; default: %(default)s")
    parser.add_argument("--output", type=Path, default="build/reach/suite.csv", help="default: %(default)s")
    args = parser.parse_args(arguments)
    for seed, task, layer in product(range(args.seeds), args.tasks, args.layers):
        run = {"task": task, "layer": layer, "seed": seed}
        if not runs.is_done(args.output, **run):
            runs.record(args.output, run | measure(**run))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
