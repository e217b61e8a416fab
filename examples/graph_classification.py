"""Tell three kinds of random graph apart by their structure, with framelet layers and pooling."""

import argparse

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import degree, to_undirected

from fmpgnn import FrameletShrinkConv, FramletConv, framelet_pool


def random_graph(kind):
    """Edges that are uniform (0), join near neighbours on a ring (1), or cross between two sides (2)."""
    n = 2 * int(torch.randint(10, 20, ()))
    source = torch.randint(n, (2 * n,))
    steps = [
        torch.randint(1, n, (2 * n,)),
        torch.randint(1, 5, (2 * n,)),
        2 * torch.randint(n // 2, (2 * n,)) + 1,
    ]
    edge_index = to_undirected(torch.stack([source, (source + steps[kind]) % n]), num_nodes=n)
    # The features say nothing of the class. Noise excites every frequency, for the filters to measure.
    x = torch.cat([degree(edge_index[0], n).unsqueeze(1) / 4, torch.randn(n, 15)], dim=1)
    return Data(x, edge_index, y=torch.tensor([kind]))


class Net(torch.nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.first = FrameletShrinkConv(-1, width, bank="linear", dilation=-1)
        self.second = FramletConv(width, bank="linear", dilation=-1)
        self.head = torch.nn.Sequential(torch.nn.BatchNorm1d(5 * width), torch.nn.Linear(5 * width, 3))

    def forward(self, batch):
        x = self.second(self.first(batch.x, batch.edge_index), batch.edge_index)
        options = {"batch": batch.batch, "size": batch.num_graphs, "bank": "linear", "dilation": -1}
        energies = framelet_pool(x, batch.edge_index, reduce="energy", **options)
        return self.head(F.normalize(energies, p=1))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
epochs = parser.parse_args().epochs

torch.manual_seed(0)
graphs = [random_graph(index % 3) for index in range(900)]
loader, held_out = (
    DataLoader(graphs[:720], batch_size=48, shuffle=True),
    DataLoader(graphs[720:], batch_size=180),
)
net = Net()
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
for epoch in range(1, epochs + 1):
    net.train()
    for batch in loader:
        optimizer.zero_grad()
        F.cross_entropy(net(batch), batch.y).backward()
        optimizer.step()
    net.eval()
    with torch.no_grad():
        correct = torch.cat([net(batch).argmax(-1) == batch.y for batch in held_out])
    print(f"Epoch {epoch}: held-out accuracy {100 * correct.float().mean():.1f}")
