"""Link prediction and graph classification, with the settings of PyG's example and tutorial for them."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch_geometric.data import Batch
from torch_geometric.datasets import TUDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_mean_pool
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import negative_sampling

from benchmarks.data import data_folder
from benchmarks.defaults import rivals
from benchmarks.defaults.nodes import best_epoch, load, prepared, score
from fmpgnn import FramletConv

LAYERS = {"GCN": rivals.GCNConv, "FramletConv": FramletConv}
FOLDS = 10


class Embedding(torch.nn.Module):
    def __init__(self, layer, *widths, act=torch.relu):
        super().__init__()
        self.layers = torch.nn.ModuleList(layer(*pair) for pair in pairwise(widths))
        self.act = act

    def forward(self, x, edges):
        for index, layer in enumerate(self.layers):
            x = layer(self.act(x) if index else x, edges)
        return x


def predict_links(network, features, run, epochs=100):
    """ROC AUC on Cora's held-out edges, for the dot product of two layers' embeddings."""
    split = RandomLinkSplit(0.05, 0.1, is_undirected=True, add_negative_train_samples=False)
    train, *scored = (prepared(part, features) for part in split(load("cora").clone()))
    model = Embedding(LAYERS[network], train.x.size(1), 128, 64)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)

    def margins(part, pairs):
        embeddings = model(part.x, part.graph)
        return (embeddings.index_select(0, pairs[0]) * embeddings.index_select(0, pairs[1])).sum(1)

    @torch.no_grad()
    def auc(part):
        return score(F.pad(margins(part, part.edge_label_index)[:, None], (1, 0)), part.edge_label, "roc_auc")

    history = []
    for _ in range(epochs):
        absent = negative_sampling(train.edge_index, train.num_nodes, len(train.edge_label))
        out = margins(train, torch.cat([train.edge_label_index, absent], 1))
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(out, F.pad(train.edge_label, (0, absent.size(1)))).backward()
        optimizer.step()
        history.append([auc(part) for part in scored])
    return best_epoch(history)


def classify_graphs(network, dataset, run, epochs=170):
    """Accuracy of three layers and mean pooling. Of ten folds, one validates and the next tests."""
    graphs = TUDataset(data_folder(), dataset, use_node_attr=True)
    order = torch.randperm(len(graphs), generator=torch.Generator().manual_seed(run // FOLDS))
    # Dealt out by class, so that the folds are alike.
    order = order[graphs.y[order].argsort(stable=True)]
    folds = [list(graphs[order[(run + fold) % FOLDS :: FOLDS]]) for fold in range(FOLDS)]
    scored = [Batch.from_data_list(fold) for fold in folds[:2]]
    loader = DataLoader([graph for fold in folds[2:] for graph in fold], batch_size=64, shuffle=True)
    model = Embedding(LAYERS[network], graphs.num_features, 64, 64, 64)
    head = torch.nn.Linear(64, graphs.num_classes)
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], lr=0.01, fused=True)

    def logits(batch, training):
        pooled = global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
        return head(F.dropout(pooled, 0.5, training))

    history = []
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            F.cross_entropy(logits(batch, True), batch.y).backward()
            optimizer.step()
        with torch.no_grad():
            history.append([score(logits(batch, False), batch.y, "accuracy") for batch in scored])
    return best_epoch(history)
