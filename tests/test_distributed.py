import gc
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from subjects import SUBJECTS, has, make
from support import assert_near, random_graph

NAMES = [name for name in SUBJECTS if has(name, "learns")]


def gradients(name, seeds, wrap):
    """The mean gradient over the graphs of ``seeds``. DDP reports unused parameters at the second step."""
    torch.manual_seed(0)
    module = make(name, "cpu")
    wrapped = wrap(module)
    for _ in range(2):
        module.zero_grad()
        for seed in seeds:
            torch.manual_seed(seed)
            (wrapped(*random_graph("cpu", 10 + seed)).square().mean() / len(seeds)).backward()
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


def worker(rank, folder):
    os.environ["FMPGNN_CACHE"] = str(folder / "cache")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=2)
    torch.save(
        {name: gradients(name, [rank], DistributedDataParallel) for name in NAMES}, folder / f"{rank}.pt"
    )
    gc.collect()  # A model that outlives its gloo group can deadlock when it is freed.
    dist.destroy_process_group()


def test_two_processes_give_the_gradients_of_one(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    shares = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for name in NAMES:
        expected = gradients(name, [0, 1], lambda module: module)
        for share in shares:
            assert_near(share[name], expected, 1e-5)
