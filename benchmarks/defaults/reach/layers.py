"""The contenders, each built from a width. Ours are at their defaults unless they say otherwise."""

from functools import partial

from torch.nn import Linear, Module
from torch_geometric.nn import ChebConv, GCNConv, GPSConv

from fmpgnn.nn import FLodeConv, FMPODEBlock, FrameletShrinkConv, FramletConv, WaveConv

HOPS = 24


class Mixed(Module):
    """A layer that keeps its channels apart, and then the linear map that the others have of their own."""

    def __init__(self, layer, width, **options):
        super().__init__()
        self.layer, self.linear = layer(width, **options), Linear(width, width)

    def forward(self, x, edge_index):
        return self.linear(self.layer(x, edge_index))


LAYERS = {
    "GCNConv": lambda width: GCNConv(width, width),
    f"ChebConv, {HOPS} hops": lambda width: ChebConv(width, width, K=HOPS + 1),
    "GPSConv": lambda width: GPSConv(width, GCNConv(width, width), heads=4),
    "FramletConv": FramletConv,
    "FrameletShrinkConv": lambda width: FrameletShrinkConv(width, width),
    "FMPODEBlock": partial(Mixed, FMPODEBlock),
    # Every batch is a new graph, which the default solver would factorise.
    "FLodeConv, polynomial": partial(Mixed, FLodeConv, solver="polynomial", order=3),
    # As in DeepWave, the skip around each block takes the place of the root weight.
    f"WaveConv, {HOPS} hops": partial(WaveConv, hops=HOPS, root_weight=False),
    "WaveConv, 32 hops": partial(WaveConv, root_weight=False),
}
