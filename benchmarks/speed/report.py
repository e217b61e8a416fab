"""Put the figures of results/ into the tables and the plot of docs/performance.md."""

import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.pages import filled, grouped, markdown, read
from benchmarks.speed.matrix import GRAPHS, MODES, OURS, WIDTHS

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[2] / "docs" / "performance.md"

AS_THEY_ARE = (
    "new-batches", "epochs", "operators", "closed-form", "published-flode", "polynomial-error", "filters",
    "compiled", "reading", "sharded",
)  # fmt: skip


class Cell(NamedTuple):
    feature: str
    graph: str
    channels: int
    mode: str
    ms: dict[str, float]
    mib: dict[str, float]

    @property
    def speed_up(self):
        """Over the fastest alternative; ``None`` if none fits in memory."""
        return min((ms / self.ms[OURS] for name, ms in self.ms.items() if name != OURS), default=None)


def cells_of(path):
    cells = {}
    for row in read(path) if path.exists() else []:
        key = (row["feature"], row["graph"], int(row["channels"]), row["mode"])
        cell = cells.setdefault(key, Cell(*key, {}, {}))
        cell.ms[row["contender"]], cell.mib[row["contender"]] = float(row["ms"]), float(row["mib"])
    return list(cells.values())


def number(value):
    return f"{value:,.{2 if value < 1 else 1 if value < 10 else 0}f}"


def _feature(cell):
    return cell.feature


def by_layer(cells, reading):
    """One row for each layer, with its ``reading(cell)`` on each graph."""
    names = max((list(cell.ms) for cell in cells), key=len)
    rows = [
        [name, *(number(reading(cell)[name]) if name in cell.ms else "" for cell in cells)] for name in names
    ]
    return markdown(["", *(cell.graph for cell in cells)], rows)


def speed_ups(cells):
    def row(label, chosen):
        ratios = [cell.speed_up for cell in chosen]
        counts = [sum(ratio >= least for ratio in ratios) for least in (2, 1)]
        return label, len(ratios), *counts, f"{number(statistics.median(ratios))}×", f"{number(min(ratios))}×"

    cells = [cell for cell in cells if cell.speed_up]
    groups = {"All": cells} | grouped(cells, lambda cell: f"{cell.channels} channels")
    rows = [row(label, chosen) for label, chosen in groups.items()]
    return markdown(["Cells", "Count", "At 2× or more", "At 1× or more", "Median", "Worst"], rows)


def tables(folder):
    """Each table that the files in ``folder`` allow, by name."""
    found = {}
    if cells := cells_of(folder / "defaults.csv"):
        found["times"] = by_layer(cells, lambda cell: cell.ms)
        found["memory"] = by_layer(
            [cell for cell in cells if cell.graph.startswith("heavy")], lambda cell: cell.mib
        )
    if cells := cells_of(folder / "matrix.csv"):
        found["speed_ups"] = speed_ups(cells)
    for name in AS_THEY_ARE:
        if (path := folder / f"{name}.csv").exists():
            rows = read(path)
            found[name.replace("-", "_")] = markdown(list(rows[0]), [row.values() for row in rows])
    return found


def render(page=PAGE):
    return filled(page, tables(RESULTS))


def plot(cells):
    """Every cell's speed-up over its fastest rival, in one panel for each width and mode."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    shades = {
        "Slower": (0, "#eba49a"),
        "1× to 2×": (1, "#fbeec1"),
        "2× to 5×": (2, "#c3e0ee"),
        "5× or more": (5, "#7fb8d9"),
    }
    features, graphs = list(grouped(cells, _feature)), GRAPHS
    panels = [(width, mode) for width in WIDTHS for mode in MODES]
    figure = Figure(figsize=(10, 8), layout="constrained")
    grid = figure.subplots(2, 2).flat
    for index, (axes, panel) in enumerate(zip(grid, panels, strict=True)):
        for cell in (cell for cell in cells if (cell.channels, cell.mode) == panel and cell.speed_up):
            x, y, ratio = graphs.index(cell.graph), features.index(cell.feature), cell.speed_up
            colour = [colour for least, colour in shades.values() if ratio >= least][-1]
            axes.bar(x, 0.92, 0.94, y - 0.46, color=colour)
            # Rounded down, so that the figure agrees with its colour.
            axes.text(
                x,
                y,
                f"{int(ratio * 10) / 10:.1f}" if ratio < 10 else int(ratio),
                ha="center",
                va="center",
                size=8,
            )
        axes.set(
            title=f"{panel[0]} channels, {panel[1]}",
            xlim=(-0.5, len(graphs) - 0.5),
            ylim=(len(features) - 0.5, -0.5),
        )
        axes.set_xticks(range(len(graphs)), graphs, rotation=35, ha="right", size=8)
        axes.set_yticks(range(len(features)), [""] * len(features) if index % 2 else features, size=8)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    handles = [Patch(color=colour, label=label) for label, (_, colour) in shades.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


if __name__ == "__main__":
    for page in (PAGE, PAGE.with_name("large-graphs.md")):
        page.write_text(render(page), encoding="utf-8")
    plot(cells_of(RESULTS / "matrix.csv")).savefig(PAGE.parent / "figures" / "speed-ups.png", dpi=90)
