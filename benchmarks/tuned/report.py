"""Fill the tables and the picture of docs/results.md, first training each row that has no finished file.

Delete a file in benchmarks/results to measure its row again. Rows run side by side, one on each core.
"""

import json
import multiprocessing
import os
from pathlib import Path

import torch

from benchmarks.pages import filled, markdown
from fmpgnn.experiments import train
from fmpgnn.experiments.settings.defaults import presets

RESULTS = Path(__file__).parent / "results"
ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "results.md"
RUNS = 10

LABELS = {
    "cora": "Cora",
    "citeseer": "CiteSeer",
    "pubmed": "PubMed",
    "texas": "Texas",
    "wisconsin": "Wisconsin",
    "cornell-legacy": "Cornell, files before July 2022",
    "cornell": "Cornell, corrected",
    "film_lcc": "film",
    "film_undirected_lcc": "film, undirected",
    "chameleon_lcc": "chameleon, directed",
    "squirrel_lcc": "squirrel, directed",
    "chameleon_undirected_lcc": "chameleon, undirected",
    "squirrel_undirected_lcc": "squirrel, undirected",
    "cora_geom-gcn_lcc": "Cora, Geom-GCN splits",
    "citeseer_geom-gcn_lcc": "CiteSeer, Geom-GCN splits",
    "pubmed_geom-gcn_lcc": "PubMed, Geom-GCN splits",
    "minesweeper": "Minesweeper",
    "tolokers": "Tolokers",
}
OURS = {
    "fmp-ode": "FMPode",
    "fmp-mlp": "FMPmlp",
    "flode": "fLode",
    "deep-fmp": "DeepFMP",
    "deep-flode": "DeepFLode",
}
# None where the best figures were chosen on test scores.
BEST_PUBLISHED = {
    "cora": (85.5, "GCNII"),
    "citeseer": (75.4, "GRAND"),
    "pubmed": (82.7, "GRAND"),
    "texas": None,
    "wisconsin": None,
    "film_lcc": (37.8, "FSGNN"),
    "chameleon_lcc": (80.3, "FaberNet"),
    "squirrel_lcc": (76.7, "FaberNet"),
    "chameleon_undirected_lcc": None,
    "squirrel_undirected_lcc": None,
    "minesweeper": (97.9, "a tuned GCN"),
    "tolokers": (86.2, "GRAMA"),
}
PAPERS = {
    "fmp-ode": {
        "cora": 83.6,
        "citeseer": 72.7,
        "pubmed": 79.6,
        "texas": 87.6,
        "wisconsin": 93.7,
        "cornell-legacy": 93.8,
        "cornell": None,
    },
    "fmp-mlp": {"cora": 82.2, "citeseer": 71.7, "pubmed": 79.4},
    "flode": {
        "chameleon_lcc": 77.98,
        "squirrel_lcc": 74.03,
        "film_lcc": 37.41,
        "chameleon_undirected_lcc": 73.60,
        "squirrel_undirected_lcc": 64.23,
        "film_undirected_lcc": 37.16,
        "cora_geom-gcn_lcc": 86.44,
        "citeseer_geom-gcn_lcc": 78.07,
        "pubmed_geom-gcn_lcc": 89.02,
        "minesweeper": 92.43,
        "tolokers": 84.17,
    },
}
ADDITIONS = {"consistency": "consistency", "node_dropout": "node dropout", "averaging": "averaging"}
PRESETS = presets()


def ours_on(task):
    return [name for model in OURS if (name := f"{model}_{task}") in PRESETS]


def gcn_on(task):
    return name if (name := f"deep-gcn_{task}") in PRESETS else f"gcn_{task}"


def mlp_on(task):
    """An MLP sees no edges, so it has no undirected form."""
    return f"mlp_{task.replace('_undirected', '')}"


def finished(name):
    path = RESULTS / f"{name}.json"
    result = json.loads(path.read_bytes()) if path.exists() else None
    return result if result and len(result["runs"]) >= RUNS else None


def best_of_ours(task):
    """By the runs' validation scores, and in a tie by the search's."""
    return max(
        ours_on(task), key=lambda name: (round(finished(name)["val_mean"], 6), PRESETS[name]["val_mean"])
    )


def cells(name):
    result = finished(name)
    return [
        f"{result['test_mean']:.2f} ± {result['test_std']:.2f}",
        f"{result['seconds']:.0f}",
        PRESETS[name]["trials"],
    ]


def gap(name, published):
    return "" if published is None else f"{finished(name)['test_mean'] - published:+.2f}".replace("-", "−")


def notes(name):
    settings = finished(name)["settings"]
    found = [word for key, word in ADDITIONS.items() if settings[key]]
    if settings["model"] == "flode" and settings["solver"] == "polynomial":
        found.append(f"polynomial of degree {settings['order']}")
    return ", ".join(found)


def tables():
    best = {task: best_of_ours(task) for task in BEST_PUBLISHED}
    short = [
        [
            LABELS[task],
            OURS[finished(name)["model"]],
            *(f"{finished(own)['test_mean']:.1f}" for own in (name, gcn_on(task))),
            "{} ({})".format(*BEST_PUBLISHED[task]) if BEST_PUBLISHED[task] else "",
        ]
        for task, name in best.items()
    ]
    found = {"best": markdown(["", "Our model", "Score", "Tuned GCN", "Best published"], short)}
    deep = [name for task in BEST_PUBLISHED for name in ours_on(task) if name.startswith("deep-")]
    found["deep"] = markdown(
        ["", "Model", "Score", "Seconds", "Trials"],
        [[LABELS[name.partition("_")[2]], OURS[finished(name)["model"]], *cells(name)] for name in deep],
    )
    for model, tasks in PAPERS.items():
        found[model.replace("-", "_")] = markdown(
            ["", OURS[model], "Seconds", "Trials", "Paper", "Difference", "Additions"],
            [
                [
                    LABELS[task],
                    *cells(name := f"{model}_{task}"),
                    figure or "",
                    gap(name, figure),
                    notes(name),
                ]
                for task, figure in tasks.items()
            ],
        )
    found["baselines"] = markdown(
        ["", "Model", "GCN", "Seconds", "Trials", "MLP", "Seconds", "Trials"],
        [
            [label, f"`{finished(gcn_on(task))['model']}`", *cells(gcn_on(task)), *cells(mlp_on(task))]
            for task, label in LABELS.items()
        ],
    )
    return found


def render():
    return filled(PAGE, tables())


def plot():
    """Each model's score against its time, in one panel for each graph."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 8), layout="constrained")
    styles = {label: (f"C{index}", {"marker": "o"}) for index, label in enumerate(OURS.values())} | {
        "GCN": ("k", {"marker": "s", "markersize": 9, "fillstyle": "none"})
    }
    handles = {}
    for axes, (task, published) in zip(
        figure.subplots(3, 4, sharex=True).flat, BEST_PUBLISHED.items(), strict=True
    ):
        for result in map(finished, [*ours_on(task), gcn_on(task)]):
            colour, marker = styles[label := OURS.get(result["model"], "GCN")]
            point = (result["seconds"] / RUNS, result["test_mean"], result["test_std"] / (RUNS - 1) ** 0.5)
            handles[label] = axes.errorbar(*point, color=colour, capsize=3, linestyle="none", **marker)
        if published is not None:
            line = axes.axhline(published[0], color="grey", linestyle="--", linewidth=1)
        axes.set(title=LABELS[task], xscale="log")
        axes.set_ylim(top=axes.get_ylim()[1] + 0.3)
    figure.legend(
        [*handles.values(), line], [*handles, "Best published"], loc="outside upper center", ncols=7
    )
    figure.supxlabel("seconds for one run, on one core")
    figure.supylabel("test score in percent, with its standard error")
    return figure


def measure(name):
    torch.set_num_threads(1)  # The thread count changes the rounding, and with it the figures.
    torch.set_flush_denormal(True)
    train(runs=RUNS, json=RESULTS / f"{name}.json", progress=False, **PRESETS[name]["settings"])
    return name


if __name__ == "__main__":
    os.environ.pop("FMPGNN_CACHE", None)  # The seconds include the SVD.
    names = dict.fromkeys(
        name for task in reversed(LABELS) for name in (*ours_on(task), gcn_on(task), mlp_on(task))
    )
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool:
        for name in pool.imap_unordered(measure, [name for name in names if not finished(name)]):
            print(name, flush=True)
    PAGE.write_text(render(), encoding="utf-8")
    plot().savefig(ROOT / "docs" / "figures" / "accuracy-by-time.png", dpi=90)
