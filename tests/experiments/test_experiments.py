import dataclasses
import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.datasets import webkb

from fmpgnn.experiments import load_dataset, load_model, train, tune
from fmpgnn.experiments.cli import commands, main
from fmpgnn.experiments.settings import MODELS, Settings, make_settings
from fmpgnn.experiments.settings.defaults import presets, task_name
from fmpgnn.experiments.training import loop, runs
from fmpgnn.experiments.training.networks import build_model, build_optimizer
from fmpgnn.experiments.training.objectives import Objective
from fmpgnn.experiments.training.task import make_task

QUICK = {"runs": 2, "num_epochs": 6, "hidden_channels": 8, "progress": False}


@pytest.fixture(autouse=True)
def cache_folder(isolated, tmp_path, monkeypatch):
    monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def data():
    y = torch.arange(60) % 3
    part = torch.arange(60) // 20
    masks = {f"{name}_mask": part == index for index, name in enumerate(("train", "val", "test"))}
    return Data(torch.randn(60, 5) + 2 * torch.eye(5)[y], torch.randint(60, (2, 150)), y=y, **masks)


def scores(result):
    return [(run["val"], run["test"], run["epoch"]) for run in result["runs"]]


@pytest.mark.parametrize("model", MODELS)
def test_every_model_repeats_and_survives_saving(model, data, device, tmp_path):
    options = QUICK | {"model": model, "device": device, "normalize_features": True, "averaging": 0.5}
    state = torch.get_rng_state()
    result = train(data, save=tmp_path / "model.pt", **options)
    assert torch.equal(state, torch.get_rng_state())
    if device.type == "cpu":
        assert scores(result) == scores(train(data, **options))
    predicted = load_model(tmp_path / "model.pt").predict(Data(data.x, data.edge_index)).argmax(1)
    best = max(result["runs"], key=lambda run: run["val"])
    assert 100 * (predicted == data.y)[data.test_mask].float().mean() == pytest.approx(best["test"])


def test_the_demo_beats_both_baselines(capsys, monkeypatch):
    monkeypatch.setattr(commands, "train", lambda **options: train(**options | {"runs": 1}))
    main(["demo"])
    *ours, mlp, gcn = (float(line.split()[5]) for line in capsys.readouterr().out.splitlines()[-5:])
    assert min(ours) > mlp > gcn


def test_test_labels_decide_nothing(data):
    relabelled = data.clone()
    relabelled.y[data.test_mask] = 0
    options = QUICK | {"consistency": 1.0}
    first, second = (train(d, **options)["runs"] for d in (data, relabelled))
    assert [(run["val"], run["epoch"]) for run in first] == [(run["val"], run["epoch"]) for run in second]
    assert tune(data, trials=3, **options) == tune(relabelled, trials=3, **options)


def test_early_stopping(data):
    epochs, settings = [], make_settings("mlp", patience=4)
    fit = loop.fit(
        make_task(data, settings, "cpu"), settings, 0, progress=False, report=lambda e, _: epochs.append(e)
    )
    assert epochs[-1] == fit.epoch + 4


def test_roc_auc_counts_ties_as_half():
    margins, y = torch.randint(5, (200,)).float(), torch.randint(2, (200,))
    pairs = margins[y == 1, None] - margins[y == 0]
    logits = torch.stack([torch.zeros(200), margins], dim=1)
    assert Objective("classification").score(logits, y, "roc_auc") == pytest.approx(
        50 * float((pairs.sign() + 1).mean())
    )


@pytest.mark.parametrize("named", [False, True])
def test_an_interrupted_command_resumes(named, data, tmp_path, monkeypatch):
    options = QUICK | {"model": "fmp-ode", "runs": 3}
    expected, started = scores(train(data, **options)), []
    options["json"] = tmp_path / "out.json" if named else None

    def interrupted(task, settings, run, **kwargs):
        started.append(run)
        if started == [0, 1, 2]:
            raise KeyboardInterrupt
        return loop.fit(task, settings, run, **kwargs)

    monkeypatch.setattr(runs, "fit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(data, **options)
    assert scores(train(data, **options)) == expected and started == [0, 1, 2, 2]


def test_a_resumed_command_saves_the_model_that_it_scores(data, tmp_path, monkeypatch, caplog):
    options, model = (
        QUICK | {"runs": 3, "json": tmp_path / "out.json", "ensemble": False},
        tmp_path / "model.pt",
    )
    first = train(data, **options)
    assert train(data, save=model, **options) == first and not caplog.messages

    def unrepeatable(task, settings, run, **kwargs):
        return loop.fit(task, dataclasses.replace(settings, seed=77, num_epochs=1), run, **kwargs)

    monkeypatch.setattr(runs, "fit", unrepeatable)
    result = train(data, save=model, **options)
    assert scores(result) != scores(first) and "has new scores" in caplog.text
    assert result == json.loads(options["json"].read_text())
    best = max(result["runs"], key=lambda run: run["val"])
    hits = 100.0 * (load_model(model).predict(data).argmax(1) == data.y)
    assert (hits[data.val_mask].mean(), hits[data.test_mask].mean()) == (best["val"], best["test"])


def test_a_result_file_is_never_mixed_or_lost(data, tmp_path):
    path = tmp_path / "out.json"
    path.write_text("notes")
    first = train(data, json=path, **QUICK)
    second = train(data, json=path, **QUICK | {"seed": 5})
    train(data, json=path, **QUICK | {"seed": 5, "runs": 1})
    assert (tmp_path / "out.json.1").read_text() == "notes"
    assert [json.loads(file.read_text()) for file in (tmp_path / "out.json.2", path)] == [first, second]
    assert second["test_mean"] == pytest.approx(np.mean([run["test"] for run in second["runs"]]))
    assert torch.__version__.startswith(second["versions"]["torch"]) and second["settings"]["seed"] == 5


def test_tuning_resumes_and_holds_given_settings(data, tmp_path, monkeypatch):
    options = QUICK | {
        "study": tmp_path / "a study?.db",
        "learning_rate": 0.03,
        "output": tmp_path / "best.json",
    }
    first, second = (tune(data, trials=trials, **options) for trials in (2, 4))
    assert (first["trials"], second["trials"]) == (2, 4) and second["val_mean"] >= first["val_mean"]
    assert second["settings"]["learning_rate"] == 0.03 and options["study"].exists()
    monkeypatch.setattr("fmpgnn.experiments.training.tuning.fit", None)
    assert tune(data, trials=4, **options) == second == json.loads(options["output"].read_text())


@pytest.mark.parametrize("model", MODELS)
def test_every_model_can_be_tuned(model, data):
    preset = tune(data, model=model, trials=3, **QUICK)
    assert preset["trials"] == 3 and make_settings(**preset["settings"]).model == model


def test_fresh_seeds_decide_among_finalists(data, monkeypatch):
    def lucky_fit(task, settings, run, **options):
        # Wide models win on the search's seed, and lose on any other.
        return loop.Fit(None, None, 0, settings.hidden_channels * (1 if settings.seed == 0 else -1), 0, None)

    monkeypatch.setattr("fmpgnn.experiments.training.tuning.fit", lucky_fit)
    options = {"model": "mlp", "trials": 12, "runs": 1, "progress": False, "start": {"hidden_channels": 8}}
    assert tune(data, **options)["settings"]["hidden_channels"] == 128
    assert tune(data, finalists=2, **options)["settings"]["hidden_channels"] == 8


@pytest.mark.parametrize(
    ("error", "state"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2.00 GiB"), "FAIL"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "FAIL"),
        (RuntimeError("the loss is not finite"), "PRUNED"),
    ],
    ids=["gpu", "cpu", "diverged"],
)
def test_running_out_of_memory_is_not_divergence(error, state, data, tmp_path, monkeypatch, caplog):
    errors = [error, error]

    def failing_twice(task, settings, run, **options):
        if errors:
            raise errors.pop()
        return loop.Fit(None, None, 0, 50.0, 0, None)

    monkeypatch.setattr("fmpgnn.experiments.training.tuning.fit", failing_twice)
    options = {"model": "mlp", "runs": 1, "progress": False}
    with pytest.raises(RuntimeError, match=f"no trial finished.*{error}"):
        tune(data, trials=1, **options)
    assert ("ran out of memory" in caplog.text) == (state == "FAIL")
    assert tune(data, trials=4, study=tmp_path / "study.db", **options)["val_mean"] == 50.0
    with closing(sqlite3.connect(tmp_path / "study.db")) as study:
        assert study.execute("SELECT state FROM trials WHERE number = 0").fetchone() == (state,)


def test_a_broken_device_stops_the_search(data, monkeypatch):
    def broken_fit(*args, **options):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr("fmpgnn.experiments.training.tuning.fit", broken_fit)
    with pytest.raises(RuntimeError, match=r"^CUDA error"):
        tune(data, trials=2, **QUICK)


def test_a_missing_extra_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(SystemExit, match=r'pip install "\.\[tune\]"'):
        main(["tune", "--dataset", "demo"])


def test_transforms():
    edge_index = torch.tensor([[1, 2, 3], [2, 4, 0]])
    masks = {
        f"{name}_mask": torch.arange(5) == node for name, node in (("train", 1), ("val", 2), ("test", 4))
    }
    data = Data(torch.tensor([[0.1, 0.2]] * 2 + [[3.0, 4.0]] * 3), edge_index, y=torch.arange(5), **masks)
    options = {"lcc": True, "undirected": True, "self_loops": 0.5, "normalize_features": True, "norm_dim": 1}
    task = make_task(data, make_settings(**options), "cpu")
    assert task.y.tolist() == [1, 2, 4]
    torch.testing.assert_close(task.x, torch.tensor([[0.1, 0.2], [0.6, 0.8], [0.6, 0.8]]))
    dense = torch.zeros(3, 3).index_put(tuple(task.graph.edge_index), task.graph.edge_weight)
    assert dense.tolist() == [[0.5, 1, 0], [1, 0.5, 1], [0, 1, 0.5]]


def test_the_authors_flags_reach_the_layer(tmp_path):
    flags = """
        -n --norm_ord sum --norm_dim 1 -u --self_loops 1 -l --sparsity 0.5 --layer_norm --hidden_channels
        6 --num_layers 2 --exponent 0.5 --spectral_shift learnable --step_size 0.1 --channel_mixing s
        --no_sharing --init xavier_normal -r --equation s --encoder_layers 2 --decoder_layers 1
        --input_dropout 0.1 --decoder_dropout 0.1 --optimizer Adamax --learning_rate 0.1 --weight_decay 0
        --num_epochs 2 --patience 1 --gcn -v
    """
    main(
        [
            "train",
            "--model",
            "fLode",
            "--dataset",
            "DEMO",
            "--runs",
            "1",
            "--save",
            str(tmp_path / "m"),
            *flags.split(),
        ]
    )
    conv = load_model(tmp_path / "m").model.conv
    assert (conv.equation, conv.rank, conv.normalize, conv.residual) == ("heat", 0.5, True, False)
    assert conv.weight.shape == (2, 6, 6) and conv.alpha.tolist() == [0.5, 0.5] and conv.shift.requires_grad


@pytest.mark.parametrize("name", presets())
def test_presets_are_found_and_can_be_overridden(name):
    stored = presets()[name]["settings"]
    task = {key: stored[key] for key in ("model", "dataset", "split", "undirected", "lcc") if key in stored}
    settings = make_settings(best=True, **task)
    assert task_name(settings) == name and settings == make_settings(**stored)
    assert make_settings(best=True, **task, learning_rate=0.123) == dataclasses.replace(
        settings, learning_rate=0.123
    )
    build_model(settings, 5, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --dataset imagenet", "unknown dataset='imagenet'.*'cora'"),
        ("train", "--dataset"),
        ("train --dataset demo -b", "no preset"),
        ("train --dataset demo --json .", "name a regular file"),
        ("train --dataset demo --runs 0", "runs"),
        ("train --dataset demo --metric roc_auc", "two classes"),
        ("train --dataset demo --method rk9", "method='rk9'"),
        (f"train --preset {__file__}", "not a preset"),
        (f"predict {__file__}", "is not a model"),
    ],
)
def test_mistakes_end_in_one_line(arguments, message):
    with pytest.raises(SystemExit, match=message) as stop:
        main(arguments.split())
    assert "\n" not in str(stop.value)


def test_a_failed_download_says_which_files_go_where(tmp_path, monkeypatch):
    def offline(*args):
        raise OSError("no route")

    monkeypatch.setattr(webkb, "download_url", offline)
    with pytest.raises(SystemExit, match=f"out1_graph_edges.txt.* in {tmp_path}/texas/raw$"):
        main(["train", "--dataset", "Texas", "--root", str(tmp_path)])


@pytest.mark.parametrize(
    ("name", "classes", "metric"),
    [("Roman-empire", 18, "accuracy"), ("Amazon-ratings", 5, "accuracy"), ("Questions", 2, "roc_auc")],
)
def test_loading_on_generated_files(name, classes, metric, tmp_path):
    stem, random = name.lower().replace("-", "_"), np.random.default_rng(0)
    parts = random.integers(3, size=(10, 90))
    (tmp_path / stem / "raw").mkdir(parents=True)
    np.savez(
        tmp_path / stem / "raw" / f"{stem}.npz",
        node_features=random.random((90, 7), dtype=np.float32),
        node_labels=np.arange(90) % classes,
        edges=random.integers(90, size=(200, 2)),
        **{f"{part}_masks": parts == index for index, part in enumerate(("train", "val", "test"))},
    )
    result = train(model="flode", dataset=name, root=tmp_path, **QUICK)
    assert result["metric"] == metric and [run["split"] for run in result["runs"]] == [0, 1]


@pytest.mark.parametrize(
    ("name", "split", "nodes", "splits"),
    [
        ("Cora", "public", 2708, 1),
        ("CiteSeer", "geom-gcn", 3327, 10),
        ("Actor", "public", 7600, 10),
        ("cornell-legacy", "public", 183, 10),
        ("Minesweeper", "public", 10_000, 10),
    ],
)
def test_real_graphs_load(name, split, nodes, splits, data_root):
    task = make_task(load_dataset(name, data_root, split), make_settings(), "cpu")
    assert (len(task.y), len(task.splits)) == (nodes, splits)


def test_import_is_light_and_use_is_quiet():
    code = """
import sys, warnings
with warnings.catch_warnings(action="ignore"):
    import torch, torch_geometric
warnings.simplefilter("error")
warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch_geometric")
before = set(sys.modules)
import fmpgnn
heavy = ("fmpgnn.experiments.training", "matplotlib", "optuna", "pyarrow", "scipy", "torchdiffeq")
assert not [name for name in set(sys.modules) - before if name.startswith(heavy)]
x, edges, weight = torch.randn(3, 2), torch.tensor([[0, 1], [1, 2]]), torch.ones(2, requires_grad=True)
adjoint = fmpgnn.FMPODEBlock(2, method="dopri5", adjoint=True)
for layer in (fmpgnn.FramletConv(2), fmpgnn.FMPODEBlock(2), adjoint):
    layer(x, edges, weight).sum().backward()
fmpgnn.FLodeConv(2, steps=2)(x, edges).sum().backward()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("train --model gcn --bank meyer", "bank does not apply to model='gcn'.*fmp-mlp, fmp-ode, deep-fmp"),
        ("train --model gcn --bank haar", "bank does not apply"),
        ("tune --model mlp --time 4", "time does not apply"),
        ("train --norm_ord 1", "--norm_ord applies only with --normalize_features"),
        ("train --model flode --order 3", "--order applies only with --solver polynomial"),
        ("train --split geom-gcn", "--split applies only with --dataset cora"),
    ],
)
def test_a_flag_that_would_be_ignored_is_an_error(flags, message, monkeypatch, tmp_path):
    monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path))
    with pytest.raises(SystemExit, match=message):
        main([*flags.split(), "--dataset", "demo"])


@pytest.mark.parametrize("model", MODELS)
def test_a_model_takes_just_the_settings_that_it_reads(model, monkeypatch):
    read, settings = set(), make_settings(model, hidden_channels=8)
    with monkeypatch.context() as patch:
        patch.setattr(
            type(settings),
            "__getattribute__",
            lambda *args: read.add(args[1]) or object.__getattribute__(*args),
        )
        build_optimizer(settings, build_model(settings, 4, 3))
    assert settings.fields().keys() - Settings.fields().keys() <= read
    with pytest.raises(ValueError, match="does not apply"):
        make_settings(model, **{"time": 2.0} if model == "flode" else {"no_sharing": True})
