"""A sharded graph gives what one process does. One group makes all calls, as starting it is slow."""

import gc
import json
import os
import pickle
import signal
import subprocess
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Data

import fmpgnn
from fmpgnn import FLodeConv, FMPODEBlock, FrameletShrinkConv, FramletConv
from fmpgnn.distributed import shard
from fmpgnn.experiments import load_dataset, load_model, train
from fmpgnn.models import DeepFMP, FLode
from fmpgnn.transforms import AddFramelets
from subjects import SUBJECTS, Function, has
from support import TORCHRUN, assert_near, perturbed, random_graph

# Neither divides evenly, and the narrow layers leave some processes without a channel.
NODES, WIDTH, SIZES = 23, 5, (2, 3, 4)
REFUSED = {"transform-exact": "exact=False", "pool": "Framelets.analyze", "pool-sum": "Framelets.analyze"}
REFUSED |= dict.fromkeys(("flode-default", "flode", "flode-full", "flode-degrees", "FLode"), "'polynomial'")
BUILDERS = {name: subject.build for name, subject in SUBJECTS.items() if name not in REFUSED} | {
    "one-channel": partial(FramletConv, out_channels=1),
    "ode-growing": partial(FMPODEBlock, time=-6.0, source=True),
    "ode-rk4": partial(FMPODEBlock, method="rk4", mixing="full", time=1.0),
    "batch-norm": partial(
        DeepFMP, hidden_channels=6, out_channels=2, norm="batch_norm", input_dropout=0, dropout=0
    ),
    "FLode-polynomial": partial(
        FLode,
        hidden_channels=3,
        out_channels=2,
        solver="polynomial",
        order=3,
        input_dropout=0,
        decoder_dropout=0,
    ),
    "filters": partial(
        Function,
        lambda *args: fmpgnn.graph_filter(args[0], args[1], lambda lam: lam.expand(2, -1).cos(), args[2]),
    ),
}
# Each kind of call, and the numbers of processes that make it.
FORMS = {"fixed": (2, 3, 4), "learned": (3,), "batched": (2,)}
TRAINING = {
    "model": "deep-fmp",
    "norm": "batch_norm",
    "input_dropout": 0.0,
    "decoder_dropout": 0.0,
    "runs": 2,
}
TRAINING |= {"num_epochs": 5, "hidden_channels": 6, "normalize_features": True, "consistency": 1.0}
TRAINING |= {"label_inputs": True, "degree_input": True, "quantile_inputs": True}
TRAINING |= {"optimizer": "SGD", "learning_rate": 0.1, "dataset": "demo", "progress": False}


def outcome(name, form, make_graph, device):
    """The output, and the gradients of x and of all that the processes share."""
    torch.manual_seed(0)
    module = perturbed(BUILDERS[name](WIDTH), 0.1).to(device)
    x, edge_index, weight = random_graph(device, NODES, 70, WIDTH)
    graph = make_graph(edge_index, weight if form == "fixed" else None, num_nodes=NODES)
    x = (torch.stack([x, x.cos()]) if form == "batched" else x)[..., graph.rows, :].clone().requires_grad_()
    out = module(x, graph, weight.requires_grad_() if form == "learned" else None)
    has_rows = name not in SUBJECTS or has(name, "nodes")
    probe = (
        torch.randn(*out.shape[:-2], NODES, out.size(-1))[..., graph.rows, :]
        if has_rows
        else torch.ones(out.shape)
    )
    shared = [*module.parameters(), *[weight] * (form == "learned")]
    grad_x, *others = torch.autograd.grad(out, [x, *shared], probe.to(device))
    flat = torch.cat([x.new_zeros(0), *(part.flatten() for part in others)])
    return out.detach().cpu(), grad_x.cpu(), flat.cpu()


def message_of(function):
    try:
        function()
    except (ValueError, RuntimeError, TypeError, OSError) as error:
        return str(error)
    return "no error"


def mistakes(rank, folder, device):
    torch.manual_seed(0)
    x, edge_index, weight = random_graph(device, NODES, 70, WIDTH)
    graph, odd = shard(edge_index, num_nodes=NODES), int(rank == 1)
    rows, layer = x[graph.rows], FramletConv(-1, 3).to(device)
    overflowing = FMPODEBlock(WIDTH, time=-30.0).to(device)
    cases = {
        "other edges": lambda: shard(edge_index.roll(odd, 0), num_nodes=NODES),
        "other weights": lambda: shard(edge_index, weight + odd, num_nodes=NODES),
        "other size": lambda: shard(edge_index, num_nodes=NODES + odd),
        "bad index": lambda: shard(edge_index - 50 * odd, num_nodes=NODES),
        "too few nodes": lambda: shard(edge_index * 0, num_nodes=1),
        "wrong rows": lambda: layer(rows[odd:], graph),
        "other width": lambda: layer(rows[:, odd:], graph),
        "a model's other width": lambda: DeepFMP(WIDTH, 4, 2).to(device)(rows[:, odd:], graph),
        "other learned weights": lambda: layer(rows, graph, weight.roll(odd)),
        "overflow": lambda: overflowing(rows * 1e30, graph),
        "implicit": lambda: FMPODEBlock(WIDTH, method="implicit_adams").to(device)(rows, graph),
        "pickle": lambda: pickle.dumps(graph),
        "other settings": lambda: train(distributed=True, device=device, **TRAINING | {"seed": odd}),
        "no place to write": lambda: train(distributed=True, device=device, json=folder, **TRAINING),
    }
    cases |= {name: partial(SUBJECTS[name].build(WIDTH).to(device), rows, graph) for name in REFUSED}
    return {name: message_of(case) for name, case in cases.items()}


def exchanges(device):
    x, edge_index, _ = random_graph(device, NODES, 70, WIDTH)
    graph, counts = shard(edge_index, num_nodes=NODES), {}
    layers = {
        "conv": FramletConv(WIDTH),
        "conv of order 52": FramletConv(WIDTH, 2, bank="meyer"),
        "ode": FMPODEBlock(WIDTH, time=20.0, source=True),
        "flode, one step": FLodeConv(WIDTH, steps=1, solver="polynomial", order=63),
        "shrink": FrameletShrinkConv(WIDTH, WIDTH),
    }
    for name, layer in layers.items():
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            layer.to(device)(x[graph.rows], graph)
        counts[name] = exchange.call_count
    return counts


def whole_model(make_graph, wrap, device):
    torch.manual_seed(0)
    model = DeepFMP(WIDTH, 6, 2, norm="batch_norm", input_dropout=0, dropout=0).to(device)
    x, edge_index, _ = random_graph(device, NODES, 70, WIDTH)
    graph, wrapped = make_graph(edge_index, num_nodes=NODES), wrap(model)
    for _ in range(2):
        model.zero_grad()
        wrapped(x[graph.rows], graph).square().sum().backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    bands = AddFramelets(levels=2)(Data(x[graph.rows], graph)).x
    return gradients.cpu(), torch.cat([buffer.flatten() for buffer in model.buffers()]).cpu(), bands.cpu()


def averaged_statistics(make_graph, device):
    torch.manual_seed(0)
    model = DeepFMP(WIDTH, 6, 2, norm="batch_norm", input_dropout=0, dropout=0).to(device)
    x, edge_index, _ = random_graph(device, NODES, 70, WIDTH)
    graph = make_graph(edge_index, num_nodes=NODES)
    model.forward = partial(model.forward, edge_index=graph)
    torch.optim.swa_utils.update_bn([x[graph.rows] * scale + 1 for scale in (1, 2, 5)], model)
    return torch.cat([buffer.flatten() for buffer in model.norms.buffers()]).cpu()


def worker(rank, size, folder, device_type):
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device)
    meeting = (folder / "meeting").as_uri()
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo", meeting, rank=rank, world_size=size)
    found = {"mistakes": mistakes(rank, folder, device), "exchanges": exchanges(device)}
    found["ddp"] = whole_model(shard, DistributedDataParallel, device)
    found["averaged"] = averaged_statistics(shard, device)
    found["result"] = train(distributed=True, device=device, save=folder / "model.pt", **TRAINING)
    for count in SIZES:
        if count <= size:
            group = dist.new_group(range(count))
            for name in BUILDERS if rank < count else []:
                for form in (form for form, counts in FORMS.items() if count in counts):
                    found[count, name, form] = outcome(name, form, partial(shard, group=group), device)
    torch.save(found, folder / f"{rank}.pt")
    gc.collect()  # A model that outlives its gloo group can deadlock when it is freed.
    dist.destroy_process_group()


needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="fewer than two CUDA devices")


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=needs_two_gpus)])
def test_processes_agree_with_one(device_type, tmp_path, subtests):
    size = min(torch.cuda.device_count(), 4) if device_type == "cuda" else 4
    torch.multiprocessing.spawn(worker, (size, tmp_path, device_type), nprocs=size)
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(size)]
    for check in (check_mistakes, check_exchanges, check_ddp, partial(check_training, folder=tmp_path)):
        with subtests.test(str(check)):
            check(ranks)
    for name in BUILDERS:
        with subtests.test(name):
            check_layer(ranks, name)


def check_layer(ranks, name):
    tol = 1e-5
    for form, counts in FORMS.items():
        out, grad_x, shared = outcome(name, form, fmpgnn.prepare, "cpu")
        for count in (count for count in counts if count <= len(ranks)):
            outs, grads, shares = zip(*(found[count, name, form] for found in ranks[:count]), strict=True)
            for whole in outs if out.dim() < 2 else [torch.cat(outs, -2)]:
                assert_near(whole, out, tol)
            assert_near(torch.cat(grads, -2), grad_x, tol)
            assert_near(sum(shares), shared, tol)


def check_mistakes(ranks):
    messages = REFUSED | {
        "other edges": "processes 0 and 1 hold different graphs",
        "other weights": "processes 0 and 1 hold different graphs",
        "other size": "23 nodes, 70 edges",
        "bad index": "on process 1, edge_index holds the negative index",
        "too few nodes": "without a node",
        "wrong rows": "process 1 passed",
        "other width": "x differs between processes 0 and 1",
        "a model's other width": "x differs between processes 0 and 1",
        "other learned weights": "edge_weight differs between processes 0 and 1",
        "overflow": "overflowed",
        "implicit": "or an explicit method",
        "pickle": "shard them anew",
        "other settings": "different data or settings",
        "no place to write": "name a regular file",
    }
    for found in ranks:
        assert not {name: text for name, text in found["mistakes"].items() if messages[name] not in text}


def check_exchanges(ranks):
    assert ranks[0]["exchanges"] == {
        "conv": 2,
        "conv of order 52": 2,
        "ode": 2,
        "flode, one step": 2,
        "shrink": 4,
    }


def check_ddp(ranks):
    gradients, statistics, bands = whole_model(fmpgnn.prepare, lambda model: model, "cpu")
    assert_near(torch.cat([found["ddp"][2] for found in ranks]), bands, 1e-5)
    for found in ranks:
        assert_near(found["ddp"][0] * len(ranks), gradients, 1e-5)
        assert_near(found["ddp"][1], statistics, 1e-5)
        assert_near(found["averaged"], averaged_statistics(fmpgnn.prepare, "cpu"), 1e-5)


def check_training(ranks, folder):
    def scores(result):
        return [(run["val"], run["test"], run["epoch"]) for run in result["runs"]]

    expected = train(save=folder / "alone.pt", **TRAINING)
    assert all(scores(found["result"]) == scores(expected) for found in ranks)
    together, alone = (
        load_model(folder / name).predict(load_dataset("demo")) for name in ("model.pt", "alone.pt")
    )
    assert_near(together, alone, 1e-5)


def test_shard_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        shard(torch.zeros(2, 0, dtype=torch.long), num_nodes=2)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the processes through /proc")
def test_a_killed_process_ends_the_job_and_loses_no_finished_run(tmp_path):
    result, environment = tmp_path / "result.json", os.environ | {"FMPGNN_CACHE": str(tmp_path)}
    command = [*TORCHRUN, "-m", "fmpgnn", "train", "--dataset=demo", "--device=cpu", "--num_epochs=30"]
    command += [f"--json={result}", f"--save={tmp_path / 'model.pt'}"]
    with subprocess.Popen([*command, "--runs=1000"], env=environment, stdout=subprocess.DEVNULL) as job:
        try:
            while not result.exists() and job.poll() is None:
                time.sleep(0.05)
            workers = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
            os.kill(int(workers[-1]), signal.SIGKILL)
            assert job.wait(60) != 0
        finally:
            job.terminate()
    finished = json.loads(result.read_text())["runs"]
    runs = len(finished) + 1
    done = subprocess.run(
        [*command, f"--runs={runs}"], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(result.read_text())["runs"][:-1] == finished
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["run", "fmp-ode"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt", "result.json"]
