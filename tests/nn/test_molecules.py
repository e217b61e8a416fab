"""Edge features, and models that read whole graphs."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import set_masks

import reference
from fmpgnn import FMPODEBlock, FramletConv, prepare
from fmpgnn.distributed import shard
from fmpgnn.models import DeepFLode, DeepFMP, DeepWave
from fmpgnn.models.norms import GRAPH_NORMS
from support import assert_near, assert_same_function, perturbed, random_graph, star


def bonded(device="cpu", nodes=12, edges=40):
    x, edge_index, _ = random_graph(device, nodes, edges)
    return x, edge_index, torch.randn(edges, 2).to(device)


def molecules(device="cpu"):
    sizes = ((5, 9), (2, 0), (8, 20))
    return [Data(*bonded(device, nodes, edges)) for nodes, edges in sizes]


@pytest.mark.parametrize("options", [{}, {"out_channels": 3}, {"out_channels": 6, "act": "tanh"}])
@pytest.mark.parametrize("leading", [(), (3,)])
def test_edge_features_against_the_dense_reference(options, leading, device):
    layer = perturbed(FramletConv(4, edge_dim=2, tol=1e-6, **options)).to(device)
    (_, edge_index, edge_attr), x = bonded(device), torch.randn(*leading, 12, 4).to(device)
    weight = torch.rand(40).to(device) + 0.2
    inputs = [*(tensor.requires_grad_() for tensor in (x, edge_attr, weight)), *layer.parameters()]
    expected = reference.framelet_conv(layer, x, edge_index, weight, edge_attr)
    assert_same_function(layer(x, edge_index, weight, edge_attr), expected, inputs, 1e-4, floor=1.0)


def test_a_hub_sums_its_messages_accurately():
    layer, edge_index = FramletConv(4, edge_dim=1, residual=False, init="zero"), star(10**6).flip(0)
    with torch.no_grad():
        hub = layer(torch.full((10**6 + 1, 4), 1.1), edge_index, edge_attr=torch.full((10**6,), 0.3))[0]
        one = layer.message_map @ (1.1 + 0.3 * layer.edge_map[:, 0]).relu()
    assert_near(hub, 10**6 * one, 1e-4)


def test_inside_gps_conv_and_sequential(device):
    layer, (x, edge_index, edge_attr) = FramletConv(4, edge_dim=2).to(device), bonded(device)
    expected = layer(x, edge_index, edge_attr=edge_attr)
    chain = pyg.Sequential("x, edge_index, edge_attr", [(layer, "x, edge_index, edge_attr -> x")])
    assert_near(chain(x, edge_index, edge_attr), expected, 1e-6)
    gps = pyg.GPSConv(4, layer).to(device)
    out = gps(x, edge_index, edge_attr=edge_attr.requires_grad_())
    assert torch.autograd.grad(out.sin().sum(), edge_attr)[0].any()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_prepared", [False, True])
def test_edge_features_compile(is_prepared):
    model, (x, edge_index, edge_attr) = DeepFMP(4, 6, 3, edge_dim=2, pool="sum").eval(), bonded()
    graph = prepare(edge_index, num_nodes=12) if is_prepared else edge_index
    options = {"edge_attr": edge_attr.requires_grad_(), "batch": torch.arange(12) // 4, "batch_size": 3}
    expected = model(x, graph, **options)
    out = torch.compile(model, backend="aot_eager", fullgraph=is_prepared)(x, graph, **options)
    assert_same_function(out, expected, [edge_attr, *model.parameters()], 2e-5, floor=1.0)
    torch.compiler.reset()


def test_edge_features_under_autocast_func_and_second_derivatives():
    layer, (x, edge_index, edge_attr) = FramletConv(4, edge_dim=2), bonded()
    expected = layer(x, edge_index, edge_attr)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(layer(x, edge_index, edge_attr), expected, 1e-6)
    mapped = torch.func.vmap(lambda features: layer(x, edge_index, features))(torch.stack([edge_attr] * 2))
    assert_near(mapped[1], expected, 1e-5)
    layer, inputs = layer.double(), [tensor.double().requires_grad_() for tensor in (x, edge_attr)]
    assert torch.autograd.gradgradcheck(lambda x, e: layer(x, edge_index, e).sin(), inputs, fast_mode=True)


def test_an_explainer_masks_the_messages():
    layer, (x, edge_index, edge_attr) = FramletConv(4, edge_dim=2, init="zero"), bonded()
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(layer, GNNExplainer(epochs=2), "model", config, edge_mask_type="object")
    mask = explainer(x, edge_index, edge_attr=edge_attr, index=0).edge_mask
    assert torch.equal(mask > 0, edge_index[1] == 0)
    kept = torch.arange(40) % 2 == 0
    expected = layer(x, edge_index[:, kept], edge_attr[kept])
    set_masks(layer, kept.float(), edge_index, apply_sigmoid=False)
    assert_near(layer(x, edge_index, edge_attr), expected, 1e-5)


@pytest.mark.parametrize("in_channels", [4, -1])
def test_a_lazy_edge_dim(in_channels):
    lazy, inputs = FramletConv(in_channels, 5, edge_dim=-1), bonded()
    blank = copy.deepcopy(lazy)
    out = lazy(*inputs)
    for twin in (blank, FramletConv(4, 5, edge_dim=2)):
        twin.load_state_dict(lazy.state_dict())
        assert torch.equal(twin(*inputs), out)


def test_bad_edge_features():
    layer, (x, edge_index, edge_attr) = FramletConv(4, edge_dim=2), bonded()
    mistakes = {
        "edge_dim=2, but got no edge_attr": lambda: layer(x, edge_index),
        r"shape \[39, 2\].*40 edges": lambda: layer(x, edge_index, edge_attr[1:]),
        r"shape \[40, 1\].*edge_dim is 2": lambda: layer(x, edge_index, edge_attr[:, :1]),
        "edge_attr is on device meta": lambda: layer(x, edge_index, edge_attr.to("meta")),
        "would ignore it": lambda: FMPODEBlock(4)(x, edge_index, edge_attr=edge_attr),
        "takes edge_dim": lambda: DeepFLode(4, 4, 2)(x, edge_index, edge_attr=edge_attr),
        "built with edge_dim": lambda: FramletConv(4)(x, edge_index, edge_attr),
        "edge_dim .* at least 1": lambda: FramletConv(4, edge_dim=0),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()


@pytest.mark.parametrize("pool", ["mean", "sum", "max"])
@pytest.mark.parametrize("kind", [DeepFMP, DeepFLode])
def test_pooling_precedes_the_last_linear_map(kind, pool, device):
    pooled, by_node = (kind(4, 6, 3, pool=choice).to(device).eval() for choice in (pool, None))
    by_node.load_state_dict(pooled.state_dict())
    by_node.decoder, batch = torch.nn.Identity(), Batch.from_data_list(molecules(device))
    x, reduce = batch.x.requires_grad_(), getattr(pyg, f"global_{pool.replace('sum', 'add')}_pool")
    expected = pooled.decoder(reduce(by_node(x, batch.edge_index), batch.batch, 4))
    out = pooled(x, batch.edge_index, batch=batch.batch, batch_size=4)
    assert_same_function(out, expected, [x], 1e-5, floor=1.0)
    assert pooled(x, batch.edge_index).shape == (1, 3)


@pytest.mark.parametrize("kind", [DeepFMP, DeepFLode, DeepWave])
def test_only_a_model_of_nodes_has_dropout_by_default(kind):
    for pool, expected in ((None, 0.5), ("sum", 0.0)):
        model = kind(4, 6, 3, pool=pool)
        assert (model.encoder.dropout, model.dropout) == (expected, expected)


@pytest.mark.parametrize("norm", GRAPH_NORMS)
def test_a_graph_alone_and_in_a_batch(norm, device):
    model = perturbed(DeepFMP(4, 6, 3, edge_dim=2, norm=norm, pool="mean")).to(device).eval()
    graphs = molecules(device)
    batch, alone = Batch.from_data_list(graphs), [model(g.x, g.edge_index, g.edge_attr) for g in graphs]
    out = model(torch.stack([-batch.x, batch.x]), batch.edge_index, batch.edge_attr, batch=batch.batch)
    assert_near(out[1], torch.cat(alone), 1e-4)
    with pytest.raises(ValueError, match="batch must hold one integer for each of the 15 nodes"):
        model(batch.x, batch.edge_index, batch.edge_attr, batch=batch.batch[1:])


def test_a_sharded_graph_keeps_its_signs_and_refuses_the_rest():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layer, (x, edge_index, edge_attr) = FramletConv(4), bonded()
        whole = prepare(edge_index, edge_attr[:, 0], num_nodes=12, signed=True)
        graph = shard(whole, num_nodes=12)
        assert_near(layer(x, graph), layer(x, whole), 1e-6)
        for call in (
            lambda: layer((x[:5], x[5:]), graph),
            lambda: FramletConv(4, edge_dim=2)(x, graph, edge_attr),
            lambda: DeepFMP(4, 6, 3, pool="sum")(x, graph),
            lambda: DeepFMP(4, 6, 3, norm="graph_norm")(x, graph),
        ):
            with pytest.raises(ValueError, match="cannot work on a sharded graph"):
                call()
    finally:
        dist.destroy_process_group()
