"""Singular triplets of single blocks, in float64."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh
from torch import Tensor

from fmpgnn.limits import MAX_DENSE_SIDE, MAX_ITERATIVE_RANK, SMALLEST_SINGULAR_VALUE
from fmpgnn.ops.eigen import announce, eigh

# Singular values this close count as equal, and `rank` never separates them.
_TIE = 1e-9
_BATCH_ENTRIES = 2**23
_QUICKER = "solver='polynomial' (--solver polynomial)"
_MAX_RESTARTS = 2_000


class Triplets(NamedTuple):
    """``block = left @ diag(values) @ right.T``.

    A symmetric block has no ``right`` of its own: it is ``left``, and the values carry signs.
    """

    left: np.ndarray | sp.csr_array
    values: np.ndarray
    right: np.ndarray | sp.csr_array | None


def check_size(height: int, width: int, count: int) -> None:
    """Refuse a block whose top ``count`` triplets are out of reach."""
    side = min(height, width)
    is_feasible = _fits_densely(height, width) or (
        count <= min(MAX_ITERATIVE_RANK, side // 4) and count * (height + width) <= 2 * MAX_DENSE_SIDE**2
    )
    if not is_feasible:
        raise ValueError(
            f"the graph is too large to factorise: it has a block of {height:,} × {width:,} distinct rows "
            f"and columns, and the limit is {MAX_DENSE_SIDE:,} × {MAX_DENSE_SIDE:,}; "
            f"use solver='polynomial', or a small rank (at most {MAX_ITERATIVE_RANK:,} singular values "
            f"with ties; {count:,} were needed)"
        )


def _fits_densely(height: int, width: int) -> bool:
    return height * width <= MAX_DENSE_SIDE**2


def _kept(magnitudes: Tensor, counts: Tensor) -> Tensor:
    """Which singular values are non-zero and among the top ``counts``, along the last axis."""
    ranked = magnitudes.sort(descending=True).values
    last = ranked.gather(-1, counts.clamp(max=ranked.size(-1)).unsqueeze(-1) - 1)
    # Rounding grows with the largest, which is 1 at the usual degree exponent.
    unit = ranked[..., :1].clamp(min=1)
    return (magnitudes >= last - _TIE * unit) & (magnitudes > SMALLEST_SINGULAR_VALUE * unit)


def _eigh(matrix: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    values, vectors = eigh(torch.from_numpy(matrix).to(device), _QUICKER)
    return values.cpu(), vectors.cpu()


def large_block(block: sp.csr_array, count: int, device: torch.device) -> Triplets:
    height, width = block.shape
    if height < width:
        right, values, left = large_block(block.T.tocsr(), count, device)
        assert left is not None
        return Triplets(left, values, right)
    is_few = (width > 1000 and count <= width // 40) or not _fits_densely(height, width)
    spectrum = _top_of_gram(block, count) if is_few else None
    if spectrum is None and height == width and abs(block - block.T).max() < 1e-14:
        eigenvalues, vectors = _eigh(block.toarray(), device)
        kept = _kept(eigenvalues.abs(), torch.tensor(count))
        return Triplets(vectors[:, kept].numpy(), eigenvalues[kept].numpy(), None)
    squares, vectors = spectrum or _eigh(block.T @ block.toarray(), device)
    singular = squares.clamp(min=0).sqrt()
    kept = _kept(singular, torch.tensor(count))
    right, values = vectors[:, kept].numpy(), singular[kept].numpy()
    return Triplets(block @ (right / values), values, right)


def _top_of_gram(block: sp.csr_array, count: int) -> tuple[Tensor, Tensor] | None:
    """At least the top ``count`` eigenpairs of ``blockᵀ block`` with their ties; ``None`` if that fails.

    Lanczos can miss copies of a repeated value, so it runs again beside the vectors it has found, until
    nothing more belongs.
    """
    height, width = block.shape
    transpose, random = block.T.tocsr(), np.random.default_rng(0)
    squares, vectors = np.empty(0), np.empty((width, 0))

    def deflated(v: np.ndarray) -> np.ndarray:
        # Shifted by 1, since ARPACK's tolerance is relative and it would chase a zero for ever.
        v = v - vectors @ (vectors.T @ v)
        return transpose @ (block @ v) + v

    operator, wanted = LinearOperator((width, width), deflated, dtype=np.float64), count
    if not _fits_densely(height, width):
        announce(width, _QUICKER)
    while True:
        try:
            start = random.standard_normal(width)
            shifted, found = eigsh(operator, wanted, which="LA", tol=1e-12, v0=start, maxiter=_MAX_RESTARTS)
        except ArpackNoConvergence:
            if _fits_densely(height, width):
                return None
            raise ValueError(
                f"the top {count} singular values of a block of {width:,} rows lie too close together to "
                f"find in {_MAX_RESTARTS:,} restarts, as on long paths and grids; use solver='polynomial'"
            ) from None
        merged = np.concatenate([squares, (shifted - 1).clip(min=0)])
        belongs = _kept(torch.from_numpy(merged).sqrt(), torch.tensor(count)).numpy()[len(squares) :]
        if not belongs.any():
            return torch.from_numpy(squares), torch.from_numpy(vectors)
        wanted = 2 * int(belongs.sum()) if len(squares) else 1
        squares, vectors = np.append(squares, shifted[belongs] - 1), np.hstack([vectors, found[:, belongs]])
        if _fits_densely(height, width) and len(squares) + wanted > width // 10:
            return None
        check_size(height, width, len(squares))


def small_blocks(core: sp.csr_array, heights: np.ndarray, widths: np.ndarray, counts: np.ndarray) -> Triplets:
    """The triplets of a block-diagonal matrix of small blocks, with sparse factors."""
    row_starts, col_starts = np.cumsum(heights) - heights, np.cumsum(widths) - widths
    # Padding with zeros adds only zero singular values, and lets blocks of like size share a batch.
    padded = [np.where(size > 4, -(-size // 4) * 4, size) for size in (heights, widths)]
    shapes = padded[0] * 2**32 + padded[1]
    lefts, rights = [sp.csr_array((0, core.shape[0]))], [sp.csr_array((0, core.shape[1]))]
    values = [np.empty(0)]
    for shape in np.unique(shapes):
        height, width = divmod(int(shape), 2**32)
        alike = np.flatnonzero(shapes == shape)
        for members in np.array_split(alike, -(-len(alike) * height * width // _BATCH_ENTRIES)):
            owner, row = np.nonzero(np.arange(height) < heights[members, None])
            entries = core[row_starts[members[owner]] + row].tocoo()
            owner, row = owner[entries.row], row[entries.row]
            batch = np.zeros((len(members), height, width))
            batch[owner, row, entries.col - col_starts[members[owner]]] = entries.data
            left, singular, right = _batched_svd(torch.from_numpy(batch))
            kept = _kept(singular, torch.from_numpy(counts[members]))
            owners = members[kept.nonzero()[:, 0].numpy()]
            values.append(singular[kept].numpy())
            lefts.append(_unpad(left.mT[kept].numpy(), row_starts[owners], heights[owners], core.shape[0]))
            rights.append(_unpad(right.mT[kept].numpy(), col_starts[owners], widths[owners], core.shape[1]))
    return Triplets(sp.vstack(lefts).T.tocsr(), np.concatenate(values), sp.vstack(rights).T.tocsr())


def _batched_svd(batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if batch.size(1) < batch.size(2):
        return _batched_svd(batch.mT)[::-1]
    squares, right = torch.linalg.eigh(batch.mT @ batch)
    singular = squares.clamp(min=0).sqrt()
    return batch @ right / singular.clamp(min=SMALLEST_SINGULAR_VALUE).unsqueeze(1), singular, right


def _unpad(vectors: np.ndarray, starts: np.ndarray, lengths: np.ndarray, size: int) -> sp.csr_array:
    """Sparse rows that hold the first ``lengths`` entries of each vector, from column ``starts``."""
    offsets = np.arange(vectors.shape[1])
    inside = offsets < lengths[:, None]
    pointers = np.append(0, np.cumsum(lengths))
    return sp.csr_array(
        (vectors[inside], (starts[:, None] + offsets)[inside], pointers), shape=(len(vectors), size)
    )
