"""What CUDA asks beyond the CPU: no mixed devices, no needless waits, the right stream and device."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from fmpgnn import dirichlet_energy, framelet_pool, graph_filter, prepare
from fmpgnn.distributed import shard
from fmpgnn.experiments.training.processes import Processes
from fmpgnn.models import DeepFMP
from fmpgnn.ops import eigen, recurrence
from pretend_cuda import pretend
from subjects import each, has, make
from support import assert_near, random_graph, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode")


@contextmanager
def never_waiting():
    # The checks of sparse tensors read the device.
    with torch.sparse.check_sparse_tensor_invariants(False):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(0)


@each()
def test_cuda_agrees_with_the_cpu(name, gpu):
    module, (x, edge_index, weight) = make(name, "cpu"), random_graph("cpu")

    def results(device):
        own, features, weights = copy.deepcopy(module).to(device), x.to(device), weight.to(device)
        inputs = [features.requires_grad_(), *own.parameters()]
        if has(name, "weights"):
            inputs.append(weights.requires_grad_())
        return with_gradients(own(features, edge_index.to(device), weights), inputs)

    for ours, theirs in zip(results(gpu), results("cpu"), strict=True):
        assert ours.is_cuda
        assert_near(ours.cpu(), theirs, 1e-4, floor=1.0)


@each("static")
def test_a_warm_step_never_waits(name, gpu):
    module, (x, edge_index, weight) = make(name, gpu), random_graph(gpu)
    graph, inputs = prepare(edge_index, weight, num_nodes=12), [x.requires_grad_(), *module.parameters()]
    cold = torch.autograd.grad(module(x, graph).sum(), inputs)
    with never_waiting(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        warm = torch.autograd.grad(module(x, graph).sum(), inputs)
    assert not [event.name for event in profile.events() if "sort" in event.name]
    assert_near(warm[0], cold[0], 1e-5, floor=1.0)


@pytest.mark.parametrize("readout", [framelet_pool, dirichlet_energy])
def test_a_known_batch_of_a_given_size_is_not_read_again(readout, gpu):
    (x, edge_index, _), batch = random_graph(gpu), torch.arange(12, device=gpu) // 5
    graph = prepare(edge_index, num_nodes=12)
    expected = readout(x.cpu(), edge_index.cpu(), batch=batch.cpu(), size=4)
    assert_near(readout(x, graph, batch=batch).cpu(), expected[:3], 1e-5)
    readout(x, graph, batch=batch, size=4)
    with never_waiting():
        out = readout(x, graph, batch=batch, size=4)
    assert_near(out.cpu(), expected, 1e-5)
    with pytest.raises(ValueError, match="index 2, but there are 2 graphs"):
        readout(x, graph, batch=batch, size=2)
    with pytest.raises(ValueError, match="negative index"):
        readout(x, graph, batch=batch.sub_(1), size=4)


@pytest.mark.parametrize("pool", ["mean", "max"])
def test_a_warm_step_on_molecules_never_waits(pool, gpu):
    model = DeepFMP(4, 6, 3, edge_dim=2, pool=pool, norm="graph_norm")
    (x, edge_index, weight), edge_attr, batch = random_graph("cpu"), torch.randn(40, 2), torch.arange(12) // 5
    graph = prepare(edge_index, weight - 0.5, num_nodes=12, signed=True)
    expected = model(x, graph, edge_attr=edge_attr, batch=batch)
    model, inputs = model.to(gpu), (x.to(gpu), graph.to(gpu), None, edge_attr.to(gpu), batch.to(gpu), 3)
    model(*inputs).sum().backward()
    with never_waiting():
        out = model(*inputs)
        out.sum().backward()
    assert_near(out.cpu(), expected, 1e-4)


def test_no_dot_product_is_longer_than_cuda_can_count(gpu, monkeypatch):
    (x, edge_index, _), time = random_graph(gpu), torch.ones((), device=gpu, requires_grad=True)

    def gradient():
        out = graph_filter(x, edge_index, lambda eigenvalues: torch.exp(-time * eigenvalues))
        return torch.autograd.grad(out.square().sum(), time)[0]

    monkeypatch.setenv("FMPGNN_BACKEND", "sparse")
    expected, lengths, dot = gradient(), set(), torch.dot
    monkeypatch.setattr(recurrence, "_LONGEST_DOT", 20)
    monkeypatch.setattr(torch, "dot", lambda left, right: lengths.add(len(left)) or dot(left, right))
    assert_near(gradient(), expected, 1e-5)
    assert lengths == {20, 8}


def test_the_eigensolver_uses_the_callers_stream(gpu, monkeypatch):
    monkeypatch.setattr(eigen, "_SLOW_SIDE", 2)
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrices: torch.cuda.current_stream())
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert eigen.eigh(torch.eye(3, device=gpu), "another solver") == stream


def test_objects_are_sent_through_the_cuda_device_in_use(monkeypatch):
    selected, sent = [], []

    @contextmanager
    def selecting(device):
        selected.append(device)
        yield
        selected.pop()

    def gather(values, value, group=None):
        sent.append(list(selected))
        values[:] = [value] * len(values)

    answers = {"is_initialized": True, "get_rank": 0, "get_world_size": 2}
    for name, answer in answers.items():
        monkeypatch.setattr(dist, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(dist, "all_gather_object", gather)
    monkeypatch.setattr(dist, "broadcast_object_list", lambda values: sent.append(list(selected)))
    with pretend(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device", selecting)
        team = Processes(True, torch.device("cuda", 1))
        team.on_first(int)
        team.check_same("data", 0)
        shard(random_graph("cuda")[1], num_nodes=12)
    assert sent == [[torch.device("cuda", index)] for index in (1, 1, 0)]


def test_pretend_cuda_refuses_what_cuda_does():
    with pretend() as device:
        x = torch.ones(3, device="cuda")
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(3)
        with pytest.raises(TypeError, match="numpy"):
            x.numpy()
        assert not device.waits and x.sum().item() == 3 and len(device.waits) == 1

        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        doubled = x.add_(1) * 2
        graph.capture_end()
        assert x.tolist() == [1, 1, 1] and doubled.isnan().all()
        graph.replay()
        assert doubled.tolist() == [4, 4, 4]
        del x
        with pytest.raises(MemoryError, match="freed memory"):
            graph.replay()
