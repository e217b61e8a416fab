"""A whole Chebyshev recurrence of a CSR matrix, which each thread enters once.

A step takes a block of ``rows``, given as start, stop and gap, through a few simple passes while it is in the
first cache. Each row is summed by one thread in a fixed order, and each piece of rows has its own dots. So
results do not depend on the number of threads.
"""

import functools
from typing import NamedTuple

import numba
import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from fmpgnn.ops.cpu.compiling import as_c_function, helper
from fmpgnn.ops.cpu.vectors import (
    add,
    call,
    fma,
    integer,
    load,
    prefetch,
    size_and_lanes,
    spread,
    store,
    subtract,
    zeros,
)

# A running float32 sum of n like terms is off by about n · 1e-8, so a hub is summed in runs.
_RUN = 2048
# A row with fewer entries is summed by the plainest loop.
_SHORT_ROW = 12


class Job(NamedTuple):
    """Sizes and addresses, with 0 for an absent array. Strides are in bytes."""

    expands: int
    order: int
    is_odd: int
    width: int
    num_bands: int
    c: int  # [rows, num_bands, width]
    signal: int  # [nodes, width]
    bands: int
    band_stride: int
    node_stride: int
    others: int  # Laid out as the bands are.
    dots: int  # One array like c for each piece.
    dots_stride: int
    # The terms of even and of odd degree. With a stride, each thread has its own, for one piece at a time.
    even: int
    odd: int
    work_stride: int
    scratch: int  # For each thread, one block of the last term, which no later step reads.
    scratch_stride: int
    block_rows: int
    rowptr: int
    col: int
    values: int
    transposed_rowptr: int
    transposed_col: int
    transposed_values: int
    num_rows: int
    num_entries: int
    ahead: int  # How many entries ahead to prefetch.
    places: int  # Where each row lies in the signal and the bands, if the graph is renumbered.
    cuts: int  # The first row of each piece, and the end of the last.
    num_pieces: int
    thread_number: int = 0
    thread_count: int = 0
    barrier: int = 0


_NUM_FIELDS = len(Job._fields)


@helper
def _plain_sum(zero, col, values, entry, stop, source, stride, count):
    """Entries of one row, times the columns of a signal that start at ``source``."""
    total = zero
    while entry < stop:
        term = load(zero, source + integer(col, entry) * stride, count)
        total, entry = fma(spread(zero, values, entry), term, total), entry + 1
    return total


@helper
def _run_sum(job, zero, col, values, entry, stop, source, stride, count):
    (size, lanes), total = size_and_lanes(zero), zero
    if job.ahead:
        while entry < stop:
            prefetch(zero, source + integer(col, min(entry + job.ahead, job.num_entries - 1)) * stride)
            term = load(zero, source + integer(col, entry) * stride, count)
            total, entry = fma(spread(zero, values, entry), term, total), entry + 1
        return total
    # A narrow sum waits for each product in turn, unless they come in fours.
    while size * lanes <= 64 and entry + 4 <= stop:
        four = zero
        for offset in range(4):
            term = load(zero, source + integer(col, entry + offset) * stride, count)
            four = fma(spread(zero, values, entry + offset), term, four)
        total, entry = add(total, four), entry + 4
    return add(total, _plain_sum(zero, col, values, entry, stop, source, stride, count))


@helper
def _multiply(job, zero, is_transposed, rows, source, doubles, subtracts, minus, target, count):
    """``target = 2 S source − minus``, or the parts of that which are asked for. Addresses are row 0's."""
    rowptr = job.transposed_rowptr if is_transposed else job.rowptr
    col = job.transposed_col if is_transposed else job.col
    values = job.transposed_values if is_transposed else job.values
    stride, short = job.width * size_and_lanes(zero)[0], 0 if job.ahead else _SHORT_ROW
    for row in range(rows[0], rows[1], rows[2]):
        entry, end = integer(rowptr, row), integer(rowptr, row + 1)
        if end - entry < short:
            total = _plain_sum(zero, col, values, entry, end, source, stride, count)
        else:
            total = zero
            while entry < end:
                run = _run_sum(job, zero, col, values, entry, min(entry + _RUN, end), source, stride, count)
                total, entry = add(total, run), entry + _RUN
        if doubles:
            total = add(total, total)
        if subtracts:
            total = subtract(total, load(zero, minus + row * stride, count))
        store(total, target + row * stride, count)


@helper
def _place(places, row):
    return integer(places, row) if places else row


@helper
def _copy(job, zero, rows, source, source_places, target, target_places, count):
    stride = job.width * size_and_lanes(zero)[0]
    for row in range(rows[0], rows[1], rows[2]):
        term = load(zero, source + _place(source_places, row) * stride, count)
        store(term, target + _place(target_places, row) * stride, count)


@helper
def _coefficient_at(job, size, degree, band):
    """The offset in ``c`` and in the dots, or −1 where an odd series has no coefficient."""
    if job.is_odd and degree & 1 == 0:
        return -1
    return ((degree >> job.is_odd) * job.num_bands + band) * job.width * size


@helper
def _band_row(job, zero, band, row):
    """The address of a row. Where rows are scattered, the next block's is asked for meanwhile."""
    if job.places:
        later = min(row + job.block_rows, job.num_rows - 1)
        prefetch(zero, band + integer(job.places, later) * job.node_stride)
    return band + _place(job.places, row) * job.node_stride


@helper
def _add_rows(zero, rows, c, source, source_stride, target, target_stride, overwrites, count):
    """``target += c · source``, for rows in their own order. Narrow rows leave no time for a branch."""
    if overwrites:
        for row in range(rows[0], rows[1], rows[2]):
            value, entry = load(zero, source + row * source_stride, count), target + row * target_stride
            store(fma(c, value, zero), entry, count)
    else:
        for row in range(rows[0], rows[1], rows[2]):
            value, entry = load(zero, source + row * source_stride, count), target + row * target_stride
            store(fma(c, value, load(zero, entry, count)), entry, count)


@helper
def _add_to_bands(job, zero, k, rows, term, shift, dots, count):
    """``bands[r] += c[k, r] · term``, and the dots of ``term``, for the columns from ``shift`` bytes on."""
    size = size_and_lanes(zero)[0]
    stride, is_first = job.width * size, k == job.is_odd
    for band in range(job.num_bands):
        offset, at = _coefficient_at(job, size, k, band) + shift, band * job.band_stride + shift
        c, dot = load(zero, job.c + offset, count), zero
        if not (dots or job.places):
            _add_rows(zero, rows, c, term, stride, job.bands + at, job.node_stride, is_first, count)
            continue
        for row in range(rows[0], rows[1], rows[2]):
            entry, value = _band_row(job, zero, job.bands + at, row), load(zero, term + row * stride, count)
            store(fma(c, value, zero if is_first else load(zero, entry, count)), entry, count)
            if dots:
                dot = fma(value, load(zero, _band_row(job, zero, job.others + at, row), count), dot)
        if dots:
            store(add(dot, load(zero, dots + offset, count)), dots + offset, count)


@helper
def _expand_block(job, zero, k, rows, shift, even, odd, scratch, dots, count):
    """``T_k``. Each third term goes into the bands with the two before it, which saves their traffic."""
    first = even if job.places else job.signal + shift
    target, source = (odd, even) if k & 1 else (even, odd)
    source, earlier = first if k == 1 else source, first if k == 2 else target
    if k == 0:
        target = first
    elif k == job.order:
        target = scratch
    is_due = k % 3 == 2 or k == job.order
    for degree in range(k - k % 3 if is_due else k, k + 1):
        if degree == k == 0 and job.places:
            _copy(job, zero, rows, job.signal + shift, job.places, even, 0, count)
        elif degree == k > 0:
            _multiply(job, zero, k & 1 == 0, rows, source, k > 1, k > 1, earlier, target, count)
        if is_due and (degree & 1 or not job.is_odd):
            term = target if degree == k else source if degree == k - 1 else earlier
            _add_to_bands(job, zero, degree, rows, term, shift, dots, count)


@helper
def _reduce_block(job, zero, k, rows, shift, even, odd, count):
    """Clenshaw's ``b_k``, which at ``k = 0`` is the sum of the series."""
    size = size_and_lanes(zero)[0]
    stride = job.width * size
    target, source = (odd, even) if k & 1 else (even, odd)
    if k < job.order:
        _multiply(job, zero, k & 1 == 1, rows, source, k > 0, k < job.order - 1, target, target, count)
    for band in range(job.num_bands if not job.is_odd or k & 1 else 0):
        c = load(zero, job.c + _coefficient_at(job, size, k, band) + shift, count)
        is_first, at = k == job.order and band == 0, job.bands + band * job.band_stride + shift
        if not job.places:
            _add_rows(zero, rows, c, at, job.node_stride, target, stride, is_first, count)
            continue
        for row in range(rows[0], rows[1], rows[2]):
            total = zero if is_first else load(zero, target + row * stride, count)
            value = load(zero, _band_row(job, zero, at, row), count)
            store(fma(c, value, total), target + row * stride, count)
    if k == 0 and target != job.signal + shift:
        _copy(job, zero, rows, target, 0, job.signal + shift, job.places, count)


@helper
def _step(job, zero, step, start, stop, even, odd, scratch, dots):
    size, lanes = size_and_lanes(zero)
    # A vector that is wider than a row reaches into the next, whose load would wait for its store.
    gap = (lanes + job.width - 1) // job.width
    while start < stop:
        end, last = min(start + job.block_rows, stop), scratch - start * job.width * size
        for first_row in range(start, start + gap):
            rows, column = (first_row, end, gap), 0
            while column < job.width:
                shift, count = column * size, job.width - column
                if job.expands:
                    _expand_block(
                        job, zero, step, rows, shift, even + shift, odd + shift, last + shift, dots, count
                    )
                else:
                    _reduce_block(job, zero, job.order - step, rows, shift, even + shift, odd + shift, count)
                column += lanes
        start = end


@helper
def _run(job, zero):
    """Pieces that no entry joins each run to the end in the cache. Others keep in step, behind a barrier."""
    me, threads = (call(job.thread_number), call(job.thread_count)) if job.barrier else (0, 1)
    first_piece = job.num_pieces * me // threads
    num_pieces = job.num_pieces * (me + 1) // threads - first_piece
    num_steps, are_apart = job.order + 1, job.work_stride > 0
    num_outer, num_inner = (num_pieces, num_steps) if are_apart else (num_steps, num_pieces)
    for outer in range(num_outer):
        for inner in range(num_inner):
            piece, step = (first_piece + outer, inner) if are_apart else (first_piece + inner, outer)
            start, stop = integer(job.cuts, piece), integer(job.cuts, piece + 1)
            shift = me * job.work_stride - start * job.width * size_and_lanes(zero)[0] if are_apart else 0
            even, odd = job.even + shift, job.odd + shift
            _step(
                job,
                zero,
                step,
                start,
                stop,
                even,
                odd,
                job.scratch + me * job.scratch_stride,
                job.dots + piece * job.dots_stride,
            )
        if threads > 1 and not are_apart:
            call(job.barrier)


@functools.cache
def compiled(size: int, lanes: int, masked: bool):
    """The kernel for one kind of vector."""

    def enter(address):
        fields = to_fixed_tuple(numba.carray(address, _NUM_FIELDS, np.int64), _NUM_FIELDS)
        _run(Job(*fields), zeros(size, lanes, masked))

    return as_c_function(enter, f"recurrence_{size}_{lanes}_{masked}")
