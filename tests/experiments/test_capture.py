"""Capture never changes a result, and never stops a run."""

import copy
import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from benchmarks.speed import graphs, operators
from fmpgnn import FMPODEBlock, FramletConv, dirichlet_energy, framelet_pool, prepare
from fmpgnn.experiments import captured, load_dataset, train
from fmpgnn.experiments.cli import main
from fmpgnn.experiments.training import capture, cuda_graphs, loop
from subjects import each, make
from support import assert_near, assert_same_function, random_graph

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(autouse=True)
def unchecked_sparse_tensors(isolated):
    """The checks read the device."""
    capture._say_once.cache_clear()
    with torch.sparse.check_sparse_tensor_invariants(False):
        yield


def training_step(module, x, graph, *weight):
    out = module(x, graph, *weight)
    return [out.detach(), *torch.autograd.grad(out.sum(), [x, *module.parameters()])]


def problem(gpu):
    x, edge_index, weight = random_graph(gpu)
    return x, prepare(edge_index, weight, num_nodes=12)


def replayed(step, *models):
    """``step``, called until a graph serves it."""
    step = captured(step, *models)
    for _ in range(3):
        step()
    assert (step.replays, step.obstacle) == (1, None)
    return step


def assert_all_near(ours, theirs, tol):
    for one, other in zip(ours, theirs, strict=True):
        assert_near(one.double(), other.double(), tol, floor=1.0)


@each("static")
def test_a_step_can_be_captured(name, gpu):
    module, (x, graph) = make(name, gpu), problem(gpu)
    step, stream = partial(training_step, module, x.requires_grad_(), graph), torch.cuda.Stream()
    with cuda_graphs.on_stream(stream):
        step()
    recording, results = cuda_graphs.record(step, stream)
    x.data.normal_()
    recording.replay()
    assert_all_near(results, step(), 2e-5)


class Network(torch.nn.Module):
    """With a batch norm, dropout, and a parameter that only some steps use."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = FramletConv(4, bias=False), torch.nn.BatchNorm1d(4)
        self.extra = torch.nn.Parameter(torch.ones(4))

    def forward(self, x, graph, uses_extra=False):
        out = F.dropout(self.norm(self.conv(x, graph)), 0.3, self.training)
        return out * self.extra if uses_extra else out


def history(model, x, graph, wrap, *, inside=None, outside=None, every=1, flag=lambda epoch: False):
    """The losses of 20 steps and the state after them, and the step. ``inside`` and ``outside`` clear."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)

    def gradients(uses_extra):
        if inside is not None:
            model.zero_grad(set_to_none=inside == "none")
        loss = (model(x, graph, uses_extra) - x).square().mean()
        loss.backward()
        return loss.detach()

    step, losses = wrap(gradients, model), []
    for epoch in range(20):
        if outside is not None and epoch % every == 0:
            optimizer.zero_grad(set_to_none=outside == "none")
        losses.append(step(flag(epoch)).clone())
        optimizer.step()
    momenta = [state["momentum_buffer"] for state in optimizer.state.values()]
    return [*losses, *model.state_dict().values(), *momenta, torch.rand(4, device=x.device)], step


@pytest.mark.parametrize(
    "loop",
    [
        {"inside": "zero"},
        {"inside": "none", "flag": lambda epoch: epoch % 2},
        {"outside": "zero", "flag": lambda epoch: epoch > 9},
        {"outside": "none", "flag": lambda epoch: epoch % 2},
        {"outside": "none", "every": 3},
        {"inside": "zero", "outside": "none", "every": 2},
    ],
    ids=["zero in", "none in", "zero outside", "none outside", "accumulating", "both"],
)
def test_captured_training_equals_eager(loop, gpu):
    model, (x, graph) = Network().to(gpu), problem(gpu)
    eager, _ = history(copy.deepcopy(model), x, graph, lambda step, _: step, **loop)
    ours, step = history(model, x, graph, captured, **loop)
    assert step.replays >= 12
    assert_all_near(ours, eager, 1e-5)


def test_a_replay_adds_to_the_gradients_that_it_finds(gpu):
    conv, (x, graph) = FramletConv(4).to(gpu), problem(gpu)
    conv(x, graph).sum().backward()
    once = conv.theta.grad.clone()
    step = replayed(lambda: conv(x, graph).sum().backward(), conv)
    conv.theta.grad = torch.ones_like(once)
    step()
    assert_near(conv.theta.grad, once + 1, 1e-5)


def test_a_captured_step_follows_the_mode(gpu):
    model, (x, graph) = Network().to(gpu), problem(gpu)
    step = replayed(lambda: model(x, graph).detach(), model)
    model.eval()
    for _ in range(3):
        assert_near(step(), model(x, graph), 1e-5)
    assert step.replays == 2


def test_a_captured_ode_follows_its_parameters(gpu, monkeypatch):
    made, record = [], cuda_graphs.record
    monkeypatch.setattr(cuda_graphs, "record", lambda *args: made.append(1) or record(*args))
    block, (x, graph) = FMPODEBlock(4, source=True, learn_time=True).to(gpu), problem(gpu)
    eager = partial(training_step, block, x.requires_grad_(), graph)
    step = captured(eager, block)
    # The order falls, grows past that of the first capture, and then takes substeps.
    for factor, count in [(1.0, 1), (0.9, 1), (10.0, 2), (-0.2, 3)]:
        block.theta.data.mul_(factor)
        expected = eager()
        for _ in range(3):
            assert_all_near(step(), expected, 1e-4)
        assert len(made) == count


def test_a_lazy_block_is_captured(gpu):
    block, (x, graph) = FMPODEBlock(-1).to(gpu), problem(gpu)
    step = captured(lambda: block(x, graph).detach(), block)
    for _ in range(4):
        assert_near(step(), block(x, graph), 1e-5)
    assert step.replays == 1


def test_weights_beside_the_graph_may_change_between_replays(gpu):
    conv, (x, edge_index, weight) = FramletConv(4).to(gpu), random_graph(gpu)
    eager = partial(training_step, conv, x.requires_grad_(), prepare(edge_index, num_nodes=12), weight)
    step = replayed(eager, conv)
    weight.uniform_(0.5, 2.0)
    assert_all_near(step(), eager(), 1e-5)


@pytest.mark.parametrize("form", ["list", "tensor"])
def test_a_static_trajectory_is_captured(form, gpu):
    block, (x, graph) = FMPODEBlock(4, order=10, substeps=1).to(gpu), problem(gpu)
    times = [2.0, -0.5, 0.0, 1.0, -1.0]
    times = times if form == "list" else torch.tensor(times, device=gpu)

    def eager():
        states = block.trajectory(x, graph, times)
        return states.detach(), *torch.autograd.grad(states.square().sum(), block.theta)

    step = replayed(eager, block)
    block.theta.data.mul_(0.8)
    assert_all_near(step(), eager(), 1e-5)


@pytest.mark.parametrize(
    "readout",
    [
        partial(dirichlet_energy, normalize=True),
        partial(dirichlet_energy, laplacian="combinatorial"),
        partial(framelet_pool, reduce="energy"),
        partial(framelet_pool, reduce="mean"),
    ],
    ids=["energy", "combinatorial", "pool-energy", "pool-mean"],
)
def test_a_readout_of_a_batch_is_captured(readout, gpu):
    conv, (x, graph), batch = FramletConv(4).to(gpu), problem(gpu), torch.arange(12, device=gpu) // 5

    def eager():
        out = readout(conv(x, graph), graph, batch=batch, size=3)
        return out.detach(), *torch.autograd.grad(out.sum(), conv.theta)

    step = replayed(eager, conv)
    x.normal_()
    assert_all_near(step(), eager(), 1e-5)


def assert_runs_eagerly(output_of, model, reason, caplog):
    """Beside a dropout and a batch norm, which a failed capture must leave as they were."""
    norm = torch.nn.BatchNorm1d(4).to("cuda")

    def gradients():
        model.zero_grad()
        F.dropout(norm(output_of().view(-1, 4))).mul(output_of().view(-1, 4)).sum().backward()
        return model.theta.grad.clone()

    torch.manual_seed(1)
    expected = [gradients() for _ in range(6)]
    torch.manual_seed(1)
    step = captured(gradients, model, norm)
    assert_all_near([step() for _ in range(6)], expected, 1e-5)
    assert int(norm.num_batches_tracked) == 12 and step.replays == 0
    (line,) = caplog.messages
    assert "runs eagerly" in line and reason in line
    assert gc.isenabled() and torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.parametrize("obstacle", ["edge_index", "item", "trajectory", "size"])
def test_a_step_that_cannot_be_captured_runs_eagerly_and_says_so_once(obstacle, gpu, caplog):
    block, (x, graph) = FMPODEBlock(4, order=12).to(gpu), problem(gpu)
    batch = torch.arange(12, device=gpu) // 5
    output_of, reason = {
        "edge_index": (lambda: block(x, graph.edge_index), "synchronizing"),
        "item": (lambda: block(x, graph) * x.max().item(), "synchronizing"),
        "trajectory": (lambda: block.trajectory(x, graph, [50.0]), "set order and substeps"),
        "size": (lambda: framelet_pool(block(x, graph), graph, batch=batch), "pass size"),
    }[obstacle]
    assert_runs_eagerly(output_of, block, reason, caplog)


def test_the_process_goes_on_after_cuda_breaks_a_capture_off(gpu, caplog):
    conv, (x, graph) = FramletConv(4).to(gpu), problem(gpu)

    def output_of():
        out = conv(x, graph)
        torch.cuda.synchronize()  # torch does not refuse this one itself.
        return out

    assert_runs_eagerly(output_of, conv, "CUDA error", caplog)
    assert_near(replayed(lambda: conv(x, graph).detach(), conv)(), conv(x, graph), 1e-5)


@pytest.mark.parametrize("options", [{"method": "rk4"}, {"mixing": "full"}], ids=str)
def test_a_block_that_reads_the_device_is_not_captured(options, gpu, caplog):
    for _ in range(2):
        assert captured(print, FMPODEBlock(4, **options).to(gpu)) is print
    assert len(caplog.messages) == 1


def test_no_graph_is_collected_during_a_capture(gpu):
    conv, (x, graph) = FramletConv(4).to(gpu), problem(gpu)
    earlier = [replayed(lambda: conv(x, graph).detach(), conv)]

    def step():
        if torch.cuda.is_current_stream_capturing():
            cycle = [earlier.pop()]
            cycle.append(cycle)
            del cycle
            # Enough new objects to start a collection of the youngest.
            assert len([[] for _ in range(2 * gc.get_threshold()[0])])
        return conv(x, graph).detach()

    assert_near(replayed(step, conv)(), conv(x, graph), 1e-5)


@pytest.fixture
def steps(monkeypatch):
    """The captured step of each training run."""
    made = []
    monkeypatch.setattr(loop, "captured", lambda *args: made.append(captured(*args)) or made[-1])
    return made


@pytest.mark.parametrize(
    "options",
    [
        {"model": "fmp-ode", "consistency": 1.0, "averaging": 0.5, "eval_every": 2},
        {"model": "deep-fmp", "norm": "batch_norm"},
        {"model": "deep-wave", "tabular": True},
        {"model": "flode", "solver": "polynomial", "order": 3},
    ],
    ids=lambda options: options["model"],
)
def test_training_under_capture_gives_the_same_model(options, gpu, steps, tmp_path):
    data = load_dataset("demo").subgraph(torch.arange(200))
    options = options | {"runs": 1, "num_epochs": 20, "hidden_channels": 8, "optimizer": "SGD"}
    results, models = [], []
    for captures in (True, False):
        path = tmp_path / f"{captures}.pt"
        results.append(train(data, capture=captures, save=path, device=gpu, progress=False, **options))
        models.append(torch.load(path, map_location="cpu")["state_dict"].values())
    assert len(steps) == 1 and steps[0].replays >= 10
    assert results[0]["runs"][0]["epoch"] == results[1]["runs"][0]["epoch"] > 5
    assert results[0]["settings"] == results[1]["settings"]
    assert_all_near(*models, 1e-5)


@pytest.mark.parametrize("command", ["train", "tune --trials 1"])
def test_no_capture_on_the_command_line(command, steps, tmp_path, monkeypatch):
    monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path))
    arguments = f"{command} --dataset demo --device cpu --runs 1 --num_epochs 1".split()
    main([*arguments, "--no-capture"])
    assert not steps
    main([*arguments, "--seed", "1"])
    assert len(steps) == 1


@pytest.mark.filterwarnings("ignore")
def test_the_default_block_compiles_around_one_read(device):
    block, (x, edge_index, _) = FMPODEBlock(4).to(device), random_graph(device)
    graph, sizes = prepare(edge_index, num_nodes=12), []

    def backend(module, _):
        sizes.append(sum("fmpgnn" in str(node.target) for node in module.graph.nodes))
        return module

    compiled = torch.compile(block, backend=backend)
    for factor in (1.0, 1.01, 10.0):
        block.theta.data.mul_(factor)
        assert_same_function(compiled(x, graph), block(x, graph), [block.theta], 1e-4, floor=1.0)
    torch.compiler.reset()
    # A series is one operator, and is compiled anew for the large change of theta alone.
    assert [size for size in sizes if size] == [1, 1]


@needs_cuda
@pytest.mark.filterwarnings("ignore")
def test_reduce_overhead_on_cuda():
    block, (x, edge_index, _) = FMPODEBlock(4).cuda(), random_graph("cuda")
    graph, compiled = prepare(edge_index, num_nodes=12), torch.compile(block, mode="reduce-overhead")
    for factor in (1.0, 1.01, 1.01, 1.01, 10.0):
        block.theta.data.mul_(factor)
        expected = block(x, graph)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_function(compiled(x, graph), expected, [block.theta], 1e-4, floor=1.0)
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("layer", "most", "reads"),
    [
        ("`FramletConv`", 26, 0),
        ("`FMPODEBlock`", 40, 1),
        ("`FLodeConv`", 50, 0),
        ("`FLodeConv`, polynomial, two steps", 50, 0),
    ],
)
def test_a_step_dispatches_few_operators(layer, most, reads):
    data = graphs.heavy_tailed(400, 3000)
    found = operators.count(
        operators.LAYERS[layer](8), torch.randn(400, 8), prepare(data.edge_index, num_nodes=400)
    )
    assert found.counts.total() <= most and found.reads == reads
