"""Recommendation on LastFM, from learned embeddings on one graph of users and items."""

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric import nn as pyg
from torch_geometric.utils import to_undirected

from benchmarks.data import data_folder
from benchmarks.defaults import rivals
from benchmarks.defaults.nodes import best_epoch
from benchmarks.defaults.tasks import Embedding
from fmpgnn import FMPODEBlock, FramletConv, prepare

WIDTH, SAMPLES, TOP = 32, 8192, 20
STEPS, STEPS_BETWEEN_SCORES = 150, 25


class NoGraph(torch.nn.Module):
    def forward(self, x, edges):
        return x


class LightGCN(torch.nn.Module):
    """The mean of the embeddings and their two propagations, as in PyG's model of this name."""

    def __init__(self):
        super().__init__()
        self.layer = rivals.LGConv()

    def forward(self, x, edges):
        once = self.layer(x, edges)
        return (x + once + self.layer(once, edges)) / 3


LAYERS = {"GCN": rivals.GCNConv, "GraphSAGE": rivals.SAGEConv, "FramletConv": FramletConv}
ACTIVATIONS = {"none": torch.nn.Identity(), "ReLU": torch.relu}
# These have no place for an activation.
LINEAR = {
    "No graph": NoGraph,
    "LightGCN": LightGCN,
    "FMPODEBlock": lambda: FMPODEBlock(WIDTH),
    "FMPODEBlock, source": lambda: FMPODEBlock(WIDTH, source=True),
}


USES, USED_BY = ("user", "plays", "artist"), ("artist", "played_by", "user")
RELATION_LAYERS = {
    "SAGEConv": lambda: pyg.SAGEConv(WIDTH, WIDTH),
    "FramletConv": lambda: FramletConv((WIDTH, WIDTH), WIDTH, add_self_loops=False),
    "FMPODEBlock": lambda: FMPODEBlock((WIDTH, WIDTH), add_self_loops=False),
}


class TwoTypes(torch.nn.Module):
    """Two ``HeteroConv`` with a ReLU between them, each with a layer for either direction of ``pairs``."""

    def __init__(self, network, pairs, num_users):
        super().__init__()
        self.edges, self.num_users = {USES: pairs, USED_BY: pairs.flip(0)}, num_users
        self.first, self.second = (
            pyg.HeteroConv({relation: RELATION_LAYERS[network]() for relation in self.edges})
            for _ in range(2)
        )

    def forward(self, x, _):
        x = self.first({"user": x[: self.num_users], "artist": x[self.num_users :]}, self.edges)
        x = self.second({kind: rows.relu() for kind, rows in x.items()}, self.edges)
        return torch.cat([x["user"], x["artist"]])


def _encoder(network, activation):
    if network in LINEAR:
        return LINEAR[network]()
    return Embedding(LAYERS[network], WIDTH, WIDTH, WIDTH, act=ACTIVATIONS[activation])


def _pairs(part):
    """Users and items as two rows, each counted from 0."""
    path = data_folder() / "lastfm" / f"{part}.txt"
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; docs/scoreboard.md says where LastFM comes from")
    return torch.from_numpy(np.loadtxt(path, dtype=np.int64, usecols=(0, 1))).T - 1


def recall(margins, known, wanted, top=TOP):
    """The percentage of a user's ``wanted`` items among the ``top`` not ``known``, as a mean over users."""
    best = margins.index_put(tuple(known), torch.tensor(-torch.inf)).topk(top).indices
    users, items = wanted
    hits = (best[users] == items[:, None]).any(1)
    return 100 * float((hits / users.bincount()[users]).sum()) / len(users.unique())


def recommend(network, activation, run, steps=STEPS, *, types=1):
    """Recall@20 under the BPR loss. A random eighth of the training pairs validates, outside the graph."""
    seen, test = _pairs("train"), _pairs("test")
    num_users, num_items = (torch.cat([seen, test], 1).amax(1) + 1).tolist()
    seen = seen[:, torch.randperm(seen.size(1), generator=torch.Generator().manual_seed(run))]
    val, train = seen.tensor_split([seen.size(1) // 8], 1)
    edges = torch.stack([train[0], num_users + train[1]])
    graph = prepare(to_undirected(edges), num_nodes=num_users + num_items)
    table = torch.nn.Parameter(0.1 * torch.randn(graph.num_nodes, WIDTH))
    encoder = _encoder(network, activation) if types == 1 else TwoTypes(network, train, num_users)
    optimizer = torch.optim.Adam([table, *encoder.parameters()], lr=0.01, fused=True)

    def embeddings():
        return encoder(table, graph).split([num_users, num_items])

    @torch.no_grad()
    def scores():
        users, items = embeddings()
        margins = users @ items.T
        return [recall(margins, train, val), recall(margins, seen, test)]

    history = []
    for step in range(1, steps + 1):
        user, liked = train[:, torch.randint(train.size(1), (SAMPLES,))]
        other = torch.randint(num_items, (SAMPLES,))
        users, items = embeddings()
        preference = items.index_select(0, liked) - items.index_select(0, other)
        optimizer.zero_grad()
        F.softplus(-(users.index_select(0, user) * preference).sum(1)).mean().backward()
        optimizer.step()
        if step % STEPS_BETWEEN_SCORES == 0:
            history.append(scores())
    return best_epoch(history)


def recommend_by_relation(network, run, steps=STEPS):
    return recommend(network, "ReLU", run, steps, types=2)
