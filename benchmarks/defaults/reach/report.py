"""Fill the tables of docs/reach.md from the stored runs."""

import statistics
from pathlib import Path

from benchmarks.defaults.reach.layers import LAYERS
from benchmarks.defaults.reach.tasks import RINGS
from benchmarks.pages import filled, grouped, markdown, pivot, read
from benchmarks.tuned import peptides

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[3] / "docs" / "reach.md"


def _numbers(rows, name):
    return [float(row[name]) for row in rows]


def _errors(rows):
    def error(group, task, part):
        values = _numbers([row for row in group if row["task"] == task], part)
        return f"{statistics.mean(values):.2f} ± {statistics.pstdev(values):.2f}"

    columns = [(task, part) for part in ("test", "larger") for task in ("distance", "eccentricity")]
    lines = [
        [
            layer,
            *(error(group, *column) for column in columns),
            f"{int(group[0]['parameters']):,}",
            f"{statistics.mean(_numbers(group, 'seconds')):.0f}",
        ]
        for layer, group in grouped(rows, lambda row: row["layer"]).items()
    ]
    titles = [task.capitalize() + (", larger" if part == "larger" else "") for task, part in columns]
    return markdown(["", *titles, "Parameters", "Seconds"], lines)


def _accuracies(rows):
    def entry(group):
        return " / ".join(f"{statistics.mean(_numbers(group, part)):.1f}" for part in ("test", "larger"))

    return pivot(rows, lambda row: row["layer"], lambda row: f"{RINGS[row['task']]} hops", entry)


def _memory(rows):
    return pivot(
        rows,
        lambda row: f"{row['weights'].capitalize()} edge weights",
        lambda row: f"{row['hops']} hops",
        lambda group: f"{int(group[0]['mib']):,}",
    )


def tables():
    rows = sorted(read(RESULTS / "suite.csv"), key=lambda row: list(LAYERS).index(row["layer"]))
    return {
        "distances": _errors([row for row in rows if row["task"] not in RINGS]),
        "rings": _accuracies([row for row in rows if row["task"] in RINGS]),
        "wave_memory": _memory(read(RESULTS / "memory.csv")),
        "peptides": peptides.table(peptides.STORED),
    }


def render():
    return filled(PAGE, tables())


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
