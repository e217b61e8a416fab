"""A decomposition's factors as operators on a device."""

from collections.abc import Hashable

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fmpgnn.graph.dense import DenseMatrix
from fmpgnn.graph.modes import is_recorded, is_traced, remember
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.graph.sparse import ConstantProduct, Layout, SparseMatrix, as_columns
from fmpgnn.spectral.svd.decompose import Basis, Piece, decompose

# With no more dense entries than this, a basis is quicker as one sparse matrix than as a chain.
_MAX_FLAT_ENTRIES = 2**15


class BlockMatrix:
    """A grid of sparse and dense blocks, most of them absent."""

    def __init__(
        self, blocks: list[tuple[int, int, SparseMatrix | DenseMatrix]], heights: list[int], widths: list[int]
    ) -> None:
        self.blocks, self.heights, self.widths = blocks, heights, widths

    @property
    def T(self) -> "BlockMatrix":
        return BlockMatrix([(j, i, block.T) for i, j, block in self.blocks], self.widths, self.heights)

    def matmul(self, x: Tensor) -> Tensor:
        parts = x.split(self.widths) if len(self.widths) > 1 else [x]
        sums: dict[int, Tensor] = {}
        for i, j, block in self.blocks:
            product = block.matmul(parts[j])
            sums[i] = sums[i] + product if i in sums else product
        rows = [sums[i] if i in sums else x.new_zeros(size, x.size(1)) for i, size in enumerate(self.heights)]
        return torch.cat(rows) if len(rows) > 1 else rows[0]


class Chain:
    """A product of matrices, applied along the first axis of a signal."""

    def __init__(self, *matrices: SparseMatrix | BlockMatrix) -> None:
        self.matrices = matrices

    @property
    def T(self) -> "Chain":
        return Chain(*[matrix.T for matrix in self.matrices[::-1]])

    def matmul(self, x: Tensor) -> Tensor:
        if is_recorded(x) and not is_traced():
            return ConstantProduct.apply(self, x)
        columns = as_columns(x)
        for matrix in self.matrices[::-1]:
            columns = matrix.matmul(columns)
        return columns.view(columns.size(0), *x.shape[1:])


class Factors:
    """``S = left @ diag(values) @ right.T`` for a graph's directed ``S``. Values may carry a sign."""

    def __init__(
        self, graph: PreparedGraph, self_loops: bool, rank: float | None, dtype: torch.dtype, use_disk: bool
    ) -> None:
        self._dtype, self._device = dtype, graph.edge_index.device
        normalized = graph.normalized(torch.float64, symmetric=False, self_loops=self_loops)
        rowptr, col = normalized.indices[:2]
        parts = tuple(tensor.cpu().numpy() for tensor in (normalized.values, col, rowptr))
        matrix = sp.csr_array(parts, shape=(graph.num_nodes,) * 2, copy=True)
        matrix.eliminate_zeros()
        self._left, values, self._right = decompose(matrix, rank, dtype, self._device, use_disk=use_disk)
        self.values = torch.from_numpy(values).to(self._device, dtype)
        self._is_small = sum(piece.size for piece in self._left.pieces[1:]) <= _MAX_FLAT_ENTRIES
        # From this many steps, staying in the singular basis pays for multiplying out the coupling.
        self.steps_for_coupling = 3 if self._is_small else 2
        self.left, self.right = self._chains()
        self._built: dict[Hashable, Chain] = {}

    def coupling(self) -> Chain:
        """``right.T @ left``, multiplied out, which takes one step's output to the next one's input."""
        return remember(self._built, "coupling", self._multiply_out)

    def _multiply_out(self) -> Chain:
        left, right = self._left, self._right
        shared = (right.spread.T @ left.spread).tocoo()
        right_piece, right_row = _locate(shared.row, right)
        left_piece, left_row = _locate(shared.col, left)
        pairs = right_piece * len(left.pieces) + left_piece
        blocks = []
        for pair in np.unique(pairs):
            i, j = divmod(int(pair), len(left.pieces))
            chosen = pairs == pair
            overlap = sp.coo_array(
                (shared.data[chosen], (right_row[chosen], left_row[chosen])),
                shape=(right.pieces[i].shape[0], left.pieces[j].shape[0]),
            )
            blocks.append((i, j, self._operator(_inner_products(right.pieces[i], overlap, left.pieces[j]))))
        ranks = [piece.shape[1] for piece in left.pieces]
        return Chain(BlockMatrix(blocks, ranks, ranks))

    def _chains(self) -> list[Chain]:
        bases = (self._left, self._right)
        if self._is_small:
            return [Chain(self._sparse(basis.spread @ _block_diagonal(basis.pieces))) for basis in bases]
        # By identity, so that both sides of a symmetric block share one operator.
        pieces = {id(piece): piece for basis in bases for piece in basis.pieces}
        operators = {key: self._operator(piece) for key, piece in pieces.items()}
        return [self._chain(basis, operators) for basis in bases]

    def _chain(self, basis: Basis, operators: dict[int, SparseMatrix | DenseMatrix]) -> Chain:
        blocks = [(i, i, operators[id(piece)]) for i, piece in enumerate(basis.pieces)]
        heights, widths = ([piece.shape[axis] for piece in basis.pieces] for axis in (0, 1))
        return Chain(self._sparse(basis.spread), BlockMatrix(blocks, heights, widths))

    def _operator(self, piece: Piece) -> SparseMatrix | DenseMatrix:
        if isinstance(piece, np.ndarray):
            return DenseMatrix.padded(torch.from_numpy(piece).to(self._device, self._dtype))
        return self._sparse(piece)

    def _sparse(self, matrix: sp.csr_array) -> SparseMatrix:
        entries = matrix.tocsr().sorted_indices().tocoo()
        row, col, values = (
            torch.from_numpy(a).to(self._device) for a in (entries.row, entries.col, entries.data)
        )
        return Layout(row, col, matrix.shape).matrix(values.to(self._dtype))


def _block_diagonal(pieces: list[Piece]) -> Piece:
    return pieces[0] if len(pieces) == 1 else sp.block_diag(pieces, format="csr")


def _locate(rows: np.ndarray, basis: Basis) -> tuple[np.ndarray, np.ndarray]:
    """The piece that holds each row of the block-diagonal part, and the row's place in it."""
    starts = np.cumsum([0, *(piece.shape[0] for piece in basis.pieces)])
    pieces = np.searchsorted(starts, rows, side="right") - 1
    return pieces, rows - starts[pieces]


def _inner_products(right: Piece, overlap: sp.coo_array, left: Piece) -> Piece:
    """``right.T @ overlap @ left``, dense only between dense pieces."""
    if right is left and abs(overlap - sp.eye_array(len(left))).max() < 1e-12:
        # A symmetric block has one basis, so its steps need no product at all.
        return sp.eye_array(left.shape[1], format="csr")
    rows = np.unique(overlap.row)
    right, left = right[rows], overlap.tocsr()[rows].astype(left.dtype) @ left
    if isinstance(right, np.ndarray) and isinstance(left, np.ndarray):
        return (torch.from_numpy(right).T @ torch.from_numpy(left)).numpy()
    return sp.csr_array(right).T @ sp.csr_array(left)
