"""Put the figures of results/ into the tables of docs/scoreboard.md."""

from operator import itemgetter
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.defaults.suites import HEADLINE, HELD_OUT, OTHERS, RUNS, SUITES
from benchmarks.pages import filled, grouped, markdown, pivot, read

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[2] / "docs" / "scoreboard.md"
TITLES = {name: name.capitalize() for name in RUNS if name not in ("chameleon", "squirrel", "film")}
TITLES |= {"citeseer": "CiteSeer", "pubmed": "PubMed", "cornell-legacy": "Cornell, earlier files"}
_network = itemgetter("network")


def _runs(folder, suite, part):
    """The finished runs, in the suite's order, each with its ``score``."""
    path = folder / f"{suite}.csv"
    scores = {tuple(row.values())[:-2]: float(row[part]) for row in (read(path) if path.exists() else [])}
    keyed = ((tuple(map(str, run.values())), run) for run in SUITES[suite][1])
    return [run | {"score": scores[key]} for key, run in keyed if key in scores]


def _mean(runs):
    return fmean(run["score"] for run in runs)


def _figure(runs):
    return f"{_mean(runs):.1f}"


def _with_error(runs):
    error = stdev(run["score"] for run in runs) / len(runs) ** 0.5 if len(runs) > 1 else float("nan")
    return f"{_figure(runs)} ± {error:.1f}"


def _graph(run):
    return TITLES.get(run["graph"], run["graph"]) + "†" * (run["graph"] in HELD_OUT)


def _layer(run):
    return run["network"].removesuffix(", plain")


def _graph_and_layer(run):
    return f"{_graph(run)}, {_layer(run)}"


def _by_setting(runs):
    return " / ".join(map(_figure, grouped(runs, itemgetter("features", "width")).values()))


def _shared(runs, networks):
    """The runs of ``networks``, on the splits and seeds that all of them have."""
    chosen = [run for run in runs if run["network"] in networks]
    cases = grouped(chosen, itemgetter("graph", "features", "width", "run"))
    return [run for case in cases.values() if len(case) == len(networks) for run in case]


def by_graph(runs, networks):
    """Means over both widths and both kinds of features, with the best of each row in bold."""
    groups = grouped(_shared(runs, networks), _graph)
    rows = {
        graph: [_mean(grouped(own, _network)[name]) for name in networks] for graph, own in groups.items()
    }
    rows["Mean"] = [fmean(column) for column in zip(*rows.values(), strict=True)]

    def cells(means):
        return [
            f"**{mean:.1f}**" if round(mean, 1) == round(max(means), 1) else f"{mean:.1f}" for mean in means
        ]

    return markdown(["", *networks], [[graph, *cells(means)] for graph, means in rows.items()])


def tables(folder, part):
    """Each table that the files in ``folder`` allow, by name, of the ``"val"`` or the ``"test"`` scores."""
    runs = {suite: _runs(folder, suite, part) for suite in SUITES}
    layouts = {
        "depth": (lambda run: "{network}, {features}".format(**run), itemgetter("depth"), _figure),
        "deep": (_graph_and_layer, itemgetter("depth"), _figure),
        "optimisers": (_graph_and_layer, itemgetter("optimiser"), _figure),
        "plain": (lambda run: f"{_graph(run)}, {run['optimiser']}", _layer, _by_setting),
        "variants": (_network, _graph, _figure),
        "bands": (_network, _graph, _figure),
        "noise": (_network, lambda run: "{kind} {ratio:g}".format(**run), _figure),
        "links": (_network, lambda run: "Cora, {features}".format(**run), _with_error),
        "graphs": (_network, itemgetter("dataset"), _with_error),
        "recommendation": (lambda run: "Activation: {activation}".format(**run), _network, _with_error),
        "relations": (lambda run: "`HeteroConv`", _network, _with_error),
        "molecules": (_network, lambda run: "RMSE × 100", _with_error),
    }
    found = {suite: pivot(runs[suite], *layout) for suite, layout in layouts.items() if runs[suite]}
    if nodes := runs["nodes"]:
        found["headline"] = by_graph(nodes, HEADLINE)
        found["settings"] = pivot(_shared(nodes, HEADLINE), _graph, _network, _by_setting)
        found["others"] = by_graph(nodes, ("GCN", *OTHERS))
    return found


def render():
    return filled(PAGE, tables(RESULTS, "test"))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
