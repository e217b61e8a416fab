"""The values that ``fmpgnn tune`` tries for each model."""

from collections.abc import Sequence
from typing import Any

from fmpgnn.experiments.settings import Settings
from fmpgnn.experiments.settings.models import FMPmlpSettings
from fmpgnn.graph.validation import check_option
from fmpgnn.models.deep import JUMPS
from fmpgnn.models.norms import NORMS

_FEATURES: dict[str, dict[str, Any]] = {
    "raw": {"normalize_features": False},
    "row-sum": {"normalize_features": True, "norm_ord": 1.0, "norm_dim": 1},
    "row-length": {"normalize_features": True, "norm_ord": 2.0, "norm_dim": 1},
    "column-length": {"normalize_features": True, "norm_ord": 2.0, "norm_dim": 0},
    "start": {},
}
_BOTH = (False, True)
_COMMON: dict[str, tuple[Any, ...]] = {
    "features": tuple(_FEATURES),
    "averaging": (0.0, 0.9),
    "consistency": (0.0, 0.1, 0.3, 1.0, 2.0),
    "hidden_channels": (32, 64, 128),
    "learning_rate": (0.002, 0.005, 0.01, 0.02, 0.04),
    "weight_decay": (0.0, 1e-5, 5e-5, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2, 5e-2),
    "input_dropout": (0.0, 0.1, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8),
    "decoder_dropout": (0.0, 0.1, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8),
}
_FILTER = {"filter_rate": (0.03, 0.1, 0.3, 1.0, 3.0), "filter_decay": (0.0, 0.1, 1.0)}
# Meyer's bank needs ten times the order, and so is left to an explicit --bank.
_FRAME = _COMMON | _FILTER | {"bank": ("haar", "linear", "quadratic"), "dilation": (-1.0, -0.5, 0.0, 1.0)}
_DIRECTED = _COMMON | {"flow": ("source_to_target", "target_to_source")}
_DIRECTIONS = {"flow": _DIRECTED["flow"], "degree_exponent": (0.25, 0.375, 0.5), "bidirectional": _BOTH}
# Open to every model. Those from before the deep ones search them on request, so that their studies go on.
_TRAINING: dict[str, tuple[Any, ...]] = {
    "node_dropout": (0.0, 0.2, 0.35, 0.5, 0.65),
    "samples": (1, 2, 4),
    "temperature": (0.1, 0.2, 0.3, 0.5, 0.7),
    "select": ("score", "loss"),
}
_DEEP = (
    _COMMON
    | _TRAINING
    | {"num_layers": (1, 2, 3, 4, 5, 6, 8, 12), "norm": ("none", *NORMS), "skip": _BOTH, "jk": JUMPS}
)

_SPACES: dict[str, dict[str, tuple[Any, ...]]] = {
    "fmp-ode": _FRAME
    | {"time": (0.5, 1.0, 2.0, 3.0, 4.0, 6.0, 9.0, 14.0), "source": _BOTH, "init": (None, "zero")},
    "fmp-mlp": _FRAME | {"channel_mixing": (None, "d"), "num_layers": (1, 2, 3)},
    "flode": _COMMON
    | _FILTER
    | {
        "learning_rate": (0.001, 0.0025, 0.005, 0.01, 0.02),
        "input_dropout": (0.0, 0.1, 0.2, 0.35, 0.5),
        "decoder_dropout": (0.0, 0.1, 0.2, 0.35, 0.5),
        "num_layers": (1, 2, 3, 4, 5, 6),
        "encoder_layers": (1, 2, 3),
        "decoder_layers": (1, 2),
        "bidirectional": _BOTH,
        "no_sharing": _BOTH,
        "gcn": _BOTH,
    },
    "deep-fmp": _DEEP | _FILTER | {"dilation": _FRAME["dilation"]},
    "deep-wave": _DEEP | _FILTER | {"hops": (8, 16, 32, 64)},
    "deep-flode": _DEEP | _FILTER | _DIRECTIONS,
    "deep-gcn": _DEEP | _DIRECTIONS,
    "deep-mlp": _DEEP,
    "mlp": _COMMON,
    "gcn": _DIRECTED,
    "gat": _DIRECTED,
    "appnp": _DIRECTED,
}


def space_of(settings: Settings, names: Sequence[str] | None = None) -> dict[str, tuple[Any, ...]]:
    """The values of the given ``names``, or of the model's usual ones."""
    space = _SPACES[settings.model]
    if isinstance(settings, FMPmlpSettings) and settings.update == "diffusion":
        space = space | {"channel_mixing": (None, "f")}  # Its own mixing is diagonal already.
    if names is None:
        return space
    space = space | _TRAINING
    for name in names:
        check_option(f"name to search for {settings.model}", name, space)
    return {name: space[name] for name in names}


def expand(name: str, value: Any) -> dict[str, Any]:
    """The settings that one value of a searched name stands for."""
    return _FEATURES[value] if name == "features" else {name: value}
