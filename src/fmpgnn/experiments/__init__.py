"""Datasets, training, tuning and the command line."""

from fmpgnn.experiments.data.arrays import read_graph
from fmpgnn.experiments.data.datasets import load_dataset
from fmpgnn.experiments.data.tables import read_tables
from fmpgnn.experiments.storage.results import load_settings
from fmpgnn.experiments.training.capture import captured
from fmpgnn.experiments.training.classifier import Classifier, load_model
from fmpgnn.experiments.training.runs import train
from fmpgnn.experiments.training.tuning import tune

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
