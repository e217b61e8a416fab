"""Edge features: GINEConv reads them for one hop, and FramletConv takes weights learned from them."""

import argparse

import torch
import torch.nn.functional as F
from torch.nn import BatchNorm1d, Linear, Sequential
from torch_geometric.nn import GINEConv
from torch_geometric.utils import to_undirected

from fmpgnn import FramletConv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=200)
epochs = parser.parse_args().epochs

# Random edges among three classes. Only an edge's noisy features tell whether its ends are alike.
torch.manual_seed(0)
y, edge_index = torch.randint(3, (1500,)), torch.randint(1500, (2, 6000))
x = torch.eye(3, 8)[y] + 1.5 * torch.randn(1500, 8)
edge_attr = F.one_hot((y[edge_index[0]] == y[edge_index[1]]).long(), 4) + 0.3 * torch.randn(6000, 4)
edge_index, edge_attr = to_undirected(edge_index, edge_attr, reduce="mean")
train, val, test = torch.randperm(1500).split([750, 250, 500])


class Net(torch.nn.Module):
    """Either layer, or both side by side."""

    def __init__(self, layers):
        super().__init__()
        self.layers, self.embed, self.out = layers, Linear(8, 32), Linear(32, 3)
        self.gine = GINEConv(Sequential(Linear(32, 32), BatchNorm1d(32)), train_eps=True, edge_dim=4)
        self.weigh = Sequential(Linear(4, 1), torch.nn.Softplus())  # Weights must not be negative.
        self.framelets = FramletConv(32, residual=False)

    def forward(self, x, edge_index, edge_attr):
        x, h = self.embed(x), 0
        if "GINEConv" in self.layers:
            h = h + self.gine(x, edge_index, edge_attr)
        if "FramletConv" in self.layers:
            h = h + self.framelets(x, edge_index, self.weigh(edge_attr))
        return self.out(F.dropout(h.relu(), 0.5, self.training))


for name in ("GINEConv", "FramletConv", "GINEConv and FramletConv"):
    model = Net(name.split())
    optimizer, history = torch.optim.Adam(model.parameters(), lr=0.02, weight_decay=5e-4), []
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(x, edge_index, edge_attr)[train], y[train]).backward()
        optimizer.step()
        with torch.no_grad():
            correct = model.eval()(x, edge_index, edge_attr).argmax(1) == y
        history.append([float(correct[nodes].float().mean()) for nodes in (val, test)])
    print(f"{name}: test accuracy {100 * max(history, key=lambda scores: scores[0])[1]:.1f}")
