"""The settings that every model has."""

import dataclasses
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from fmpgnn.experiments.data.targets import METRICS
from fmpgnn.experiments.settings.fields import Needs, check_value, number_or, setting
from fmpgnn.graph.validation import check_count, check_number, check_positive
from fmpgnn.limits import MAX_SAMPLES

_NORMALIZED = Needs("--normalize_features", lambda s: s.normalize_features)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One experiment. Each model has a subclass, which adds its own settings."""

    model: ClassVar[str]
    # What the model changes of the defaults that its fields state.
    defaults: ClassVar[dict[str, Any]] = {}

    dataset: str | None = setting(None, "a benchmark graph, in any case", parse=str)
    task: str = setting(
        "classification", "the kind of target; your own data's is inferred", choices=tuple(METRICS)
    )
    metric: str = setting(
        "accuracy",
        "the score; f1 for multilabel, rmse for regression, roc_auc on the sets that use it",
        choices=tuple(dict.fromkeys(itertools.chain(*METRICS.values()))),
    )
    seed: int = setting(0, "run i is seeded with seed + i")

    split: str = setting(
        "public",
        "splits of Cora, CiteSeer and PubMed",
        choices=("public", "geom-gcn"),
        needs=Needs(
            "--dataset cora, citeseer or pubmed", lambda s: s.dataset in ("cora", "citeseer", "pubmed")
        ),
    )
    splits: str | None = setting(
        None, "the numbers of the splits to use, as in 0,3,5; by default all", parse=str
    )
    undirected: bool = setting(False, "add each edge's reverse", "-u")
    reverse_edges: str = setting(
        "max",
        "with -u: the weight of an edge given both ways",
        choices=("max", "sum"),
        needs=Needs("--undirected", lambda s: s.undirected),
    )
    lcc: bool = setting(False, "keep only the largest weakly connected component", "-l")
    self_loops: float = setting(0.0, "weight of the loops added to nodes that have none")

    tabular: bool = setting(False, "start from the defaults for columns, as most tables do")
    label_inputs: bool = setting(False, "give the network the other nodes' known labels")
    degree_input: bool = setting(False, "give the network each node's degree")
    quantile_inputs: bool = setting(False, "give the network the ranks of numeric features")
    normalize_features: bool = setting(False, "divide features by their norms, if above 1", "-n")
    norm_ord: float | str = setting(
        2.0,
        "that norm's order: a number, inf, sum, or shifted-sum, which first subtracts the least entry",
        parse=number_or("sum", "shifted-sum"),
        needs=_NORMALIZED,
    )
    norm_dim: int = setting(0, "0 normalises columns, 1 rows", needs=_NORMALIZED)

    hidden_channels: int = setting(64, "width")
    num_layers: int = setting(2, "layers; steps for flode and appnp")
    input_dropout: float = setting(0.5, "dropout on the input")
    decoder_dropout: float = setting(0.5, "dropout on hidden features", "--dropout")
    node_dropout: float = setting(0.0, "share of nodes whose whole input is dropped")

    optimizer: str = setting(
        "Adam", "a class of torch.optim", choices=("Adam", "AdamW", "Adagrad", "Adamax", "RMSprop", "SGD")
    )
    learning_rate: float = setting(0.01, "learning rate")
    weight_decay: float = setting(5e-4, "weight decay")
    averaging: float = setting(0.0, "score a moving average of the weights, with this decay an epoch")
    consistency: float = setting(0.0, "weight of a loss that pulls all nodes to a sharpened consensus")
    samples: int = setting(
        1, "draws of dropout an epoch. Their mean is the consensus; for 1, the clean output"
    )
    temperature: float = setting(
        0.5,
        "the consensus is sharpened by this",
        needs=Needs(
            "--consistency, on classes or labels", lambda s: s.consistency and s.task != "regression"
        ),
    )
    select: str = setting("score", "the validation figure that chooses the epoch", choices=("score", "loss"))
    ensemble: bool = setting(False, "--save keeps every run, and the model averages their predictions")
    num_epochs: int = setting(1000, "most epochs")
    patience: int = setting(100, "stop after this many epochs without a better validation figure")
    eval_every: int = setting(1, "epochs between validations")

    def __post_init__(self) -> None:
        values = vars(self)
        for field in dataclasses.fields(self):
            check_value(field, values[field.name])
        for name in ("hidden_channels", "num_layers", "num_epochs", "patience", "eval_every"):
            check_count(name, values[name])
        for name in ("self_loops", "weight_decay", "consistency"):
            check_number(name, values[name], low=0)
        for name in ("input_dropout", "decoder_dropout", "node_dropout", "averaging"):
            check_number(name, values[name], 0, 1)
        if self.splits is not None and not re.fullmatch(r"\d+(,\d+)*", self.splits):
            raise ValueError(f"splits must be numbers with commas between them, got {self.splits!r}")
        check_count("seed", self.seed, minimum=0)
        check_number("norm_dim", self.norm_dim, -2, 1)
        check_positive("learning_rate", self.learning_rate)
        check_positive("temperature", self.temperature)
        check_count("samples", self.samples, maximum=MAX_SAMPLES)
        if self.metric not in METRICS[self.task]:
            raise ValueError(
                f"metric={self.metric!r} does not fit task={self.task!r}; "
                f"choose from {', '.join(METRICS[self.task])}"
            )

    @classmethod
    def fields(cls) -> dict[str, dataclasses.Field]:
        return {field.name: field for field in dataclasses.fields(cls)}

    def check_flags(self, names: Collection[str]) -> None:
        """Refuse a flag that was typed and would change nothing."""
        for name, field in self.fields().items():
            needs = field.metadata["needs"]
            if name in names and needs is not None and not needs.is_met(self):
                raise ValueError(f"--{name} applies only with {needs.text}")

    def to_json(self) -> dict[str, Any]:
        content = {"model": self.model} | dataclasses.asdict(self)
        if self.norm_ord == float("inf"):
            content["norm_ord"] = "inf"  # JSON has no infinity.
        return content
