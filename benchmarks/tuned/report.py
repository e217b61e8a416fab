"""Put the figures of results/ into the tables and the picture of docs/results.md."""

import json
import math
import statistics
from pathlib import Path

from benchmarks.pages import filled, markdown
from benchmarks.tuned.declaration import FINAL_RUNS, SEARCHES
from benchmarks.tuned.published import BEST_PUBLISHED, PAPERS
from benchmarks.tuned.search import EARLIER, RESULTS, winner
from fmpgnn.experiments.settings.defaults import presets

PAGE = Path(__file__).parents[2] / "docs" / "results.md"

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
MODELS = {
    "fmp-ode": "FMPode",
    "fmp-mlp": "FMPmlp",
    "flode": "fLode",
    "deep-fmp": "DeepFMP",
    "deep-wave": "DeepWave",
    "deep-flode": "DeepFLode",
    "gcn": "GCN",
    "deep-gcn": "Deep GCN",
    "mlp": "MLP",
}
ADDITIONS = {"consistency": "consistency", "node_dropout": "node dropout", "averaging": "averaging"}
# Student's t at 97.5 %, for ten runs.
_T = 2.262
# What rounding alone moves a mean score by.
_NOISE = 0.4


def result_of(name):
    return json.loads((RESULTS / f"{name}.json").read_bytes())


def _test_scores(name):
    return [run["test"] for run in result_of(name)["runs"]]


def _score(name):
    return "{test_mean:.1f} ± {test_std:.1f}".format(**result_of(name))


def _model(name):
    return MODELS[name.partition("_")[0]]


def _seconds(name):
    return f"{result_of(name)['seconds'] / FINAL_RUNS:.0f}"


def contenders(task):
    """The presets that took part in a graph's search. The GCN's is the last."""
    return [f"{own['model']}_{task}" for own in SEARCHES[task].models]


def verdict(differences):
    """A lead counts only if the 95 % interval of the runs' mean difference leaves out 0."""
    mean, error = statistics.fmean(differences), statistics.stdev(differences) / math.sqrt(len(differences))
    return "tie" if abs(mean) <= _T * error else _signed(mean)


def _over_published(name, figure):
    """Published means are of the same splits, so the spread between splits excuses no gap."""
    gap = result_of(name)["test_mean"] - figure
    return "tie" if abs(gap) <= _NOISE else _signed(gap)


def _signed(value):
    return f"{value:+.1f}".replace("-", "−")


def _headline(task):
    *ours, gcn = contenders(task)
    best = max(ours, key=lambda name: float(winner(name)["val"]))
    scores, published = _test_scores(best), BEST_PUBLISHED[task]
    lead = verdict([own - other for own, other in zip(scores, _test_scores(gcn), strict=True)])
    row = [LABELS[task], _model(best), _score(best), _score(gcn), lead]
    if published is None:
        return [*row, "", ""]
    return [*row, "{} ({})".format(*published), _over_published(best, published[0])]


def _searched(task, name):
    trial = winner(name)
    source = "earlier" if trial["trial"] == EARLIER else "this search"
    return [LABELS[task], _model(name), f"{float(trial['val']):.1f}", _score(name), _seconds(name), source]


def _beside_paper(task, name, figure):
    settings = result_of(name)["settings"]
    additions = [word for key, word in ADDITIONS.items() if settings[key]]
    if settings.get("solver") == "polynomial" and settings["model"] == "flode":
        additions.append(f"polynomial of degree {settings['order']}")
    lead = "" if figure is None else _over_published(name, figure)
    return [LABELS[task], _score(name), figure or "", lead, ", ".join(additions)]


def _others(shown):
    """The measured presets that no other table has."""
    left = [name for name in presets() if name not in shown and (RESULTS / f"{name}.json").exists()]
    rows = []
    for task, label in LABELS.items():
        names = [name for name in left if name.partition("_")[2] == task]
        rows.append([label, "; ".join(f"{_model(name)} {_score(name)}" for name in names)])
    return markdown(["", "Test scores"], [row for row in rows if row[1]])


def tables():
    searched = [(task, name) for task in SEARCHES for name in contenders(task)]
    titles = ["", "Our model", "Score", "Tuned GCN", "Lead", "Best published", "Lead"]
    found = {"best": markdown(titles, map(_headline, SEARCHES))}
    titles = ["", "Model", "Validation", "Test", "Seconds", "Preset from"]
    found["searched"] = markdown(titles, [_searched(task, name) for task, name in searched])
    shown = {name for _, name in searched}
    for model, figures in PAPERS.items():
        rows = [_beside_paper(task, f"{model}_{task}", figure) for task, figure in figures.items()]
        found[model.replace("-", "_")] = markdown(["", MODELS[model], "Paper", "Lead", "Additions"], rows)
        shown |= {f"{model}_{task}" for task in figures}
    return found | {"others": _others(shown)}


def render():
    return filled(PAGE, tables())


def plot():
    """The test score of each run, in one panel for each graph."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 6), layout="constrained")
    for axes, task in zip(figure.subplots(2, 5).flat, SEARCHES, strict=True):
        names = contenders(task)
        for place, name in enumerate(names):
            scores, colour = _test_scores(name), "0.3" if name == names[-1] else "C0"
            places = [place + 0.04 * (run - FINAL_RUNS / 2) for run in range(FINAL_RUNS)]
            axes.scatter(places, scores, s=12, color=colour, alpha=0.6)
            axes.hlines(statistics.fmean(scores), place - 0.3, place + 0.3, color=colour)
        if BEST_PUBLISHED[task] is not None:
            axes.axhline(BEST_PUBLISHED[task][0], color="C3", linestyle="--", linewidth=1)
        axes.set_xticks(range(len(names)), map(_model, names), size=8)
        axes.set(title=LABELS[task], xlim=(-0.5, len(names) - 0.5))
    figure.supylabel("test score in percent")
    figure.supxlabel("Dots are runs, and bars their means. A dashed line is the best published score.")
    return figure


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
    plot().savefig(PAGE.parent / "figures" / "tuned-scores.png", dpi=90)
