"""Working on large CPU signals without paying for fresh memory.

The allocator returns large tensors to the system, so each new one costs a page fault every 4 KiB. That is
as slow as a sparse product. Large signals therefore live in buffers that are used again, and the largest
are updated in place, a block of rows at a time.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LARGE_BYTES = 2**23
# Below this, the extra copy of a block costs more than it saves.
_BLOCKED_BYTES = 2**24
_BLOCK_BYTES = 2**21
MAX_SPARE_BYTES = 2**28
_CACHE_LINE = 64

# Buffers whose tensors are gone, oldest first. Each use is one dict operation, so threads need no lock.
_spare: dict[int, np.ndarray] = {}
# The allocator returns the top of its heap to the system once two large tensors lie free there.
_recent: deque[torch.UntypedStorage] = deque(maxlen=2)


def kept_for_reuse(x: Tensor) -> Tensor:
    """Keep a kernel's own output allocated for two more, so that they reuse one another's pages."""
    if is_large(x) and not is_blocked(x):
        _recent.append(x.untyped_storage())
    return x


def is_large(x: Tensor) -> bool:
    return x.nbytes >= _LARGE_BYTES


def is_blocked(x: Tensor) -> bool:
    return x.nbytes >= _BLOCKED_BYTES


def row_blocks(x: Tensor) -> list[slice]:
    """Blocks of rows whose temporaries the allocator reuses."""
    rows = x.size(0)
    step = max(_BLOCK_BYTES // x[0].nbytes if is_large(x) else rows, 1)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def round_down(size: int) -> int:
    """``size`` cut to its four leading bits."""
    spare = max(size.bit_length() - 4, 0)
    return size >> spare << spare


def new_signal(like: Tensor, shape: Sequence[int]) -> Tensor:
    """``like.new_empty(shape)``. Large ones come from NumPy, which unlike torch asks for huge pages."""
    size = math.prod(shape) * like.element_size()
    if size < _LARGE_BYTES:
        return like.new_empty(shape)
    # Round sizes, so that batches of similar size share buffers. Pages that no one touches cost nothing.
    buffer = _take(round_down(size) * 9 // 8 + 2 * _CACHE_LINE)
    start = -buffer.ctypes.data % _CACHE_LINE
    array = buffer[start : start + size].view(f"f{like.element_size()}").reshape(shape)
    weakref.finalize(array, _give_back, buffer).atexit = False
    return torch.from_numpy(array)


def _take(size: int) -> np.ndarray:
    for key, buffer in reversed(_spare.copy().items()):
        if len(buffer) == size and _spare.pop(key, None) is not None:
            return buffer
    return np.empty(size, dtype=np.uint8)


def _give_back(buffer: np.ndarray) -> None:
    _spare[id(buffer)] = buffer
    kept = 0
    for key, older in reversed(_spare.copy().items()):
        kept += len(older)
        if kept > MAX_SPARE_BYTES:
            _spare.pop(key, None)


def release_spare() -> None:
    _spare.clear()
    _recent.clear()
