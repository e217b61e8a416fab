"""Runs the kernels on torch's own threads, so that no second pool competes with them."""

import ctypes
import functools
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpgnn.ops.cpu import memory
from fmpgnn.ops.cpu.plan import plans_of
from fmpgnn.ops.matrix import SparseMatrix
from fmpgnn.ops.modes import remember
from fmpgnn.ops.series import Series, Table

# Multiplications in one product, below which waking the threads costs more than they save.
_PARALLEL_WORK = 2**16
_VECTOR_BYTES = 256
# A few blocks of rows fit the first cache together.
_BLOCK_BYTES = 2**13
# Past this size of a term, its rows come from memory, and are worth asking for early.
_PREFETCH_BYTES, _AHEAD = 2**20, 16


class _OpenMP(NamedTuple):
    parallel: Any
    addresses: tuple[int, ...]  # Of the functions that the kernel calls, in the order of its job.


@functools.cache
def _openmp() -> _OpenMP | None:
    """GNU's entry points of the runtime that torch has loaded, as on Linux."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        parallel = library.GOMP_parallel
        called = (library.omp_get_thread_num, library.omp_get_num_threads, library.GOMP_barrier)
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2, None
    return _OpenMP(parallel, tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in called))


def suits(matrix: SparseMatrix, series: Series, signal: Tensor) -> bool:
    """Whether the kernel serves for a ``signal`` like one band."""
    col, nodes = matrix.col, signal.size(0)
    if series.has_matrices or col.dtype != torch.int32 or 0 in (signal.numel(), col.size(0)):
        return False
    # Without torch's pool the kernel has one thread, which loses to torch's many on a large graph.
    return _openmp() is not None or _threads(col.size(0), signal.numel() // nodes) <= 2


def _threads(num_entries: int, width: int) -> int:
    return torch.get_num_threads() if num_entries * width >= _PARALLEL_WORK else 1


def _lanes(width: int, size: int) -> int:
    """A power of two, since other vectors are several times slower."""
    return min(1 << (width - 1).bit_length(), _VECTOR_BYTES // size)


def _by_column(c: Tensor, width: int) -> Tensor:
    """The coefficients as ``[rows, R, width]``."""
    c = c.reshape(c.size(0), c.size(1), 1, -1)
    return c.expand(-1, -1, width // c.size(3), -1).flatten(2).contiguous()


def run(
    matrix: SparseMatrix,
    series: Series,
    signal: Tensor,
    bands: Tensor,
    *,
    expand: bool,
    others: Tensor | None = None,
) -> Tensor | None:
    """Fill ``bands`` ``[R, N, width]`` from a contiguous ``signal``, or the reverse.

    ``others`` is laid out like ``bands``. Its dots with each term are returned, ``[rows, R, width]``.
    """
    from fmpgnn.ops.cpu import kernel

    plan, transposed = plans_of(matrix)
    (num_bands, nodes, width), size, order = bands.shape, signal.element_size(), series.order
    c = series.like(signal)
    # The kernel trusts every size.
    fits = (nodes + 1, num_bands, signal.dtype) == (plan.rowptr.size(0), c.size(1), plan.values.dtype)
    if not fits or (others is not None and (others.shape, others.dtype) != (bands.shape, bands.dtype)):
        raise ValueError(f"bands {list(bands.shape)} of {signal.dtype} do not fit their matrix or series")
    if isinstance(series.coefficients, Table):
        c = remember(series.coefficients.built, (c.dtype, width), functools.partial(_by_column, c, width))
    else:
        c = _by_column(c, width)

    num_entries, num_pieces = plan.col.size(0), plan.cuts.size(0) - 1
    threads = _threads(num_entries, width) if _openmp() and num_pieces > 1 else 1
    longest, is_renumbered = int(plan.longest), plan.places.size(0) > 0
    work_shape = (threads * longest or nodes, width)
    odd = memory.new_signal(signal, work_shape)
    # The result of reduce can hold its own even terms, and expand keeps neither its first nor its last.
    needs_even = longest or is_renumbered or (expand and order > 2)
    even = memory.new_signal(signal, work_shape) if needs_even else signal
    lanes = _lanes(width, size)
    block_rows = _BLOCK_BYTES // (size * lanes)
    scratch = signal.new_empty(threads, block_rows, width) if expand else signal
    dots = None if others is None else c.new_zeros(num_pieces, *c.shape)

    job = kernel.Job(
        expands=expand,
        order=order,
        is_odd=series.odd,
        width=width,
        num_bands=num_bands,
        c=c.data_ptr(),
        signal=signal.data_ptr(),
        bands=bands.data_ptr(),
        band_stride=bands.stride(0) * size,
        node_stride=bands.stride(1) * size,
        others=0 if others is None else others.data_ptr(),
        dots=0 if dots is None else dots.data_ptr(),
        dots_stride=0 if dots is None else c.nbytes,
        even=even.data_ptr(),
        odd=odd.data_ptr(),
        work_stride=longest * width * size,
        scratch=scratch.data_ptr(),
        scratch_stride=block_rows * width * size,
        block_rows=block_rows,
        rowptr=plan.rowptr.data_ptr(),
        col=plan.col.data_ptr(),
        values=plan.values.data_ptr(),
        transposed_rowptr=transposed.rowptr.data_ptr(),
        transposed_col=transposed.col.data_ptr(),
        transposed_values=transposed.values.data_ptr(),
        num_rows=nodes,
        num_entries=num_entries,
        ahead=_AHEAD if not longest and signal.nbytes > _PREFETCH_BYTES else 0,
        places=plan.places.data_ptr() if is_renumbered else 0,
        cuts=plan.cuts.data_ptr(),
        num_pieces=num_pieces,
    )
    _call(kernel.compiled(size, lanes, width % lanes > 0), job, threads)
    return None if dots is None else torch.from_numpy(dots.numpy().sum(0))


def pair_squares(ends: Tensor, weights: Tensor, x: Tensor) -> Tensor:
    """``[pairs, signals]``, for contiguous int32 ``ends`` and ``x`` of ``[N, signals, width]``."""
    from fmpgnn.ops.cpu import pair_kernel

    num_pairs, (_, num_signals, width), size = ends.size(0), x.shape, x.element_size()
    out, lanes = x.new_empty(num_pairs, num_signals), _lanes(width, size)
    addresses = (ends.data_ptr(), weights.data_ptr(), x.data_ptr(), out.data_ptr())
    ahead = _AHEAD if x.nbytes > _PREFETCH_BYTES else 0
    job = pair_kernel.Job(num_pairs, num_signals, width, *addresses, ahead)
    threads = _threads(num_pairs, num_signals * width) if _openmp() else 1
    _call(pair_kernel.compiled(size, lanes, width % lanes > 0), job, threads)
    return out


def _call(function: Any, job: tuple[int, ...], threads: int) -> None:
    """A job's last three fields are left for the addresses of OpenMP's functions."""
    openmp = _openmp() if threads > 1 else None
    if openmp is None:
        function.ctypes(struct.pack(f"{len(job)}q", *job))
    else:
        record = struct.pack(f"{len(job)}q", *job[:-3], *openmp.addresses)
        openmp.parallel(function.address, record, threads, 0)
