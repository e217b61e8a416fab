"""Time features on graphs: one cell for each width and mode, with a row for each contender."""

from functools import partial

import torch

from benchmarks.speed import graphs
from benchmarks.speed.features import FEATURES
from benchmarks.speed.timing import race

WIDTH = 64
WIDTHS = (16, WIDTH)
MODES = ("inference", "training")
OURS = "fmpgnn"
GRAPHS = ("texas", "cora", "batch", "squirrel", "tolokers", "grid-40k", "heavy-50k")
MILLIONS = ("grid-1M", "heavy-1M")


def rows(readings, **cell):
    for name, (seconds, mib) in readings.items():
        yield cell | {"contender": name, "ms": float(f"{seconds * 1e3:.4g}"), "mib": round(mib, 1)}


def training_step(function, x, parameters, upstream):
    """Forward and backward, with gradients for the input and all parameters."""
    x = x.detach().requires_grad_()
    for parameter in parameters:
        parameter.grad = None
    function(x).backward(upstream)


def _readings(case, data):
    """One race for each mode."""
    others = [other for other in case.alternatives if other.fits]
    functions = {OURS: lambda x: case.ours(x, data.edge_index)} | {
        other.name: other.set_up() for other in others
    }
    with torch.no_grad():
        upstream = torch.randn_like(functions[OURS](case.x))
    yield race({name: partial(torch.no_grad()(function), case.x) for name, function in functions.items()})
    trained = [OURS, *(other.name for other in others if other.trains)]
    yield race(
        {name: partial(training_step, functions[name], case.x, case.parameters, upstream) for name in trained}
    )


def cells(graph, device):
    data = graphs.load(graph).to(device)
    for width in WIDTHS:
        for feature, build in FEATURES.items():
            if (case := build(data, width)) is not None:
                for mode, readings in zip(MODES, _readings(case, data), strict=True):
                    yield from rows(readings, feature=feature, graph=graph, channels=width, mode=mode)
