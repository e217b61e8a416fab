"""Every code block of the README and the docs runs."""

import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.defaults import report as scoreboard
from benchmarks.speed import report as speed
from benchmarks.tuned import report as tuned
from fmpgnn.experiments.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
SHORTER = {"train": "--runs 1 --num_epochs 2", "tune": "--runs 1 --num_epochs 2 --trials 2"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture(autouse=True)
def scratch(isolated, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "tables", tmp_path / "work"))
    monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks(page):
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "docs"})


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_shell_blocks(page, request):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "fmpgnn":
            request.getfixturevalue("data_root")
            main(arguments + SHORTER.get(arguments[0], "").split())
        elif program == "torchrun":  # test_sharding starts it. Here, the command runs in one process.
            request.getfixturevalue("data_root")
            main(arguments[arguments.index("fmpgnn") + 1 :] + SHORTER["train"].split())
        elif program == "make":
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
        else:
            # Installing needs a registry. test_packaging does the same from local files.
            assert program == "pip", f"no test runs: {line}"


@pages
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]
    for target, anchor in re.findall(r"\]\(([^):#]+\.md)#([^)]+)", page.read_text(encoding="utf-8")):
        titles = re.findall(r"^#+ (.*)", (page.parent / target).read_text(encoding="utf-8"), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize(
    ("script", "page"),
    [
        ("docs/make_reference.py", "api"),
        ("benchmarks/tuned/report.py", "results"),
        ("benchmarks/speed/report.py", "performance"),
        ("benchmarks/defaults/report.py", "scoreboard"),
        ("benchmarks/defaults/tables/report.py", "own-graphs"),
    ],
)
def test_generated_pages_are_current(script, page):
    assert runpy.run_path(str(ROOT / script))["render"]() == (ROOT / f"docs/{page}.md").read_text(
        encoding="utf-8"
    )


def test_every_measured_table_is_on_a_page():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    tables = speed.tables(speed.RESULTS) | scoreboard.tables(scoreboard.RESULTS, "test") | tuned.tables()
    assert len(tables) > 10 and not [name for name, table in tables.items() if table not in text]
