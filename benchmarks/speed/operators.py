"""Count the operators that a training step dispatches. Up to 50,000 nodes, that is what a GPU waits for.

The count is the same on any machine. A whole recurrence is one operator, as it is one launch with Triton.
"""

import os
from collections import Counter
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from benchmarks.speed import graphs
from benchmarks.speed.features import paper_conv, paper_flode
from benchmarks.speed.matrix import WIDTH, training_step
from fmpgnn import FLodeConv, FMPODEBlock, FramletConv, prepare
from fmpgnn.ops.native import SPARSE

LAYERS = {
    "`FramletConv`": FramletConv,
    "`FramletConv`, the paper's": paper_conv,
    "`FMPODEBlock`": FMPODEBlock,
    "`FMPODEBlock`, full mixing": partial(FMPODEBlock, mixing="full"),
    "`FLodeConv`": FLodeConv,
    "`FLodeConv`, the paper's, five steps": partial(paper_flode, steps=5),
    "`FLodeConv`, polynomial, two steps": partial(paper_flode, steps=2, solver="polynomial"),
}
_RECURRENCES = ("expand", "expand_and_dots", "reduce")
_READS = ("equal", "_local_scalar_dense")
# Views that their schema does not mark as such.
_FREE = ("_unsafe_view",)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.reads = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        self.counts[name] += not (function.is_view or name in _FREE)
        self.reads += name in _READS
        return function(*args, **kwargs or {})

    def fused(self, recurrence):
        def counted_once(*args):
            # Matrices as coefficients have no fused form.
            if args[2].has_matrices:
                return recurrence(*args)
            self.counts["recurrence"] += 1
            with _disable_current_modes():
                return recurrence(*args)

        return counted_once


def count(layer, x, graph):
    """The :class:`Operators` of one warm training step, on the path that CUDA takes."""
    operators, to_host = Operators(), torch.Tensor.cpu

    def read(tensor):
        # On the CPU itself this copy dispatches nothing.
        operators.counts["copy to the host"] += 1
        operators.reads += 1
        return to_host(tensor)

    with mock.patch.dict(os.environ, FMPGNN_BACKEND="sparse"):
        upstream = torch.ones_like(layer(x, graph))
        step = partial(training_step, lambda x: layer(x, graph), x, list(layer.parameters()), upstream)
        step()
        fused = {name: operators.fused(getattr(SPARSE, name)) for name in _RECURRENCES}
        with mock.patch.multiple(SPARSE, **fused), mock.patch.object(torch.Tensor, "cpu", read), operators:
            step()
    return operators


def rows(device):
    data = graphs.load("cora")
    x, graph = torch.randn(data.num_nodes, WIDTH), prepare(data.edge_index)
    for name, build in LAYERS.items():
        operators = count(build(WIDTH), x, graph)
        yield {"Layer": name, "Operators": operators.counts.total(), "Reads of the device": operators.reads}
