"""The three kinds of target: their losses, scores and predictions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# These are in the target's units, and less is better. The others are in percent.
_ERRORS = ("rmse", "mae")


def oriented(value: float, metric: str) -> float:
    """A score, signed so that more is better. It is its own inverse."""
    return -value if metric in _ERRORS else value


def error_of(value: float, metric: str) -> float:
    """How far a score is from a perfect one."""
    return value if metric in _ERRORS else 100 - value


def shown(value: float, metric: str) -> str:
    return f"{value:.4g}" if metric in _ERRORS else f"{value:.2f}"


class Objective(NamedTuple):
    """A network regresses on standardised targets. ``scale`` holds their means and deviations."""

    task: str
    scale: Tensor | None = None

    @staticmethod
    def of(task: str, training_targets: Tensor) -> "Objective":
        if task != "regression":
            return Objective(task)
        deviations, means = torch.std_mean(training_targets, 0, correction=0)
        return Objective(task, torch.stack([means, torch.where(deviations > 0, deviations, 1.0)]))

    def predictions(self, outputs: Tensor) -> Tensor:
        """Probabilities, or values in the targets' units."""
        if self.scale is not None:
            return outputs * self.scale[1].to(outputs.device) + self.scale[0].to(outputs.device)
        return self._probabilities(outputs)

    def _probabilities(self, outputs: Tensor) -> Tensor:
        if self.task == "classification":
            # torch's softmax is many times slower along a short last axis.
            return outputs.mT.contiguous().softmax(-2).mT if outputs.is_cpu else outputs.softmax(-1)
        return outputs.sigmoid() if self.task == "multilabel" else outputs

    def as_inputs(self, y: Tensor, num_outputs: int) -> Tensor:
        """Targets as ``[nodes, outputs]`` features of ordinary size, where 0 says nothing."""
        if self.scale is not None:
            return self._standardized(y).asinh().float()  # One outlier must not swamp its neighbours.
        if self.task == "classification":
            return 2 * (F.one_hot(y, num_outputs) - 1 / num_outputs)
        return 2 * y - 1

    def _standardized(self, y: Tensor) -> Tensor:
        assert self.scale is not None
        means, deviations = self.scale.to(y.device)
        return (y - means) / deviations

    def loss(self, outputs: Tensor, y: Tensor, shares: Tensor | None = None) -> Tensor:
        """The mean over the nodes of ``outputs``, ``[nodes, outputs]`` or ``[samples, nodes, outputs]``.

        ``shares`` weights the nodes, and sums to 1.
        """
        samples = len(outputs) if outputs.dim() == 3 else 1
        if outputs.dim() == 3:
            outputs, y = outputs.flatten(0, 1), torch.cat([y] * samples)
        reduction = "mean" if shares is None else "none"
        if self.scale is not None:
            losses = F.mse_loss(outputs, self._standardized(y).to(outputs.dtype), reduction=reduction)
        elif self.task == "classification":
            losses = F.cross_entropy(outputs, y, reduction=reduction)
        else:
            losses = F.binary_cross_entropy_with_logits(outputs, y, reduction=reduction)
        if shares is None:
            return losses
        return (losses.view(samples, len(shares), -1).mean((0, 2)) * shares).sum()

    def constant(self, y: Tensor, num_outputs: int) -> Tensor:
        """``[1, outputs]``: the best outputs for the targets ``y`` that are the same for every node."""
        if self.scale is not None:
            return self._standardized(y).mean(0, keepdim=True)
        if self.task == "classification":
            return y.bincount(minlength=num_outputs).add(0.5).log().unsqueeze(0)
        return y.mean(0, keepdim=True).logit(1e-6)

    def inconsistency(self, outputs: Tensor, clean: Tensor, temperature: float) -> Tensor:
        """How far predictions are from a sharpened consensus. It needs no labels.

        The consensus is the mean of several samples (Feng et al., 2020), or for a single one ``clean``.
        """
        predicted, consensus = self._probabilities(outputs), clean
        if outputs.dim() == 3:
            consensus = predicted.detach().mean(0)
            if self.scale is None:
                consensus = consensus.log() if self.task == "classification" else consensus.logit()
        sharpened = self._probabilities(consensus / temperature) if self.scale is None else consensus
        return (predicted - sharpened).square().sum(-1).mean()

    def score(self, outputs: Tensor, y: Tensor, metric: str) -> float:
        if metric == "accuracy":
            return 100 * int((outputs.argmax(1) == y).sum()) / len(y)
        if metric == "f1":  # Over all labels together.
            claimed, true = outputs > 0, y > 0
            return 200 * int((claimed & true).sum()) / max(int(claimed.sum() + true.sum()), 1)
        if metric == "roc_auc" and self.task == "classification":
            return _mean_auc(outputs[:, 1:] - outputs[:, :1], y.unsqueeze(1))
        if metric == "roc_auc":
            return _mean_auc(outputs, y)
        errors = self.predictions(outputs) - y
        if metric == "r2":
            variances = y.var(0, correction=0)
            return 100 * float(
                (1 - errors.square().mean(0) / torch.where(variances > 0, variances, 1.0)).mean()
            )
        return float(errors.abs().mean() if metric == "mae" else errors.square().mean().sqrt())


def _mean_auc(margins: Tensor, y: Tensor) -> float:
    """The mean ROC AUC of the columns that hold both classes."""
    areas = []
    for margin, labels in zip(margins.T, y.T, strict=True):
        positives, negatives = margin[labels == 1], margin[labels == 0].sort().values
        if len(positives) and len(negatives):
            # Pairs in the right order, with ties counting half.
            doubled = sum(
                int(torch.searchsorted(negatives, positives, right=side).sum()) for side in (False, True)
            )
            areas.append(50 * doubled / (len(positives) * len(negatives)))
    if not areas:
        raise ValueError("ROC AUC needs both classes among the validation nodes and among the test nodes")
    return sum(areas) / len(areas)
