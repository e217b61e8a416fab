"""The declared search is fair and resumes, and the shipped presets are the ones that were scored."""

import json
import statistics

import pytest

from benchmarks.pages import read
from benchmarks.tuned import report, search
from benchmarks.tuned.declaration import FINAL_RUNS, SEARCHES, Search
from fmpgnn.experiments import load_settings
from fmpgnn.experiments.settings import make_settings
from fmpgnn.experiments.settings.defaults import presets

SCORED = sorted(path.stem for path in search.RESULTS.glob("*.json"))


@pytest.mark.parametrize("task", SEARCHES)
def test_every_model_ran_the_declared_trials_and_ships_its_winner(task):
    declared = SEARCHES[task]
    for own, name in zip(declared.models, report.contenders(task), strict=True):
        trials = [json.loads(row["settings"]) for row in search.trials_of(name) if row["trial"].isdigit()]
        expected = [make_settings(**declared.start | own | draw) for draw in declared.draws()]
        assert [make_settings(**trial) for trial in trials] == expected
        best = json.loads(search.winner(name)["settings"])
        assert make_settings(**best) == make_settings(**presets()[name]["settings"])


@pytest.mark.parametrize("name", SCORED)
def test_a_stored_result_is_its_presets_and_has_no_collapsed_run(name):
    scored = make_settings(**load_settings(search.RESULTS / f"{name}.json"))
    assert scored == make_settings(**presets()[name]["settings"])
    runs = report.result_of(name)["runs"]
    assert len(runs) == FINAL_RUNS
    if len({run["split"] for run in runs}) == 1:  # Splits differ by more than seeds do.
        scores = [run["val"] for run in runs]
        assert min(scores) > statistics.median(scores) - 10


def test_a_lead_within_the_noise_is_a_tie():
    assert report.verdict([3.0, -2.0] * 5) == "tie"
    assert report.verdict([0.3, 0.1] * 5) == "+0.2"
    assert report.verdict([-0.3, -0.1] * 5) == "−0.2"


@pytest.mark.parametrize(("earlier_epochs", "stays"), [(1, False), (40, True)])
def test_an_earlier_preset_stays_only_if_it_validates_better(earlier_epochs, stays, tmp_path, monkeypatch):
    start, own = {"dataset": "demo", "num_epochs": 8, "learning_rate": 0.001}, {"model": "mlp"}
    monkeypatch.setitem(
        SEARCHES, "demo", Search(start, {"hidden_channels": (8, 16)}, [own], trials=2, runs=1)
    )
    monkeypatch.setattr(search, "PRESETS", tmp_path)
    monkeypatch.setattr(search, "TRIALS", tmp_path / "trials.csv")
    path, earlier = (
        tmp_path / "mlp_demo.json",
        start | own | {"num_epochs": earlier_epochs, "learning_rate": 0.002},
    )
    path.write_text(json.dumps({"settings": earlier}), encoding="utf-8")
    for _ in range(2):
        search.search("demo", own)
        assert [row["trial"] for row in read(search.TRIALS)] == [search.EARLIER, "0", "1"]
        assert (load_settings(path) == earlier) == stays
