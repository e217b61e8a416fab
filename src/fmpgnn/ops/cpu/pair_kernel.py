"""``‖a · x_i + b · x_j‖²`` for each pair of rows, with no copy of the rows."""

import functools
from typing import NamedTuple

import numba
import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from fmpgnn.ops.cpu.compiling import as_c_function, helper
from fmpgnn.ops.cpu.vectors import (
    call,
    fma,
    integer,
    load,
    prefetch,
    size_and_lanes,
    spread,
    store_sum,
    zeros,
)


class Job(NamedTuple):
    """Sizes and addresses. The last three are those of OpenMP's functions, or 0 for one thread."""

    num_pairs: int
    num_signals: int
    width: int
    ends: int  # [num_pairs, 2]
    weights: int  # [num_pairs, 2]
    x: int  # [nodes, num_signals, width]
    out: int  # [num_pairs, num_signals]
    ahead: int  # How many pairs ahead to prefetch.
    thread_number: int = 0
    thread_count: int = 0
    barrier: int = 0


_NUM_FIELDS = len(Job._fields)


@helper
def _run(job, zero):
    me, threads = (call(job.thread_number), call(job.thread_count)) if job.thread_count else (0, 1)
    size, lanes = size_and_lanes(zero)
    stride = job.num_signals * job.width * size
    for signal in range(job.num_signals):
        x = job.x + signal * job.width * size
        for pair in range(job.num_pairs * me // threads, job.num_pairs * (me + 1) // threads):
            if job.ahead:
                later = min(pair + job.ahead, job.num_pairs - 1)
                prefetch(zero, x + integer(job.ends, 2 * later + 1) * stride)
            head = x + integer(job.ends, 2 * pair) * stride
            tail = x + integer(job.ends, 2 * pair + 1) * stride
            a, b = spread(zero, job.weights, 2 * pair), spread(zero, job.weights, 2 * pair + 1)
            squares, column = zero, 0
            while column < job.width:
                shift, count = column * size, job.width - column
                term = fma(b, load(zero, tail + shift, count), fma(a, load(zero, head + shift, count), zero))
                squares, column = fma(term, term, squares), column + lanes
            store_sum(squares, job.out + (pair * job.num_signals + signal) * size)


@functools.cache
def compiled(size: int, lanes: int, masked: bool):
    """The kernel for one kind of vector."""

    def enter(address):
        fields = to_fixed_tuple(numba.carray(address, _NUM_FIELDS, np.int64), _NUM_FIELDS)
        _run(Job(*fields), zeros(size, lanes, masked))

    return as_c_function(enter, f"pairs_{size}_{lanes}_{masked}")
