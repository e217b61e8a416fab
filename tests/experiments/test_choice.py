"""What ``train`` does for a user's graph: its defaults, the choice, the baselines and the ensemble."""

import json
import shlex
from pathlib import Path

import pytest
import scipy.stats
import torch
from torch_geometric.data import Data

from fmpgnn.experiments import load_dataset, load_model, load_settings, read_tables, train, tune
from fmpgnn.experiments.cli import main
from fmpgnn.experiments.settings import make_settings
from fmpgnn.experiments.training import choice, loop, runs
from fmpgnn.experiments.training.scaling import scaled
from support import assert_near

FILES = [Path(__file__).parents[2] / "examples" / "tables" / name for name in ("nodes.csv", "edges.csv")]
COMMAND = ["train", "--nodes", str(FILES[0]), "--edges", str(FILES[1]), "--target", "team"]
QUICK = {"runs": 3, "num_epochs": 6, "progress": False}


@pytest.fixture(autouse=True)
def folder(isolated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def table():
    return read_tables(*FILES, "team")


def test_ranks_follow_the_training_graph():
    x = torch.stack([torch.randn(5000).exp() * 1e6, torch.randint(2, (5000,))], 1)
    settings, edge_index = make_settings(quantile_inputs=True), torch.zeros(2, 0, dtype=torch.long)
    out, statistics = scaled(x, edge_index, settings, None)
    assert out.shape == (5000, 7) and torch.equal(out[:, 0], x[:, 1]) and out.abs().max() < 5
    expected = scipy.stats.norm.ppf((scipy.stats.rankdata(x[:, 0]) - 0.5) / 5000)
    assert_near(out[:, 1], torch.from_numpy(expected), 0.02)
    assert torch.equal(scaled(x[:9], edge_index, settings, statistics)[0], out[:9])
    assert torch.equal(scaled(x.to_sparse(), edge_index, settings, None)[0].to_dense(), out)


def test_the_command_says_what_won_and_those_flags_repeat_it(capsys):
    main([*COMMAND, "--runs", "2", "--num_epochs", "6", "--json", "chosen.json"])
    report, chosen = capsys.readouterr().out, json.loads(Path("chosen.json").read_bytes())
    assert f"chose {chosen['choice']['chosen']}," in report and " left\n" in report
    assert "with no graph" in report and "a constant guess" in report
    assert len(chosen["choice"]["trials"]) == 5
    for flags, score in chosen["choice"]["trials"].items():
        named = shlex.split(f"{flags} --runs 3 --num_epochs 6 --no-baselines --json named.json")
        main([*COMMAND, *named])
        assert json.loads(Path("named.json").read_bytes())["val_mean"] == pytest.approx(score)


def test_the_choice_reads_no_test_label(table):
    part = torch.arange(table.num_nodes) % 3
    masks = {"train_mask": part == 0, "val_mask": part == 1, "test_mask": part == 2}
    table.update({name: mask & (table.y >= 0) for name, mask in masks.items()})
    other = table.clone()
    other.y[table.test_mask] = 0
    assert train(table, **QUICK)["choice"] == train(other, **QUICK)["choice"]


def test_a_trial_that_diverges_leaves_the_others():
    x = torch.rand(60, 40)
    data = Data(x * 3e38, torch.randint(60, (2, 200)), y=(x[:, 0] > 0.5).long())
    trials = train(data, **QUICK)["choice"]["trials"]
    assert len(trials) == 4 and "--model fmp-ode" not in trials
    with pytest.raises(RuntimeError, match="loss is not finite"):
        train(data, quantile_inputs=False, **QUICK)


def test_a_later_candidate_must_win_clearly():
    first, second = make_settings("deep-fmp"), make_settings("deep-wave")
    assert choice.winner({first: 80.0, second: 80.3}) is first
    assert choice.winner({first: 80.0, second: 80.5}) is second
    first, second = (make_settings(model, task="regression") for model in ("deep-fmp", "deep-wave"))
    assert choice.winner({first: 10.0, second: 9.0}) is second


def test_directions_are_found_where_they_matter():
    x, nodes = torch.randn(900, 1), torch.arange(900)
    data = Data(x, torch.stack([nodes, nodes.roll(1)]), y=(x.roll(1) > x.roll(-1)).long().flatten())
    result = train(data, runs=1, num_epochs=50, progress=False)
    assert result["model"] == "deep-flode" and result["test_mean"] > 80


def test_the_candidates_follow_the_data_and_the_flags(table):
    def models(data, **given):
        return [settings.model for settings in choice.candidates(given, data)]

    words = Data((torch.rand(50, 200) < 0.02).float(), y=torch.arange(50) % 2)
    assert not any(settings.tabular for settings in choice.candidates({}, words))
    assert set(models(table, hops=4)) == {"deep-wave"} and models(table, time=2.0) == ["fmp-ode"]
    assert models(table, model="gcn") == ["gcn"] and models(None, dataset="demo") == ["fmp-ode"]
    assert not any(settings.label_inputs for settings in choice.candidates({"label_inputs": False}, table))
    assert choice.candidates({"model": "mlp"}, table)[0].tabular
    assert not choice.candidates({"model": "mlp"}, load_dataset("demo"))[0].tabular


@pytest.mark.parametrize("tabular", [False, True])
def test_a_preset_keeps_its_meaning_on_tables(tabular, table):
    given = {"tabular": tabular, "input_dropout": 0.5, "num_epochs": 2}
    tune(table, trials=1, runs=1, output="preset.json", progress=False, **given)
    settings = train(table, runs=1, progress=False, **load_settings("preset.json"))["settings"]
    assert settings.items() >= given.items() and settings["label_inputs"] == tabular


def test_a_preset_of_format_2_gets_no_new_default(table):
    Path("old.json").write_text(json.dumps({"format": 2, "settings": {"model": "gcn", "num_epochs": 2}}))
    settings = train(table, runs=1, progress=False, **load_settings("old.json"))["settings"]
    assert settings == make_settings("gcn", num_epochs=2).to_json()


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_baselines(task):
    """The target is the partner's feature, which only the graph can tell."""
    x, pairs = torch.randn(500, 1), torch.arange(500).view(-1, 2)
    y = x[pairs.flip(1).flatten()]
    data = Data(x, pairs.T, y=(y > 0.8).long().flatten() if task == "classification" else y + 7)
    result = train(
        data, model="deep-fmp", tabular=True, runs=1, num_epochs=60, baselines=True, progress=False
    )
    found = result["baselines"]
    if task == "classification":
        assert found["constant"] == pytest.approx(100 * (data.y == 0).float().mean(), abs=1)
        assert found["no_graph"] < found["constant"] + 3 < 90 < result["test_mean"]
    else:
        assert [found["constant"], found["no_graph"]] == pytest.approx([1, 1], abs=0.2)
        assert result["test_mean"] < 0.4


def test_an_ensemble_averages_its_runs(table):
    train(table, model="deep-fmp", save="all.pt", **QUICK)
    train(table, model="deep-fmp", save="best.pt", ensemble=False, **QUICK)
    model = load_model("all.pt")
    together, members = model.predict(table), [model, *model.others]
    model.others = []
    assert len(members) == 3 and torch.equal(model.predict(table), load_model("best.pt").predict(table))
    assert_near(together, sum(member.predict(table) for member in members) / 3, 1e-6)


def test_an_ensemble_keeps_to_one_of_the_users_splits():
    train(
        load_dataset("demo"), model="mlp", ensemble=True, splits="0,1", save="all.pt", **QUICK | {"runs": 4}
    )
    model = load_model("all.pt")
    assert [other._split for other in model.others] == [model._split]


def test_an_interruption_loses_neither_the_choice_nor_a_model(table, monkeypatch):
    expected, started = train(table, save="whole.pt", **QUICK), []

    def interrupted(task, settings, run, **kwargs):
        started.append(run)
        if len(started) == 5 * 3 + 3:
            raise KeyboardInterrupt
        return loop.fit(task, settings, run, **kwargs)

    monkeypatch.setattr(runs, "fit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(table, save="resumed.pt", **QUICK)
    assert train(table, save="resumed.pt", **QUICK)["choice"] == expected["choice"]
    assert started[15:] == [0, 1, 2, 2] and not list(Path("cache/runs").iterdir())
    assert torch.equal(load_model("resumed.pt").predict(table), load_model("whole.pt").predict(table))


@pytest.mark.parametrize(("flags", "shown"), [([], False), (["--model", "flode"], True)])
def test_the_help_lists_only_the_named_models_settings(flags, shown, capsys):
    with pytest.raises(SystemExit):
        main(["train", *flags, "--help"])
    text = capsys.readouterr().out
    assert ("--no_sharing" in text) == shown and "--hops" not in text
    assert text.index("\n  --target") < text.index("\n  --save") < text.index("\n  --learning_rate")
