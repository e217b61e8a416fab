"""Peptides-func: a wave network, a GCN under the same recipe, and counts of fragments, which have no reach.

Runs are kept in the output folder after every epoch, and the same command goes on from there. Test scores
are computed only with --final: settle the settings without it.
"""

import argparse
import copy
import functools
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.datasets import LRGBDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv

from benchmarks import runs
from benchmarks.data import data_folder, read_arrays, split_molecules
from benchmarks.pages import grouped, markdown, read
from benchmarks.tuned import fragments
from fmpgnn import WaveConv
from fmpgnn.files import atomic_write
from fmpgnn.models.deep import Stack

STORED = Path(__file__).parent / "results" / "peptides-final.csv"
PARTS = ("train", "val", "test")
# The benchmark's rules.
MAX_PARAMETERS, SEEDS = 500_000, 4
# A count enters the head as log(1 + count / this).
COUNT_SCALE = 10


class Recipe(NamedTuple):
    width: int = 64
    head_width: int = 256
    blocks: int = 3
    hops: int = 32
    dropout: float = 0.2
    epochs: int = 40
    batch_size: int = 32
    learning_rate: float = 0.002
    weight_decay: float = 0.05

    def __str__(self):
        return "-".join(map(str, self))


LAYERS = {
    "WaveConv": lambda recipe: WaveConv(recipe.width, hops=recipe.hops, root_weight=False),
    "GCNConv": lambda recipe: GCNConv(recipe.width, recipe.width),
}
MODELS = (*LAYERS, "fragments")


def load(folder):
    """Each part's molecules, from ``molecules/peptides-func.npz`` if that exists, and otherwise from PyG."""
    archive = folder / "molecules" / "peptides-func.npz"
    if not archive.exists():
        return {part: list(LRGBDataset(str(folder), "Peptides-func", part)) for part in PARTS}
    arrays = {name: array.long() for name, array in read_arrays(archive).items()}
    arrays["y"] = arrays["y"].unsqueeze(1)  # A row for each molecule, as PyG has it.
    return dict(zip(PARTS, split_molecules(arrays), strict=True))


def labels_of(molecules):
    return torch.cat([molecule.y for molecule in molecules]).float()


def average_precision(scores, labels):
    """The mean over the labels, in per cent. Tied scores share one threshold."""
    means = []
    for score, label in zip(scores.T, labels.T.bool(), strict=True):
        positives = score[label].sort().values
        claimed = len(score) - torch.searchsorted(score.sort().values, positives)
        found = len(positives) - torch.searchsorted(positives, positives)
        means.append((found / claimed).mean())
    return 100 * float(torch.stack(means).nanmean())


class Network(torch.nn.Module):
    """The blocks of ``DeepWave`` around any layer, soft counts over the atoms, and an MLP."""

    def __init__(self, layer, recipe, categories, num_labels):
        super().__init__()
        self.starts, self.num_features = categories.cumsum(0) - categories, int(categories.sum())
        width, wide = recipe.width, recipe.head_width
        self.blocks = Stack(
            (self.num_features, width, wide),
            functools.partial(layer, recipe),
            mixes=True,
            num_layers=recipe.blocks,
            norm="batch_norm",
            skip=True,
            act="gelu",
            act_first=False,
            jk="last",
            input_dropout=0.0,
            dropout=0.0,
            node_dropout=0.0,
        )
        hidden = [
            module
            for inputs in (2 * wide, wide)
            for module in (torch.nn.Linear(inputs, wide), torch.nn.GELU(), torch.nn.Dropout(recipe.dropout))
        ]
        self.head = torch.nn.Sequential(
            torch.nn.BatchNorm1d(2 * wide), *hidden, torch.nn.Linear(wide, num_labels)
        )

    def forward(self, batch):
        one_hot = torch.zeros(batch.num_nodes, self.num_features).scatter_(1, batch.x + self.starts, 1.0)
        atoms = self.blocks(one_hot, batch.edge_index).relu()
        # For a few dozen graphs, a dense product is several times quicker than a scatter.
        counts = F.one_hot(batch.batch, batch.num_graphs).T.float() @ atoms
        means = counts / batch.ptr.diff().unsqueeze(1)
        return self.head(torch.cat([means, (counts / COUNT_SCALE).log1p()], 1))

    @torch.no_grad()
    def scores(self, molecules):
        self.eval()
        return torch.cat([self(batch) for batch in DataLoader(molecules, 64)])


def train_epoch(network, loader, optimizer, schedule):
    network.train()
    for batch in loader:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(network(batch), batch.y.float()).backward()
        optimizer.step()
        schedule.step()


def fit_network(model, recipe, seed, parts, checkpoint):
    """The scoring function of the best validation epoch, the parameter count, and the CPU seconds."""
    torch.manual_seed(seed)
    categories = torch.cat([molecule.x for part in parts.values() for molecule in part]).amax(0) + 1
    network = Network(LAYERS[model], recipe, categories, parts["train"][0].y.size(1))
    if (parameters := sum(parameter.numel() for parameter in network.parameters())) > MAX_PARAMETERS:
        raise SystemExit(f"{model} has {parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}")
    loader = DataLoader(parts["train"], recipe.batch_size, shuffle=True)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=recipe.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, recipe.learning_rate, recipe.epochs * len(loader), pct_start=0.1
    )
    stateful = {"network": network, "optimizer": optimizer, "schedule": schedule}
    progress = {"epoch": 0, "seconds": 0.0, "best_score": -1.0}
    if checkpoint.exists():
        progress = torch.load(checkpoint)
        torch.set_rng_state(progress["generator"])
        for name, owner in stateful.items():
            owner.load_state_dict(progress[name])

    while progress["epoch"] < recipe.epochs:
        start = time.process_time()
        train_epoch(network, loader, optimizer, schedule)
        score = average_precision(network.scores(parts["val"]), labels_of(parts["val"]))
        if score > progress["best_score"]:
            progress |= {"best_score": score, "best_network": copy.deepcopy(network.state_dict())}
        progress["epoch"] += 1
        progress["seconds"] += time.process_time() - start
        progress |= {name: owner.state_dict() for name, owner in stateful.items()}
        with atomic_write(checkpoint) as file:
            torch.save(progress | {"generator": torch.get_rng_state()}, file)
        print(f"{model}, seed {seed}, epoch {progress['epoch']}: validation AP {score:.2f}", flush=True)
    network.load_state_dict(progress["best_network"])
    return network.scores, parameters, progress["seconds"]


def measure(model, recipe, seed, parts, folder, scored):
    if model == "fragments":
        start = time.process_time()
        scores, parameters = fragments.fit(parts["train"], labels_of(parts["train"]), seed), ""
        seconds = time.process_time() - start
    else:
        checkpoint = folder / f"{model}-{recipe}-{seed}.pt"
        scores, parameters, seconds = fit_network(model, recipe, seed, parts, checkpoint)
    precisions = {part: average_precision(scores(parts[part]), labels_of(parts[part])) for part in scored}
    return {"parameters": parameters, "seconds": round(seconds)} | {
        part: round(precision, 2) for part, precision in precisions.items()
    }


def _mean_and_deviation(values):
    return f"{np.mean(values):.1f} ± {np.std(values):.1f}" if len(values) > 1 else f"{values[0]:.1f}"


def table(path):
    """Means over the seeds, of the validation score and of any test score."""
    rows = read(path)
    columns = [name for name in ("val", "test") if name in rows[0]]
    lines = [
        [
            model,
            recipe,
            group[0]["parameters"],
            len(group),
            *(_mean_and_deviation([float(row[name]) for row in group]) for name in columns),
            f"{np.mean([float(row['seconds']) for row in group]) / 60:.1f}",
        ]
        for (model, recipe), group in grouped(rows, lambda row: (row["model"], row["recipe"])).items()
    ]
    titles = [{"val": "Validation AP", "test": "Test AP"}[name] for name in columns]
    return markdown(["", "Recipe", "Parameters", "Seeds", *titles, "CPU minutes a run"], lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--final", action="store_true", help=f"run {SEEDS} seeds, and score the test set")
    parser.add_argument("--output", type=Path, default="build/peptides", help="default: %(default)s")
    for name, default in Recipe._field_defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    args = parser.parse_args(arguments)
    recipe, parts = Recipe(*(getattr(args, name) for name in Recipe._fields)), load(data_folder())
    path = args.output / ("peptides-final.csv" if args.final else "peptides-trials.csv")
    scored = ("val", "test") if args.final else ("val",)
    for seed in range(SEEDS if args.final else 1):
        for model in args.models:
            run = {"model": model, "recipe": recipe if model in LAYERS else "", "seed": seed}
            if not runs.is_done(path, **run):
                runs.record(path, run | measure(model, recipe, seed, parts, args.output, scored))
    print(table(path))


if __name__ == "__main__":
    main()
