"""The search behind docs/results.md: its graphs, models, spaces, trials and seeds.

On a graph, every model gets the same trials: the start, and then draws from the space. A trial is scored on
validation nodes over the first ``runs`` runs, where run ``i`` takes split ``i`` and seed ``i``.
"""

import itertools
import random
from typing import NamedTuple

from fmpgnn.experiments.training.spaces import expand

SEED_OF_THE_DRAWS = 0
FINAL_RUNS = 10


class Search(NamedTuple):
    start: dict
    space: dict
    models: list[dict]  # Each with the settings that only it has. The GCN comes last.
    trials: int
    runs: int

    def draws(self):
        """What each trial changes of the start."""
        points = [
            dict(zip(self.space, point, strict=True)) for point in itertools.product(*self.space.values())
        ]
        others = [point for point in points if self.start | point != self.start]
        return [{}, *random.Random(SEED_OF_THE_DRAWS).sample(others, self.trials - 1)]


def rates(learning_rate, weight_decay, input_dropout, decoder_dropout):
    return dict(locals())


def epochs(num_epochs, patience, eval_every):
    return dict(locals())


def consistency(consistency, samples, temperature):
    return dict(locals(), node_dropout=0.5, select="loss", hidden_channels=32) | expand("features", "row-sum")


GCN, DEEP_GCN = {"model": "gcn"}, {"model": "deep-gcn"}
DEEP_FMP = {"model": "deep-fmp", "tol": 1e-2}
DEEP_WAVE = {"model": "deep-wave", "hops": 8}
DEEP_FLODE = {"model": "deep-flode", "bidirectional": False, "filter_decay": 0.0}
DIFFUSION = {"filter_rate": 0.0, "filter_decay": 0.0, "tol": 1e-2}
# With its source, the ODE averages diffusion over time, as GRAND averages hops.
ODE = DIFFUSION | {"model": "fmp-ode", "source": True}
MLP_UPDATE = DIFFUSION | {"model": "fmp-mlp", "update": "mlp", "channel_mixing": "d"}

CITATIONS = {
    "consistency": (0.7, 1.0, 1.5),
    "temperature": (0.3, 0.5),
    "input_dropout": (0.0, 0.3, 0.5),
    "decoder_dropout": (0.2, 0.5),
}
WEB = rates(0.01, 5e-3, 0.5, 0.5) | epochs(300, 100, 2) | {"hidden_channels": 128, "skip": False, "jk": "cat"}
FEW_NODES = {
    "weight_decay": (2e-3, 5e-3, 2e-2),
    "input_dropout": (0.2, 0.5, 0.8),
    "decoder_dropout": (0.0, 0.5, 0.7),
    "skip": (False, True),
    "select": ("score", "loss"),
}
# FaberNet's settings (Koke and Cremers 2024).
DIRECTED = {"lcc": True, "flow": "target_to_source", "degree_exponent": 0.25, "hidden_channels": 128}
DIRECTED |= {"norm": "unit_norm", "skip": False, "act_first": True, "optimizer": "AdamW", "averaging": 0.9}
BLOCKS = {"hidden_channels": 32, "norm": "batch_norm", "skip": True, "jk": "last", "averaging": 0.9}

SEARCHES = {
    "cora": Search(
        {"dataset": "cora", "averaging": 0.9}
        | consistency(1.0, 4, 0.5)
        | rates(0.01, 5e-4, 0.5, 0.5)
        | epochs(1500, 200, 2),
        CITATIONS,
        [ODE | {"time": 8.0}, GCN],
        trials=5,
        runs=2,
    ),
    "citeseer": Search(
        {"dataset": "citeseer", "averaging": 0.9}
        | consistency(0.7, 2, 0.3)
        | rates(0.01, 5e-4, 0.0, 0.2)
        | epochs(1000, 200, 2),
        CITATIONS,
        [ODE | {"time": 2.0}, MLP_UPDATE, GCN],
        trials=5,
        runs=2,
    ),
    "pubmed": Search(
        {"dataset": "pubmed"} | consistency(1.0, 2, 0.2) | rates(0.04, 5e-4, 0.0, 0.5) | epochs(400, 100, 2),
        {
            "learning_rate": (0.04, 0.1),
            "weight_decay": (5e-4, 1e-3),
            "input_dropout": (0.0, 0.3),
            "averaging": (0.0, 0.9),
        },
        [ODE | {"time": 6.0}, GCN],
        trials=5,
        runs=2,
    ),
    "texas": Search(
        {"dataset": "texas"} | WEB, FEW_NODES, [DEEP_FMP, DEEP_WAVE, DEEP_GCN], trials=6, runs=10
    ),
    "wisconsin": Search(
        {"dataset": "wisconsin"} | WEB, FEW_NODES, [DEEP_FMP, DEEP_WAVE, DEEP_GCN], trials=6, runs=10
    ),
    "film_lcc": Search(
        {
            "dataset": "film",
            "lcc": True,
            "num_layers": 1,
            "hidden_channels": 128,
            "averaging": 0.9,
            "select": "loss",
        }
        | rates(0.005, 1e-2, 0.5, 0.5)
        | epochs(200, 40, 2),
        {"weight_decay": (2e-3, 5e-3, 1e-2), "input_dropout": (0.0, 0.2, 0.5), "decoder_dropout": (0.5, 0.8)},
        [DEEP_FMP, DEEP_WAVE, DEEP_GCN],
        trials=5,
        runs=3,
    ),
    "chameleon_lcc": Search(
        {"dataset": "chameleon", "num_layers": 5, "jk": "cat"}
        | DIRECTED
        | rates(0.005, 1.0, 0.0, 0.0)
        | epochs(600, 150, 4),
        {"num_layers": (5, 7), "weight_decay": (1.0, 3.0), "input_dropout": (0.0, 0.35)},
        [DEEP_FLODE, DEEP_GCN],
        trials=4,
        runs=2,
    ),
    "squirrel_lcc": Search(
        {"dataset": "squirrel", "num_layers": 4, "jk": "max"}
        | DIRECTED
        | rates(0.01, 0.1, 0.0, 0.0)
        | epochs(500, 100, 4),
        {"jk": ("max", "cat"), "weight_decay": (0.1, 1.0), "input_dropout": (0.0, 0.5)},
        [DEEP_FLODE | {"order": 5}, DEEP_GCN],
        trials=4,
        runs=1,
    ),
    "minesweeper": Search(
        {"dataset": "minesweeper", "num_layers": 20}
        | BLOCKS
        | rates(0.02, 0.0, 0.0, 0.35)
        | epochs(800, 100, 5),
        {"num_layers": (15, 20), "hidden_channels": (32, 48), "decoder_dropout": (0.35, 0.5)},
        [DEEP_FLODE | {"order": 1, "exponent": 1.0}, DEEP_GCN],
        trials=3,
        runs=1,
    ),
    "tolokers": Search(
        {"dataset": "tolokers", "num_layers": 4} | BLOCKS | rates(0.02, 0.0, 0.0, 0.5) | epochs(700, 100, 5),
        {"num_layers": (3, 4), "decoder_dropout": (0.35, 0.5), "input_dropout": (0.0, 0.1)},
        [DEEP_FMP, DEEP_WAVE | {"hops": 4}, DEEP_GCN],
        trials=3,
        runs=1,
    ),
}
