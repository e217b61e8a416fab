"""The peak memory of one training step of WaveConv on a grid of a million nodes, by its hops."""

import argparse
from itertools import product
from pathlib import Path

import torch

from benchmarks import runs
from benchmarks.speed import graphs
from benchmarks.speed.timing import watched
from fmpgnn import WaveConv, prepare

SIDE, CHANNELS = 1000, 64


def peak_mib(x, graph, hops, weights):
    layer = WaveConv(CHANNELS, hops=hops)
    weight = torch.ones(graph.edge_index.size(1), requires_grad=True) if weights == "learned" else None
    inputs = [x, *layer.parameters(), *([] if weight is None else [weight])]
    with torch.no_grad():
        layer(x, graph)  # The graph's operator is built once, and belongs to no step.
    return watched(lambda: torch.autograd.grad(layer(x, graph, weight).square().sum(), inputs)).mib


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="build/reach/memory.csv", help="default: %(default)s")
    output = parser.parse_args().output
    x, graph = torch.randn(SIDE**2, CHANNELS, requires_grad=True), prepare(graphs.grid(SIDE, SIDE).edge_index)
    for weights, hops in product(("fixed", "learned"), (8, 32, 64)):
        run = {"weights": weights, "hops": hops}
        if not runs.is_done(output, **run):
            runs.record(output, run | {"mib": round(peak_mib(x, graph, **run))})
