"""What users stored at format 1, when the defaults were the papers', and how it opens today.

A state dict holds no options. So a module remembers the call that built it, and on meeting a state dict of
the other format it becomes what that call built then.
"""

import functools
import importlib
import operator
import pkgutil
import sys
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

FORMAT = 2

_PAPER_FLODE = {"init": "normal", "steps": 1}
# The keywords that bring back each class's defaults of format 1.
_OLD_KEYWORDS: dict[str, dict[str, Any]] = {
    "FramletConv": {"bank": "haar", "mixing": "full"},
    "FMPODEBlock": {"time": 1.0},
    "FrameletShrinkConv": {"init": "identity", "levels": 2, "dilation": 0.0},
    "FLodeConv": _PAPER_FLODE,
    "FMPmlp": {"update": "mlp"},
    "FMPode": {},  # Its blocks see to themselves.
    "DeepFMP": {},
    "DeepFLode": {},
    "FLode": _PAPER_FLODE
    | {"readout": "abs", "decoder_layers": 2, "input_dropout": 0.0, "decoder_dropout": 0.0},
}
# What a module that was pickled whole at format 1 lacks.
_NEW_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "FramletConv": {"gate_logits": None, "_needs_no_skip": False, "add_self_loops": True},
    "FMPODEBlock": {"add_self_loops": True},
    "FrameletShrinkConv": {"init": "identity", "laplacian": "normalized", "add_self_loops": True},
    "FLodeConv": {"init": "normal", "log_gain": None},
    "FMPmlp": {"update": "mlp"},
    "FLode": {"readout": "abs"},
}
# What one from any earlier release may lack: plain values, and modules by the names of their classes.
_LATER_ATTRIBUTES: dict[str, dict[str, Any]] = {"FLodeConv": {"degree_exponent": 0.5}}
_LATER_MODULES = dict.fromkeys(("FMPmlp", "FMPode", "FLode"), {"drop": "fmpgnn.models.dropout:Dropout"})
# The defaults of format 1 on the command line.
PAPER_SETTINGS: dict[str, dict[str, Any]] = {
    "fmp-mlp": {"update": "mlp"},
    "flode": {
        "weight_init": "normal",
        "step_size": "learnable",
        "readout": "abs",
        "num_layers": 3,
        "decoder_layers": 2,
        "input_dropout": 0.0,
        "decoder_dropout": 0.0,
        "flow": "target_to_source",
    },
}


def _keep_importable(old_module: str, new_module: str, **classes: str) -> None:
    """Let pickle find ``classes`` that have moved or have new names."""

    def find(name: str) -> Any:
        if name not in classes:
            raise AttributeError(name)
        return getattr(importlib.import_module(new_module), classes[name])

    sys.modules[old_module] = ModuleType(old_module)
    vars(sys.modules[old_module])["__getattr__"] = find


_keep_importable("fmpgnn.spectral.flow", "fmpgnn.ode.closed_form", LinearFlow="ClosedForm", Samples="Samples")
_keep_importable("fmpgnn.spectral.solvers", "fmpgnn.ode.solvers", Solver="Solver")


def stored_settings(content: Mapping[str, Any], source: object) -> dict[str, Any]:
    """The settings in a preset, a result or a model file, with the meaning that they had when written."""
    file_format, settings = content.get("format", FORMAT), content["settings"]
    if not isinstance(file_format, int) or not isinstance(settings, dict):
        raise ValueError(f"{source} needs a whole number as its format, and a table of settings")
    if file_format > FORMAT:
        raise ValueError(f"{source} has format {file_format}, from a newer fmpgnn; upgrade to read it")
    if file_format == FORMAT:
        return settings
    return PAPER_SETTINGS.get(str(settings.get("model")).lower(), {}) | settings


class Migrating(Module):
    """A module that loads state dicts and pickles of either format."""

    # torch stores this beside a state dict. A module that has gone back to the old defaults has its own.
    _version = FORMAT
    _built_by: functools.partial | None = None
    _kind = ""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__name__ in _OLD_KEYWORDS and cls.__module__.startswith("fmpgnn."):
            cls._kind = cls.__name__
            cls.__init__ = _remembering(cls)  # type: ignore[method-assign]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_built_by" not in state:
            new = _NEW_ATTRIBUTES.get(self._kind, {})
            state = state | {"_built_by": None, "_version": 1}
            state |= {name: value for name, value in new.items() if value is not None}
            if "_flow" in state:
                state["_closed_form"] = state.pop("_flow")
                if state["_solver"] is not None:
                    vars(state["_solver"])["closed_form"] = vars(state["_solver"]).pop(
                        "flow", state["_closed_form"]
                    )
            state["_parameters"] |= {name: None for name, value in new.items() if value is None}
        super().__setstate__(_LATER_ATTRIBUTES.get(self._kind, {}) | state)
        for name, kind in _LATER_MODULES.get(self._kind, {}).items():
            if name not in self._modules:
                self.add_module(name, pkgutil.resolve_name(kind)().train(self.training))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        self._match_format(state_dict, prefix, local_metadata)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def _match_format(self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any]) -> None:
        version = local_metadata.get("version")
        if self._built_by is not None and version != self._version:
            own = {key.removeprefix(prefix): v for key, v in state_dict.items() if key.startswith(prefix)}
            _migrate(self, self._built_by, own, is_marked=version is not None)


def _remembering(cls: type) -> Callable[..., None]:
    initialize = vars(cls)["__init__"]

    @functools.wraps(initialize)
    def remember_call(self: Migrating, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        self._built_by = functools.partial(cls, *args, **kwargs)

    return remember_call


def _migrate(module: Migrating, call: functools.partial, stored: dict[str, Any], is_marked: bool) -> None:
    """Give ``module`` the other format's defaults, if ``stored`` has them.

    A dict that was copied key by key has lost torch's mark. Then only its keys and shapes can tell.
    """
    changed = {
        name: value for name, value in _OLD_KEYWORDS[module._kind].items() if name not in call.keywords
    }
    if not changed or not stored or (not is_marked and _is_complete(stored, module)):
        return
    goes_back, call = module._version == FORMAT, _with_width(call, module.in_channels)
    with torch.random.fork_rng([]), torch.device("cpu"):
        new, old = call(), call(**changed)
    present, wanted = (new, old) if goes_back else (old, new)
    if _conflicts(stored, wanted):
        return
    if not _is_complete(stored, wanted) and (not is_marked or _is_complete(stored, module)):
        return

    like = next(module.parameters())
    wanted.to(like.device, like.dtype).train(module.training)
    _adopt(module, present.train(module.training), wanted)
    module._built_by, module._version = call, 1 if goes_back else FORMAT
    if goes_back:
        keywords = ", ".join(f"{name}={value!r}" for name, value in changed.items())
        warnings.warn(
            f"this state dict has the defaults of fmpgnn 0.1, so its {module._kind} now runs with "
            f"{keywords}; pass these keywords yourself if an optimiser is made before loading",
            stacklevel=2,
        )


def _with_width(call: functools.partial, width: Any) -> functools.partial:
    """``call`` with the input width that its module has since inferred."""
    named = dict.fromkeys(call.keywords.keys() & {"in_channels", "channels"}, width)
    return functools.partial(call.func, *(() if named else (width, *call.args[1:])), **call.keywords | named)


def _conflicts(stored: dict[str, Any], module: Module) -> bool:
    """Whether an entry has another shape than its place in ``module``."""
    pairs = [(stored.get(key), tensor) for key, tensor in module.state_dict(keep_vars=True).items()]
    return any(
        isinstance(entry, Tensor) and not (is_lazy(entry) or is_lazy(tensor)) and entry.shape != tensor.shape
        for entry, tensor in pairs
    )


def _is_complete(stored: dict[str, Any], module: Module) -> bool:
    # Whether a layer needs a skip is unknown until it has its width.
    needed = [k for k, t in module.state_dict(keep_vars=True).items() if not (is_lazy(t) and k == "skip")]
    return all(key in stored for key in needed) and not _conflicts(stored, module)


def _adopt(module: Module, present: Module, wanted: Module) -> None:
    """Change ``module``, built like ``present``, wherever ``wanted`` differs. Hooks and additions stay."""
    for table in (vars, operator.attrgetter("_parameters"), operator.attrgetter("_buffers")):
        for name in table(present).keys() - table(wanted).keys():
            table(module).pop(name, None)
    for name, value in vars(wanted).items():
        if name not in ("_parameters", "_buffers", "_modules") and vars(present).get(name, ...) != value:
            vars(module)[name] = value
    module._buffers.update(wanted._buffers)

    # Popped and put back, since an optimiser's state follows their order.
    for name, parameter in wanted._parameters.items():
        own = module._parameters.pop(name, None)
        if own is None or parameter is None or is_lazy(own) or is_lazy(parameter):
            own = parameter
        elif own.shape != parameter.shape:
            # The same object, since an optimiser may hold it.
            own.data, own.grad = parameter.data, None
        module._parameters[name] = own

    for name in present._modules.keys() - wanted._modules.keys():
        del module._modules[name]
    for name, child in wanted._modules.items():
        own_child, twin = module._modules.get(name), present._modules.get(name)
        if own_child is None or twin is None or child is None or type(twin) is not type(child):
            setattr(module, name, child)
        elif own_child is not child:
            _adopt(own_child, twin, child)
