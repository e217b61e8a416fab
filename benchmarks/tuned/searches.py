"""The searches behind the presets of docs/results.md, with their budgets. They read no test label.

python benchmarks/search.py [NAME ...] writes the named presets, or all. Finished trials wait in build/.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import torch

from fmpgnn.experiments import tune
from fmpgnn.experiments.settings import make_settings
from fmpgnn.experiments.settings.defaults import task_name
from fmpgnn.experiments.storage import results
from fmpgnn.experiments.training.spaces import expand

ROOT = Path(__file__).parents[1]


class Search(NamedTuple):
    start: dict
    names: str
    trials: int
    runs: int


def rivals(start, names, trials, runs, *models):
    """Each model gets the same start, names and budget, beside the settings that only it has."""
    return [Search(start | own, names, trials, runs) for own in models]


def rates(learning_rate, weight_decay, input_dropout, decoder_dropout):
    return dict(locals())


def epochs(num_epochs, patience, eval_every):
    return dict(locals())


def consistency(consistency, samples, temperature):
    return dict(locals(), node_dropout=0.5, select="loss", hidden_channels=32) | expand("features", "row-sum")


GCN, DEEP_GCN = {"model": "gcn"}, {"model": "deep-gcn"}
DEEP_FMP = {"model": "deep-fmp", "tol": 1e-2}
DEEP_FLODE = {"model": "deep-flode", "bidirectional": False}
ONE_HOP = DEEP_FLODE | {"order": 1, "exponent": 1.0}
FROZEN = {"filter_rate": 0.0, "filter_decay": 0.0, "tol": 1e-2}
ODE, SOURCED = FROZEN | {"model": "fmp-ode"}, FROZEN | {"model": "fmp-ode", "source": True}
PAPER_MLP = FROZEN | {"model": "fmp-mlp", "paper": True, "channel_mixing": "d"}

CORA = {"dataset": "cora"} | consistency(1.0, 4, 0.5) | rates(0.01, 5e-4, 0.5, 0.5) | epochs(1200, 200, 2)
CITESEER = (
    {"dataset": "citeseer"} | consistency(1.0, 2, 0.3) | rates(0.01, 5e-4, 0.2, 0.2) | epochs(1000, 200, 2)
)
PUBMED = {"dataset": "pubmed"} | consistency(1.0, 2, 0.2) | rates(0.04, 5e-4, 0.0, 0.5) | epochs(400, 100, 2)
PUBMED |= {"hidden_channels": 16}
FEW_LABELS = "consistency temperature node_dropout decoder_dropout"

WEBKB = rates(0.01, 5e-3, 0.5, 0.5) | epochs(300, 100, 2) | {"hidden_channels": 128}
SMALL = "learning_rate weight_decay input_dropout decoder_dropout select skip jk"
FILM = {"dataset": "film", "lcc": True, "num_layers": 1, "averaging": 0.9}
FILM |= rates(0.005, 1e-2, 0.2, 0.5) | epochs(200, 40, 2)

WIKIPEDIA = {"lcc": True, "num_layers": 4, "skip": False, "jk": "cat", "act_first": True, "averaging": 0.9}
WIKIPEDIA |= expand("features", "column-length") | {"degree_exponent": 0.25}
DIRECTED = WIKIPEDIA | {"flow": "target_to_source", "norm": "unit_norm"} | rates(0.01, 0.0, 0.0, 0.0)
UNDIRECTED = WIKIPEDIA | {"undirected": True, "reverse_edges": "sum", "norm": "batch_norm"}
UNDIRECTED |= rates(0.01, 0.0, 0.35, 0.0)
CHAMELEON, SQUIRREL = (
    {"dataset": "chameleon"} | epochs(400, 100, 2),
    {"dataset": "squirrel"} | epochs(400, 100, 4),
)
STACKS = "degree_exponent learning_rate input_dropout"

BLOCKS = {"hidden_channels": 32, "norm": "batch_norm", "skip": True, "jk": "last", "averaging": 0.9}
MINESWEEPER = (
    BLOCKS | {"dataset": "minesweeper", "num_layers": 12} | rates(0.02, 0.0, 0.0, 0.35) | epochs(800, 200, 5)
)
TOLOKERS = (
    BLOCKS | {"dataset": "tolokers", "num_layers": 3} | rates(0.01, 0.0, 0.0, 0.2) | epochs(400, 100, 5)
)

# The fLode authors' settings. Their SVD of film would take hours.
AUTHORS = {"model": "flode", "paper": True, "lcc": True, "averaging": 0.9}
SUMMED = {"undirected": True, "reverse_edges": "sum"}
WIDE = AUTHORS | {"dataset": "film", "hidden_channels": 256, "num_layers": 1, "encoder_layers": 3}
WIDE |= {"solver": "polynomial", "order": 3} | rates(0.001, 5e-4, 0.0, 0.1) | epochs(300, 20, 2)
HALVED = AUTHORS | SUMMED | {"dataset": "squirrel", "num_layers": 6, "sparsity": 0.5}
HALVED |= expand("features", "column-length") | rates(0.0025, 5e-4, 0.15, 0.1) | epochs(600, 60, 4)
FOUR_STEPS = AUTHORS | SUMMED | {"dataset": "chameleon", "num_layers": 4}
FOUR_STEPS |= expand("features", "column-length") | rates(0.005, 1e-3, 0.0, 0.0) | epochs(400, 60, 3)

SEARCHES = [
    *rivals(CORA, FEW_LABELS, 10, 1, ODE | {"time": 5.0}, GCN),
    *rivals(CITESEER, FEW_LABELS, 10, 1, SOURCED | {"time": 2.0}, GCN),
    *rivals(PUBMED, FEW_LABELS, 8, 1, SOURCED | {"time": 10.0}, GCN),
    *rivals(WEBKB | {"dataset": "texas"}, SMALL, 16, 10, DEEP_FMP, DEEP_GCN),
    *rivals(WEBKB | {"dataset": "wisconsin"}, SMALL, 16, 10, DEEP_FMP, DEEP_GCN),
    *rivals(FILM, SMALL, 12, 2, DEEP_FMP, DEEP_GCN),
    *rivals(DIRECTED | CHAMELEON, STACKS, 10, 2, DEEP_FLODE, DEEP_GCN),
    *rivals(UNDIRECTED | CHAMELEON, STACKS, 8, 2, DEEP_FLODE | {"order": 7}, DEEP_GCN),
    *rivals(DIRECTED | SQUIRREL, STACKS, 6, 1, DEEP_FLODE | {"order": 7}, DEEP_GCN),
    *rivals(UNDIRECTED | SQUIRREL, STACKS, 4, 1, DEEP_FLODE | {"order": 7}, DEEP_GCN),
    *rivals(MINESWEEPER, "decoder_dropout", 3, 1, ONE_HOP, DEEP_GCN),
    *rivals(TOLOKERS, "learning_rate decoder_dropout jk", 5, 1, DEEP_FMP, ONE_HOP, DEEP_GCN),
    Search(CITESEER | PAPER_MLP, FEW_LABELS, 6, 1),
    Search(PUBMED | PAPER_MLP | {"num_layers": 3}, "learning_rate consistency", 5, 1),
    Search(FOUR_STEPS, "input_dropout decoder_dropout weight_decay", 10, 2),
    *(Search(start, "", 1, 1) for start in (WIDE, WIDE | SUMMED, HALVED)),
]


# A second stage starts from the first one's winner, with these changes, names, trials and runs.
RATES = "learning_rate weight_decay input_dropout"
WIDER = {"hidden_channels": 128, "num_epochs": 500}
SECOND_STAGES = {
    "cora": ({"num_epochs": 1500, "averaging": 0.9}, RATES, 8, 2),
    "citeseer": ({"averaging": 0.9}, RATES, 8, 2),
    "pubmed": ({"hidden_channels": 32, "samples": 4}, "learning_rate weight_decay select", 6, 2),
    "film_lcc": ({"select": "loss", "hidden_channels": 128}, RATES + " decoder_dropout features", 20, 3),
    "chameleon_lcc": (WIDER, "num_layers input_dropout degree_exponent", 8, 3),
    "chameleon_undirected_lcc": (WIDER, "num_layers input_dropout decoder_dropout", 6, 3),
    "tolokers": ({"num_layers": 4}, "input_dropout weight_decay norm", 5, 1),
}


def searched(name, search):
    return tune(
        start=make_settings(**search.start).to_json(),
        search=search.names.split(),
        trials=search.trials,
        runs=search.runs,
        study=ROOT / "build" / "studies" / f"{name}.db",
        progress=False,
    )


def run(name, search):
    preset, stage = searched(name, search), SECOND_STAGES.get(name.partition("_")[2])
    if stage is not None and not search.start.get("paper"):
        changes, *budget = stage
        first, preset = preset, searched(name, Search(preset["settings"] | changes, *budget))
        preset["trials"] += first["trials"]
        preset["searched"] = list(dict.fromkeys(first["searched"] + preset["searched"]))
    # The GCN's shipped presets, without node dropout, validate better than what it finds here.
    if not name.startswith("gcn_"):
        (ROOT / "src/fmpgnn/experiments/presets" / f"{name}.json").write_bytes(results.encoded(preset))
    print(f"{name}: {preset['val_mean']:.2f}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    by_name = {task_name(make_settings(**search.start)): search for search in SEARCHES}
    for name in sys.argv[1:] or by_name:
        run(name, by_name[name])
