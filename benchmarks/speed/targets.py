"""The speed that the project aims for, as ratios within one run."""

from benchmarks.pages import markdown

_LARGE = ("squirrel", "tolokers", "heavy-50k")
_ALL = ("cora", "batch", *_LARGE, "grid-40k", "grid-1M", "heavy-1M")
# For each device: our layer, PyG's, the graphs, and the least speed-up of a training step.
TARGETS = {
    "cpu": [("FramletConv", "ChebConv", _LARGE, 20)],
    "cuda": [
        ("FramletConv", "ChebConv", ("cora", "batch"), 3),
        ("FramletConv", "ChebConv", _LARGE, 5),
        ("FramletConv", "ChebConv", ("grid-1M", "heavy-1M"), 8),
        ("FMPODEBlock", "APPNP", _ALL, 2),
        ("WaveConv", "ChebConv, 24 hops", _ALL, 10),
    ],
}


def table(cells, device):
    rows = []
    for ours, theirs, graphs, least in TARGETS[device]:
        for cell in (cell for cell in cells if cell.graph in graphs):
            ratio = cell.ms[theirs] / cell.ms[ours]
            rows.append(
                [ours, theirs, cell.graph, f"{ratio:.1f}×", f"{least}×", "met" if ratio >= least else "MISS"]
            )
    return markdown(["Layer", "Against", "Graph", "Speed-up", "Target", ""], rows)
