"""Datasets, training, tuning and the command line."""

from fmpgnn.experiments.capture import captured
from fmpgnn.experiments.checkpoints import Classifier, load_model
from fmpgnn.experiments.datasets import load_dataset
from fmpgnn.experiments.own_graphs import read_graph, read_tables
from fmpgnn.experiments.records import load_settings
from fmpgnn.experiments.training import train
from fmpgnn.experiments.tuning import tune

__all__ = [
    "Classifier",
    "captured",
    "load_dataset",
    "load_model",
    "load_settings",
    "read_graph",
    "read_tables",
    "train",
    "tune",
]
