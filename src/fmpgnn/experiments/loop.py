"""One training run with early stopping. Test labels are never read here."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from fmpgnn.experiments.networks import build_model, build_optimizer
from fmpgnn.experiments.settings import Settings
from fmpgnn.experiments.task import Task


class Fit(NamedTuple):
    """The model at its best validation score, and what it gave there."""

    model: torch.nn.Module
    logits: Tensor
    val: float
    epoch: int


def score(logits: Tensor, y: Tensor, metric: str) -> float:
    """Accuracy or ROC AUC, in percent."""
    if metric == "accuracy":
        return 100 * int((logits.argmax(1) == y).sum()) / len(y)
    margins = logits[:, 1] - logits[:, 0]
    positives, negatives = margins[y == 1], margins[y == 0].sort().values
    if len(positives) == 0 or len(negatives) == 0:
        raise ValueError("ROC AUC needs both classes among the validation nodes and among the test nodes")
    # Pairs in the right order, with ties counting half.
    doubled = sum(int(torch.searchsorted(negatives, positives, right=right).sum()) for right in (False, True))
    return 50 * doubled / (len(positives) * len(negatives))


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


def fit(
    task: Task,
    settings: Settings,
    run: int,
    *,
    progress: bool,
    report: Callable[[int, float], None] | None = None,
) -> Fit:
    """Train on the split of run number ``run``. ``report`` gets each epoch and the best score so far."""
    train_nodes, val_nodes, _ = task.splits[run % len(task.splits)]
    train_y, val_y = task.y[train_nodes], task.y[val_nodes]
    # Without dropout the training pass gives the validation logits too.
    has_dropout = settings.input_dropout > 0 or settings.decoder_dropout > 0
    best, best_epoch, best_logits, best_state = (-math.inf, 0.0), 0, None, {}
    label = f"{settings.model} run {run + 1}"
    epochs = tqdm(
        range(settings.num_epochs + 1), label, total=settings.num_epochs, leave=False, disable=not progress
    )
    with _seeded(settings.seed + run, task.x.device), epochs:
        model = build_model(settings, task.x.size(1), task.num_classes).to(task.x.device)
        optimizer = build_optimizer(settings, model)
        for epoch in epochs:  # The model has had `epoch` updates.
            logits = model.train()(task.x, task.graph)
            loss = F.cross_entropy(logits[train_nodes], train_y)
            if not loss.isfinite():
                break
            if epoch % settings.eval_every == 0 or epoch == settings.num_epochs:
                with torch.no_grad():
                    clean = model.eval()(task.x, task.graph) if has_dropout else logits.detach()
                    val_logits = clean[val_nodes]
                    quality = (
                        score(val_logits, val_y, settings.metric),
                        -float(F.cross_entropy(val_logits, val_y)),
                    )
                if quality > best:
                    best, best_epoch, best_logits = quality, epoch, clean
                    best_state = {name: value.clone() for name, value in model.state_dict().items()}
                    epochs.set_postfix_str(f"validation {best[0]:.1f}", refresh=False)
            if report is not None:
                report(epoch, best[0])
            if epoch - best_epoch >= settings.patience or epoch == settings.num_epochs:
                break
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    if best_logits is None or (best_epoch == 0 and not loss.isfinite()):
        raise RuntimeError(
            "the loss is not finite; normalise the features, or lower the depth or learning rate"
        )
    model.load_state_dict(best_state)
    return Fit(model.eval(), best_logits, best[0], best_epoch)
