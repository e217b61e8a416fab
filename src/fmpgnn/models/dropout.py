"""Dropout that does not dominate an epoch on the CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fmpgnn.ops.modes import is_traced

_LEVELS = 2**16


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """As ``F.dropout``. On the CPU, where torch draws one number an entry, this draws one for four."""
    dropped = round(p * _LEVELS)
    if not (training and x.is_cpu and 0 < dropped < _LEVELS) or is_traced():
        return F.dropout(x, p, training)
    bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64, device="cpu").random_(-(2**63), None)
    draws = bits.view(torch.int16)[: x.numel()].view(x.shape).float()
    return x * draws.ge_(dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - dropped)).to(x.dtype)


class Dropout(torch.nn.Module):
    """:func:`dropout` as a module, so that a model that ``to_hetero`` has traced still follows ``eval()``."""

    def forward(self, x: Tensor, p: float) -> Tensor:
        return dropout(x, p, self.training)
