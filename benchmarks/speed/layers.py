"""The layers at their defaults beside PyG's, and an epoch of ``fmpgnn train``."""

import itertools
from functools import partial

import torch
from torch_geometric.nn import APPNP, ChebConv, GCNConv

from benchmarks.speed import baselines, graphs, matrix
from benchmarks.speed.features import MAX_SVD_NODES
from benchmarks.speed.matrix import WIDTH, rows, training_step
from benchmarks.speed.timing import once, race
from fmpgnn import FLodeConv, FMPODEBlock, FrameletShrinkConv, FramletConv, WaveConv
from fmpgnn.experiments import load_dataset, train

GRAPHS = (*matrix.GRAPHS, "chains", "points-300k", *matrix.MILLIONS)
# PyG's layers keep one message for each edge and hop. Past this many numbers, that outgrows a small machine.
MAX_CPU_MESSAGES = 2**27


def _layers(data):
    """Each layer, and the form of the graph that it takes."""
    ours = {
        "FramletConv": FramletConv(WIDTH),
        "FramletConv, order 32": FramletConv(WIDTH, order=32),
        "FrameletShrinkConv": FrameletShrinkConv(WIDTH, WIDTH),
        "FMPODEBlock": FMPODEBlock(WIDTH),
        "WaveConv": WaveConv(WIDTH),
    }
    if data.num_nodes <= MAX_SVD_NODES:
        ours["FLodeConv"] = FLodeConv(WIDTH)
    theirs = {
        "ChebConv": ChebConv(WIDTH, WIDTH, ours["FramletConv"].order + 1),
        "APPNP": APPNP(12, 0.1, cached=True),
        "GCNConv": GCNConv(WIDTH, WIDTH, cached=True),
    }
    if data.edge_index.is_cuda:  # On a CPU, one step of it takes up to ten seconds.
        theirs["ChebConv, 24 hops"] = ChebConv(WIDTH, WIDTH, 25)
    elif data.num_edges * WIDTH > MAX_CPU_MESSAGES:
        theirs = {}
    adj_t = baselines.normalized(data.edge_index, data.num_nodes)
    one_hop = {"GCNConv on adj_t": (GCNConv(WIDTH, WIDTH, normalize=False), adj_t)}
    return {name: (layer, data.edge_index) for name, layer in (ours | theirs).items()} | one_hop


def _step(layer, graph, x, upstream):
    training_step(lambda x: layer(x, graph), x, list(layer.parameters()), upstream)


def steps(graph, device):
    data = graphs.load(graph).to(device)
    signals = torch.randn(2, data.num_nodes, WIDTH, device=device).unbind()
    contenders = {
        name: partial(_step, layer.to(device), edges, *signals)
        for name, (layer, edges) in _layers(data).items()
    }
    for step in contenders.values():
        step()
    yield from rows(race(contenders), feature="defaults", graph=graph, channels=WIDTH, mode="training")


def new_batches(name, device):
    """A step on a batch that the layer has not seen, so that preparing it counts."""
    batches = [graphs.GENERATED[name](seed=seed).to(device) for seed in range(4)]
    signals = [torch.randn(2, batch.num_nodes, WIDTH, device=device) for batch in batches]

    def step(layer, turns):
        batch, (x, upstream) = next(turns)
        _step(layer, batch.edge_index.clone(), x, upstream)

    layers = [GCNConv(WIDTH, WIDTH), FramletConv(WIDTH), FMPODEBlock(WIDTH)]
    contenders = {
        type(layer).__name__: partial(
            step, layer.to(device), itertools.cycle(zip(batches, signals, strict=True))
        )
        for layer in layers
    }
    for contender in contenders.values():
        contender()
    times = {f"`{layer}`": f"{reading.seconds * 1e3:.1f}" for layer, reading in race(contenders).items()}
    yield {"Graphs": name} | times


def epochs(device):
    """The time of 300 epochs less that of 100, so that loading and preparing cancel."""
    data = load_dataset("cora")
    for model in ("fmp-ode", "fmp-mlp", "flode", "gcn"):
        run = partial(train, data, model=model, runs=1, patience=300, device=device, progress=False)
        _, short, long = (once(partial(run, num_epochs=count)) for count in (1, 100, 300))
        yield {"`--model`": f"`{model}`", "Epoch, ms": f"{(long - short) * 5:.1f}"}
