"""From settings to a model and its optimiser."""

from typing import Any

import torch

from fmpgnn.experiments.settings import Settings, models
from fmpgnn.experiments.training.baselines import Baseline, deep_baseline
from fmpgnn.graph.validation import check_option
from fmpgnn.models import DeepFLode, DeepFMP, DeepWave, FLode, FMPmlp, FMPode
from fmpgnn.nn.base import SpectralLayer

_WEIGHT_INITS = (
    "normal", "trunc_normal", "uniform", "ones", "zeros", "eye", "orthogonal",
    "xavier_normal", "xavier_uniform", "kaiming_normal", "kaiming_uniform",
)  # fmt: skip


def build_model(settings: Settings, in_channels: int, out_channels: int) -> torch.nn.Module:
    widths = (in_channels, settings.hidden_channels, out_channels)
    match settings:
        case models.FMPmlpSettings():
            return FMPmlp(*widths, **_layers(settings) | _framelets(settings) | _pick(settings, "update"))
        case models.FMPodeSettings():
            equation = _pick(settings, "time", "learn_time", "source", "method")
            return FMPode(*widths, **_layers(settings) | _framelets(settings) | equation)
        case models.FLodeSettings():
            return _flode(settings, widths)
        case models.DeepFMPSettings():
            return DeepFMP(
                *widths, **_blocks(settings) | _framelets(settings) | _pick(settings, "block_scale")
            )
        case models.DeepWaveSettings():
            return DeepWave(*widths, **_blocks(settings) | _pick(settings, "block_scale", "hops"))
        case models.DeepFLodeSettings():
            return DeepFLode(*widths, **_blocks(settings) | _powers(settings))
        case models.WithBlocks():
            return deep_baseline(settings, widths, _blocks(settings))
    return Baseline(settings, in_channels, out_channels)


def _pick(settings: Settings, *names: str) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in names}


def _layers(settings: Settings) -> dict[str, Any]:
    return _pick(settings, "num_layers", "input_dropout", "node_dropout") | {
        "dropout": settings.decoder_dropout
    }


def _blocks(settings: models.WithBlocks) -> dict[str, Any]:
    norm = None if settings.norm == "none" else settings.norm
    return _layers(settings) | _pick(settings, "skip", "act", "act_first", "jk") | {"norm": norm}


def _mixing(settings: models.WithMixing) -> dict[str, Any]:
    return {} if settings.channel_mixing is None else {"mixing": models.MIXINGS[settings.channel_mixing]}


def _framelets(settings: models.WithFramelets) -> dict[str, Any]:
    return _pick(settings, "bank", "levels", "dilation", "tol", "order", "init") | _mixing(settings)


def _powers(settings: models.WithPowers) -> dict[str, Any]:
    """The options of ``FLodeConv`` that both of its networks take."""
    options = _pick(settings, "solver", "flow", "bidirectional", "degree_exponent", "order") | _mixing(
        settings
    )
    options["rank"] = 1.0 - settings.sparsity if settings.sparsity else None
    numbers = {"alpha": settings.exponent, "step_size": settings.step_size, "shift": settings.spectral_shift}
    for name, value in numbers.items():
        if value == "learnable":
            options[f"learn_{name}"] = True
        elif value != "auto":
            options |= {f"learn_{name}": False, name: value}
    if settings.solver == "svd":
        options["order"] = None  # So that --solver svd can override a polynomial preset.
    return options


def _flode(settings: models.FLodeSettings, widths: tuple[int, int, int]) -> FLode:
    options = _powers(settings) | _pick(settings, "input_dropout", "node_dropout")
    options |= _pick(settings, "encoder_layers", "decoder_layers", "decoder_dropout", "readout")
    equation = settings.equation.replace("s", "h") if settings.real else settings.equation
    # A heat equation with complex weights W is Schrödinger's with the weights −i·W.
    is_turned = settings.complex_heat and not settings.real and "h" in equation
    if is_turned:
        equation = equation.replace("h", "s")
    options |= {
        "steps": settings.num_layers,
        "init": settings.weight_init if settings.init is None else "normal",
        "equation": models.EQUATIONS[equation],
        "share_weights": not settings.no_sharing,
        "normalize": settings.layer_norm,
        "residual": not settings.gcn,
    }
    model = FLode(*widths, **options)
    if settings.init is not None:
        _initialize_mixing(model, settings.init.removesuffix("_"), is_turned)
    return model


@torch.no_grad()
def _initialize_mixing(model: FLode, name: str, is_turned: bool) -> None:
    """Fill each part of each step's ``W`` as a square matrix, of which diagonal mixing keeps the diagonal."""
    check_option("init", name, _WEIGHT_INITS)
    conv, width = model.conv, model.conv._width
    for key, weight in conv.named_parameters():
        if key.endswith("weight"):
            for step in [weight] if conv.share_weights else weight:
                for part in step.unbind(-1) if conv.is_complex else [step]:
                    matrix = getattr(torch.nn.init, f"{name}_")(torch.empty(width, width))
                    part.copy_(matrix.diagonal() if part.dim() == 1 else matrix)
            if is_turned:
                torch.view_as_complex(weight).mul_(-1j)


def build_optimizer(settings: Settings, model: torch.nn.Module) -> torch.optim.Optimizer:
    layers = [module for module in model.modules() if isinstance(module, SpectralLayer)]
    filters = [parameter for layer in layers for parameter in layer.parameters()]
    others = [parameter for parameter in model.parameters() if not any(parameter is f for f in filters)]
    rate, decay = settings.learning_rate, settings.weight_decay
    groups: list[dict[str, Any]] = [{"params": others}]
    if isinstance(settings, models.WithFilters):
        groups.append(
            {
                "params": filters,
                "lr": rate * settings.filter_rate,
                "weight_decay": decay * settings.filter_decay,
            }
        )
    fused = {"fused": True} if settings.optimizer in ("Adam", "AdamW") else {}
    return getattr(torch.optim, settings.optimizer)(groups, lr=rate, weight_decay=decay, **fused)
