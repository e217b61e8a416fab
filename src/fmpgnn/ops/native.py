"""The back end that serves a signal by default."""

import torch
from torch import Tensor

from fmpgnn.ops.cpu.backend import Cpu
from fmpgnn.ops.sparse import Sparse

SPARSE, CPU = Sparse(), Cpu()


def native(x: Tensor) -> Sparse:
    return CPU if x.is_cpu and x.dtype == torch.float32 else SPARSE
