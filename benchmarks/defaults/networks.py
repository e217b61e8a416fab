"""The contenders. Each is built from the widths of input, hidden features and output, and a depth."""

from functools import partial
from itertools import pairwise

import torch

from benchmarks.defaults import rivals
from fmpgnn import FLodeConv, FMPODEBlock, FrameletShrinkConv, FramletConv, WaveConv
from fmpgnn.models import DeepFLode, DeepFMP, FLode, FMPmlp, FMPode
from fmpgnn.models.dropout import dropout

DROPOUT = 0.5
# On larger graphs the SVD is slow, or past its limit.
MAX_SVD_NODES = 4_000


def drop(x, training):
    """Dropout. On sparse features only the stored entries are drawn for, as zeros stay zero anyway."""
    if not x.is_sparse:
        return dropout(x, DROPOUT, training)
    if not training:
        return x
    values = dropout(x.values(), DROPOUT, training)
    return torch.sparse_coo_tensor(x.indices(), values, x.shape, is_coalesced=True, check_invariants=False)


class Stack(torch.nn.Module):
    """The network of PyG's ``examples/gcn.py``: dropout before each layer, and ReLU between them."""

    def __init__(self, layer, features, width, classes, depth=2):
        super().__init__()
        widths = [features, *[width] * (depth - 1), classes]
        self.layers = torch.nn.ModuleList(layer(*pair) for pair in pairwise(widths))

    def forward(self, x, edges):
        for index, layer in enumerate(self.layers):
            x = layer(drop(x.relu() if index else x, self.training), edges)
        return x


class Plain(Stack):
    """Layer, ReLU, dropout and layer. The input has no dropout."""

    def forward(self, x, edges):
        first, second = self.layers
        return second(drop(first(x, edges).relu(), self.training), edges)


class Propagated(Stack):
    """An MLP, and then APPNP."""

    def __init__(self, features, width, classes, depth=10):
        super().__init__(rivals.Linear, features, width, classes)
        self.propagation = rivals.APPNP(depth, alpha=0.1)

    def forward(self, x, edges):
        return self.propagation(super().forward(x, edges), edges)


class Between(torch.nn.Module):
    """Dropout, a linear map, a block that keeps the width, ReLU, dropout and a linear map."""

    def __init__(self, block, features, width, classes, **options):
        super().__init__()
        self.encoder, self.decoder = rivals.Linear(features, width), rivals.Linear(width, classes)
        self.block = block(width, **options)

    def forward(self, x, edges):
        x = self.block(self.encoder(drop(x, self.training)), edges)
        return self.decoder(drop(x.relu(), self.training))


NETWORKS = {
    "MLP": partial(Stack, rivals.Linear),
    "GCN": partial(Stack, rivals.GCNConv),
    "GraphSAGE": partial(Stack, rivals.SAGEConv),
    "APPNP": Propagated,
    "FramletConv": partial(Stack, FramletConv),
    "FrameletShrinkConv": partial(Stack, FrameletShrinkConv),
    "WaveConv": partial(Stack, WaveConv),
    "FMPODEBlock": partial(Between, FMPODEBlock),
    "FLodeConv": partial(Between, FLodeConv),
    "FMPmlp": FMPmlp,
    "FMPode": FMPode,
    "FLode": FLode,
    "DeepFMP": DeepFMP,
    "DeepFLode": DeepFLode,
    "MLP, plain": partial(Plain, rivals.Linear),
    "GraphSAGE, plain": partial(Plain, rivals.SAGEConv),
    "FramletConv, plain": partial(Plain, FramletConv),
    "FramletConv, paper": partial(Stack, partial(FramletConv, bank="haar", mixing="full")),
    "FMPode, psd": partial(FMPode, mixing="psd"),
}
# The keyword that sets each network's depth.
DEPTHS = {"GCN": "depth", "APPNP": "depth", "FramletConv": "depth"}
DEPTHS |= {"FMPmlp": "num_layers", "FMPode": "time", "FLode": "steps"}
DEPTHS |= {"DeepFMP": "num_layers", "DeepFLode": "num_layers"}


def build(name, data, width, depth=None):
    options = {} if depth is None else {DEPTHS[name]: depth}
    if name.startswith("FLode") and data.num_nodes > MAX_SVD_NODES:
        options |= {"solver": "polynomial", "order": 3}
    return NETWORKS[name](data.x.size(1), width, int(data.y.max()) + 1, **options)
