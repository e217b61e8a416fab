"""Working on large CPU signals without paying for fresh memory.

The allocator returns large tensors to the system, so each new one costs a page fault every 4 KiB. That is
as slow as a sparse product. Large signals are therefore updated in place, a block of rows at a time.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_BLOCK_BYTES = 2**22
# glibc reuses smaller allocations, and for those blocking costs more than it saves.
_LARGE_BYTES = 2**25
_CACHE_LINE = 64


def is_large(x: Tensor) -> bool:
    return x.is_cpu and x.nbytes >= _LARGE_BYTES


def row_blocks(x: Tensor) -> list[slice]:
    """Blocks of rows whose temporaries are not large."""
    step = max(_BLOCK_BYTES // x[0].nbytes if is_large(x) else len(x), 1)
    return [slice(start, min(start + step, len(x))) for start in range(0, len(x), step)]


def new_signal(like: Tensor, shape: Sequence[int]) -> Tensor:
    """``like.new_empty(shape)``. Large ones come from NumPy, which unlike torch asks for huge pages."""
    size = math.prod(shape) * like.element_size()
    if not like.is_cpu or size < _LARGE_BYTES:
        return like.new_empty(shape)
    raw = np.empty(size + _CACHE_LINE, dtype=np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return torch.from_numpy(raw[start : start + size].view(f"f{like.element_size()}").reshape(shape))
