"""A training step on heavy-1M in one process, and sharded over several of one thread each."""

import gc
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.speed import graphs
from benchmarks.speed.matrix import WIDTH, training_step
from benchmarks.speed.timing import once, watched
from fmpgnn import FMPODEBlock, FramletConv, prepare
from fmpgnn.distributed import shard

LAYERS = {"FMPODEBlock": FMPODEBlock, "FramletConv": FramletConv}
COUNTS = (1, 2, 4)


def _step(layer, graph, signals):
    signals[:] = signals or torch.randn(
        2, graph.rows.stop - graph.rows.start, WIDTH, device=graph.edge_index.device
    )
    training_step(partial(layer, edge_index=graph), signals[0], list(layer.parameters()), signals[1])


def _worker(rank, size, folder, device):
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, (folder / f"meeting-{size}").as_uri(), rank=rank, world_size=size)
    edge_index, num_nodes = torch.load(folder / "graph.pt", map_location=device)
    graph, readings = (shard if size > 1 else prepare)(edge_index, num_nodes=num_nodes), {}
    for name, kind in LAYERS.items():
        torch.manual_seed(0)
        layer = kind(WIDTH).to(device)
        _step(layer, graph, [])
        # This one makes its input too, so that all signals count.
        step = partial(_step, layer, graph, [])
        readings[name] = watched(step).mib, statistics.median(once(step) for _ in range(3))
        del step
    torch.save(readings, folder / f"{size}-{rank}.pt")
    gc.collect()
    dist.destroy_process_group()


def rows(device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    data, workers = (
        graphs.load("heavy-1M"),
        torch.cuda.device_count() if device.type == "cuda" else os.cpu_count(),
    )
    with tempfile.TemporaryDirectory() as name:
        torch.save((data.edge_index, data.num_nodes), (folder := Path(name)) / "graph.pt")
        for size in (size for size in COUNTS if device.type == "cpu" or size <= workers):
            torch.multiprocessing.spawn(_worker, (size, folder, device), nprocs=size)
            ranks, row = (
                [torch.load(folder / f"{size}-{rank}.pt") for rank in range(size)],
                {"Processes": size},
            )
            for layer in LAYERS:
                mib, seconds = map(max, zip(*(readings[layer] for readings in ranks), strict=True))
                # Processes that share a core say nothing of speed.
                row |= {
                    f"`{layer}`, s": f"{seconds:.2f}" if size <= workers else "",
                    f"`{layer}`, MiB": f"{mib:,.0f}",
                }
            yield row
