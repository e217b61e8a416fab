"""A saved model on nodes whose targets were blank in training, as a user's new nodes are."""

import tempfile
from pathlib import Path

import torch

from benchmarks import runs
from benchmarks.defaults.tables import graphs
from fmpgnn.experiments import load_model, train

OUTPUT = Path("build/tables/saved.csv")


def errors(data):
    is_new = torch.rand(data.num_nodes, generator=torch.Generator().manual_seed(0)) < 0.2
    truth, is_regression = data.y[is_new], data.encoding.task == "regression"
    data.y[is_new] = torch.nan if is_regression else -1
    with tempfile.TemporaryDirectory() as folder:
        train(data, save=Path(folder, "model.pt"), progress=False)
        model = load_model(Path(folder, "model.pt"))

    def error(graph):
        predictions = model.predict(graph)[is_new]
        if is_regression:
            return f"{(predictions - truth).square().mean().sqrt():,.0f}"
        return f"{100 * (predictions.argmax(1) != truth).float().mean():.1f}"

    unlabelled = data.clone()
    del unlabelled.y
    row = {"As saved": error(data), "Given no labels": error(unlabelled)}
    model.others = []
    return row | {"The best run alone": error(data)}


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    for name in graphs.DOWNLOADED:
        if not name.endswith("†") and not runs.is_done(OUTPUT, graph=name):
            runs.record(OUTPUT, {"graph": name} | errors(graphs.downloaded(name)))
