"""Link prediction on Cora: two FramletConv embed the nodes, and an inner product scores a pair."""

import argparse
import os

import torch
import torch.nn.functional as F
import torch_geometric.transforms as T
from torch_geometric import seed_everything
from torch_geometric.datasets import Planetoid
from torch_geometric.utils import negative_sampling

from fmpgnn import FramletConv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--root", default=os.environ.get("FMPGNN_DATA", "data"))
parser.add_argument("--epochs", type=int, default=100)
args = parser.parse_args()

seed_everything(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
data = Planetoid(args.root, "Cora", transform=T.NormalizeFeatures())[0].to(device)
# The layers never see the validation and test links that they are scored on.
train, val, test = T.RandomLinkSplit(0.05, 0.1, is_undirected=True, add_negative_train_samples=False)(data)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = FramletConv(data.num_features, 128), FramletConv(128, 64)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def link_scores(part, pairs):
    z = model(part.x, part.edge_index)
    return (z[pairs[0]] * z[pairs[1]]).sum(1)


@torch.no_grad()
def roc_auc(part):
    scores = link_scores(part, part.edge_label_index)
    return 100 * float((scores[part.edge_label == 1, None] > scores[part.edge_label == 0]).float().mean())


history = []
for _ in range(args.epochs):
    links = train.edge_label_index
    others = negative_sampling(train.edge_index, data.num_nodes, links.size(1))
    scores = link_scores(train, torch.cat([links, others], 1))
    is_link = torch.arange(len(scores), device=device) < links.size(1)
    optimizer.zero_grad()
    F.binary_cross_entropy_with_logits(scores, is_link.float()).backward()
    optimizer.step()
    history.append((roc_auc(val), roc_auc(test)))
print(f"Test ROC AUC {max(history, key=lambda scores: scores[0])[1]:.1f}")
