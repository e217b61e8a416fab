"""The long-range benchmarks ask what they say they ask, and go on after an interruption."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

import reference
from benchmarks.defaults.reach import report, suite, tasks, training
from benchmarks.defaults.reach.layers import LAYERS
from benchmarks.pages import read
from benchmarks.tuned import fragments, peptides
from support import assert_near


def hops_between(graph):
    """All distances, from the powers of the adjacency matrix."""
    linked = reference.adjacency(graph.edge_index, graph.num_nodes)
    reached, hops = torch.eye(graph.num_nodes, dtype=torch.bool), 0
    for _ in range(graph.num_nodes):
        hops, reached = hops + ~reached, reached.double() @ linked > 0
    assert reached.all()
    return hops.float()


@pytest.mark.parametrize("part", ["test", "larger"])
def test_the_targets_are_right(part):
    for graph in tasks.generate("distance", part, 20):
        assert torch.equal(graph.y, hops_between(graph)[graph.x[:, 1].argmax()])
    for graph in tasks.generate("eccentricity", part, 20):
        assert torch.equal(graph.y, hops_between(graph).amax(1))
    for task, hops in tasks.RINGS.items():
        (ring,) = tasks.generate(task, part, 1)
        assert hops_between(ring)[0, ring.asked] == hops and ring.x[0].argmax() == ring.y


def test_each_part_has_a_seed_of_its_own():
    first, again, other = (tasks.generate("ring 5", part, 1)[0].x for part in ("val", "val", "test"))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("layer", LAYERS)
@torch.no_grad()
def test_no_contender_sees_across_the_graphs_of_a_batch(layer):
    network, graphs = training.Network(LAYERS[layer], 2, 1).eval(), tasks.generate("distance", "val", 3)
    alone = network(Batch.from_data_list(graphs[:1]))
    assert_near(network(Batch.from_data_list(graphs))[: len(alone)], alone, 1e-4)


def test_waves_carry_a_label_that_a_gcn_cannot(tmp_path, monkeypatch):
    output, layers = tmp_path / "suite.csv", ["GCNConv", "WaveConv, 32 hops"]
    arguments = ["--tasks", "ring 5", "--layers", *layers, "--seeds", "1", "--output", str(output)]
    suite.main(arguments)
    monkeypatch.setattr(suite, "measure", None)  # Both runs are done.
    suite.main(arguments)
    gcn, wave = (float(row["test"]) for row in read(output))
    assert gcn < 35 and wave > 95


def test_the_page_is_current():
    page = report.PAGE.read_text(encoding="utf-8")
    assert report.render() == page and all(table in page for table in report.tables().values())


def test_average_precision():
    scores = torch.tensor([[4.0, 3, 2, 1], [1, 1, 1, 0]]).T
    labels = torch.tensor([[1, 0, 1, 0], [1, 0, 0, 1]]).T
    expected = ((1 + 2 / 3) / 2 + (1 / 3 + 2 / 4) / 2) / 2
    assert peptides.average_precision(scores, labels) == pytest.approx(100 * expected)


def chain(elements):
    ends = torch.tensor(tasks.path(len(elements)))
    edge_index = torch.cat([ends, ends.flip(1)]).T
    return Data(torch.tensor(elements).unsqueeze(1), edge_index, torch.zeros(2 * len(ends), 1).long())


def test_fragments_see_two_bonds_and_no_further():
    def apart(gap):
        return chain([0] * 5 + [1] + [0] * (gap - 1) + [2] + [0] * (12 - gap))

    mirrored = chain(apart(4).x.flatten().tolist()[::-1])
    near, same, far, farther = fragments.counts([apart(4), mirrored, apart(5), apart(6)])
    assert (near == same).all() and (far == farther).all() and (near != far).any()


@pytest.fixture
def molecules(tmp_path, monkeypatch):
    """A small stand-in for the data set: in the archive's form in one folder, and in PyG's in another."""
    graphs = [chain(torch.randint(3, (6,)).tolist()) for _ in range(24)]
    labels, split = torch.randint(2, (24, 2)), torch.arange(24) % 3
    (tmp_path / "archive" / "molecules").mkdir(parents=True)
    np.savez(
        tmp_path / "archive" / "molecules" / "peptides-func.npz",
        x=torch.cat([graph.x for graph in graphs]),
        edges=tasks.path(6) * 24,
        edge_attr=np.zeros((5 * 24, 1)),
        num_nodes=[6] * 24,
        num_edges=[5] * 24,
        y=labels,
        split=split,
    )
    (raw := tmp_path / "pyg" / "peptides-func" / "raw").mkdir(parents=True)
    rows = [(g.x, g.edge_attr, g.edge_index, y[None]) for g, y in zip(graphs, labels, strict=True)]
    for number, part in enumerate(peptides.PARTS):
        torch.save(rows[number::3], raw / f"{part}.pt")
    monkeypatch.setenv("FMPGNN_DATA", str(tmp_path / "archive"))
    return tmp_path


def test_both_sources_give_the_same_molecules(molecules):
    ours, theirs = (peptides.load(molecules / source) for source in ("archive", "pyg"))
    for part in peptides.PARTS:
        torch.testing.assert_close(*(Batch.from_data_list(side[part]).to_dict() for side in (ours, theirs)))


def test_an_interrupted_peptides_run_ends_as_a_whole_one(molecules, monkeypatch):
    def run(folder, *flags):
        quick = "--models WaveConv --width 8 --hops 4 --epochs 3 --batch_size 2"
        peptides.main([*quick.split(), "--output", str(molecules / folder), *flags])
        return torch.load(min((molecules / folder).glob("*.pt")))["network"]

    whole, train_epoch, epochs = run("whole"), peptides.train_epoch, []

    def interrupted(*arguments):
        epochs.append(train_epoch(*arguments))
        if len(epochs) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(peptides, "train_epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run("resumed")
    torch.testing.assert_close(run("resumed"), whole, rtol=0, atol=0)
    assert len(epochs) == 4 and "test" not in read(molecules / "resumed" / "peptides-trials.csv")[0]

    run("resumed", "--final")
    final = read(molecules / "resumed" / "peptides-final.csv")
    assert [row["seed"] for row in final] == ["0", "1", "2", "3"] and all(row["test"] for row in final)


def test_too_many_parameters_are_refused(molecules):
    with pytest.raises(SystemExit, match="the limit is 500,000"):
        peptides.main(["--width", "512", "--output", str(molecules)])
