"""A trained model, as it is saved and used."""

import dataclasses
import functools
import os
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from fmpgnn.experiments.data.encoding import Encoding, encoding_of
from fmpgnn.experiments.data.splits import held_out
from fmpgnn.experiments.settings import Settings
from fmpgnn.experiments.settings.models import applicable, settings_of
from fmpgnn.experiments.storage import model_files
from fmpgnn.experiments.training.label_inputs import LabelInputs
from fmpgnn.experiments.training.networks import build_model
from fmpgnn.experiments.training.objectives import Objective
from fmpgnn.experiments.training.scaling import Statistics
from fmpgnn.experiments.training.task import known_targets, model_inputs
from fmpgnn.graph.prepared import PreparedGraph
from fmpgnn.graph.validation import check_width
from fmpgnn.migrations.formats import stored_settings

# Nodes with a label are predicted in this many groups, each with its own labels hidden.
_NUM_FOLDS = 10


class Classifier:
    """A trained network together with the preparation of its input.

    Attributes:
        model: The ``torch.nn.Module``.
        settings: What it was trained with.
        encoding: For :func:`read_tables`, if it was trained on tables; else ``None``.
        others: Under ``ensemble``, the other runs' classifiers. Only :meth:`predict` uses them.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        settings: Settings,
        widths: tuple[int, int],
        num_features: int,
        statistics: Statistics | None,
        objective: Objective,
        encoding: Encoding | None,
        split: int,
    ) -> None:
        if encoding is not None and not settings.label_inputs:
            encoding = dataclasses.replace(encoding, label_columns=None)
        self.model, self.settings, self.encoding = model.eval(), settings, encoding
        self._widths, self._num_features, self._split = widths, num_features, split
        self._statistics, self._objective = statistics, objective
        self.others: list[Classifier] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier releases pickled fewer attributes, and one class of settings for all models.
        earlier = {"_statistics": None, "_objective": Objective("classification"), "encoding": None}
        vars(self).update(earlier | {"_num_features": state["_widths"][0], "_split": 0, "others": []} | state)
        if type(self.settings) is Settings:
            self.settings = settings_of(**applicable(vars(self.settings)))

    def inputs(self, data: Data) -> tuple[Tensor, PreparedGraph]:
        """The arguments of ``model`` for a graph with ``x`` and ``edge_index``, prepared as in training.

        Under ``label_inputs`` they hold every label in ``y``, each node's own too.
        """
        x, graph = self._prepared(data)
        if self.settings.label_inputs:
            x = LabelInputs(x, graph, self._widths[1]).reveal(*self._labels(data, x.device))
        return x, graph

    def predict(self, data: Data) -> Tensor:
        """``[N, outputs]``: probabilities of classes or of labels, or values in the targets' units.

        Features are scaled as those of the training graph were. A model with ``label_inputs`` reads whatever
        labels ``y`` holds, but no node is shown its own. Nodes that ``val_mask`` or ``test_mask`` holds out
        in the model's split see none of each other's either, as when they were scored.
        """
        inputs, members = self._prepared(data), [self, *self.others]
        each = (one._objective.predictions(one._for_each_node(one.model, data, *inputs)) for one in members)
        return (functools.reduce(torch.add, each) / len(members)).contiguous()

    def embed(self, data: Data) -> Tensor:
        """``[N, width]``: what the network's last layer reads."""
        return self._for_each_node(self._embeddings, data, *self._prepared(data))

    def save(self, path: str | os.PathLike) -> None:
        """Write the settings and the weights, for :func:`load_model`. Other work there becomes ``FILE.1``."""
        content = {
            "settings": self.settings.to_json(),
            "widths": self._widths,
            "num_features": self._num_features,
            "statistics": self._statistics and self._statistics._asdict(),
            "encoding": self.encoding and dataclasses.asdict(self.encoding),
            "others": [other._learned() for other in self.others],
        }
        model_files.write(path, content | self._learned())

    def _learned(self) -> dict[str, Any]:
        """What differs between the runs."""
        return {
            "state_dict": self.model.state_dict(),
            "target_scale": self._objective.scale,
            "split": self._split,
        }

    def _prepared(self, data: Data) -> tuple[Tensor, PreparedGraph]:
        if None not in (own := encoding_of(data), self.encoding) and own != self.encoding:
            raise ValueError(
                "this table was encoded by its own categories and scales, not the model's; read it with "
                "read_tables(nodes, edges, encoding=model.encoding)"
            )
        if data.x is not None:
            check_width(data.x, self._num_features)
        return model_inputs(data, self.settings, self._statistics, next(self.model.parameters()).device)

    def _labels(self, data: Data, device: torch.device) -> tuple[Tensor, Tensor]:
        nodes, y = known_targets(data, self.settings.task, self._widths[1])
        return nodes.to(device), self._objective.as_inputs(y, self._widths[1]).to(device)

    @torch.no_grad()
    def _for_each_node(
        self, function: Callable[[Tensor, PreparedGraph], Tensor], data: Data, x: Tensor, graph: PreparedGraph
    ) -> Tensor:
        if not self.settings.label_inputs:
            return function(x, graph)
        inputs, (nodes, labels) = LabelInputs(x, graph, self._widths[1]), self._labels(data, x.device)
        out, folds = (
            function(inputs.reveal(nodes, labels), graph),
            _folds(data, self._split)[nodes.cpu()].to(x.device),
        )
        for fold in folds.unique():
            hidden, shown = nodes[folds == fold], folds != fold
            out[hidden] = function(inputs.reveal(nodes[shown], labels[shown]), graph)[hidden]
        return out

    def _embeddings(self, x: Tensor, graph: PreparedGraph) -> Tensor:
        head: Any = getattr(self.model, "decoder", None) or self.model.layers
        seen = []
        last = head[-1] if isinstance(head, torch.nn.ModuleList) else head
        with last.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
            self.model(x, graph)
        return seen[0].to_dense().clone()


def _folds(data: Data, split: int) -> Tensor:
    """Each node's group: by id where there is one, so that the order of a table's rows changes nothing."""
    numbers = torch.arange(len(data.x))
    if encoding_of(data) is not None and len(getattr(data, "ids", ())) == len(numbers):
        numbers = torch.tensor([zlib.crc32(name.encode()) for name in data.ids])
    return torch.where(held_out(data, split), _NUM_FOLDS, numbers % _NUM_FOLDS)


def load_model(path: str | os.PathLike, device: str | torch.device = "cpu") -> Classifier:
    """Read what ``train(save=...)`` wrote. The file holds only tensors and plain values."""
    content = model_files.read(path)
    settings = settings_of(**applicable(stored_settings(content, path)))
    best = _classifier(settings, content, device)
    best.others = [_classifier(settings, content | other, device) for other in content.get("others", [])]
    return best


def _classifier(settings: Settings, content: dict[str, Any], device: str | torch.device) -> Classifier:
    widths = content["widths"]
    model = build_model(settings, *widths)
    model.load_state_dict(content["state_dict"])
    statistics, encoding = content.get("statistics"), content.get("encoding")
    return Classifier(
        model.to(device),
        settings,
        widths,
        content.get("num_features", widths[0]),
        statistics and Statistics(**statistics),
        Objective(settings.task, content.get("target_scale")),
        encoding and Encoding(**encoding),
        content.get("split", 0),
    )
