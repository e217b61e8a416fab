"""Clocks, memory readings and tables."""

import multiprocessing
import platform
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch


def once(function):
    """Seconds for one call, with the GPU's queue drained."""
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def median(function, budget=0.4):
    """Median seconds of warm calls: as many as fit the budget, and three unless one takes over 2 s."""
    once(function)
    times = [once(function)]
    while sum(times) < budget or (len(times) < 3 and times[0] < 2):
        times.append(once(function))
    return statistics.median(times)


def training_step(module, x, *graph):
    """Forward and backward, with gradients for the input and all parameters."""
    inputs = [x, *[t for t in (*graph, *module.parameters()) if getattr(t, "requires_grad", False)]]
    with torch.no_grad():
        upstream = torch.randn_like(module(x, *graph))
    return lambda: torch.autograd.grad(module(x, *graph), inputs, upstream, allow_unused=True)


def peak_gib():
    """This process's peak resident memory (Linux)."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def hardware(device):
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def milliseconds(seconds):
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f}"


def ratio(value, target):
    return f"{value:.1f}×" + ("" if value >= target else " (miss)")


def print_table(title, header, rows):
    print(f"\n### {title}\n", flush=True)
    for row in (header, ["---"] * len(header)):
        print("| " + " | ".join(row) + " |")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
