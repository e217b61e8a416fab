"""No file is lost, and none that is damaged gives an answer."""

import json
import multiprocessing
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import webkb

from fmpgnn.experiments import load_dataset, load_model, train, tune
from fmpgnn.experiments.cli import main
from fmpgnn.experiments.settings import make_settings
from fmpgnn.experiments.storage import outputs
from fmpgnn.experiments.training import loop, runs
from fmpgnn.experiments.training.networks import build_model
from fmpgnn.experiments.training.task import make_task
from fmpgnn.fractional.svd import store
from support import assert_near

QUICK = {"dataset": "demo", "runs": 2, "num_epochs": 3, "hidden_channels": 8, "progress": False}
FLAGS = ["--dataset", "demo", "--runs", "2", "--num_epochs", "3"]


@pytest.fixture(autouse=True)
def home(isolated, tmp_path, monkeypatch):
    monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path))


def test_presets_and_models_set_other_work_aside(tmp_path):
    path = tmp_path / "out"
    result = train(json=path, **QUICK)
    preset = tune(trials=1, output=path, **QUICK)
    for seed in (0, 0, 1):
        train(save=path, seed=seed, **QUICK)
    assert [json.loads((tmp_path / f"out.{n}").read_text()) for n in (1, 2)] == [result, preset]
    assert [load_model(tmp_path / name).settings.seed for name in ("out.3", "out")] == [0, 1]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["cache", "out", "out.1", "out.2", "out.3"]


def test_two_commands_that_share_a_result_file_both_survive(tmp_path, monkeypatch):
    path, results = tmp_path / "out.json", []

    def meanwhile(task, settings, run, **options):
        if settings.seed == 0:
            results.append(train(json=path, seed=7, **QUICK | {"runs": run + 1}))
        return loop.fit(task, settings, run, **options)

    monkeypatch.setattr(runs, "fit", meanwhile)
    results.append(train(json=path, **QUICK))
    stored = [json.loads(file.read_text()) for file in tmp_path.glob("out.json*")]
    assert results[-1] in stored and results[-2] in stored


def test_links_are_followed_and_the_home_folder_is_expanded(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a é" / "target")
    result = train(json="~/link", save="~/model.pt", **QUICK)
    assert (tmp_path / "link").is_symlink() and json.loads(
        (tmp_path / "a é" / "target").read_text()
    ) == result
    assert load_model("~/model.pt").settings.dataset == "demo"


def test_bad_outputs_are_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "fit", None)
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with pytest.raises(ValueError, match="json and save both name"):
        train(json=tmp_path / "out", save=tmp_path / "link", **QUICK)
    with pytest.raises(ValueError, match="study and output both name"):
        tune(study=tmp_path / "out", output=tmp_path / "out", **QUICK)
    with pytest.raises(OSError, match="cannot write save=.*model.pt"):
        train(save=tmp_path / "file" / "model.pt", **QUICK)


def test_damage_anywhere_in_a_model_file_is_refused(tmp_path):
    path = tmp_path / "model.pt"
    train(save=path, **QUICK | {"hidden_channels": 128})
    whole = path.read_bytes()
    for start in range(0, len(whole) - 512, 1024):
        path.write_bytes(whole[:start] + bytes(512) + whole[start + 512 :])
        with pytest.raises(SystemExit, match="model.pt is damaged"):
            main(["predict", str(path)])


@pytest.mark.parametrize("start", [0, 4096, 20_480])
def test_a_damaged_study_is_refused(start, tmp_path):
    path = tmp_path / "a stüdy %20.db"
    tune(trials=1, study=path, **QUICK)
    whole = path.read_bytes()
    path.write_bytes(whole[:start] + b"\xff" * 4096 + whole[start + 4096 :])
    with pytest.raises(SystemExit, match="stüdy %20.db is damaged"):
        main(["tune", "--study", str(path), *FLAGS])


def test_an_interrupted_download_or_first_load_is_made_good(data_root, tmp_path, monkeypatch):
    fetched = []

    def download(url, folder):
        name = url.rpartition("/")[2]
        fetched.append(shutil.copy(Path(data_root, "texas", "raw", name), folder))
        if len(fetched) == 2:
            os.truncate(fetched[-1], 100)
            raise KeyboardInterrupt

    monkeypatch.setattr(webkb, "download_url", download)
    with pytest.raises(KeyboardInterrupt):
        load_dataset("texas", tmp_path)
    assert not list((tmp_path / "texas" / "raw").iterdir())
    for size in (0, 5000, 0):
        assert load_dataset("texas", tmp_path).num_edges == 325
        os.truncate(tmp_path / "texas" / "processed" / "data.pt", size)
    os.truncate(tmp_path / "texas" / "raw" / "texas_split_0.6_0.2_0.npz", 10)
    with pytest.raises(ValueError, match=f"cannot read texas from {tmp_path}"):
        load_dataset("texas", tmp_path)


@pytest.mark.parametrize("command", ["train", "tune --trials 1"])
def test_work_goes_on_without_a_cache_folder(command, tmp_path, capsys):
    (tmp_path / "cache").touch()
    main([*command.split(), *FLAGS])
    assert " on demo: test" in (out := capsys.readouterr().out) or "best validation score" in out


def test_a_log_gets_no_progress_bars_and_a_closed_pipe_no_error(tmp_path):
    command = [sys.executable, "-m", "fmpgnn", "train", *FLAGS, "--save", tmp_path / "model.pt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0 and (tmp_path / "model.pt").exists()


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        (None, "settings"),
        ({"source": "false"}, "source must be true or false"),
        ({"time": "4"}, "time must be a number"),
        ({"levels": 2.5}, "levels must be a whole number"),
        ({"dilation": True}, "dilation must be a number"),
        ({"model": "flode", "exponent": "0.5"}, "exponent must be a number or learnable"),
        ({"bank": None}, "bank must be text"),
        ({"model": 3}, "model"),
        ({"splits": "1-3"}, "splits must be"),
    ],
)
def test_a_wrong_type_in_a_preset_is_named(settings, field, tmp_path):
    (tmp_path / "preset.json").write_text(json.dumps({"format": 2, "settings": settings}))
    with pytest.raises(SystemExit, match=field):
        main(["train", "--preset", str(tmp_path / "preset.json"), *FLAGS])


def test_data_that_would_mislead_is_refused():
    data = load_dataset("demo")
    with pytest.raises(ValueError, match="train_mask and test_mask overlap"):
        train(data.clone().update({"test_mask": data.train_mask}), **QUICK)
    with pytest.raises(ValueError, match="edge_attr, which would be ignored"):
        train(data.update({"edge_attr": torch.ones(data.num_edges, 1)}), **QUICK)


@pytest.mark.parametrize("norm", [2.0, "inf", "shifted-sum"])
@pytest.mark.parametrize("norm_dim", [0, 1])
def test_a_saved_model_keeps_the_statistics_of_training(norm, norm_dim, tmp_path):
    train(save=tmp_path / "model.pt", normalize_features=True, norm_ord=norm, norm_dim=norm_dim, **QUICK)
    model, data = load_model(tmp_path / "model.pt"), load_dataset("demo")
    batch = Batch.from_data_list([Data(data.x * scale, data.edge_index) for scale in (1, 3, 1)])
    assert_near(model.predict(batch)[:1200], model.predict(data), 1e-5)


@pytest.fixture
def authors(monkeypatch):
    """The settings that the fLode authors' flags stand for."""
    script, calls = runpy.run_path(str(Path(__file__).parents[2] / "examples/node_classification.py")), []

    def settings(flags):
        with monkeypatch.context() as patch:
            patch.setattr(
                "fmpgnn.experiments.cli.commands.run_train", lambda **options: calls.append(options)
            )
            main(script["translated"](flags.split()))
        others = ("device", "root", "runs", "json", "save", "verbose", "preset", "nodes", "edges", "data")
        others += ("capture",)
        return make_settings(**{name: value for name, value in calls[-1].items() if name not in others})

    return settings


def test_the_authors_defaults(authors):
    settings = authors("--dataset Cora --channel_mixing f --sklearn --optimizer Adagrad")
    assert (settings.decoder_layers, settings.patience, settings.split) == (1, 200, "geom-gcn")
    assert build_model(settings, 5, 3).conv.weight.std().item() == pytest.approx(1, abs=0.05)
    assert authors("-b").decoder_layers == make_settings("flode", "chameleon", best=True).decoder_layers
    conv = build_model(authors("--gcn --step_size 0.3"), 5, 3).conv
    assert not conv.residual and conv.step_size.tolist() == [1, 0] and not conv.step_size.requires_grad


@pytest.mark.parametrize(("equation", "sign"), [("h", 1), ("-h", -1)])
def test_the_authors_heat_equation_is_complex(equation, sign, authors):
    flags = f"--equation={equation} --init ones --num_layers 1 --hidden_channels 1"
    x = torch.ones(1, 1, dtype=torch.complex64)
    out = build_model(authors(flags), 5, 3).conv(x, torch.zeros(2, 1, dtype=torch.long))
    assert_near(out, x + sign * (1 + 1j), 1e-6)
    assert not build_model(authors(f"{flags} -r"), 5, 3).conv.is_complex


def test_the_authors_transforms_and_splits(authors):
    masks = {f"{part}_mask": torch.eye(3).roll(i, 0) > 0 for i, part in enumerate(("train", "val", "test"))}
    x, edge_index = torch.tensor([[-1.0, 2], [0, 0], [1, 1]]), torch.tensor([[0, 1, 1], [1, 0, 2]])
    settings = authors("-u -n --norm_ord sum --norm_dim 1 --num_split 20")
    task = make_task(Data(x, edge_index, y=torch.arange(3), **masks), settings, "cpu")
    assert task.x.tolist() == [[0, 1], [0.5, 0.5], [0.5, 0.5]]
    assert task.graph.edge_weight.tolist() == [2, 2, 1, 1]
    assert [split[0].item() for split in task.splits] == task.split_numbers == [2, 0]


@pytest.mark.parametrize("moves", [0, 1])
def test_a_kill_leaves_a_whole_file_and_the_next_write_tidies_up(moves, tmp_path):
    path = tmp_path / "results" / "out [1].json"
    path.parent.mkdir()
    path.write_bytes(b"old")
    path.chmod(0o600)

    def killed_before_a_move():
        replace, left = os.replace, iter(range(moves))
        os.replace = lambda *paths: os._exit(9) if next(left, None) is None else replace(*paths)
        outputs.write(path, b"new")

    process = multiprocessing.get_context("fork").Process(target=killed_before_a_move)
    process.start()
    process.join()
    assert (process.exitcode, path.read_bytes()) == (9, b"old")
    outputs.write(path, b"new")
    found = {file.name: (file.read_bytes(), file.stat().st_mode & 0o777) for file in path.parent.iterdir()}
    assert found == {"out [1].json": (b"new", 0o600), "out [1].json.1": (b"old", 0o600)}


def test_the_cache_drops_abandoned_files(tmp_path):
    (tmp_path / "cache").mkdir()
    abandoned, growing = (tmp_path / "cache" / f".{digit * 64}.npz.{digit * 32}.partial" for digit in "01")
    abandoned.touch()
    growing.touch()
    os.utime(abandoned, (0, 0))
    store.load_or_compute("label", [], dict)
    assert (abandoned.exists(), growing.exists()) == (False, True)
