import copy
import gc
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.func import functional_call, grad, vmap
from torch.nn.utils import parametrize, prune, spectral_norm
from torch.utils.checkpoint import checkpoint
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import HeteroConv, Sequential

import fmpgnn
from fmpgnn.explain import PGExplainer
from fmpgnn.graph import cache
from subjects import SUBJECTS, each, has, make
from support import assert_near, assert_same_function, random_graph

SAME = 2e-5


def through_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def differentiable(name, module, x, weight):
    return [
        x.requires_grad_(),
        *module.parameters(),
        *([weight.requires_grad_()] if has(name, "weights") else []),
    ]


@each()
def test_copies_after_a_forward_pass(name, device):
    module, graph = make(name, device), random_graph(device, edges=4000)
    size = len(pickle.dumps(module))
    out = module(*graph)
    assert len(pickle.dumps(module)) < size + 1000
    stored = [key for key in module.state_dict() if not key.endswith("fmpgnn_format")]
    assert stored == [key for key, _ in module.named_parameters()]
    restored = make(name, device)
    restored.load_state_dict(through_file(module.state_dict(), weights_only=True))
    twins = [
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        through_file(module, weights_only=False),
    ]
    for twin in [restored, *twins]:
        assert_near(twin(*graph), out, 1e-6)
    precise = module.to("cpu").double()(graph[0].cpu().double(), graph[1].cpu(), graph[2].cpu())
    assert precise.dtype == torch.float64
    assert_near(precise, out.cpu(), SAME)


@each()
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_after_a_first_call_without_gradients(name, mode, device):
    module, (x, edge_index, weight) = make(name, device), random_graph(device)
    with mode():
        edge_index, weight = edge_index.clone(), weight.clone()
        first = module(x, edge_index, weight)
    out = module(x.requires_grad_(), edge_index, weight)
    out.sum().backward()
    assert_near(out, first, 1e-6)
    assert x.grad.any()


@each()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(name, dtype, device):
    module, (x, edge_index, weight) = make(name, device), random_graph(device)
    inputs = differentiable(name, module, x, weight)
    with torch.autocast(device.type, dtype):
        mixed = module(x, edge_index, weight)
    expected = module(x, edge_index, weight)
    assert_near(mixed, expected, 0.03)
    assert all(g.isfinite().all() for g in torch.autograd.grad(mixed.sum(), inputs))
    if name in ("conv", "ode", "ode-full", "flode", "flode-polynomial", "transform"):
        assert_near(mixed, expected, 1e-6)
    half = module.to(dtype)(x.to(dtype), edge_index, weight.to(dtype))
    half.sum().backward()
    assert half.dtype == (torch.float32 if name.startswith("energy") else dtype)
    assert_near(half, expected, 0.05)


@pytest.fixture
def compiler():
    yield torch.compile
    torch.compiler.reset()


@each()
@pytest.mark.filterwarnings("ignore")
def test_compile_on_plain_edges(name, compiler):
    module = make(name, "cpu")
    compiled = compiler(module, backend="eager")
    for _ in range(2):
        x, edge_index, weight = random_graph("cpu")
        inputs = [x.requires_grad_(), *module.parameters()]
        assert_same_function(
            compiled(x, edge_index, weight), module(x, edge_index, weight), inputs, SAME, floor=1.0
        )


# Learned weights unroll the recurrence, which is slow to compile. So only some subjects get them.
COMPILED_WITH_LEARNED_WEIGHTS = ("conv", "ode-static", "flode-polynomial", "wave-narrow", "filter", "pool")


@each("static")
@pytest.mark.filterwarnings("ignore")
def test_compile_whole_on_a_prepared_graph(name, device, compiler):
    module, (x, edge_index, weight) = make(name, device), random_graph(device)
    is_chosen = name in COMPILED_WITH_LEARNED_WEIGHTS or name.startswith("energy")
    learned = is_chosen and "FMPGNN_BACKEND" not in os.environ
    graph = fmpgnn.prepare(edge_index, weight, num_nodes=12)
    arguments = (x.requires_grad_(), graph, weight.requires_grad_() if learned else None)
    expected = module(*arguments)
    out = compiler(module, backend="aot_eager", fullgraph=True)(*arguments)
    assert_same_function(out, expected, [x, *module.parameters(), *[weight] * learned], SAME, floor=1.0)


@each("twice")
def test_second_derivatives(name, device):
    module, (x, edge_index, weight) = make(name, device).double(), random_graph(device, dtype=torch.float64)
    inputs = differentiable(name, module, x, weight)
    directions = [torch.randn_like(tensor) for tensor in inputs]

    def gradients(create_graph=False):
        return torch.autograd.grad(
            module(x, edge_index, weight).sin().sum(), inputs, create_graph=create_graph
        )

    def moved(step):
        for tensor, direction in zip(inputs, directions, strict=True):
            tensor.data.add_(direction, alpha=step)
        return gradients()

    slope = sum((g * direction).sum() for g, direction in zip(gradients(True), directions, strict=True))
    curvatures = torch.autograd.grad(slope, inputs, materialize_grads=True)
    for curvature, ahead, behind in zip(curvatures, moved(1e-6), moved(-2e-6), strict=True):
        assert_near(curvature, (ahead - behind) / 2e-6, 1e-4, floor=1.0)


@each("func")
def test_func_grad_on_a_first_call(name, device):
    module, (x, edge_index, weight) = make(name, device), random_graph(device)
    parameters = dict(module.named_parameters())

    def loss(x, parameters, weight, edge_index):
        return functional_call(module, parameters, (x, edge_index, weight)).sin().sum()

    ours = grad(loss, (0, 1, 2) if has(name, "weights") else (0, 1))(x, parameters, weight, edge_index)
    inputs = differentiable(name, module, x, weight)
    theirs = torch.autograd.grad(loss(x, parameters, weight, edge_index), inputs)
    for a, b in zip([ours[0], *ours[1].values(), *ours[2:]], theirs, strict=True):
        assert_near(a, b, SAME, floor=1.0)


@each("func")
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_of_grad(name, device):
    module, (x, edge_index, weight) = make(name, device), random_graph(device)
    parameters = dict(module.named_parameters())
    single = (x, parameters, weight)

    def loss(x, parameters, weight):
        return functional_call(module, parameters, (x, edge_index, weight)).sin().sum()

    axes = [0] + [1] * bool(parameters) + [2] * has(name, "weights")
    gradient = grad(loss, tuple(axes))
    tree_map, leaves = torch.utils._pytree.tree_map, torch.utils._pytree.tree_leaves
    for axis in axes:
        members = [single, (*single[:axis], tree_map(lambda t: 0.7 * t, single[axis]), *single[axis + 1 :])]
        stacked = tree_map(lambda *pair: torch.stack(pair), members[0][axis], members[1][axis])
        in_dims = tuple(0 if i == axis else None for i in range(3))
        mapped = vmap(gradient, in_dims)(*single[:axis], stacked, *single[axis + 1 :])
        for index, member in enumerate(members):
            for a, b in zip(leaves(mapped), leaves(gradient(*member)), strict=True):
                assert_near(a[index], b, 1e-4, floor=1.0)


@each()
def test_activation_checkpointing(name, device):
    module, (x, edge_index, weight) = make(name, device), random_graph(device)
    inputs = differentiable(name, module, x, weight)
    out = checkpoint(module, x, edge_index, weight, use_reentrant=False)
    assert_same_function(out, module(x, edge_index, weight), inputs, SAME, floor=1.0)


@each("learns")
def test_lazy_width(name, device):
    lazy, graph = SUBJECTS[name].build(-1).to(device), random_graph(device)
    lazy.reset_parameters()
    blank = copy.deepcopy(lazy)
    blank.load_state_dict(lazy.state_dict())
    optimizer = torch.optim.SGD(lazy.parameters(), 0.1)
    before = lazy(*graph)
    before.sum().backward()
    optimizer.step()
    out = lazy(*graph)
    assert (lazy.in_channels, lazy.out_channels) == (4, out.size(-1))
    assert not torch.allclose(before, out)
    for twin in (blank, make(name, device)):
        twin.load_state_dict(lazy.state_dict())
        assert_near(twin(*graph), out, 1e-6)


@each("learns")
def test_a_blank_state_dict_keeps_the_dtype(name):
    lazy = SUBJECTS[name].build(-1).double()
    lazy.load_state_dict(lazy.state_dict())
    assert {parameter.dtype for parameter in lazy.parameters()} == {torch.float64}


@each("func")
def test_forward_mode(name):
    module, (x, edge_index, weight) = make(name, "cpu"), random_graph("cpu")
    direction = torch.randn_like(x)
    out, change = torch.func.jvp(lambda x: module(x, edge_index, weight), (x,), (direction,))
    probe = torch.randn_like(out)
    (gradient,) = torch.autograd.grad(module(x.requires_grad_(), edge_index, weight), x, probe)
    assert_near((change * probe).sum(), (gradient * direction).sum(), 1e-4, floor=1.0)


@each("func")
def test_hessian(name):
    module, (x, edge_index, weight) = (
        make(name, "cpu").double(),
        random_graph("cpu", 5, 9, dtype=torch.float64),
    )

    def loss(x):
        return module(x, edge_index, weight).sin().sum()

    assert_near(torch.func.hessian(loss)(x), torch.autograd.functional.hessian(loss, x), 1e-8, floor=1.0)


@each("layer")
def test_lazy_width_found_in_inference_mode(name, device):
    lazy, graph = SUBJECTS[name].build(-1).to(device), random_graph(device)
    with torch.inference_mode():
        lazy(*graph)
    lazy(*graph).sum().backward()
    assert all(parameter.grad is not None for parameter in lazy.parameters())


@each("learns")
def test_reset_parameters_forgets_everything(name):
    states = []
    for module in (make(name, "cpu"), make(name, "cpu")):
        torch.manual_seed(1)
        module.reset_parameters()
        states.append(module.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@each("layer")
def test_building_on_the_meta_device(name):
    with torch.device("meta"):
        layer = SUBJECTS[name].build(4)
    expected, graph = make(name, "cpu"), random_graph("cpu")
    layer.load_state_dict(expected.state_dict(), assign=True)
    assert_near(layer(*graph), expected(*graph), 1e-6)


@each("layer")
def test_pyg_containers_hooks_and_subclasses(name, device):
    layer, (x, edge_index, weight) = make(name, device), random_graph(device)
    expected = layer(x, edge_index, weight)
    chain = Sequential(
        "x, edge_index, edge_weight", [(layer, "x, edge_index, edge_weight -> x"), torch.nn.Tanh()]
    )
    assert_near(chain(x, edge_index, weight), expected.tanh(), 1e-6)
    relation = ("paper", "cites", "paper")
    hetero = HeteroConv({relation: layer})(
        {"paper": x}, {relation: edge_index}, edge_weight_dict={relation: weight}
    )
    assert_near(hetero["paper"], expected, 1e-6)

    builder = SUBJECTS[name].build
    child = type("Child", (builder.func,), {})(4, **builder.keywords).to(device)
    child.load_state_dict(layer.state_dict())
    calls = []
    for stage in ("propagate", "message", "aggregate"):
        getattr(child, f"register_{stage}_forward_hook")(lambda *_, stage=stage: calls.append(stage))
    assert_near(child(x, edge_index, weight), expected, 1e-6)
    assert calls == ["message", "aggregate", "propagate"]
    assert repr(child).startswith("Child(4, ")


@each("learns", "weights")
def test_gnn_explainer(name, device):
    module, (x, edge_index, _) = make(name, device), random_graph(device)
    # Node 12 and its one edge cannot reach node 0.
    x, edge_index = torch.cat([x, x[:2]]), torch.cat([edge_index.new_tensor([[12], [13]]), edge_index], dim=1)
    expected = module(x, edge_index)
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(module, GNNExplainer(epochs=2), "model", config, edge_mask_type="object")
    mask = explainer(x, edge_index, index=0).edge_mask
    assert mask.shape == (41,) and mask[0] == 0 and mask[1:].any()
    ones = torch.ones(41, device=device, requires_grad=True)
    set_masks(module, ones, edge_index, apply_sigmoid=False)
    masked = module(x, edge_index)
    clear_masks(module)
    # Masks and learned weights go through the same arithmetic, which fixed graphs shorten.
    assert_near(masked, module(x, edge_index, ones), 1e-6)
    assert_near(masked, expected, SAME)
    assert_near(module(x, edge_index), expected, 1e-6)


@each()
def test_passing_graphs_leave_nothing_behind(name, device):
    module = make(name, device)
    gc.disable()
    try:
        for _ in range(3):
            x, edge_index, weight = random_graph(device)
            module(x.requires_grad_(), edge_index, weight).sum().backward()
            assert len(cache._entries) <= 2 or name in ("ode-dopri5", "ode-adjoint")
    finally:
        gc.enable()
    del edge_index, weight
    gc.collect()
    assert not cache._entries


@each()
def test_threads_share_the_cache(name, device):
    module, graphs = make(name, device), [random_graph(device) for _ in range(3)] * 3
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda graph: module(*graph), graphs))
    fmpgnn.clear_cache()
    for out, graph in zip(outputs, graphs, strict=True):
        assert_near(out, module(*graph), 1e-6)


class OnOneGraph(torch.nn.Module):
    def __init__(self, module, graph):
        super().__init__()
        self.module, self.graph = module, graph

    def forward(self, x):
        return self.module(x, self.graph)


TRACERS = {"jit": torch.jit.trace, "export": lambda *args: torch.export.export(*args, strict=False).module()}


@each()
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.filterwarnings("ignore")
def test_tracing_is_right_or_refused_and_harms_nothing(name, tracer):
    module, (x, edge_index, weight) = make(name, "cpu").eval(), random_graph("cpu")
    expected = module(x, fmpgnn.prepare(edge_index, weight, num_nodes=12))
    fixed, other = OnOneGraph(module, fmpgnn.prepare(edge_index, weight, num_nodes=12)), torch.randn_like(x)
    for is_warm in (False, True):
        with pytest.raises(RuntimeError, match="cannot be traced or exported.*prepare"):
            torch.jit.trace(module, (x, edge_index, weight))
        # Exporting freezes the closed form's series.
        if is_warm and (
            has(name, "static") or (tracer == "export" and name in ("ode", "ode-full", "FMPode"))
        ):
            assert_near(TRACERS[tracer](fixed, (x,))(other), fixed(other), SAME)
        else:
            with pytest.raises(RuntimeError, match="cannot be traced or exported"):
                TRACERS[tracer](fixed, (x,))
        assert_near(module(x, edge_index, weight), expected, 1e-6)
        assert_near(fixed(x), expected, 1e-6)


def replicated(layer, key):
    """What ``DataParallel`` and FSDP do: they put plain tensors in the parameters' place."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        delattr(layer, name)
        setattr(layer, name, parameter * 0.5 if name == key else parameter.view_as(parameter))


TOOLS = {
    "prune": lambda layer, key: prune.l1_unstructured(layer, key, 0.3),
    "spectral_norm": spectral_norm,
    "parametrize": lambda layer, key: parametrize.register_parametrization(layer, key, torch.nn.Tanh()),
    "replicate": replicated,
}


@each("layer")
@pytest.mark.parametrize("tool", TOOLS)
def test_tools_that_replace_a_parameter(name, tool):
    layer, graph = make(name, "cpu"), random_graph("cpu")
    twin, before = copy.deepcopy(layer), layer(*graph)
    key, parameter = next(pair for pair in layer.named_parameters() if pair[0].endswith(("theta", "weight")))
    TOOLS[tool](layer, key)
    out = layer(*graph)
    twin.get_parameter(key).data.copy_(getattr(layer, key))
    assert_near(out, twin(*graph), 1e-6)
    assert not torch.allclose(out, before) and torch.autograd.grad(out.sum(), parameter)[0].any()
    layer.reset_parameters()


def test_pg_explainer_covers_the_whole_reach():
    layer, x = fmpgnn.FramletConv(4, 1), torch.randn(12, 4)
    edge_index = torch.stack([torch.arange(11), torch.arange(1, 12)])  # All lead away from node 0.
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(layer, PGExplainer(epochs=1), "phenomenon", config, edge_mask_type="object")
    explainer.algorithm.train(0, layer, x, edge_index, target=x[:, :1], index=0)
    mask = explainer(x, edge_index, target=x[:, :1], index=0).edge_mask
    assert (mask > 0).tolist() == [True] * layer.num_hops + [False] * (11 - layer.num_hops)
