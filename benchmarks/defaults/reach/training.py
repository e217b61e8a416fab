"""The network and the recipe that every layer gets."""

import time

import torch
import torch.nn.functional as F
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GPSConv

from benchmarks.defaults.reach.tasks import NUM_LABELS, RINGS

WIDTH, BLOCKS = 48, 4
BATCH_SIZE, LEARNING_RATE = 32, 0.01
EPOCHS, RING_EPOCHS = 40, 5
# Distances are learned in this unit, which gives them about the size of a new network's outputs.
UNIT = 10


class Network(torch.nn.Module):
    """A linear map, blocks of ``x + gelu(batch_norm(layer(x)))``, and a linear map."""

    def __init__(self, layer, features, outputs):
        super().__init__()
        self.encoder, self.decoder = torch.nn.Linear(features, WIDTH), torch.nn.Linear(WIDTH, outputs)
        self.layers = torch.nn.ModuleList(layer(WIDTH) for _ in range(BLOCKS))
        self.norms = torch.nn.ModuleList(torch.nn.BatchNorm1d(WIDTH) for _ in range(BLOCKS))

    def forward(self, batch):
        x = self.encoder(batch.x)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            # Attention must know where each graph ends.
            options = {"batch": batch.batch} if isinstance(layer, GPSConv) else {}
            x = x + F.gelu(norm(layer(x, batch.edge_index, **options)))
        return self.decoder(x[batch.asked])


def loss(out, y):
    return F.l1_loss(out.squeeze(1), y / UNIT) if y.is_floating_point() else F.cross_entropy(out, y)


@torch.no_grad()
def score(network, graphs):
    """The mean absolute error in hops, or the accuracy in per cent."""
    batch = Batch.from_data_list(graphs)
    out = network.eval()(batch)
    if batch.y.is_floating_point():
        return UNIT * float(loss(out, batch.y))
    return 100 * float((out.argmax(1) == batch.y).float().mean())


def train(layer, task, graphs, epochs=None):
    """The network after its last epoch, and the CPU seconds of its steps, without the collating."""
    epochs = epochs or (RING_EPOCHS if task in RINGS else EPOCHS)
    network = Network(layer, graphs[0].num_features, NUM_LABELS if task in RINGS else 1)
    loader = DataLoader(graphs, BATCH_SIZE, shuffle=True)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, epochs * len(loader))
    seconds = 0.0
    for _ in range(epochs):
        for batch in loader:
            start = time.process_time()
            optimizer.zero_grad()
            loss(network(batch), batch.y).backward()
            optimizer.step()
            schedule.step()
            seconds += time.process_time() - start
    return network, seconds
