"""Each model's own settings. One that a model would ignore is no field of its class."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fmpgnn.experiments.settings.common import Settings
from fmpgnn.experiments.settings.fields import Needs, number_or, setting
from fmpgnn.fractional.powers import FLOWS
from fmpgnn.graph.validation import check_number, check_option
from fmpgnn.models import deep, flode, fmp
from fmpgnn.models.norms import NORMS
from fmpgnn.spectral.banks import BANKS

MIXINGS = {"d": "diagonal", "s": "symmetric", "f": "full", "p": "psd"}
EQUATIONS = {"ms": "-schroedinger", "s": "schroedinger", "mh": "-heat", "h": "heat"}


@dataclass(frozen=True, kw_only=True)
class WithFilters(Settings):
    filter_rate: float = setting(1.0, "learning rate of the spectral layers, as a multiple of the rest's")
    filter_decay: float = setting(1.0, "their weight decay, as a multiple of the rest's")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("filter_rate", self.filter_rate, low=0)
        check_number("filter_decay", self.filter_decay, low=0)


@dataclass(frozen=True, kw_only=True)
class WithMixing(WithFilters):
    channel_mixing: str | None = setting(
        None, "diagonal, symmetric, full or psd; by default the layer's", parse=str, choices=tuple(MIXINGS)
    )


@dataclass(frozen=True, kw_only=True)
class WithFramelets(WithMixing):
    bank: str = setting("haar", "the filter bank", choices=tuple(BANKS))
    levels: int = setting(2, "framelet levels")
    dilation: float = setting(0.0, "dilation of the bands")
    tol: float | None = setting(1e-4, "error of the polynomials; by default deep-fmp keeps their main terms")
    order: int | None = setting(None, "a fixed polynomial order", parse=int)
    init: str | None = setting(None, "the start: heat, zero or glorot", parse=str)


@dataclass(frozen=True, kw_only=True)
class WithFlow(Settings):
    flow: str = setting(FLOWS[0], "the direction of messages", choices=FLOWS)


@dataclass(frozen=True, kw_only=True)
class WithDirections(WithFlow):
    degree_exponent: float = setting(0.5, "the exponent of the degrees")
    bidirectional: bool = setting(False, "separate weights for the two edge directions")


@dataclass(frozen=True, kw_only=True)
class WithPowers(WithMixing, WithDirections):
    solver: str = setting("svd", "the solver", choices=("svd", "polynomial"))
    order: int | None = setting(
        None,
        "a fixed polynomial order",
        parse=int,
        needs=Needs("--solver polynomial", lambda s: s.solver == "polynomial"),
    )
    sparsity: float = setting(0.0, "share of singular values to drop")
    exponent: float | str = setting("learnable", "a number or learnable", parse=number_or("learnable"))
    step_size: float | str = setting(
        "auto", "a number, learnable, or auto for the layer's", parse=number_or("learnable", "auto")
    )
    spectral_shift: float | str = setting(0.0, "a number or learnable", parse=number_or("learnable"))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("sparsity", self.sparsity, 0, 1)


@dataclass(frozen=True, kw_only=True)
class WithBlocks(Settings):
    defaults = {"patience": 200}

    norm: str = setting("none", "the norm in each block", choices=("none", *NORMS))
    skip: bool = setting(True, "add each block's input to its output")
    act: str = setting("relu", "a torch.nn activation")
    act_first: bool = setting(
        False, "apply the activation before the norm", needs=Needs("a --norm", lambda s: s.norm != "none")
    )
    jk: str = setting("last", "jumping knowledge", choices=deep.JUMPS)


@dataclass(frozen=True, kw_only=True)
class WithScaledBlocks(WithBlocks):
    block_scale: float | None = setting(
        None,
        "weight of each block beside its input; by default 1 with a norm, else at most 2 / num_layers",
        parse=float,
        needs=Needs("--skip", lambda s: s.skip),
    )


@dataclass(frozen=True, kw_only=True)
class FMPmlpSettings(WithFramelets):
    model = "fmp-mlp"

    update: str = setting("diffusion", "the update; mlp is the paper's", choices=fmp.UPDATES)


@dataclass(frozen=True, kw_only=True)
class FMPodeSettings(WithFramelets):
    model = "fmp-ode"
    defaults = {"num_layers": 1}

    time: float = setting(4.0, "final time")
    learn_time: bool = setting(False, "learn the final time")
    source: bool = setting(False, "add the source term")
    method: str = setting("exact", "exact, or a torchdiffeq method")


@dataclass(frozen=True, kw_only=True)
class FLodeSettings(WithPowers):
    model = "flode"
    defaults = {"num_layers": 4, "decoder_layers": 1}

    equation: str = setting("ms", "minus or plus Schroedinger or heat", choices=tuple(EQUATIONS))
    real: bool = setting(False, "a real network, with the heat equation of the same sign", "-r")
    complex_heat: bool = setting(False, "keep the network complex under a heat equation, unless -r")
    init: str | None = setting(None, "a torch.nn.init function, for the paper's start", parse=str)
    weight_init: str = setting(
        "diffusion",
        "the start; normal is the paper's",
        choices=("diffusion", "normal"),
        needs=Needs("no --init", lambda s: s.init is None),
    )
    readout: str = setting("real", "the outputs; abs is the paper's", choices=flode.READOUTS)
    no_sharing: bool = setting(False, "separate weights for each step")
    layer_norm: bool = setting(False, "scale rows to unit length between steps")
    gcn: bool = setting(False, "drop the residual")
    encoder_layers: int = setting(1, "depth of the encoder")
    decoder_layers: int = setting(2, "depth of the decoder")


@dataclass(frozen=True, kw_only=True)
class DeepFMPSettings(WithFramelets, WithScaledBlocks):
    model = "deep-fmp"
    defaults = WithBlocks.defaults | {"bank": "linear", "tol": None}


@dataclass(frozen=True, kw_only=True)
class DeepWaveSettings(WithFilters, WithScaledBlocks):
    model = "deep-wave"

    hops: int = setting(32, "the reach of each block")


@dataclass(frozen=True, kw_only=True)
class DeepFLodeSettings(WithPowers, WithBlocks):
    model = "deep-flode"
    defaults = WithBlocks.defaults | {
        "skip": False,
        "jk": "cat",
        "solver": "polynomial",
        "bidirectional": True,
    }


@dataclass(frozen=True, kw_only=True)
class DeepGCNSettings(WithDirections, WithBlocks):
    model = "deep-gcn"


class DeepMLPSettings(WithBlocks):
    model = "deep-mlp"


class MLPSettings(Settings):
    model = "mlp"


class GCNSettings(WithFlow):
    model = "gcn"


class GATSettings(WithFlow):
    model = "gat"


class APPNPSettings(WithFlow):
    model = "appnp"
    defaults = {"num_layers": 10}


_OURS = (FMPmlpSettings, FMPodeSettings, FLodeSettings, DeepFMPSettings, DeepWaveSettings, DeepFLodeSettings)
_BASELINES = (DeepGCNSettings, DeepMLPSettings, MLPSettings, GCNSettings, GATSettings, APPNPSettings)
MODELS: dict[str, type[Settings]] = {kind.model: kind for kind in (*_OURS, *_BASELINES)}
# Every model's settings by name. Where two models share a name, they share its type and its default.
FIELDS = {name: field for kind in MODELS.values() for name, field in kind.fields().items()}


def class_of(model: object) -> type[Settings]:
    check_option("model", str(model).lower(), MODELS)
    return MODELS[str(model).lower()]


def settings_of(model: str, **values: Any) -> Settings:
    """Settings that hold these ``values``, and otherwise what the fields state."""
    _check_names(class_of(model), values)
    return class_of(model)(**values)


def _check_names(kind: type[Settings], names: Iterable[str]) -> None:
    for name in names:
        if name not in kind.fields():
            check_option("setting", name, FIELDS)
            others = ", ".join(model for model, other in MODELS.items() if name in other.fields())
            raise ValueError(
                f"{name} does not apply to model={kind.model!r}; leave it out, or choose from {others}"
            )


def applicable(settings: dict[str, Any]) -> dict[str, Any]:
    """``settings`` without those that belong to other models than the one that they name."""
    kind = MODELS.get(str(settings.get("model")).lower())
    foreign = set() if kind is None else FIELDS.keys() - kind.fields().keys()
    return {name: value for name, value in settings.items() if name not in foreign}
