"""Write docs/results.md from benchmarks/results, first training each row that has no finished file there.

Delete a file to measure its row again.
"""

import json
from pathlib import Path

import torch

from fmpgnn.experiments import train
from fmpgnn.experiments.settings import presets

RESULTS = Path(__file__).parent / "results"
RUNS = 10
# Each table: the model, its title, and for each task a label and the paper's figure.
TABLES = [
    (
        "fmp-ode",
        "FMPode",
        {
            "cora": ("Cora", 83.6),
            "citeseer": ("CiteSeer", 72.7),
            "pubmed": ("PubMed", 79.6),
            "texas": ("Texas", 87.6),
            "wisconsin": ("Wisconsin", 93.7),
            "cornell-legacy": ("Cornell, files before July 2022", 93.8),
            "cornell": ("Cornell, corrected", None),
        },
    ),
    (
        "fmp-mlp",
        "FMPmlp",
        {"cora": ("Cora", 82.2), "citeseer": ("CiteSeer", 71.7), "pubmed": ("PubMed", 79.4)},
    ),
    (
        "flode",
        "fLode",
        {
            "chameleon_lcc": ("chameleon, directed", 77.98),
            "squirrel_lcc": ("squirrel, directed", 74.03),
            "film_lcc": ("film, directed", 37.41),
            "chameleon_undirected_lcc": ("chameleon, undirected", 73.60),
            "squirrel_undirected_lcc": ("squirrel, undirected", 64.23),
            "film_undirected_lcc": ("film, undirected", 37.16),
            "cora_geom-gcn_lcc": ("Cora, Geom-GCN splits", 86.44),
            "citeseer_geom-gcn_lcc": ("CiteSeer, Geom-GCN splits", 78.07),
            "pubmed_geom-gcn_lcc": ("PubMed, Geom-GCN splits", 89.02),
            "minesweeper": ("Minesweeper, ROC AUC", 92.43),
            "tolokers": ("Tolokers, ROC AUC", 84.17),
        },
    ),
]
ADDITIONS = {"consistency": "consistency", "averaging": "averaging", "bidirectional": "two directions"}

INTRODUCTION = """# Results

`make results` writes this page from the files in [benchmarks/results](../benchmarks/results), which hold
every run, setting and package version. Figures are test scores in percent, mean ± deviation over ten runs.
Times are for all ten runs, on one core of a busy AMD EPYC (Zen 5). One row is one command, run
with `OMP_NUM_THREADS=1`, since the thread count changes the rounding:

```sh
fmpgnn train --model fmp-ode --dataset cora -b
fmpgnn train --model flode --dataset chameleon --undirected -b
```

[The protocol](experiments.md#protocol-of-the-results) says how settings were chosen, what the additions
are, and why some figures stay below the papers'. The MLP and the GCN have the same loop, splits and
additions, and a shorter search. Roman-empire and Questions are unmeasured.
"""


def names(model, task):
    """The row's three experiments. An MLP sees no edges, so it has no undirected form."""
    return f"{model}_{task}", f"mlp_{task.replace('_undirected', '')}", f"gcn_{task}"


def finished(name):
    path = RESULTS / f"{name}.json"
    result = json.loads(path.read_bytes()) if path.exists() else None
    return result if result and len(result["runs"]) >= RUNS else None


def figure(result):
    return f"{result['test_mean']:.2f} ± {result['test_std']:.2f}"


def row(model, task, label, published):
    ours, mlp, gcn = map(finished, names(model, task))
    settings = ours["settings"]
    notes = [word for key, word in ADDITIONS.items() if settings.get(key)]
    if model == "flode" and settings["solver"] == "polynomial":
        notes.append(f"polynomial of degree {settings['order']}")
    gap = "" if published is None else f"{ours['test_mean'] - published:+.2f}".replace("-", "−")
    cells = [
        label,
        f"**{figure(ours)}**",
        published or "",
        gap,
        figure(mlp),
        figure(gcn),
        f"{ours['seconds']:.0f}",
    ]
    return [*cells, presets()[f"{model}_{task}"]["trials"], ", ".join(notes)]


def render():
    lines = [INTRODUCTION]
    for model, title, tasks in TABLES:
        header = ["Dataset", title, "Paper", "Difference", "MLP", "GCN", "Seconds", "Trials", "Additions"]
        rows = [header, ["---"] * len(header), *(row(model, task, *about) for task, about in tasks.items())]
        lines += [f"## {title}\n", *("| " + " | ".join(map(str, cells)) + " |" for cells in rows), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    torch.set_num_threads(1)  # The thread count changes the rounding, and with it the figures.
    torch.set_flush_denormal(True)
    for model, _, tasks in TABLES:
        for name in (name for task in tasks for name in names(model, task) if not finished(name)):
            train(runs=RUNS, json=RESULTS / f"{name}.json", **presets()[name]["settings"])
    (RESULTS.parents[1] / "docs" / "results.md").write_text(render(), encoding="utf-8")
