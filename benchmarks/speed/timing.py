"""Clocks and memory readings. The readings on the CPU need Linux with glibc."""

import ctypes
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from fmpgnn.ops.cpu.memory import release_spare

# A call this slow is timed once. Its memory is fresh at every call, so it has little to warm up.
_SLOW_SECONDS = 0.7
_ROUNDS = 3
_ROUND_SECONDS = 0.025


class Reading(NamedTuple):
    seconds: float
    mib: float  # The peak above what was in use before the call.


def once(function):
    """Seconds for one call, with the GPU's queue drained."""
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _status_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_mib():
    """The most memory that this process has held since the last reading of :func:`race`."""
    return torch.cuda.max_memory_allocated() / 2**20 if torch.cuda.is_initialized() else _status_mib("VmHWM")


def watched(function):
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    else:
        # Otherwise the call could hide in memory that others have freed.
        release_spare()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    before, seconds = peak_mib(), once(function)
    return Reading(seconds, max(peak_mib() - before, 0.0))


def _round(function):
    times = [once(function)]
    while sum(times) < _ROUND_SECONDS:
        times.append(once(function))
    return statistics.median(times)


def race(contenders):
    """A reading for each named function. They take turns, so that a noisy moment cannot decide."""
    first = {name: watched(function) for name, function in contenders.items()}
    rounds = {name: [] for name, reading in first.items() if reading.seconds < _SLOW_SECONDS}
    for _ in range(_ROUNDS):
        for name, times in rounds.items():
            times.append(_round(contenders[name]))
    return first | {
        name: Reading(statistics.median(times), first[name].mib) for name, times in rounds.items()
    }


def _listed(generator, *args):
    # A new process's threads share one core until the scheduler has seen them at work.
    x, deadline = torch.ones(2**20), time.perf_counter() + 1.5
    while time.perf_counter() < deadline:
        x.neg_()
    torch.manual_seed(0)
    return list(generator(*args))


def in_fresh_process(generator, *args):
    """All that ``generator(*args)`` yields, with a heap that no earlier benchmark has shaped."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_listed, generator, *args).result()
