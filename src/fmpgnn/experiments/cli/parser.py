"""The flags of each command. Those of the settings are made from their fields."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fmpgnn.experiments.cli import commands
from fmpgnn.experiments.data.datasets import NAMES
from fmpgnn.experiments.settings import MODELS, Settings
from fmpgnn.experiments.settings.defaults import DEFAULT_MODEL, TABULAR
from fmpgnn.experiments.settings.models import FIELDS

# Absent from the options unless it is typed, so that a preset or a default further down can fill it.
_IF_TYPED: dict[str, Any] = {"default": argparse.SUPPRESS}
_COLUMN_LISTS = {
    "target": "the columns to learn; an empty cell is a node to predict",
    "ignore": "columns to leave out",
    "categories": "columns to take as categories, even if they look like numbers",
}


def parse(argv: Sequence[str] | None) -> dict[str, Any]:
    """The options, among which ``command`` is the function that takes the others."""
    # The help lists the settings of the model that is named, and no other's.
    first_look = argparse.ArgumentParser("fmpgnn", add_help=False)
    first_look.add_argument("--model", type=str.lower, nargs="?")
    kind = MODELS.get(first_look.parse_known_args(argv)[0].model, Settings)

    parser = argparse.ArgumentParser("fmpgnn", description="Framelet and fractional graph networks.")
    subparsers = parser.add_subparsers(required=True)

    def add(name: str, command: Callable, text: str, usage: str | None = None) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=text, description=text, usage=usage)
        sub.set_defaults(command=command)
        default = "cuda" if torch.cuda.is_available() else "cpu"
        sub.add_argument("--device", type=_device, default=default, help="default: cuda if there is one")
        return sub

    usage = "%(prog)s (--nodes FILE --edges FILE --target COLUMN | --data FILE | --dataset NAME) [options]"
    train = add("train", commands.run_train, "train and test a model on the nodes of a graph", usage)
    tune = add(
        "tune", commands.run_tune, "search for settings on validation scores; flags are held fixed", usage
    )
    for sub, add_own_flags in ((train, _add_runs), (tune, _add_search)):
        _add_graph(sub, has_target=True)
        add_own_flags(sub)
        _add_model(sub)
        _add_settings(sub, kind)

    predict = add("predict", commands.run_predict, "print a saved model's prediction for each node, as CSV")
    predict.add_argument("--embeddings", action="store_true", help="print what the last layer reads instead")
    plot = add("plot", commands.run_plot, "draw a saved model's filters, and its energy by layer on a graph")
    plot.add_argument("--output", type=Path, default="plot.png", help="PNG, SVG or PDF (default plot.png)")
    for sub in (predict, plot):
        sub.add_argument("checkpoint", type=Path, help="a file that train --save wrote")
        _add_graph(sub, has_target=False)

    add("demo", commands.run_demo, "compare with an MLP and a GCN on a generated graph")
    add("check", commands.run_check, "test and time the layers on this machine, for a bug report")
    return vars(parser.parse_args(argv))


def _device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {error}") from None


def _add_graph(parser: argparse.ArgumentParser, has_target: bool) -> None:
    add = parser.add_argument_group("the graph").add_argument
    add("--nodes", type=Path, metavar="FILE", help="text or Parquet with ids, the target, and features")
    add("--edges", type=Path, metavar="FILE", help="text or Parquet with the two ends of each edge")
    if has_target:
        for name, text in _COLUMN_LISTS.items():
            add(f"--{name}", nargs="+", action="extend", metavar="COLUMN", help=text, **_IF_TYPED)
    add("--id", metavar="COLUMN", help="the nodes' ids, if the names do not tell", **_IF_TYPED)
    add("--ends", nargs=2, metavar=("FROM", "TO"), help="the edges' ends, likewise", **_IF_TYPED)
    add("--weight", metavar="COLUMN", help="the edges' weights (default: one called weight)", **_IF_TYPED)
    add("--drop_unknown", action="store_true", help="leave out edges that name an unknown id", **_IF_TYPED)
    add("--data", type=Path, metavar="FILE", help="in place of tables: a Data from torch.save, or an .npz")
    if has_target:
        add("--dataset", metavar="NAME", help=f"or a benchmark: {', '.join(NAMES)}", **_IF_TYPED)
    else:
        add(
            "--dataset",
            metavar="NAME",
            help="or a benchmark; by default the one that the model was trained on",
        )
    add("--root", type=Path, metavar="FOLDER", help="the benchmarks' folder (default FMPGNN_DATA, or ./data)")


def _add_runs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("runs and outputs").add_argument
    add("--save", type=Path, metavar="FILE", help="file for the model of the best validation score")
    add("--json", type=Path, metavar="FILE", help="result file; the same command resumes from it")
    add("--runs", type=int, default=10, help="splits, or seeds if there is one split (default 10)")
    add(
        "--baselines",
        action=argparse.BooleanOptionalAction,
        help="also score a constant guess, and the model with no graph (default: on your own graph)",
        **_IF_TYPED,
    )


def _add_search(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the search").add_argument
    add("--json", type=Path, dest="output", metavar="FILE", help="file for the best settings, for --preset")
    add("--trials", type=int, default=100, help="trials in all, earlier ones included (default 100)")
    add("--runs", type=int, default=3, help="splits or seeds for each trial (default 3)")
    add("--finalists", type=int, default=0, help="best trials to compare again on fresh seeds")
    add("--search", nargs="+", metavar="NAME", help="what to search (default: the model's usual)")
    add("--timeout", type=float, help="seconds after which no trial starts")
    add("--study", type=Path, metavar="FILE", help="SQLite file of the trials (default: in FMPGNN_CACHE)")


def _add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add(
        "--model",
        type=str.lower,
        choices=tuple(MODELS),
        metavar="NAME",
        help=f"{', '.join(MODELS)}. By default {DEFAULT_MODEL} on a benchmark; on your own graph, train "
        "chooses one. With --help, this lists the model's own settings too",
        **_IF_TYPED,
    )
    add("-b", "--best", action="store_true", help="start from the shipped preset")
    add("--preset", type=Path, metavar="FILE", help="start from the settings in a preset or result file")
    add("--paper", action="store_true", help="start from the paper's network, not the default")
    add("--no-capture", dest="capture", action="store_false", help="on a GPU, replay no CUDA graphs")
    add("-v", "--verbose", action="store_true", help="print the settings, and errors in full")


def _add_settings(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    own = parser.add_argument_group(f"settings of {kind.model}") if kind is not Settings else parser
    common = parser.add_argument_group("settings of every model", "Explicit flags override a preset.")
    for name, field in (FIELDS | kind.fields()).items():
        if name == "dataset":
            continue
        text = _help(field, kind) if name in kind.fields() else argparse.SUPPRESS
        values: dict[str, Any] = {"type": field.metadata["parse"], "choices": field.metadata["choices"]}
        if isinstance(field.default, bool):
            values = {"action": argparse.BooleanOptionalAction}
        elif values["choices"] is None:
            values["metavar"] = "VALUE"
        group = common if name in Settings.fields() else own
        group.add_argument(f"--{name}", *field.metadata["flags"], help=text, **values, **_IF_TYPED)


def _help(field: dataclasses.Field, kind: type[Settings]) -> str:
    default = kind.defaults.get(field.name, field.default)
    if default is None:
        return field.metadata["help"]
    for_tables = f"; with --tabular {TABULAR[field.name]}" if field.name in TABULAR else ""
    return f"{field.metadata['help']} (default {default}{for_tables})"
