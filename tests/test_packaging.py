"""A wheel, an sdist and a git URL each install a working command, without the network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "src", clone / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    for step in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.org commit --no-gpg-sign -m all",
    ):
        run("git", *step.split(), cwd=clone)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=clone)
    return {"git": f"git+{clone.as_uri()}"} | {
        kind: next(clone.glob(f"dist/*.{kind}")) for kind in ("whl", "tar.gz")
    }


@pytest.mark.parametrize("kind", ["whl", "tar.gz", "git"])
def test_installed_command_trains(kind, sources, tmp_path):
    site = tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, sources[kind])
    assert (site / "fmpgnn" / "py.typed").exists()
    shipped, written = (
        {p.name for p in base.glob("fmpgnn/experiments/presets/*")} for base in (site, ROOT / "src")
    )
    assert shipped == written
    environment = os.environ | {"PYTHONPATH": str(site), "FMPGNN_CACHE": str(tmp_path)}
    if kind != "whl":
        environment["FMPGNN_BACKEND"] = "sparse"  # Each copy would compile the kernel anew.
    task = "--dataset cora -b" if "FMPGNN_DATA" in environment else "--dataset demo"
    command = f"train {task} --runs 1 --num_epochs 3".split()
    assert "test accuracy" in run(
        sys.executable, site / "bin" / "fmpgnn", *command, cwd=tmp_path, env=environment
    )


def test_a_rename_in_torch_does_not_stop_import_or_training():
    code = """
import torch, torch_geometric, torch._dynamo
del torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack, torch._subclasses.FakeTensor
del torch.nn.utils.stateless._reparametrize_module, torch.utils._python_dispatch._disable_current_modes
import fmpgnn
inputs = torch.ones(3, 2), torch.tensor([[0], [1]]), torch.ones(1)
for layer in fmpgnn.FramletConv(2), fmpgnn.FMPODEBlock(2), fmpgnn.FLodeConv(2):
    layer(*inputs).sum().backward()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
