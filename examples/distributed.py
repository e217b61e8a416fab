"""One model on one graph, across processes: torchrun --nproc-per-node 2 examples/distributed.py

On several machines, add torchrun's --nnodes and --rdzv-endpoint.
"""

import argparse
import gc
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from fmpgnn.distributed import shard
from fmpgnn.experiments import load_dataset
from fmpgnn.models import FMPode


def summed(count):
    dist.all_reduce(count)
    return count


def train(args, device):
    data = load_dataset(args.dataset)
    graph = shard(data.edge_index.to(device), num_nodes=data.num_nodes)
    # Each process keeps all edges, but only its own rows of everything else.
    x, y = data.x[graph.rows].to(device), data.y[graph.rows].to(device)
    train, test = (
        mask.view(len(mask), -1)[graph.rows, 0].to(device) for mask in (data.train_mask, data.test_mask)
    )

    model = DistributedDataParallel(FMPode(data.num_features, 32, int(data.y.max()) + 1).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, weight_decay=5e-4)
    torch.manual_seed(dist.get_rank())  # Dropout of its own for each process.
    # DistributedDataParallel averages the processes' gradients, so this gives the mean over all nodes.
    weight = dist.get_world_size() / summed(train.sum())
    for _ in range(args.epochs):
        optimizer.zero_grad()
        (weight * F.cross_entropy(model(x, graph)[train], y[train], reduction="sum")).backward()
        optimizer.step()

    with torch.no_grad():
        correct = model.eval()(x, graph).argmax(-1) == y
    accuracy = summed(correct[test].sum()) / summed(test.sum())
    if dist.get_rank() == 0:
        print(f"Test accuracy: {100 * accuracy:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="demo")
    parser.add_argument("--epochs", type=int, default=100)
    args = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train(args, device)
    # The model must go first: if it is the last to hold a gloo group, freeing it can deadlock.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
