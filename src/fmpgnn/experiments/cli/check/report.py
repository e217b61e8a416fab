"""Runs the checks, and prints what a bug report needs."""

import os
import platform
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import torch

import fmpgnn
from fmpgnn.experiments.cli.check import accuracy, speed
from fmpgnn.ops.backends import choose

# Of a relative error. Rounding and the polynomials stay ten times below it.
_LIMIT = 1e-3
_PACKAGES = ("torch-geometric", "triton", "torchdiffeq", "numpy", "scipy")

# A line of the report, and whether it is in order.
Finding = tuple[str, bool]


def check(device: torch.device) -> list[str]:
    """Print one line for each check, and return the names of those that failed."""
    if device.type not in speed.SIZES:
        raise ValueError(f"fmpgnn runs on the CPU and on CUDA, not on {device.type}")
    print(f"fmpgnn {fmpgnn.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join([f"torch {torch.__version__}", *map(_version_of, _PACKAGES)]), end="\n\n")
    checks: dict[str, Callable[[torch.device], Finding]] = {"device": _device, "back end": _backend}
    checks |= {name: partial(_layer, case) for name, case in accuracy.CASES.items()}
    checks["capture"] = _capture
    checks |= {f"step on {size:,} nodes": partial(_speed, size) for size in speed.SIZES[device.type]}
    failures = []
    for name, run in checks.items():
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            try:
                text, is_right = run(device)
            except Exception as error:  # The other lines may show its cause.
                text, is_right = f"{type(error).__name__}: {error}".splitlines()[0], False
        print(f"{'ok' if is_right else 'FAILED':<7}{name:<31}{text}", flush=True)
        if not is_right:
            failures.append(name)
    return failures


def _version_of(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def _device(device: torch.device) -> Finding:
    if device.type == "cpu":
        return f"CPU, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}", True
    card = torch.cuda.get_device_properties(device)
    memory, capability = f"{card.total_memory / 2**30:.0f} GiB", f"capability {card.major}.{card.minor}"
    return f"{card.name}, {memory}, {capability}, CUDA {torch.version.cuda}", True


def _backend(device: torch.device) -> Finding:
    name = type(choose(torch.ones(1, 1, device=device))).__name__.lower()
    return f"{name} (FMPGNN_BACKEND={os.environ.get('FMPGNN_BACKEND') or 'auto'})", True


def _layer(case: accuracy.Case, device: torch.device) -> Finding:
    forward, backward = accuracy.errors(case, device)
    return f"error {forward:.0e} forward, {backward:.0e} backward", forward <= _LIMIT and backward <= _LIMIT


def _capture(device: torch.device) -> Finding:
    if device.type != "cuda":
        return "not tried, as it needs a GPU", True
    error, obstacle = accuracy.capture_error(device)
    text = f"error {error:.0e} against eager" if obstacle is None else f"steps run eagerly: {obstacle}"
    return text, error <= _LIMIT


def _speed(num_nodes: int, device: torch.device) -> Finding:
    try:
        order, times = speed.compare(num_nodes, device)
    except torch.OutOfMemoryError:
        return "not timed, for lack of memory", True
    rival = times.pop("ChebConv")
    ours = [f"{name} {time:.2f} ms ({rival / time:.1f}x)" for name, time in times.items()]
    return ", ".join([f"order {order}: ChebConv {rival:.2f} ms", *ours]), True
