"""Known labels as inputs: what they are, what they gain, and that none of them leaks."""

import pytest
import torch
from torch_geometric.data import Data

import reference
from fmpgnn import prepare
from fmpgnn.experiments import load_model, train
from fmpgnn.experiments.settings import make_settings
from fmpgnn.experiments.training import label_inputs, loop
from fmpgnn.experiments.training.task import make_task
from support import assert_near, random_graph

NODES = 600
QUICK = {"model": "deep-fmp", "tabular": True, "runs": 1, "num_epochs": 60, "progress": False}
TARGETS = {
    "classification": lambda: torch.randint(2, (NODES,)),
    "multilabel": lambda: torch.randint(2, (NODES, 2)).float(),
    "regression": lambda: torch.randn(NODES, 1),
}
tasks = pytest.mark.parametrize("task", TARGETS)


def with_masks(data):
    part = torch.arange(data.num_nodes) % 5
    return data.update({"train_mask": part < 3, "val_mask": part == 3, "test_mask": part == 4})


def noise(task):
    """Targets that nothing predicts. Loops, and partners two steps away, hand a node's label back to it."""
    nodes = torch.arange(NODES)
    edge_index = torch.cat([torch.stack([nodes, nodes]), nodes.view(-1, 2).T], 1)
    return with_masks(Data(torch.ones(NODES, 1), edge_index, y=TARGETS[task]()))


def cliques():
    """Only the labels of a node's clique tell its class."""
    groups = torch.arange(NODES) // 10
    y = torch.randint(3, (NODES // 10,))[groups]
    return Data(torch.ones(NODES, 1), (groups[:, None] == groups).triu(1).nonzero().T, y=y)


def accuracy(predictions, y):
    return float((predictions.argmax(1) == y).float().mean())


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo])
def test_the_inputs_follow_the_formula(layout):
    x, edge_index, weight = random_graph("cpu", n=30, edges=40)
    nodes, labels = torch.arange(0, 30, 2), torch.randn(15, 2)
    adjacency = reference.adjacency(edge_index, 30, weight, self_loops=False)
    adjacency += torch.diag(adjacency.sum(1) == 0)
    walk, identity = adjacency / adjacency.sum(1, keepdim=True), torch.eye(30, dtype=torch.float64)
    expected = [x.double()]
    for matrix in (identity, walk, walk @ walk, torch.matrix_exp(4 * (walk - identity))):
        weights = matrix[:, nodes].sum(1, keepdim=True)
        expected += [matrix[:, nodes] @ labels.double() / (weights + 0.02), weights]

    x = x if layout == torch.strided else x.to_sparse()
    inputs = label_inputs.LabelInputs(x, prepare(edge_index, weight, num_nodes=30), 2)
    inputs.reveal(nodes + 1, labels)  # Must leave no trace.
    assert_near(inputs.reveal(nodes, labels).to_dense(), torch.cat(expected, 1), 1e-3)


@tasks
def test_held_out_labels_change_no_input(task):
    data, settings = noise(task), make_settings("deep-fmp", task=task, tabular=True, num_epochs=1)
    other = data.clone()
    other.y[~data.train_mask] = TARGETS[task]()[~data.train_mask]
    runs = [make_task(each, settings, "cpu") for each in (data, other)]
    feeds = []
    for run in runs:
        torch.manual_seed(0)
        feeds.append(loop._Run(run, settings, run.splits[0][0]).feed)
        feeds[-1].next_epoch()
    assert torch.equal(feeds[0].training_x, feeds[1].training_x)
    assert torch.equal(feeds[0].scoring_x, feeds[1].scoring_x)


def test_no_node_in_the_loss_sees_its_label():
    settings = make_settings("deep-fmp", tabular=True)
    task = make_task(noise("classification"), settings, "cpu")
    nodes = task.splits[0][0]
    feeds = []
    for _ in range(2):
        torch.manual_seed(0)
        feeds.append(loop._FeedWithLabels(task, nodes, torch.ones(len(nodes), 2)))
    counts = set()
    for _ in range(40):
        feeds[0].next_epoch()
        in_loss = feeds[0].shares > 0
        feeds[1]._labels = torch.where(in_loss[:, None], 99.0, feeds[0]._labels)
        feeds[1].next_epoch()
        assert torch.equal(feeds[0].training_x, feeds[1].training_x)
        assert float(feeds[0].shares.sum()) == pytest.approx(1)
        counts.add(int(in_loss.sum()))
    assert len(nodes) in counts and min(counts) < len(nodes) / 4


def test_random_labels_score_at_chance_and_a_leak_would_not(tmp_path, monkeypatch):
    data = noise("classification")
    result = train(data, save=tmp_path / "model.pt", **QUICK | {"runs": 2})
    assert result["test_mean"] < 62 and result["val_mean"] < 65
    predictions = load_model(tmp_path / "model.pt").predict(Data(data.x, data.edge_index, y=data.y))
    assert accuracy(predictions, data.y) < 60

    reveal, everyone = label_inputs.LabelInputs.reveal, torch.arange(NODES)
    all_labels = torch.eye(2)[data.y] * 2 - 1
    monkeypatch.setattr(
        label_inputs.LabelInputs, "reveal", lambda self, *_: reveal(self, everyone, all_labels)
    )
    assert train(data, **QUICK)["test_mean"] > 95


@tasks
def test_a_prediction_is_not_shown_its_own_label(task, tmp_path):
    data = noise(task)
    train(data, task=task, save=tmp_path / "model.pt", **QUICK | {"num_epochs": 4})
    model, y = load_model(tmp_path / "model.pt"), data.y.clone()
    y[0] = 1 - y[0]
    for read in (model.predict, model.embed):
        before, after = (read(Data(data.x, data.edge_index, y=each)) for each in (data.y, y))
        assert torch.equal(before[0], after[0]) and not torch.equal(before[1], after[1])


def test_a_model_gains_from_each_label_and_works_with_none(tmp_path):
    train(cliques(), save=tmp_path / "model.pt", **QUICK)
    model, later = load_model(tmp_path / "model.pt"), cliques()
    scores = []
    for share in (0.0, 0.1, 1.0):
        y = torch.where(torch.rand(NODES) < share, later.y, -1)
        scores.append(accuracy(model.predict(Data(later.x, later.edge_index, y=y)), later.y))
    assert scores[0] < 0.5 < scores[1] < 0.95 < scores[2]
    assert accuracy(model.predict(Data(later.x, later.edge_index)), later.y) == scores[0]
    assert train(later, label_inputs=False, **QUICK)["test_mean"] < 50
    with pytest.raises(ValueError, match="does not fit the model's 3 outputs"):
        model.predict(Data(later.x, later.edge_index, y=later.y + 1))


def test_held_out_nodes_are_predicted_as_they_were_scored(tmp_path):
    data = with_masks(cliques())
    data.edge_index = data.edge_index[:, torch.rand(data.num_edges) < 0.2]
    result = train(data, save=tmp_path / "model.pt", **QUICK)
    predictions = load_model(tmp_path / "model.pt").predict(data)[data.test_mask]
    assert 100 * accuracy(predictions, data.y[data.test_mask]) == pytest.approx(result["test_mean"])
