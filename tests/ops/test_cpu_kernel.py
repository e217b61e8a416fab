"""The fused CPU kernel: right at every width and layout, and a good guest in its process."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fmpgnn import FMPODEBlock, FramletConv, prepare
from fmpgnn.ops import expand, reduce
from fmpgnn.ops.cpu import launch, plan
from fmpgnn.ops.native import CPU
from support import assert_near, star, with_gradients

NODES = 1500


def batch():
    """Graphs of 1 to 40 nodes, some with no edges."""
    ends = torch.randint(1, 40, (NODES,)).cumsum(0)
    owners = torch.bucketize(torch.arange(NODES), ends, right=True)
    source = torch.randint(NODES - 5, (3 * NODES,))
    edges = torch.stack([source, source + torch.randint(1, 6, source.shape)])
    return edges[:, owners[edges[0]] == owners[edges[1]]]


def shuffled_path():
    order = torch.randperm(NODES)
    return torch.stack([order[:-1], order[1:]])


GRAPHS = {
    "batch": batch,
    "renumbered": shuffled_path,
    "hub": lambda: torch.cat([torch.randint(NODES, (2, 3 * NODES)), star(NODES - 1)], 1),
}


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    monkeypatch.setattr(plan, "_MIN_RENUMBERED", 100)
    monkeypatch.setattr(plan, "_PIECE_COST", 128)
    monkeypatch.setattr(launch, "_PARALLEL_WORK", 1)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def problem(graph, operator, width, rows, odd=False, dtype=torch.float32):
    s = prepare(GRAPHS[graph](), num_nodes=NODES).normalized(dtype, symmetric=not odd, self_loops=not odd)
    c = (torch.randn(rows, 2, width, dtype=dtype) / rows).requires_grad_()
    signal = torch.randn(*[2] * (operator is reduce), NODES, width, dtype=dtype, requires_grad=True)
    return s, lambda: with_gradients(operator(s, signal, c, odd=odd), [signal, c])


def assert_equals_plain(run, tol, monkeypatch):
    ours = run()
    monkeypatch.setenv("FMPGNN_BACKEND", "plain")
    for actual, expected in zip(ours, run(), strict=True):
        assert_near(actual, expected, tol, floor=1.0)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("operator", [expand, reduce])
@pytest.mark.parametrize("odd", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 8])
def test_each_layout_and_order_on_three_threads(graph, operator, odd, rows, monkeypatch):
    torch.set_num_threads(3)
    s, run = problem(graph, operator, 7, rows, odd)
    assert_equals_plain(run, 1e-5, monkeypatch)
    layout = s.built[plan.KEY][0]
    assert len(layout.cuts) > 4
    assert bool(layout.longest) == (graph == "batch")
    assert bool(len(layout.places)) == (graph == "renumbered" and not odd)


@pytest.mark.parametrize("width", [1, 16, 48, 64, 131])
@pytest.mark.parametrize(("dtype", "tol"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
@pytest.mark.parametrize("prefetch_bytes", [0, 2**30])
def test_each_width_and_precision(width, dtype, tol, prefetch_bytes, monkeypatch):
    monkeypatch.setattr(launch, "_PREFETCH_BYTES", prefetch_bytes)
    assert_equals_plain(problem("hub", reduce, width, 5, dtype=dtype)[1], tol, monkeypatch)


@pytest.mark.parametrize("graph", GRAPHS)
def test_results_repeat_bit_for_bit_at_any_thread_count_which_stays_as_set(graph):
    run, results = problem(graph, reduce, 16, 7)[1], []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(run())
        assert torch.get_num_threads() == threads
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


@pytest.mark.parametrize("shape", [(1,), (7,), (3, 16), (2, 2, 131)])
@pytest.mark.parametrize(("dtype", "tol"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
def test_pair_squares_at_each_width_and_thread_count(shape, dtype, tol, monkeypatch):
    monkeypatch.setattr(launch, "_PREFETCH_BYTES", 1000)
    ends, weights = torch.randint(50, (301, 2), dtype=torch.int32), torch.randn(301, 2, dtype=dtype)
    x, results = torch.randn(100, *shape, dtype=dtype)[::2], []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(CPU.pair_squares(ends, weights, x))
    expected = torch.einsum("pe,pe...->p...", weights.double(), x.double()[ends]).square().sum(-1)
    assert_near(results[0], expected, tol)
    assert torch.equal(*results)


def test_several_threads_call_at_once():
    torch.set_num_threads(2)
    block, graph = FMPODEBlock(16), prepare(GRAPHS["hub"]())
    signals = torch.randn(12, NODES, 16).unbind()
    expected = [block(x, graph) for x in signals]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(lambda x: block(x, graph), signals), expected))


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux")
@pytest.mark.filterwarnings("ignore")
def test_forked_workers_call_it_after_their_parent_has():
    torch.set_num_threads(2)
    layer, x, edges = FramletConv(16).requires_grad_(False), torch.randn(NODES, 16), GRAPHS["hub"]()
    expected = layer(x, edges)
    loader = torch.utils.data.DataLoader(
        [x],
        collate_fn=lambda xs: layer(xs[0], edges),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert_near(next(iter(loader)), expected, 1e-6)


def test_without_torchs_pool(monkeypatch):
    monkeypatch.setattr(launch, "_openmp", lambda: None)
    for threads in (2, 4):
        torch.set_num_threads(threads)
        with monkeypatch.context() as patch:
            assert_equals_plain(problem("hub", expand, 16, 4)[1], 1e-5, patch)


def test_a_dispatch_mode_sees_the_recurrence():
    layer, graph, x = FramletConv(4), prepare(star(9)), torch.randn(10, 4)
    expected = layer(x, graph)
    with Recording() as recording:
        assert_near(layer(x, graph), expected, 1e-6)
    assert recording.sparse_products == layer.order


class Recording(TorchDispatchMode):
    sparse_products = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.sparse_products += "mm" in str(function) and any(getattr(a, "is_sparse_csr", 0) for a in args)
        return function(*args, **kwargs or {})


def test_bands_of_another_graph_never_reach_the_kernel():
    s = prepare(star(9)).normalized(torch.float32)
    with pytest.raises(ValueError, match="do not fit"):
        reduce(s, torch.ones(1, 9, 4), torch.ones(3, 1))


NO_CACHE = """
import torch, fmpgnn
print(fmpgnn.FramletConv(4)(torch.ones(2, 4), torch.tensor([[0], [1]])).isfinite().all())
"""


def test_it_compiles_where_no_folder_can_be_written_and_says_so(tmp_path):
    (tmp_path / "file").touch()
    only_this_folder = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    environment = os.environ | only_this_folder
    done = subprocess.run([sys.executable, "-c", NO_CACHE], env=environment, capture_output=True, text=True)
    assert "True" in done.stdout and done.stderr.count("compiling its CPU kernel") == 1, done.stderr
