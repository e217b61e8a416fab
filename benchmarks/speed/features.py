"""Each feature of the library, beside the other ways to compute it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch_geometric.utils import degree, scatter

from benchmarks.speed import baselines
from fmpgnn import (
    FLodeConv,
    FMPODEBlock,
    Framelets,
    FrameletShrinkConv,
    FramletConv,
    dirichlet_energy,
    framelet_pool,
)
from fmpgnn.fractional import powers

# Past these sizes an alternative is hopeless, or would not fit in memory.
MAX_MULTIPLIED_OUT_NODES = {"sparse": 4_000, "dense": 1_000}
MAX_SVD_NODES = 6_000
MAX_KEPT_NUMBERS = 2**31

# The alternatives implement the papers' layers.
paper_conv = partial(FramletConv, bank="haar", mixing="full")
paper_shrink = partial(FrameletShrinkConv, init="identity", levels=2, dilation=0.0)
paper_flode = partial(FLodeConv, init="normal")


class Alternative(NamedTuple):
    name: str
    set_up: Callable  # Prepares the graph, and returns the function of x.
    fits: bool = True
    trains: bool = True


class Case(NamedTuple):
    ours: Callable  # Of x and the graph.
    x: torch.Tensor
    parameters: list
    alternatives: list[Alternative]


def _signal(data, width, *bands):
    return torch.randn(*bands, data.num_nodes, width, device=data.edge_index.device)


def _placed(layer, data):
    """``layer`` on the graph's device, and away from its start, as after some training."""
    for parameter in layer.parameters():
        parameter.data += (
            0.1 * torch.randn_like(parameter) / (parameter.size(1) ** 0.5 if parameter.dim() == 3 else 1)
        )
    return layer.to(data.edge_index.device)


def _layer_case(layer, x, alternatives):
    return Case(layer, x, list(layer.parameters()), alternatives)


def _on_matrix(name, data, function, **options):
    def set_up():
        return partial(function, baselines.normalized(data.edge_index, data.num_nodes))

    return Alternative(name, set_up, **options)


def _on_operators(data, table, function, fits=True):
    def set_up(dense):
        matrix = baselines.normalized(data.edge_index, data.num_nodes)
        return partial(function, baselines.MultipliedOut(matrix, table, dense))

    return [
        Alternative(
            f"multiplied out, {form}", partial(set_up, form == "dense"), fits and data.num_nodes <= limit
        )
        for form, limit in MAX_MULTIPLIED_OUT_NODES.items()
    ]


def conv(data, width):
    layer, x = _placed(paper_conv(width), data), _signal(data, width)
    table = layer.frame.fit_passes().like(x)

    def update(x, filtered):
        return x + (filtered + layer.bias).relu_()

    def by_order(matrix, x, step=baselines.stored_step):
        return update(x, baselines.mix_by_order(matrix, x, table, layer.theta, step))

    def by_band(matrix, x):
        return update(x, baselines.mix(baselines.analyze(matrix, x, table), layer.theta))

    alternatives = [
        _on_matrix("sparse.mm", data, by_order),
        _on_matrix("sparse.mm by band", data, by_band),
        _on_matrix(
            "plain sparse.mm", data, partial(by_order, step=baselines.plain_step), fits=x.numel() < 2**25
        ),
        *_on_operators(data, table, lambda ops, x: update(x, baselines.mix(ops.analyze(x), layer.theta))),
    ]
    return _layer_case(layer, x, alternatives)


def narrowing_conv(data, width):
    """To a quarter of the width, so that all contenders mix first and filter the narrow side."""
    layer, x = _placed(paper_conv(width, width // 4), data), _signal(data, width)
    table = layer.frame.fit_passes().like(x)

    def through(synthesize, x):
        return torch.addmm((synthesize(x @ layer.theta) + layer.bias).relu_(), x, layer.skip.T)

    alternatives = [
        _on_matrix(
            "sparse.mm",
            data,
            lambda matrix, x: through(partial(baselines.synthesize, matrix, table=table), x),
        ),
        *_on_operators(data, table, lambda ops, x: through(ops.synthesize, x)),
    ]
    return _layer_case(layer, x, alternatives)


def shrink(data, width):
    layer, x = _placed(paper_shrink(width, width), data), _signal(data, width)
    table = layer.framelets.frame.fit_bands().like(x)

    def through(analyze, synthesize, x):
        low, high = (analyze(F.linear(x, layer.weight)) * layer.gain.unsqueeze(1)).split([1, 2])
        return synthesize(torch.cat([low, F.softshrink(high, layer.threshold)])) + layer.bias

    def polynomial(matrix, x):
        analyze, synthesize = (
            partial(f, matrix, table=table) for f in (baselines.analyze, baselines.synthesize)
        )
        return through(analyze, synthesize, x)

    alternatives = [
        _on_matrix("sparse.mm", data, polynomial),
        *_on_operators(data, table, lambda ops, x: through(ops.analyze, ops.synthesize, x)),
    ]
    return _layer_case(layer, x, alternatives)


def _torchdiffeq(block, data, x, table, evaluations, *solver):
    def polynomial(matrix, x):
        return baselines.solve(lambda y: baselines.mix_by_order(matrix, y, table, block.theta), x, *solver)

    def operators(ops, x):
        return baselines.solve(lambda y: baselines.mix(ops.analyze(y), block.theta), x, *solver)

    fits = evaluations * (len(table) + 4) * x.numel() < MAX_KEPT_NUMBERS
    return [
        _on_matrix("torchdiffeq", data, polynomial, fits=fits),
        *_on_operators(data, table, operators, fits and data.num_nodes < 1000),
    ]


def ode(data, width, mixing):
    """The closed form at T = 4. The alternative is rk4 in eight steps, which is faster than dopri5."""
    block, x = _placed(FMPODEBlock(width, time=4.0, mixing=mixing), data), _signal(data, width)
    alternatives = _torchdiffeq(block, data, x, block.frame.fit_passes().like(x), 32, 4.0, "rk4", 0.5)
    return _layer_case(block, x, alternatives)


def flode_svd(data, width):
    """Two steps on real input."""
    largest = data.num_nodes if data.batch is None else int(data.batch.bincount().max())
    if largest > MAX_SVD_NODES:
        return None
    layer = _placed(paper_flode(width, steps=2, alpha=0.7), data)

    def set_up():
        factors = baselines.dense_svd(data.edge_index, data.num_nodes, data.batch)
        return lambda x: baselines.flode_steps(layer, x, partial(baselines.svd_power, factors, layer.alpha))

    return _layer_case(layer, _signal(data, width), [Alternative("dense SVD", set_up)])


def flode_polynomial(data, width):
    """One step on real input."""
    layer, x = (
        _placed(paper_flode(width, steps=1, alpha=0.7, solver="polynomial"), data),
        _signal(data, width),
    )
    nodes, transform = (table.like(x) for table in powers.odd_transform(layer.order))

    def power(matrices, x):
        coefficients = transform @ nodes**layer.alpha
        return baselines.clenshaw(*matrices, [term for c in coefficients for term in (None, c * x)])

    def set_up():
        matrices = baselines.directed_normalized(data.edge_index, data.num_nodes)
        return lambda x: baselines.flode_steps(layer, x, partial(power, matrices))

    return _layer_case(layer, x, [Alternative("sparse.mm", set_up)])


def transform(data, width, direction):
    framelets, analyzes = Framelets(), direction == "analyze"
    x = _signal(data, width) if analyzes else _signal(data, width, framelets.frame.num_bands)
    table = framelets.frame.fit_bands().like(x)

    def pygsp():
        return baselines.pygsp_transform(data.edge_index, data.num_nodes, framelets)[0 if analyzes else 1]

    alternatives = [
        _on_matrix("sparse.mm", data, partial(getattr(baselines, direction), table=table)),
        *_on_operators(data, table, getattr(baselines.MultipliedOut, direction)),
        Alternative("PyGSP", pygsp, fits=x.is_cpu and data.num_nodes * width < 2**22, trains=False),
    ]
    return Case(getattr(framelets, direction), x, [], alternatives)


def pool(data, width, reduce):
    x, batch = _signal(data, width), data.batch
    table = Framelets().frame.fit_bands().like(x)

    def read_out(bands):
        bands, how = (bands.square(), "sum") if reduce == "energy" else (bands, reduce)
        if batch is None:
            return getattr(bands, how)(1).view(1, -1)
        return torch.cat([scatter(band, batch, dim_size=data.num_graphs, reduce=how) for band in bands], 1)

    alternatives = [
        _on_matrix("sparse.mm", data, lambda matrix, x: read_out(baselines.analyze(matrix, x, table))),
        *_on_operators(data, table, lambda ops, x: read_out(ops.analyze(x))),
    ]
    return Case(partial(framelet_pool, batch=batch, reduce=reduce), x, [], alternatives)


def energy(data, width, smooth):
    """On smooth signals the trace loses its digits, which leaves only the sum over edges."""
    x, (source, target) = _signal(data, width), data.edge_index
    if smooth:
        x = 1e-3 * x + (degree(source[source != target], data.num_nodes) + 1).sqrt().unsqueeze(1)

    def trace(matrix, x):
        return -torch.dot(x.flatten(), baselines.stored_step(matrix, matrix, x, x).flatten())

    def over_edges():
        scale = (degree(source[source != target], data.num_nodes) + 1).rsqrt().unsqueeze(1)
        ends = data.edge_index[:, source < target]
        return lambda x: F.mse_loss(*map(partial((x * scale).index_select, 0), ends), reduction="sum")

    alternatives = [Alternative("sum over edges", over_edges, 4 * data.num_edges * width < MAX_KEPT_NUMBERS)]
    alternatives += [] if smooth else [_on_matrix("sparse.mm", data, trace)]
    return Case(dirichlet_energy, x, [], alternatives)


FEATURES = {
    "FramletConv": conv,
    "FramletConv, narrowing": narrowing_conv,
    "FrameletShrinkConv": shrink,
    "FMPODEBlock, diagonal": partial(ode, mixing="diagonal"),
    "FMPODEBlock, full": partial(ode, mixing="full"),
    "FLodeConv, SVD": flode_svd,
    "FLodeConv, polynomial": flode_polynomial,
    "analyze": partial(transform, direction="analyze"),
    "synthesize": partial(transform, direction="synthesize"),
    "framelet_pool, mean": partial(pool, reduce="mean"),
    "framelet_pool, energy": partial(pool, reduce="energy"),
    "dirichlet_energy, rough": partial(energy, smooth=False),
    "dirichlet_energy, smooth": partial(energy, smooth=True),
}
