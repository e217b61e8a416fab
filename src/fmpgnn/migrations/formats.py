"""The defaults that each earlier format stands for."""

from collections.abc import Mapping
from typing import Any

FORMAT = 3

_PAPER_FLODE = {"init": "normal", "steps": 1}
# The keywords that bring back each class's defaults of format 1.
KEYWORDS_OF_FORMAT_1: dict[str, dict[str, Any]] = {
    "FramletConv": {"bank": "haar", "mixing": "full"},
    "FMPODEBlock": {"time": 1.0},
    "FrameletShrinkConv": {"init": "identity", "levels": 2, "dilation": 0.0},
    "FLodeConv": _PAPER_FLODE,
    "FMPmlp": {"update": "mlp"},
    "FMPode": {},  # Its blocks see to themselves.
    "DeepFMP": {},
    "DeepFLode": {},
    "WaveConv": {},
    "DeepWave": {},
    "FLode": _PAPER_FLODE
    | {"readout": "abs", "decoder_layers": 2, "input_dropout": 0.0, "decoder_dropout": 0.0},
}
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
_SETTINGS_OF_FORMAT_2: dict[str, dict[str, Any]] = {"deep-fmp": {"tol": 1e-4}}


def keywords_of(version: int, kind: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """What a call of the class ``kind`` needs beside the ``given`` keywords to build what it did then."""
    earlier = KEYWORDS_OF_FORMAT_1[kind] if version == 1 else {}
    if version == 2 and kind == "FramletConv":
        is_cut_short = given.get("mixing", "gated") == "gated" and given.get("order") is None
        earlier = {"tol": 1e-4} if is_cut_short else {}
    return {name: value for name, value in earlier.items() if given.get(name) is None}


def stored_settings(content: Mapping[str, Any], source: object) -> dict[str, Any]:
    """The settings in a preset, a result or a model file, with the meaning that they had when written."""
    file_format, settings = content.get("format", FORMAT), content["settings"]
    if not isinstance(file_format, int) or not isinstance(settings, dict):
        raise ValueError(f"{source} needs a whole number as its format, and a table of settings")
    if file_format > FORMAT:
        raise ValueError(f"{source} has format {file_format}, from a newer fmpgnn; upgrade to read it")
    earlier = {1: PAPER_SETTINGS, 2: _SETTINGS_OF_FORMAT_2}.get(file_format, {})
    # Tables had no defaults of their own.
    plain = {"tabular": False} if file_format < 3 else {}
    return plain | earlier.get(str(settings.get("model")).lower(), {}) | settings
