import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data
from torch_geometric.typing import SparseTensor

import fmpgnn.explain
from subjects import SUBJECTS, each, has, make
from support import assert_near, assert_same_function, random_graph, saved_bytes, star

SAME = 2e-5


def assert_matches_reference(name, module, x, edge_index, weight):
    inputs = [x.requires_grad_(), *module.parameters()]
    if weight is not None and has(name, "weights"):
        inputs.append(weight.requires_grad_())
    expected = SUBJECTS[name].reference(module, x, edge_index, weight)
    assert_same_function(module(x, edge_index, weight), expected, inputs, 1e-4, floor=1.0)


class TorchSparseTensor(SparseTensor):
    """The two methods of a ``torch_sparse.SparseTensor`` that matter, whether or not that is installed."""

    def __init__(self, edge_index, weight):
        self.parts = (edge_index[1], edge_index[0], weight)

    def coo(self):
        return self.parts

    def sizes(self):
        return [12, 12]


ODD_GRAPHS = {
    "no edges": (3, [[], []], None),
    "one node": (1, [[], []], None),
    "one looped node": (1, [[0], [0]], [2.0]),
    "isolated nodes": (6, [[0, 1], [1, 3]], None),
    "sources and sinks": (5, [[0, 0, 1, 3], [1, 2, 2, 2]], [1.0, 2.0, 0.5, 1.5]),
    "zero weights": (4, [[0, 1, 2, 3], [1, 2, 2, 0]], [1.0, 0.0, 0.0, 0.0]),
    "duplicates": (3, [[0, 0, 1, 1, 1], [1, 1, 0, 2, 2]], None),
    "self-loops": (3, [[0, 0, 0, 1, 2], [0, 0, 1, 2, 2]], [0.5, 1.0, 1.0, 2.0, 3.0]),
}


@each(dense=True)
@pytest.mark.parametrize("graph", ODD_GRAPHS)
def test_odd_graphs_match_the_formula(name, graph, device):
    n, edges, weights = ODD_GRAPHS[graph]
    weight = None if weights is None else torch.tensor(weights, device=device)
    edge_index = torch.tensor(edges, dtype=torch.long, device=device)
    assert_matches_reference(name, make(name, device), torch.randn(n, 4).to(device), edge_index, weight)


@st.composite
def multigraphs(draw):
    n = draw(st.integers(1, 9))
    node = st.integers(0, n - 1)
    return n, draw(st.lists(st.tuples(node, node, st.sampled_from([0.25, 1.0, 1.5, 4.0])), max_size=25))


@each(dense=True)
@settings(
    max_examples=8, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(graph=multigraphs())
def test_random_multigraphs_match_the_formula(name, device, graph):
    torch.manual_seed(0)
    n, edges = graph
    table = torch.tensor(edges, device=device).view(-1, 3).T
    x = torch.randn(n, 4).to(device)
    assert_matches_reference(name, make(name, device), x, table[:2].long(), table[2].clone())


@each()
def test_no_nodes(name, device):
    module, x = make(name, device), torch.empty(0, 4, device=device, requires_grad=True)
    out = module(x, torch.empty(2, 0, dtype=torch.long, device=device))
    out.sum().backward()
    assert len(out) == 0 if has(name, "nodes") else not out.any()
    assert all(p.grad is None or p.grad.isfinite().all() for p in module.parameters())


@each("nodes")
def test_a_batch_equals_its_graphs(name, device):
    module = make(name, device)
    graphs = [random_graph(device, n, edges) for n, edges in [(5, 9), (1, 0), (12, 40), (7, 3)]]
    batch = Batch.from_data_list([Data(x, edge_index, edge_weight=w) for x, edge_index, w in graphs])
    together = module(batch.x, batch.edge_index, batch.edge_weight)
    assert_near(together, torch.cat([module(*graph) for graph in graphs]), SAME)


@each()
def test_labels_and_edge_order_do_not_matter(name, device):
    module, (x, edge_index, weight) = make(name, device), random_graph(device)
    labels, order = torch.randperm(12).to(device), torch.randperm(40).to(device)
    out = module(x[labels.argsort()], labels[edge_index][:, order], weight[order])
    assert_near(out[labels] if has(name, "nodes") else out, module(x, edge_index, weight), SAME)


@each()
def test_results_are_never_stale(name, device):
    module, (x, edge_index, weight) = make(name, device), random_graph(device)
    views = (edge_index.numpy(), weight.numpy()) if device.type == "cpu" else (edge_index.data, weight.data)
    edits = [(edge_index, (0, 0), 11), (edge_index.data, (1, 1), 3), (views[0], (1, 2), 7)]
    edits += [(weight, 0, 9.0), (weight.data, 1, 5.0), (views[1], 2, 0.0)]
    module(x, edge_index, weight)
    for target, place, value in edits:
        target[place] = value
        assert_near(
            module(x, edge_index, weight), module(x, fmpgnn.prepare(edge_index, weight, num_nodes=12)), 1e-6
        )
    _, other, _ = random_graph(device)
    assert_near(module(x, other, weight), module(x, fmpgnn.prepare(other, weight, num_nodes=12)), 1e-6)


@each("nodes")
def test_more_rows_are_isolated_nodes(name, device):
    module, (x, edge_index, _) = make(name, device), random_graph(device)
    extra = torch.randn(3, 4).to(device)
    apart = torch.cat([module(x, edge_index), module(extra, edge_index[:, :0])])
    assert_near(module(torch.cat([x, extra]), edge_index), apart, SAME)


@each()
@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_form_of_input(name, device):
    module, (x, edge_index, _) = make(name, device), random_graph(device)
    weight = torch.randint(1, 4, (40,)).to(device)
    adj_t = torch.sparse_coo_tensor(edge_index.flip(0), weight.float(), (12, 12))
    prepared = fmpgnn.prepare(edge_index, torch.ones_like(weight), num_nodes=12)
    expected = module(x, edge_index, weight.float())
    for arguments in [
        (x, edge_index.int(), weight),
        (x, edge_index.T.contiguous().T, weight.double()),
        (x.T.contiguous().T, EdgeIndex(edge_index), weight),
        (x.to_sparse(), edge_index, weight),
        (x.to_sparse_csr(), edge_index, weight),
        (x, adj_t),
        (x, adj_t.to_sparse_csr()),
        (x, adj_t.to_sparse_csc()),
        (x, prepared, weight),
        (x, edge_index, weight[:, None]),
        (x, TorchSparseTensor(edge_index, weight)),
    ]:
        out = module(*arguments)
        assert out.dtype == torch.float32
        assert_near(out, expected, SAME)


@each("weights")
def test_edge_weights_learn_on_every_step(name, device):
    module, (x, edge_index, weight) = make(name, device), random_graph(device)
    weight.requires_grad_()
    for _ in range(2):
        fresh = fmpgnn.prepare(edge_index, num_nodes=12)
        adj_t = torch.sparse_coo_tensor(edge_index.flip(0), weight, (12, 12), check_invariants=True)
        assert_same_function(
            module(x, edge_index, weight), module(x, fresh, weight), [weight], SAME, floor=1.0
        )
        assert_same_function(module(x, adj_t), module(x, fresh, weight), [weight], SAME, floor=1.0)
        weight.data.mul_(torch.rand_like(weight) + 0.5)


@pytest.mark.parametrize("name", [name for name in SUBJECTS if name != "transform-exact"])
def test_a_large_star_takes_linear_memory(name, device):
    # These take thousands of products. A dense float32 matrix would exceed the bound at either size.
    leaves = 5_000 if name in ("ode-adjoint", "ode-dopri5", "filter-combinatorial") else 50_000
    module, x = make(name, device), torch.randn(leaves + 1, 4).to(device).requires_grad_()
    edge_index = star(leaves, device)
    edge_index = torch.cat([edge_index, edge_index.flip(0)], dim=1)
    weight = (torch.rand(2 * leaves) + 0.5).to(device).requires_grad_(has(name, "weights"))
    outputs = []
    assert saved_bytes(lambda: outputs.append(module(x, edge_index, weight))) < 8000 * leaves
    outputs[0].sum().backward()
    assert x.grad.isfinite().all()


@each()
def test_leading_axes_equal_a_loop(name, device):
    module, (_, edge_index, weight) = make(name, device), random_graph(device)
    x = torch.randn(2, 3, 12, 4).to(device).requires_grad_()
    inputs = [x, *module.parameters(), *([weight.requires_grad_()] if has(name, "weights") else [])]
    looped = torch.stack([module(one, edge_index, weight) for one in x.flatten(0, 1)]).unflatten(0, (2, 3))
    assert_same_function(module(x, edge_index, weight), looped, inputs, SAME, floor=1.0)


@each("nodes")
def test_inputs_are_left_alone_and_outputs_can_be_edited(name, device):
    module, graph = make(name, device), random_graph(device)
    copies = [tensor.clone() for tensor in graph]
    out = module(graph[0].requires_grad_(), *graph[1:])
    (out if name.startswith(("flode-full", "FLode")) else out.relu_()).sum().backward()
    assert all(map(torch.equal, graph, copies))


@each("weights")
def test_a_one_way_edge_of_weight_0_has_the_one_sided_derivative(name):
    module, x = make(name, "cpu").double(), torch.randn(4, 4, dtype=torch.float64)
    edge_index = torch.tensor([[0, 1, 2, 3, 0], [1, 2, 3, 0, 2]])
    weight = torch.tensor([1.0, 2.0, 1.0, 0.5, 0.0], dtype=torch.float64, requires_grad=True)
    value = module(x, edge_index, weight).sin().sum()
    ahead = module(x, edge_index, weight + 1e-7 * torch.eye(5)[4]).sin().sum()
    assert_near(torch.autograd.grad(value, weight)[0][4], (ahead - value) / 1e-7, 1e-3, floor=0.1)


@each("nodes", "learns")
def test_edges_past_num_hops_do_not_matter(name):
    module = make(name, "cpu")
    hops = fmpgnn.explain.num_hops(module)
    if not has(name, "weights") or name == "flode-degrees-polynomial":
        assert hops == math.inf
        return
    # A path with edges in alternating directions, which Sᵀ and S follow by turns.
    ends = torch.stack([torch.arange(hops + 30), torch.arange(1, hops + 31)])
    edge_index, x = torch.where(ends[0] % 2 == 0, ends.flip(0), ends), torch.randn(hops + 31, 4)
    near = module(x[: hops + 1], edge_index[:, :hops])
    assert_near(near[0], module(x, edge_index)[0], 1e-4, floor=1.0)
