"""Regression on Lipophilicity, from elements and bond types alone, so that the bonds matter."""

import functools

import torch
import torch.nn.functional as F
from torch.nn import BatchNorm1d, Linear, ModuleList, ReLU, Sequential
from torch_geometric import nn as pyg
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader

from benchmarks.data import data_folder, read_arrays, split_molecules
from fmpgnn import FramletConv
from fmpgnn.models import DeepFMP

WIDTH, BLOCKS, EPOCHS, BATCH_SIZE = 64, 3, 30, 64


@functools.cache
def load():
    """The molecules for training, validation and test, with one-hot features."""
    path = data_folder() / "molecules" / "lipophilicity.npz"
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; docs/scoreboard.md says what it holds")
    arrays = read_arrays(path)
    for name in ("x", "edge_attr"):
        arrays[name] = F.one_hot(arrays[name][:, 0].unique(return_inverse=True)[1]).float()
    return split_molecules(arrays)


class Network(torch.nn.Module):
    """Residual blocks with batch norm around any layer, then a sum over the atoms."""

    def __init__(self, make_layer, in_channels, reads_bonds):
        super().__init__()
        self.embed, self.out, self.reads_bonds = Linear(in_channels, WIDTH), Linear(WIDTH, 1), reads_bonds
        self.layers = ModuleList(make_layer() for _ in range(BLOCKS))
        self.norms = ModuleList(BatchNorm1d(WIDTH) for _ in range(BLOCKS))

    def forward(self, x, edge_index, edge_attr, batch):
        x, edges = self.embed(x), (edge_index, edge_attr) if self.reads_bonds else (edge_index,)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = x + norm(layer(x, *edges)).relu()
        return self.out(pyg.global_add_pool(x, batch))


def _gine(edge_dim):
    return pyg.GINEConv(Sequential(Linear(WIDTH, WIDTH), ReLU(), Linear(WIDTH, WIDTH)), edge_dim=edge_dim)


NETWORKS = {
    "GCNConv": lambda atoms, bonds: Network(lambda: pyg.GCNConv(WIDTH, WIDTH), atoms, False),
    "GINEConv": lambda atoms, bonds: Network(lambda: _gine(bonds), atoms, True),
    "FramletConv": lambda atoms, bonds: Network(lambda: FramletConv(WIDTH), atoms, False),
    "FramletConv, edge_dim": lambda atoms, bonds: Network(
        lambda: FramletConv(WIDTH, edge_dim=bonds), atoms, True
    ),
    "DeepFMP, edge_dim": lambda atoms, bonds: DeepFMP(
        atoms, WIDTH, 1, num_layers=BLOCKS, norm="batch_norm", pool="sum", edge_dim=bonds
    ),
}


def regress(network, run, epochs=EPOCHS):
    """The RMSE at the best validation epoch, in hundredths."""
    train, *scored = load()
    loader, scored = DataLoader(train, BATCH_SIZE, shuffle=True), list(map(Batch.from_data_list, scored))
    model = NETWORKS[network](train[0].num_node_features, train[0].num_edge_features)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=epochs * len(loader))

    def squared_error(batch):
        out = model(batch.x, batch.edge_index, edge_attr=batch.edge_attr, batch=batch.batch)
        return F.mse_loss(out.squeeze(1), batch.y)

    history = []
    for _ in range(epochs):
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            squared_error(batch).backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            history.append([100 * float(squared_error(batch).sqrt()) for batch in scored])
    return min(history, key=lambda scores: scores[0])
