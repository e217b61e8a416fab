"""Which runs the scoreboard makes. A suite is a function, and the keyword arguments of each of its runs."""

from itertools import product

from benchmarks.defaults import bands, molecules, nodes, recommendation, tasks

BASELINES = ("MLP", "GCN", "GraphSAGE", "APPNP")
HEADLINE = (*BASELINES, "FramletConv")
OTHERS = ("WaveConv", "FrameletShrinkConv", "FMPODEBlock", "FLodeConv", "FMPmlp", "FMPode", "FLode")
FEATURES, WIDTHS = ("normalised", "raw"), (16, 64)
CITATION = ("cora", "citeseer", "pubmed")
# No default is chosen on these, so they show how far the choice carries.
HELD_OUT = ("cornell", "squirrel", "tolokers")
# The runs of the headline networks, and of the others.
RUNS = {
    "cora": (10, 5),
    "citeseer": (10, 5),
    "pubmed": (5, 2),
    "texas": (10, 10),
    "wisconsin": (10, 10),
    "cornell": (10, 10),
    "cornell-legacy": (10, 10),
    "chameleon": (10, 3),
    "squirrel": (5, 2),
    "film": (10, 3),
    "minesweeper": (5, 2),
    "tolokers": (3, 1),
}
# Its features are one-hot, so normalising changes nothing.
RAW_ONLY = "minesweeper"


def _grid(**axes):
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _nodes():
    for graph, counts in RUNS.items():
        features = ["raw"] if graph == RAW_ONLY else FEATURES
        for networks, count in zip((HEADLINE, OTHERS), counts, strict=True):
            yield from _grid(
                network=networks, graph=[graph], features=features, width=WIDTHS, run=range(count)
            )


def _depth():
    common = {"graph": ["cora"], "width": [64], "run": range(3), "depth": (2, 4, 8, 16, 32)}
    ours = ("APPNP", "FramletConv", "FMPmlp", "FMPode", "FLode")
    return _grid(network=["GCN"], features=FEATURES, **common) + _grid(
        network=ours, features=FEATURES[:1], **common
    )


def _on_raw_features(counts, width=(64,), **axes):
    """The grid of ``axes``, with ``counts[graph]`` runs on each graph."""
    return [
        run
        for graph, count in counts.items()
        for run in _grid(**axes, graph=[graph], features=["raw"], width=width, run=range(count))
    ]


SUITES = {
    "nodes": (nodes.classify, list(_nodes())),
    "depth": (nodes.classify, _depth()),
    "deep": (
        nodes.classify,
        _on_raw_features(
            {"demo": 3, "cora": 3, "wisconsin": 5},
            width=[32],
            network=("DeepFMP", "DeepFLode"),
            depth=(2, 8, 32),
        ),
    ),
    "optimisers": (
        nodes.classify,
        _on_raw_features(
            {"demo": 3, "cora": 3, "citeseer": 3, "chameleon": 3},
            network=("GraphSAGE, plain", "FramletConv, plain"),
            optimiser=[name for name in nodes.OPTIMISERS if name != nodes.STANDARD],
        ),
    ),
    "plain": (
        nodes.classify,
        _on_raw_features(
            {"texas": 10, "wisconsin": 10, "cornell": 10},
            width=WIDTHS,
            optimiser=("Adam 0.01", nodes.STANDARD),
            network=("MLP, plain", "GraphSAGE, plain", "FramletConv, plain"),
        ),
    ),
    "variants": (
        nodes.classify,
        _grid(
            network=("FramletConv, paper", "FMPode, psd"),
            graph=("cora", "citeseer", "texas"),
            features=FEATURES[:1],
            width=[16],
            run=range(10),
        ),
    ),
    "noise": (
        nodes.classify_noisy,
        _grid(
            network=("MLP", "GCN", "APPNP", "FramletConv", "FrameletShrinkConv", "FMPmlp", "FMPode"),
            kind=("edges", "features"),
            ratio=(0.25, 1.0, 2.0),
            run=range(3),
        ),
    ),
    "bands": (
        bands.classify,
        [
            run
            for graph, count in (("cora", 1), ("citeseer", 1), ("pubmed", 1), ("texas", 10), ("cornell", 10))
            for run in _grid(network=bands.TRANSFORMS, graph=[graph], run=range(count))
        ],
    ),
    "links": (tasks.predict_links, _grid(network=tasks.LAYERS, features=FEATURES, run=range(10))),
    "graphs": (
        tasks.classify_graphs,
        _grid(network=tasks.LAYERS, dataset=("MUTAG", "Cuneiform"), run=range(2 * tasks.FOLDS)),
    ),
    "recommendation": (
        recommendation.recommend,
        _grid(network=recommendation.LINEAR, activation=["none"], run=range(3))
        + _grid(network=recommendation.LAYERS, activation=recommendation.ACTIVATIONS, run=range(3)),
    ),
    "relations": (
        recommendation.recommend_by_relation,
        _grid(network=recommendation.RELATION_LAYERS, run=range(3)),
    ),
    "molecules": (molecules.regress, _grid(network=molecules.NETWORKS, run=range(3))),
}
