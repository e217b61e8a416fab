"""Framelet message passing on Texas, where linked pages tend to differ, over its ten splits."""

import argparse
import os

import torch
import torch.nn.functional as F
from torch_geometric.datasets import WebKB

from fmpgnn.models import FMPode

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--root", default=os.environ.get("FMPGNN_DATA", "data"))
parser.add_argument("--runs", type=int, default=10)
parser.add_argument("--epochs", type=int, default=200)
args = parser.parse_args()

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
dataset = WebKB(args.root, "Texas")
data = dataset[0].to(device)
words = data.x.to_sparse()
scores = []

for split in range(args.runs):
    torch.manual_seed(split)
    train, val, test = (mask[:, split % 10] for mask in (data.train_mask, data.val_mask, data.test_mask))
    # Starting from the identity leaves each channel free to learn smoothing or sharpening.
    model = FMPode(
        dataset.num_features, 128, dataset.num_classes, init="zero", time=2.0, input_dropout=0.7, dropout=0.7
    ).to(device)
    decayed = [*model.encoder.parameters(), *model.decoder.parameters()]
    optimizer = torch.optim.Adam(
        [{"params": decayed, "weight_decay": 5e-3}, {"params": model.layers.parameters()}], lr=0.02
    )
    history = []
    for _ in range(args.epochs):
        model.train()
        F.cross_entropy(model(words, data.edge_index)[train], data.y[train]).backward()
        optimizer.step()
        optimizer.zero_grad()

        model.eval()
        with torch.no_grad():
            out = model(words, data.edge_index)
        hits = 100.0 * (out.argmax(-1) == data.y)
        # With 59 validation nodes many epochs tie, and the loss decides between them.
        history.append((hits[val].mean().item(), -F.cross_entropy(out[val], data.y[val]).item(), hits))
    val_accuracy, _, hits = max(history, key=lambda epoch: epoch[:2])
    scores.append(hits[test].mean())
    print(f"Split {split}: validation {val_accuracy:.1f}, test {scores[-1]:.1f}")

deviation, mean = torch.std_mean(torch.stack(scores), correction=0)
print(f"Test accuracy: {mean:.2f} ± {deviation:.2f}")
