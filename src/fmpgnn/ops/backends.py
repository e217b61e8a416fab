"""The choice of a back end."""

import functools
import os

import torch
from torch import Tensor

from fmpgnn.ops.compiled import Compiled
from fmpgnn.ops.cpu import tiny
from fmpgnn.ops.matrix import SparseMatrix
from fmpgnn.ops.modes import is_exporting, is_traced
from fmpgnn.ops.native import CPU, SPARSE, native
from fmpgnn.ops.plain import Plain
from fmpgnn.ops.series import Series
from fmpgnn.ops.sparse import Sparse

NAMES = ("auto", "plain", "sparse", "cpu", "triton")
PLAIN, _COMPILED, _TINY = Plain(), Compiled(), tiny.Tiny()


def choose(x: Tensor) -> Plain:
    """The back end for signals like ``x``. ``FMPGNN_BACKEND`` names one, which serves wherever it can."""
    if is_traced():
        return _COMPILED if torch.compiler.is_compiling() and not is_exporting() else PLAIN
    name = os.environ.get("FMPGNN_BACKEND") or "auto"
    if name not in NAMES:
        raise ValueError(f"unknown FMPGNN_BACKEND={name!r}; choose from {', '.join(map(repr, NAMES))}")
    if name == "plain":
        return PLAIN
    if (
        name == "triton"
        and x.dtype == torch.float32
        and (x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1")
    ):
        return _triton()
    return SPARSE if name == "sparse" else native(x)


def choose_for(matrix: SparseMatrix, series: Series, signal: Tensor, is_single: bool) -> Plain:
    """:func:`choose` for a polynomial. A signal ``is_single`` if nodes and channels are its only axes."""
    backend = choose(signal)
    return _TINY if backend is CPU and is_single and tiny.suits(matrix, signal, series) else backend


@functools.cache
def _triton() -> Sparse:
    try:
        from fmpgnn.ops.triton.backend import Triton
    except ModuleNotFoundError as error:
        raise ImportError('FMPGNN_BACKEND=triton needs Triton: pip install ".[triton]"') from error
    return Triton()
