"""On a prepared graph and at a fixed order, a training step never waits for the device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import graphs
import operators
from fmpgnn import FMPODEBlock, prepare
from fmpgnn.experiments import capture, captured, load_dataset, train
from fmpgnn.ops import Table
from fmpgnn.ops.sparse import Sparse
from fmpgnn.spectral import energy
from subjects import each, make
from support import assert_near, assert_same_function, random_graph

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def training_step(module, x, graph):
    out = module(x, graph)
    return [out, *torch.autograd.grad(out.sum(), [x, *module.parameters()])]


def without_values(value):
    """Move a prepared graph, with all that it has built, to the meta device, where any read fails."""
    if isinstance(value, torch.Tensor):
        return value.to("meta") if value.layout == torch.strided else None
    if hasattr(value, "_fields"):
        return type(value)(*map(without_values, value))
    if isinstance(value, dict):
        return {key: without_values(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_values, value))
    if (
        type(value).__module__.startswith("fmpgnn")
        and hasattr(value, "__dict__")
        and not isinstance(value, Table)
    ):
        value.__dict__ = without_values(value.__dict__)
    return value


class SlowOperations(TorchDispatchMode):
    """Collects sorts and copies between devices."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        tensors = [t for t in (*args, out) if isinstance(t, torch.Tensor) and t.dim() > 0]
        if "sort" in str(function) or len({t.device for t in tensors}) > 1:
            self.found.append(function)
        return out


@each("static")
def test_a_step_reads_sorts_and_copies_nothing(name, monkeypatch):
    # Build what a GPU would, without the CPU's shortcuts.
    monkeypatch.setenv("FMPGNN_BACKEND", "sparse")
    monkeypatch.setattr(energy, "_ROUGH", torch.inf)
    module, (x, edge_index, weight) = make(name, "cpu"), random_graph("cpu")
    graph = prepare(edge_index, weight, num_nodes=12)
    training_step(module, x.requires_grad_(), graph)
    # The meta device has no autocast and no sparse product.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    for kernel in ("row_sums", "short_step"):
        monkeypatch.setattr(Sparse, kernel, lambda _, csr, x, *__: x.new_empty(csr.num_rows, x.size(1)))
    arguments = (module.to("meta"), x.to("meta"), without_values(graph))
    training_step(*arguments)
    with SlowOperations() as watch:
        assert all(result.is_meta for result in training_step(*arguments))
    assert not watch.found


@each("static")
@needs_cuda
def test_a_step_can_be_captured(name):
    module, (x, edge_index, weight) = make(name, "cuda"), random_graph("cuda")
    arguments = (module, x.requires_grad_(), prepare(edge_index, weight, num_nodes=12))
    stream, recording = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        training_step(*arguments)
    with torch.cuda.graph(recording, stream=stream):
        results = training_step(*arguments)
    x.data.normal_()
    recording.replay()
    results = [result.detach() for result in results]
    for ours, theirs in zip(results, training_step(*arguments), strict=True):
        assert_near(ours, theirs, 2e-5, floor=1.0)


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: it replays operators on fixed tensors, and refuses to read any."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in ("_local_scalar_dense", "equal", "nonzero")
        out = function(*args, **kwargs or {})
        if not (function.is_view or torch.Tag.inplace_view in function.tags):
            self.calls.append((function, args, kwargs or {}, out))
        return out

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, out in self.calls:
            for old, new in zip(tree_leaves(out), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new.view_as(old))


@pytest.fixture(params=["tape", pytest.param("cuda", marks=needs_cuda)])
def recordings(request, monkeypatch):
    """The device, and a list that grows with each capture."""
    made, record = [], capture._record

    def on_tape(function, device):
        function()
        with Tape() as tape, monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "cpu", None)
            outputs = function()
        return tape.replay, outputs

    if request.param == "tape":
        record = on_tape
        monkeypatch.setenv("FMPGNN_BACKEND", "sparse")
        monkeypatch.setattr(capture, "_are_on_cuda", lambda models: True)
    monkeypatch.setattr(capture, "_record", lambda *args: made.append(1) or record(*args))
    return "cpu" if request.param == "tape" else "cuda", made


def test_a_captured_ode_follows_its_parameters(recordings):
    device, made = recordings
    block, (x, edge_index, _) = FMPODEBlock(4, source=True, learn_time=True).to(device), random_graph(device)
    arguments = (block, x.requires_grad_(), prepare(edge_index, num_nodes=12))
    step = captured(lambda: [result.detach() for result in training_step(*arguments)], block)
    # The order falls, grows past that of the first capture, and then takes substeps.
    for factor, count in [(1.0, 1), (0.9, 1), (10.0, 2), (-0.2, 3)]:
        block.theta.data.mul_(factor)
        for ours, theirs in zip(step(), training_step(*arguments), strict=True):
            assert_near(ours, theirs, 1e-4, floor=1.0)
        assert len(made) == count


@pytest.mark.parametrize(
    "options",
    [
        {"model": "fmp-ode", "consistency": 1.0, "averaging": 0.5, "eval_every": 2},
        {"model": "fmp-mlp"},
        {"model": "flode", "solver": "polynomial", "order": 3},
    ],
    ids=lambda options: options["model"],
)
def test_training_under_capture_gives_the_same_scores(options, recordings, monkeypatch):
    device, made = recordings
    quick = {"runs": 1, "num_epochs": 8, "hidden_channels": 8, "input_dropout": 0.0, "decoder_dropout": 0.0}
    options, data = options | quick | {"device": device, "progress": False}, load_dataset("demo")
    ours = train(data, **options)
    assert made
    monkeypatch.setattr(capture, "_are_on_cuda", lambda models: False)
    assert ours["val_mean"] == pytest.approx(train(data, **options)["val_mean"], abs=0.3)


def test_a_lazy_block_is_captured_later_and_a_trajectory_never(recordings):
    device, made = recordings
    block, (x, edge_index, _) = FMPODEBlock(-1).to(device), random_graph(device)
    graph = prepare(edge_index, num_nodes=12)
    step = captured(lambda: block(x, graph).detach(), block)
    assert_near(step(), step(), 1e-5)
    assert len(made) == 1
    with pytest.raises(RuntimeError, match="trajectory cannot be captured"):
        captured(lambda: block.trajectory(x, graph, [50.0]), block)()


@pytest.mark.parametrize("options", [{"method": "rk4"}, {"mixing": "full"}], ids=str)
def test_a_block_that_reads_the_device_is_not_captured(options, recordings):
    assert captured(print, FMPODEBlock(4, **options).to(recordings[0])) is print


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
        ("`FramletConv`", 20, 0),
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
