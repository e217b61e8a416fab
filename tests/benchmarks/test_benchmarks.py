"""The benchmarks compare like with like. Nothing here is timed."""

import numpy as np
import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.utils import to_undirected

from benchmarks.defaults import molecules, nodes, recommendation, rivals
from benchmarks.defaults.networks import NETWORKS, build
from benchmarks.defaults.suites import SUITES
from benchmarks.speed import graphs
from benchmarks.speed.features import FEATURES
from fmpgnn.experiments import load_dataset
from support import assert_near, assert_same_function, perturbed

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.mark.parametrize("name", FEATURES)
def test_each_alternative_computes_the_same_thing(name):
    data = graphs.small_graphs(count=3, size=9) if "pool" in name or "SVD" in name else graphs.grid(4, 6)
    case = FEATURES[name](data, 8)
    # Eight steps of rk4 are less accurate than the closed form.
    tol = 1e-2 if "FMPODEBlock" in name else 2e-4
    inputs = [case.x.requires_grad_(), *case.parameters]
    assert case.alternatives
    for other in case.alternatives:
        expected = case.ours(case.x, data.edge_index)
        if other.trains:
            assert_same_function(other.set_up()(case.x), expected, inputs, tol)
        else:
            assert_near(other.set_up()(case.x.detach()), expected, tol)


@pytest.mark.parametrize(
    ("rival", "original", "arguments"),
    [
        (rivals.GCNConv, pyg.GCNConv, (5, 3)),
        (rivals.SAGEConv, pyg.SAGEConv, (5, 3)),
        (rivals.APPNP, pyg.APPNP, (10, 0.1)),
        (rivals.LGConv, pyg.LGConv, ()),
    ],
)
def test_the_scoreboards_rivals_are_pygs_layers(rival, original, arguments):
    edge_index = to_undirected(torch.randint(20, (2, 40)))  # With self-loops, and an isolated node.
    x, ours, theirs = torch.randn(21, 5), perturbed(rival(*arguments)), original(*arguments)
    theirs.load_state_dict(ours.state_dict())
    assert_near(ours(x, edge_index), theirs(x, edge_index), 1e-5)
    if rival in (rivals.GCNConv, rivals.SAGEConv):
        assert_near(ours(x.to_sparse(), edge_index), theirs(x, edge_index), 1e-5)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_scoreboard_trains_each_network(name):
    data = nodes.prepared(load_dataset("demo"), "raw")
    val, _ = nodes.fit(build(name, data, 16), data, 0, epochs=30)
    assert val > 100 * data.y.bincount().max() / data.num_nodes


def test_the_scoreboards_lightgcn_is_pygs_model():
    edge_index, theirs = to_undirected(torch.randint(20, (2, 40))), pyg.LightGCN(21, 5, num_layers=2)
    ours = recommendation.LightGCN()(theirs.embedding.weight, edge_index)
    assert_near(ours, theirs.get_embedding(edge_index), 1e-5)


@pytest.mark.parametrize("optimiser", nodes.OPTIMISERS)
def test_the_scoreboard_trains_under_each_optimiser(optimiser):
    val, _ = nodes.classify("FramletConv, plain", "demo", "raw", 64, 0, optimiser=optimiser)
    assert val > 35  # Chance is 25.


def test_recall_skips_known_items_and_weighs_users_alike():
    margins = torch.tensor([4.0, 3, 2, 1]).expand(3, 4)
    known, wanted = torch.tensor([[0], [0]]), torch.tensor([[0, 0, 1], [2, 3, 1]])
    # The first user finds one item of two, the second its only one, and the third wants none.
    assert recommendation.recall(margins, known, wanted, top=2) == 75


@pytest.mark.parametrize(
    ("suite", "run"),
    [
        (suite, run)
        for suite in ("recommendation", "relations")
        for run in SUITES[suite][1]
        if run["run"] == 0
    ],
    ids=str,
)
def test_each_recommender_finds_a_users_community(suite, run, tmp_path, monkeypatch):
    # Ten communities, each of 20 users who all like its 20 items. Chance recalls an eighth at most.
    pairs = torch.block_diag(*torch.ones(10, 20, 20)).nonzero()[torch.randperm(4000)] + 1
    (tmp_path / "lastfm").mkdir()
    for part, rows in zip(("train", "test"), pairs.split(3200), strict=True):
        lines = (f"{user}\t{item}\t1\n" for user, item in rows.tolist())
        (tmp_path / "lastfm" / f"{part}.txt").write_text("".join(lines), encoding="utf-8")
    monkeypatch.setenv("FMPGNN_DATA", str(tmp_path))
    assert min(SUITES[suite][0](**run, steps=recommendation.STEPS_BETWEEN_SCORES)) > 50


@pytest.mark.parametrize("network", molecules.NETWORKS)
def test_each_molecular_network_learns(network, tmp_path, monkeypatch):
    # 300 chains of three atoms, whose value is the number of atoms of element 1.
    elements, path = torch.randint(2, (300, 3)), tmp_path / "molecules" / "lipophilicity.npz"
    path.parent.mkdir()
    graphs = {"num_nodes": [3] * 300, "num_edges": [2] * 300, "edges": [[0, 1], [1, 2]] * 300}
    features = {"x": elements.view(-1, 1), "edge_attr": torch.randint(2, (600, 1))}
    np.savez(path, **graphs, **features, y=elements.sum(1, keepdim=True).float(), split=[0, 0, 0, 1, 2] * 60)
    monkeypatch.setenv("FMPGNN_DATA", str(tmp_path))
    molecules.load.cache_clear()
    assert max(molecules.regress(network, 0, epochs=15)) < 45  # The constant guess errs by 87.


def test_missing_lastfm_files_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("FMPGNN_DATA", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=r"train\.txt is missing"):
        recommendation.recommend("GCN", "none", 0)
