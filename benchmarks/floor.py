"""The floor: the sparse and dense products that a layer needs, and nothing else."""

from typing import NamedTuple

import torch

from fmpgnn.graph import dense, memory
from fmpgnn.graph.inputs import prepare


class Products(NamedTuple):
    sparse: int  # [N, N] by [N, F]
    dense: int = 0  # [N, F] by [F, F]
    inner: int = 0  # [F, N] by [N, F], for the gradient of a weight


class Floor:
    """Runs products with the library's own kernels, each on the result of the last, as a polynomial must."""

    def __init__(self, data, width):
        self.matrix = prepare(data.edge_index, num_nodes=data.num_nodes).normalized(torch.float32)
        self.signals = [
            memory.new_signal(self.matrix.values, (data.num_nodes, width)).normal_() for _ in range(3)
        ]
        self.weight = torch.randn(width, width, device=data.edge_index.device)

    @torch.no_grad()
    def run(self, products):
        x, *spare = self.signals
        for index in range(products.sparse):
            x = self.matrix.recur(x, None, 1, spare[index % 2])
        for _ in range(products.dense):
            dense.multiply_into(spare[products.sparse % 2], x, self.weight, add=False)
        for _ in range(products.inner):
            dense.inner(x, self.signals[0])
