"""Each example runs as a user would start it, for fewer epochs."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(command):
        script, *arguments = command.split()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path))
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return last_figure(capsys.readouterr().out)

    return run


def last_figure(output):
    return float(re.search(r"\d+\.\d+", output.splitlines()[-1])[0])


@pytest.mark.parametrize(
    ("command", "floor"),
    [
        ("cora.py --runs 1 --epochs 40", 75),
        ("texas.py --runs 1 --epochs 40", 70),
        ("chameleon.py --runs 1 --epochs 25 --solver polynomial", 60),
        ("node_classification.py --dataset chameleon -b --runs 1 --num_epochs 30", 50),
    ],
)
def test_examples_learn_on_real_graphs(command, floor, run, data_root):
    assert run(command) > floor


def test_graph_classification(run):
    assert run("graph_classification.py --epochs 4") > 55


def test_denoising(run, tmp_path):
    assert run("denoising.py --epochs 30") < 0.2
    assert (tmp_path / "denoising.png").stat().st_size > 0


@pytest.mark.usefixtures("loopback")
def test_distributed():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    local = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *local, EXAMPLES / "distributed.py"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert last_figure(done.stdout) > 60
