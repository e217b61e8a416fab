"""Every back end computes what the plain one does, and that one what the formula says."""

import importlib.util
import math
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import reference
from fmpgnn import FMPODEBlock, FramletConv, prepare
from fmpgnn.ops import Table, backends, expand, matrix, product, reduce
from fmpgnn.ops.cpu import dense
from fmpgnn.ops.native import SPARSE, checked_triton
from subjects import SUBJECTS, each, make
from support import assert_near, assert_same_function, random_graph, star, with_gradients

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs the triton extra")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs on the CUDA device instead")
TRITON = [
    pytest.param(("triton", "cpu"), marks=[needs_triton, interpreted]),
    pytest.param(("triton", "cuda"), marks=[needs_triton, needs_cuda]),
]
NATIVE = [("cpu", "cpu"), ("sparse", "cpu"), pytest.param(("sparse", "cuda"), marks=needs_cuda), *TRITON]
# The shape of one coefficient, on three channels.
KINDS = {"table": (), "number": (), "channel": (3,), "matrix": (3, 3)}


@pytest.fixture(params=NATIVE, ids="-".join)
def native(request, monkeypatch):
    """Selects a back end, and is its device."""
    name, device = request.param
    monkeypatch.setenv("FMPGNN_BACKEND", name)
    assert type(backends.choose(torch.empty(0, device=device))).__name__.lower() == name
    return device


def hub_graph(device, n=45):
    """Random edges, a node that all point to, and one that points to most."""
    _, edge_index, _ = random_graph("cpu", n, 60)
    edge_index = torch.cat([edge_index, star(n - 1).flip(0), star(n - 9) + 1], 1)
    return edge_index.to(device), (torch.rand(edge_index.size(1)) + 0.2).to(device)


def problem(kind, odd, rows, leading, operator, device):
    edge_index, weight = hub_graph(device)
    c = (torch.randn(rows, 2, *KINDS[kind]) / rows).to(device)
    shape = (45, *leading, 3)
    signal = torch.randn(shape if operator is expand else (2, *shape)).to(device).requires_grad_()

    def run(weight):
        graph = prepare(edge_index, num_nodes=45).variant(weight, fixed=not weight.requires_grad)
        s = graph.normalized(torch.float32, symmetric=not odd, self_loops=not odd)
        return operator(
            s.T if rows % 2 else s, signal, Table(c.cpu().double()) if kind == "table" else c, odd=odd
        )

    return run, edge_index, weight, c.requires_grad_(kind != "table"), signal


@pytest.mark.parametrize("operator", [expand, reduce])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("odd", [False, True])
@pytest.mark.parametrize(
    ("rows", "leading", "learned"), [(1, (), True), (2, (2,), False), (3, (), False), (4, (2,), True)]
)
def test_against_the_plain_back_end(operator, kind, odd, rows, leading, learned, native, monkeypatch):
    monkeypatch.setattr(matrix, "MAX_ROW", 33)
    run, _, weight, c, signal = problem(kind, odd, rows, leading, operator, native)
    inputs = [t for t in (signal, c, weight.requires_grad_(learned)) if t.requires_grad]
    ours = with_gradients(run(weight), inputs)
    monkeypatch.setenv("FMPGNN_BACKEND", "plain")
    for actual, expected in zip(ours, with_gradients(run(weight), inputs), strict=True):
        assert_near(actual, expected, 1e-5, floor=1.0)


@pytest.mark.parametrize("operator", [expand, reduce])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("odd", [False, True])
def test_the_plain_back_end_against_the_formula(operator, kind, odd, monkeypatch):
    monkeypatch.setattr(matrix, "MAX_ROW", 33)
    monkeypatch.setenv("FMPGNN_BACKEND", "plain")
    run, edge_index, weight, c, signal = problem(kind, odd, 4, (), operator, "cpu")
    s = reference.normalized(edge_index, 45, weight, symmetric=not odd, self_loops=not odd)
    if odd:
        u, values, vh = torch.linalg.svd(s)
    else:
        values, u = torch.linalg.eigh(s)
        vh = u.T
    degrees = torch.arange(1, 8, 2) if odd else torch.arange(4)
    terms = u * (degrees[:, None, None] * values.clamp(-1, 1).acos()).cos() @ vh
    c = c.double() if kind == "matrix" else c.double().view(4, 2, -1).expand(4, 2, 3).diag_embed()
    formula = "kij,jf,krfg->rig" if operator is expand else "kij,rjf,krfg->ig"
    assert_near(run(weight), torch.einsum(formula, terms, signal.double(), c), 1e-5)


@each(dense=True)
@pytest.mark.parametrize("native", TRITON, ids="-".join, indirect=True)
def test_layers_on_triton(name, native):
    if name in ("ode-dopri5", "ode-adjoint") and native == "cpu":
        pytest.skip("hundreds of launches are too slow for the interpreter")
    module, (x, edge_index, weight) = make(name, native), random_graph(native, 8, 16)
    expected = SUBJECTS[name].reference(module, x.requires_grad_(), edge_index, weight)
    assert_same_function(module(x, edge_index, weight), expected, [x, *module.parameters()], 1e-4, floor=1.0)


@pytest.mark.parametrize("native", TRITON, ids="-".join, indirect=True)
def test_triton_repeats_bit_for_bit_in_one_launch_or_many(native, monkeypatch):
    from fmpgnn.ops.triton import backend

    run, _, weight, c, signal = problem("channel", True, 2, (50,), reduce, native)
    first, second = (with_gradients(run(weight), [signal, c]) for _ in range(2))
    assert all(map(torch.equal, first, second))
    monkeypatch.setenv("FMPGNN_BACKEND", "plain")
    expected = with_gradients(run(weight), [signal, c])
    monkeypatch.setenv("FMPGNN_BACKEND", "triton")
    monkeypatch.setattr(backend, "ONE_LAUNCH", 0)
    for ours, theirs in zip([*first, *with_gradients(run(weight), [signal, c])], expected * 2, strict=True):
        assert_near(ours, theirs, 1e-5)


@pytest.mark.parametrize("native", TRITON, ids="-".join, indirect=True)
@pytest.mark.parametrize("odd", [False, True])
def test_compiled_calls_obey_the_chosen_back_end(odd, native, monkeypatch):
    from fmpgnn.ops.triton import backend

    monkeypatch.setattr(matrix, "MAX_ROW", 33)
    s = prepare(*hub_graph(native)).normalized(torch.float32, symmetric=not odd, self_loops=not odd)
    c, bands = (torch.randn(shape, device=native, requires_grad=True) for shape in [(2, 2), (2, 45, 3)])
    expected = with_gradients(reduce(s, bands, c, odd=odd), [c, bands])
    compiled = torch.compile(lambda: reduce(s, bands, c, odd=odd), backend="aot_eager", fullgraph=True)
    for name, launches in [("triton", 2), ("sparse", 0), ("plain", 0)]:
        monkeypatch.setenv("FMPGNN_BACKEND", name)
        with mock.patch.object(backend, "_launch", wraps=backend._launch) as launch:
            for ours, theirs in zip(with_gradients(compiled(), [c, bands]), expected, strict=True):
                assert_near(ours, theirs, 1e-5)
        assert launch.call_count == launches


@pytest.fixture
def trial_device(monkeypatch):
    """A device that Triton has yet to be tried on, and a trial that the interpreter can afford."""
    monkeypatch.setattr("fmpgnn.ops.triton.trial._NODES", 40)
    checked_triton.cache_clear()
    yield torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    checked_triton.cache_clear()


@needs_triton
def test_triton_serves_cuda_once_it_passes_its_trial(trial_device):
    state = torch.get_rng_state()
    with torch.autocast(trial_device.type), torch.inference_mode():
        assert type(checked_triton(trial_device)).__name__ == "Triton"
    assert torch.equal(state, torch.get_rng_state())
    if trial_device.type == "cuda":
        assert backends.choose(torch.empty(1, device=trial_device)) is checked_triton(trial_device)


@needs_triton
@pytest.mark.parametrize(
    ("launch", "cause"),
    [
        (lambda matrix, series, signal, bands, expand: (bands if expand else signal).zero_(), "is off by"),
        (mock.Mock(side_effect=RuntimeError("Failed to find C compiler.\nMore")), "find C compiler.$"),
    ],
)
def test_a_broken_kernel_gives_way_on_cuda_and_says_so_once(launch, cause, trial_device, monkeypatch):
    monkeypatch.setattr("fmpgnn.ops.triton.backend._launch", launch)
    with pytest.warns(UserWarning, match=f"slower sparse products.*{cause}") as caught:
        assert checked_triton(trial_device) is checked_triton(trial_device) is SPARSE
    assert len(caught) == 1


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from fmpgnn.ops.triton.backend import OPTIONS, recurrence

types = dict.fromkeys(["spans", "col", "counter"], "*i32")
types |= dict.fromkeys(["values", "c", "signal", "bands", "others", "dots", "work"], "*fp32")
for expand, dots, odd in [(1, 0, 0), (1, 1, 1), (0, 0, 0), (0, 0, 1)]:
    constants = dict(WIDTH=48, BANDS=3, PADDED_BANDS=4, CHANNELS=24 if dots else 1, SIDES=1 + odd)
    constants |= dict(ODD=bool(odd), EXPAND=bool(expand), DOTS=bool(dots), BLOCK=64, ROWS=8, UNROLL=4)
    # Triton makes a constant of a stride of 1.
    constants |= dict(band_stride=1, other_band_stride=1) if odd else {}
    signature = {n: "constexpr" if n in constants else types.get(n, "i32") for n in recurrence.arg_names}
    source = triton.compiler.ASTSource(recurrence, signature, constants)
    options = dict(OPTIONS, launch_cooperative_grid=True)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options).asm["cubin"]
"""


@needs_triton
def test_the_kernel_compiles_for_a_gpu(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("backend", ["auto", "sparse", "plain"])
@pytest.mark.parametrize("leaves", [300_000, 1_000_000])
def test_a_hub_with_constant_features_is_within_tol(backend, leaves, device, monkeypatch):
    monkeypatch.setenv("FMPGNN_BACKEND", backend)
    # All leaves are alike, so the graph acts on two values: the hub's, and √leaves times a leaf's.
    link, root = math.sqrt(leaves / (2 * leaves + 2)), math.sqrt(leaves)
    s = torch.tensor([[1 / (leaves + 1), link], [link, 0.5]], dtype=torch.float64)
    eigenvalues, vectors = torch.linalg.eigh(torch.eye(2) - s)
    x, edge_index = torch.full((leaves + 1, 2), 0.7, device=device), star(leaves, device)
    spectrum = vectors.T @ torch.tensor([[0.7] * 2, [0.7 * root] * 2], dtype=torch.float64)
    for layer in (FramletConv(2, residual=False), FMPODEBlock(2, mixing="full")):
        expected = vectors @ torch.einsum("lf,lfg->lg", spectrum, layer.response(eigenvalues))
        with torch.no_grad():
            out = layer.to(device)(x, edge_index).cpu()
        assert_near(out[0], expected[0], 1e-4, floor=0.7)
        assert_near(out[1], expected[1] / root, 1e-4, floor=0.7)


def test_long_rows_in_a_rectangular_product_and_under_the_compiler(device, monkeypatch):
    monkeypatch.setattr(matrix, "MAX_ROW", 33)
    entries = (torch.rand(50, 70) * (torch.rand(50, 70) < 0.6)).to(device)
    sparse = matrix.Layout(*entries.nonzero().T, (50, 70)).matrix(entries[entries > 0])
    assert sparse.rows.chunks and sparse.T.rows.chunks
    x = torch.randn(70, 3).to(device).requires_grad_()
    for function in (product, torch.compile(product, backend="aot_eager", fullgraph=True)):
        assert_same_function(function(sparse, x), entries @ x, [x], 1e-6)


def test_onednn_obeys_torchs_switch(monkeypatch):
    monkeypatch.setattr(dense, "HAS_ONEDNN", True)
    monkeypatch.setattr(dense, "_linear", None)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    layer, (x, edge_index, _) = FramletConv(64), random_graph("cpu", 2000, 4000, 64)
    assert_near(layer(x, edge_index), layer.double()(x.double(), edge_index), 1e-6)


def test_an_unknown_back_end_is_named(monkeypatch):
    monkeypatch.setenv("FMPGNN_BACKEND", "tirton")
    with pytest.raises(ValueError, match="FMPGNN_BACKEND='tirton'.*'triton'"):
        FramletConv(4)(*random_graph("cpu"))
