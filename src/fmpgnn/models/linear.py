"""A linear layer on the back ends' dense kernels."""

import torch
from torch import Tensor

from fmpgnn.ops import linear


class Linear(torch.nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
