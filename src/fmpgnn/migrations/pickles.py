"""Modules that an earlier release pickled whole."""

import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Any

from fmpgnn.migrations.formats import FORMAT, keywords_of

# What a module that was pickled whole at format 1 lacks.
_NEW_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "FramletConv": {"raw_gates": None, "_needs_no_skip": False, "add_self_loops": True},
    "FMPODEBlock": {"add_self_loops": True},
    "FrameletShrinkConv": {"init": "identity", "laplacian": "normalized", "add_self_loops": True},
    "FLodeConv": {"init": "normal", "log_gain": None},
    "FMPmlp": {"update": "mlp"},
    "FLode": {"readout": "abs"},
}
# What one from any earlier release may lack: plain values, and modules by the names of their classes.
_LATER_ATTRIBUTES: dict[str, dict[str, Any]] = {"FLodeConv": {"degree_exponent": 0.5}}
_LATER_MODULES = dict.fromkeys(("FMPmlp", "FMPode", "FLode"), {"drop": "fmpgnn.models.dropout:Dropout"})


# A Data that was read from tables and saved holds this class.
FORMER_ENCODING = "fmpgnn.experiments.encoding.Encoding"


def _keep_importable(old_module: str, new_module: str, *same: str, **renamed: str) -> None:
    """Let pickle find classes that have moved, under the ``same`` names or others."""
    classes = {name: name for name in same} | renamed

    def find(name: str) -> Any:
        if name not in classes:
            raise AttributeError(name)
        return getattr(importlib.import_module(f"fmpgnn.{new_module}"), classes[name])

    module = sys.modules[f"fmpgnn.{old_module}"] = ModuleType(f"fmpgnn.{old_module}")
    vars(module)["__getattr__"] = find


_keep_importable("spectral.flow", "ode.closed_form", "Samples", LinearFlow="ClosedForm")
_keep_importable("spectral.solvers", "ode.solvers", "Solver")
_keep_importable("experiments.baselines", "experiments.training.baselines", "Baseline", "_Hop", "_NoHop")
_keep_importable("experiments.checkpoints", "experiments.training.classifier", "Classifier")
_keep_importable("experiments.encoding", "experiments.data.encoding", "Encoding")
_keep_importable("experiments.objectives", "experiments.training.objectives", "Objective")
_keep_importable("experiments.scaling", "experiments.training.scaling", "Statistics")


def upgraded(kind: str, state: dict[str, Any]) -> dict[str, Any]:
    """The ``state`` of a module of the class ``kind``, with all that today's has."""
    state = _LATER_ATTRIBUTES.get(kind, {}) | state
    if "_built_by" not in state:
        state = _from_format_1(kind, state)
    elif "_version" not in state:
        call = state["_built_by"]
        state["_version"] = 2 if call is not None and keywords_of(2, kind, call.keywords) else FORMAT
    if kind == "FramletConv":
        _rename_gates(state)
    for name, path in _LATER_MODULES.get(kind, {}).items():
        if name not in state["_modules"]:
            state["_modules"][name] = pkgutil.resolve_name(path)().train(state["training"])
    return state


def _rename_gates(state: dict[str, Any]) -> None:
    parameters = state["_parameters"]
    if "gate_logits" in parameters:
        parameters["raw_gates"] = parameters.pop("gate_logits")
    state["_buffers"].setdefault("gate_offsets", None)


def _from_format_1(kind: str, state: dict[str, Any]) -> dict[str, Any]:
    new = _NEW_ATTRIBUTES.get(kind, {})
    state = state | {"_built_by": None, "_version": 1}
    state |= {name: value for name, value in new.items() if value is not None}
    state["_parameters"] |= {name: None for name, value in new.items() if value is None}
    if "_flow" in state:
        state["_closed_form"] = state.pop("_flow")
        if state["_solver"] is not None:
            solver = vars(state["_solver"])
            solver["closed_form"] = solver.pop("flow", state["_closed_form"])
    return state
