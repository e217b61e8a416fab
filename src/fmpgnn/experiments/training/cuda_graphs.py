"""Capturing a CUDA graph in such a way that the process can go on if that fails."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

# torch's allocators can keep a pointer to a graph whose capture CUDA has broken off.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Work on ``stream``, in order with what comes before and after on the current one."""
    with torch.cuda.device(stream.device):
        current = torch.cuda.current_stream()
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            current.wait_stream(stream)


def record[T](function: Callable[[], T], stream: torch.cuda.Stream) -> tuple[torch.cuda.CUDAGraph, T]:
    """The graph of ``function``, and its results, which hold nothing until the graph is replayed."""
    with on_stream(stream), _without_collection():
        # A graph has its own memory, and cached blocks cannot be given back during a capture.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        # Other threads, such as a data loader's, may go on using the device.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            with _refusing_waits():
                results = function()
        except BaseException:
            with suppress(RuntimeError):  # The first error is the one that names the cause.
                _end(graph, pool)
            raise
        _end(graph, pool)
    return graph, results


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector might free an earlier graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Let torch refuse a wait before CUDA sees it, so that the capture can still end in order."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _end(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError:
            _broken_graphs.append(graph)
            _leave_capture_mode(pool)
            raise


def _leave_capture_mode(pool: tuple[int, int]) -> None:
    """After CUDA has broken a capture off, torch's allocator and random generator still take it to run."""
    device = torch.cuda.current_device()
    with suppress(AttributeError, RuntimeError):  # Private names; and a later torch may have done this.
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
    # Only the end of a capture resets the generator, which would refuse every draw until then.
    empty = torch.cuda.CUDAGraph()
    empty.capture_begin(capture_error_mode="thread_local")
    empty.capture_end()
