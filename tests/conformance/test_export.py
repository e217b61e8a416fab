"""Exported programs take any graph, in torch and in onnxruntime."""

import subprocess
import sys

import onnxruntime
import pytest
import torch
from torch.export import Dim

import fmpgnn
from fmpgnn import FLodeConv, FMPODEBlock, FramletConv, framelet_pool
from fmpgnn.models import DeepFMP, FLode, FMPode
from subjects import SUBJECTS, make
from support import assert_near, perturbed, random_graph, star

pytestmark = pytest.mark.filterwarnings("ignore")

REFUSED = {
    "ode-dopri5": "method='exact'",
    "ode-adjoint": "method='exact'",
    "transform-exact": "exact=False",
    "filter-walk": "set order",
    "filter-combinatorial": "hold a prepared one",
    "flode-degrees-polynomial": "hold a prepared one",
} | dict.fromkeys(("flode-default", "flode", "flode-full", "flode-degrees", "FLode"), "solver='polynomial'")
# Converting is slow, so each layer and function stands here once, alone or inside a model.
IN_ONNX = ["gated-narrow", "shrink", "filter", "pool", "energy-directed", "FMPode", "DeepFLode", "DeepWave"]
NODES, EDGES = Dim("nodes"), Dim("edges")


def exported(module, *inputs):
    shapes = ({0: NODES}, {1: EDGES}, {0: EDGES})[: len(inputs)]
    return torch.export.export(module.eval(), inputs, dynamic_shapes=shapes)


def in_onnxruntime(program, folder):
    torch.onnx.export(program, f=folder / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return lambda *inputs: torch.from_numpy(
        session.run(None, {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)})[0]
    )


def assert_same_on_other_graphs(program, module, num_inputs=3):
    for nodes, edges in ((300, 9000), (40, 30), (3, 0), (1, 1)):
        inputs = random_graph("cpu", nodes, edges)[:num_inputs]
        assert_near(program(*inputs), module(*inputs), 2e-5, floor=1.0)


def assert_same_in_every_row(program, module, num_inputs=3):
    """At a size where the edges' keys pass what float32 and int32 hold."""
    inputs = random_graph("cpu", 100_000, 200_000)[:num_inputs]
    with torch.no_grad():
        out, expected = torch.atleast_2d(program(*inputs), module(*inputs))
    assert ((out - expected).abs().amax(-1) <= 1e-4 * expected.abs().amax(-1).clamp(min=1)).all()


@pytest.mark.parametrize("name", SUBJECTS)
def test_right_on_other_graphs_or_refused_with_the_way_out(name):
    module = make(name, "cpu")
    if name in REFUSED:
        with pytest.raises(RuntimeError, match=f"cannot be traced or exported.*{REFUSED[name]}"):
            exported(module, *random_graph("cpu"))
    else:
        program = exported(module, *random_graph("cpu")).module()
        assert_same_on_other_graphs(program, module)
        assert_same_in_every_row(program, module)


@pytest.mark.parametrize("name", IN_ONNX)
def test_onnx(name, tmp_path):
    module, num_inputs = make(name, "cpu"), 2 if name in ("gated-narrow", "shrink", "FMPode") else 3
    program = in_onnxruntime(exported(module, *random_graph("cpu")[:num_inputs]), tmp_path)
    assert_same_on_other_graphs(program, module, num_inputs)
    assert_same_in_every_row(program, module, num_inputs)
    for index in (-1, 12):
        x, edge_index, weight = random_graph("cpu")
        edge_index[1, 3] = index
        with pytest.raises(Exception, match="out of (data )?bounds"):
            program(*(x, edge_index, weight)[:num_inputs])


def test_a_saved_program_loads_without_fmpgnn(tmp_path):
    models = [
        FMPode(4, 6, 3),
        FLode(4, 6, 3, solver="polynomial", order=3),
        DeepFMP(4, 6, 3, norm="batch_norm"),
    ]
    inputs = random_graph("cpu", 50, 200)[:2]
    for index, model in enumerate(models):
        torch.export.save(exported(perturbed(model), *random_graph("cpu")[:2]), tmp_path / f"{index}.pt2")
    torch.save([inputs, [model(*inputs).detach() for model in models]], tmp_path / "expected.pt")
    code = """
import sys, torch
sys.modules["fmpgnn"] = sys.modules["torch_geometric"] = None
inputs, outputs = torch.load("expected.pt")
for index, expected in enumerate(outputs):
    program = torch.export.load(f"{index}.pt2").module()
    torch.testing.assert_close(program(*inputs), expected, atol=1e-4, rtol=1e-4)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_refused_export_leaves_torchdiffeq_usable():
    code = """
import contextlib, torch, fmpgnn
block, inputs = fmpgnn.FMPODEBlock(2, method="dopri5"), (torch.ones(3, 2), torch.tensor([[0], [1]]))
with contextlib.suppress(RuntimeError):
    torch.export.export(block, inputs)
assert (block(*inputs) - 1).abs().max() < 1e-3
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_ode_is_frozen_at_its_present_parameters():
    block, inputs = FMPODEBlock(4, source=True, learn_time=True), random_graph("cpu")
    block(*inputs)
    block.theta.data.fill_(1.0)  # Its growth needs substeps that the last call did not.
    assert_near(exported(block, *inputs).module()(*inputs), block(*inputs), 2e-5)


def test_a_hub_stays_within_tol_and_a_wrong_index_is_an_error():
    layer = FramletConv(4, residual=False)
    program, x = exported(layer, *random_graph("cpu")[:2]).module(), torch.ones(200_001, 4)
    assert_near(program(x, star(200_000))[0], layer(x, star(200_000))[0], 1e-4)
    with pytest.raises((IndexError, RuntimeError), match="out of (range|bounds)"):
        program(x[:5], star(5))


def test_a_negative_weight_shows_as_nan():
    x, edge_index, weight = random_graph("cpu")
    assert exported(FramletConv(4), x, edge_index, weight).module()(x, edge_index, -weight).isnan().any()


def test_pooling_takes_any_number_of_graphs(tmp_path):
    class Pool(torch.nn.Module):
        def forward(self, x, edge_index, batch, ptr):
            return framelet_pool(x, edge_index, batch=batch, size=ptr.size(0) - 1, reduce="mean")

    def batch_of(count):
        edge_index = torch.cat([torch.randint(5, (2, 9)) + 5 * index for index in range(count)], 1)
        return (
            torch.randn(5 * count, 4),
            edge_index,
            torch.arange(5 * count) // 5,
            5 * torch.arange(count + 1),
        )

    shapes = ({0: NODES}, {1: EDGES}, {0: NODES}, {0: Dim.DYNAMIC})
    program = torch.export.export(Pool(), batch_of(3), dynamic_shapes=shapes)
    for run in (program.module(), in_onnxruntime(program, tmp_path)):
        for other in (batch_of(7), batch_of(20_000)):
            torch.testing.assert_close(run(*other), Pool()(*other), atol=2e-5, rtol=0)
        other[2][0] = -1
        with pytest.raises(Exception, match="out of (range|bounds|data bounds)"):
            run(*other)


def test_the_svd_reaches_onnx_on_a_fixed_graph(tmp_path):
    class Fixed(torch.nn.Module):
        def __init__(self, edge_index):
            super().__init__()
            self.layer, self.graph = FLodeConv(4, equation="heat"), fmpgnn.prepare(edge_index, num_nodes=12)

        def forward(self, x):
            return self.layer(x, self.graph)

    x, edge_index, _ = random_graph("cpu")
    model = Fixed(edge_index).eval()
    model(x)
    assert_near(in_onnxruntime(torch.export.export(model, (x,)), tmp_path)(-x), model(-x), 2e-5)


class Bonds(torch.nn.Module):
    """A pair of unequal widths, with edge features."""

    def __init__(self):
        super().__init__()
        self.layer = perturbed(FramletConv((4, 3), 5, edge_dim=2))

    def forward(self, source, target, edge_index, edge_attr):
        return self.layer((source, target), edge_index, edge_attr)


def test_pairs_and_edge_features(tmp_path):
    def inputs(sources, targets, edges):
        edge_index = torch.stack([torch.randint(sources, (edges,)), torch.randint(targets, (edges,))])
        return torch.randn(sources, 4), torch.randn(targets, 3), edge_index, torch.randn(edges, 2)

    module, shapes = Bonds(), ({0: NODES}, {0: Dim("targets")}, {1: EDGES}, {0: EDGES})
    program = torch.export.export(module, inputs(9, 7, 20), dynamic_shapes=shapes)
    for run in (program.module(), in_onnxruntime(program, tmp_path)):
        for sizes in ((5, 11, 30), (60_000, 40_000, 200_000)):
            example = inputs(*sizes)
            assert_near(run(*example), module(*example), 2e-5)
        source, target, edge_index, edge_attr = inputs(9, 7, 20)
        edge_index[0, 0] = 9  # A node of the union, but no source.
        with pytest.raises(Exception, match="out of"):
            run(source, target, edge_index, edge_attr)


class Molecules(torch.nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.model = DeepFMP(4, 6, 3, edge_dim=2, pool=pool).eval()

    def forward(self, x, edge_index, edge_attr, batch):
        return self.model(x, edge_index, edge_attr=edge_attr, batch=batch, batch_size=3)


@pytest.mark.parametrize("pool", ["mean", "max"])
def test_pooled_models(pool):
    def inputs(nodes, edges):
        return *random_graph("cpu", nodes, edges)[:2], torch.randn(edges, 2), torch.randint(3, (nodes,))

    module, shapes = Molecules(pool), ({0: NODES}, {1: EDGES}, {0: EDGES}, {0: NODES})
    program, other = torch.export.export(module, inputs(12, 40), dynamic_shapes=shapes), inputs(30, 50)
    assert_near(program.module()(*other), module(*other), 2e-5)
