"""The README's model under ``torch.compile``, as a multiple of its time without."""

from functools import partial

import torch

from benchmarks.speed import graphs
from benchmarks.speed.matrix import training_step
from benchmarks.speed.timing import race
from fmpgnn import FLodeConv, FMPODEBlock, FramletConv, prepare


class Net(torch.nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.conv, self.flow = FramletConv(features, 64), FMPODEBlock(64)
        self.fractional, self.out = FLodeConv(64), torch.nn.Linear(64, classes)

    def forward(self, x, edge_index):
        x = self.flow(self.conv(x, edge_index), edge_index).relu()
        return self.out(self.fractional(x, edge_index))


def _ratio(model, graph, x, upstream):
    torch.compiler.reset()
    steps = {
        name: partial(training_step, partial(form, edge_index=graph), x, list(model.parameters()), upstream)
        for name, form in (("eager", model), ("compiled", torch.compile(model)))
    }
    for step in [*steps.values()] * 3:
        step()
    readings = race(steps)
    return f"{readings['compiled'].seconds / readings['eager'].seconds:.2f}"


def rows(device):
    for name in ("texas", "cora", "squirrel"):
        data, model = graphs.load(name).to(device), Net(16, 7).to(device)
        signals = [torch.randn(data.num_nodes, width, device=device) for width in (16, 7)]
        forms = {
            "`edge_index`": data.edge_index,
            "Prepared": prepare(data.edge_index, num_nodes=data.num_nodes),
        }
        yield {"Graph": name} | {label: _ratio(model, graph, *signals) for label, graph in forms.items()}
