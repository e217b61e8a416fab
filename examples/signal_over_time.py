"""Learn how a signal spreads over a graph from readings at uneven times, and forecast past them."""

import argparse

import torch

from fmpgnn import FMPODEBlock, graph_filter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=150)
epochs = parser.parse_args().epochs

torch.manual_seed(0)
position = torch.rand(300, 2)
edge_index = (torch.cdist(position, position) < 0.1).nonzero().T


def readings(start, times):
    """Noisy readings, [times, runs, N, 1], of heat that spreads and leaks away. Both rates are learned."""
    states = graph_filter(start, edge_index, lambda lam: torch.exp(-times[:, None] * (0.6 * lam + 0.05)))
    return states + 0.01 * torch.randn_like(states)


block = FMPODEBlock(1, bank="linear", init="zero")
optimizer = torch.optim.Adam(block.parameters(), lr=0.05)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
for _ in range(epochs):
    start, times = torch.rand(8, 300, 1), 3 * torch.rand(4)
    optimizer.zero_grad()
    (block.trajectory(start, edge_index, times) - readings(start, times)).square().mean().backward()
    optimizer.step()
    schedule.step()

start, times = torch.rand(8, 300, 1), torch.tensor([4.0, 6.0, 8.0])
with torch.no_grad():
    truth, forecast = readings(start, times), block.trajectory(start, edge_index, times)
for name, guess in (("No change", start), ("FMPODEBlock", forecast)):
    print(f"{name}: RMS error {(guess - truth).square().mean().sqrt():.3f}")
