"""One training run with early stopping. Test labels have no part in it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm

from fmpgnn.experiments.settings import Settings
from fmpgnn.experiments.settings.models import WithBlocks
from fmpgnn.experiments.training.baselines import Baseline
from fmpgnn.experiments.training.capture import captured
from fmpgnn.experiments.training.label_inputs import LabelInputs, draw_revealed, width_of
from fmpgnn.experiments.training.networks import build_model, build_optimizer
from fmpgnn.experiments.training.objectives import Objective, shown
from fmpgnn.experiments.training.selection import Selection
from fmpgnn.experiments.training.task import Task
from fmpgnn.models.base import Model


class Diverged(RuntimeError):
    """The loss was not finite before any epoch could be scored."""


class Fit(NamedTuple):
    """The model at its best validation epoch, and what it gave there."""

    model: Module
    outputs: Tensor
    val: float
    crossed_val: float  # Only when reporting.
    epoch: int
    objective: Objective

    def test_score(self, task: Task, settings: Settings, run: int) -> float:
        nodes = task.split_of(run)[2]
        return self.objective.score(self.outputs[nodes], task.y[nodes], settings.metric)


def widths_of(task: Task, settings: Settings) -> tuple[int, int]:
    """The numbers of the network's inputs and outputs."""
    for_labels = width_of(task.num_outputs) if settings.label_inputs else 0
    return task.x.size(1) + for_labels, task.num_outputs


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


class _Feed:
    """What the network reads in training and when it is scored, and each training node's share in the loss.

    The tensors stay the same objects, as a CUDA graph reads them.
    """

    def __init__(self, task: Task) -> None:
        self.training_x = self.scoring_x = task.x
        self.shares: Tensor | None = None

    def next_epoch(self) -> None:
        pass


class _FeedWithLabels(_Feed):
    """Only training labels are ever revealed, and in training a revealed node has no share in the loss."""

    def __init__(self, task: Task, nodes: Tensor, labels: Tensor) -> None:
        self._nodes, self._labels = nodes, labels
        # Of its own, so that all processes of a sharded graph draw alike.
        self._generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        self._inputs = LabelInputs(task.x, task.graph, task.num_outputs)
        self.training_x = self._inputs.x
        self.scoring_x = LabelInputs(task.x, task.graph, task.num_outputs).reveal(nodes, labels)
        self.shares: Tensor = labels.new_zeros(len(nodes))

    def next_epoch(self) -> None:
        is_revealed = draw_revealed(len(self._nodes), self._generator)
        revealed = is_revealed.nonzero().squeeze(1).to(self._nodes.device)
        self._inputs.reveal(self._nodes[revealed], self._labels[revealed])
        self.shares.copy_(~is_revealed / (len(self._nodes) - len(revealed)))


class _Run:
    """A model in training. ``scored`` is the model itself, or the moving average of its weights."""

    def __init__(self, task: Task, settings: Settings, nodes: Tensor) -> None:
        self.task, self.settings, self.nodes, self.targets = task, settings, nodes, task.y[nodes]
        self.objective = Objective.of(settings.task, self.targets)
        self.model = build_model(settings, *widths_of(task, settings)).to(task.x.device)
        self.feed = _Feed(task)
        if settings.label_inputs:
            self.feed = _FeedWithLabels(task, nodes, self.objective.as_inputs(self.targets, task.num_outputs))
        self.optimizer = build_optimizer(settings, self.model)
        self.scored = copy.deepcopy(self.model) if settings.averaging else self.model
        # Fixed, as a CUDA graph writes to it.
        self.clean = torch.empty(len(task.y), task.num_outputs, device=task.y.device)
        noises = (settings.input_dropout, settings.decoder_dropout, settings.node_dropout, settings.averaging)
        has_batch_norm = isinstance(settings, WithBlocks) and settings.norm == "batch_norm"
        self._trains_cleanly = not (
            any(noises) or settings.samples > 1 or has_batch_norm or settings.label_inputs
        )

    def _outputs(self, model: Module, x: Tensor) -> Tensor:
        """For all nodes. Each process of a sharded graph then computes the same loss."""
        outputs, sharding = model(x, self.task.graph), self.task.graph.sharding
        return outputs if sharding is None else sharding.whole(outputs)

    def _sampled_outputs(self) -> Tensor:
        model, samples, x = self.model.train(), self.settings.samples, self.feed.training_x
        if isinstance(model, Model):
            model.encoder.samples = samples
        elif samples > 1:  # PyG's layers take no leading axis beside a sparse matrix.
            return torch.stack([self._outputs(model, x) for _ in range(samples)])
        return self._outputs(model, x)

    def passes(self, evaluates: bool) -> Tensor:
        """Set the gradients and return the loss. If it ``evaluates``, put fresh outputs into ``clean``."""
        outputs, settings = self._sampled_outputs(), self.settings
        total = loss = self.objective.loss(
            outputs.index_select(-2, self.nodes), self.targets, self.feed.shares
        )
        if evaluates:
            with torch.no_grad():
                if self.scored is not self.model:
                    for own, buffer in zip(self.scored.buffers(), self.model.buffers(), strict=True):
                        own.copy_(buffer)
                if self._trains_cleanly:
                    self.clean.copy_(outputs)
                else:
                    self.clean.copy_(self._outputs(self.scored.eval(), self.feed.scoring_x))
        if settings.consistency:
            inconsistency = self.objective.inconsistency(outputs, self.clean, settings.temperature)
            total = loss + settings.consistency * inconsistency
        self.model.zero_grad(set_to_none=False)
        total.backward()
        return loss.detach()

    @torch.no_grad()
    def update(self, epoch: int) -> None:
        if self.task.graph.sharding is not None:
            shares = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
            totals = self.task.graph.total(torch.cat([share.flatten() for share in shares]))
            for share, total in zip(shares, totals.split([share.numel() for share in shares]), strict=True):
                share.copy_(total.view(share.shape))
        self.optimizer.step()
        if self.scored is not self.model:
            for average, parameter in zip(self.scored.parameters(), self.model.parameters(), strict=True):
                average.lerp_(parameter, max(1 - self.settings.averaging, 1 / (epoch + 1)))

    def finish(self, state: dict[str, Tensor]) -> Module:
        self.model.load_state_dict(state)
        if isinstance(self.model, Model):
            self.model.encoder.samples = 1
        return self.model.eval()


def fit(
    task: Task,
    settings: Settings,
    run: int,
    *,
    progress: bool,
    capture: bool = True,
    report: Callable[[int, float], None] | None = None,
) -> Fit:
    """Train on the split of run number ``run``. ``report`` gets each epoch and the crossed score so far."""
    train_nodes, val_nodes, _ = task.split_of(run)
    best_epoch, best_outputs, best_state = 0, None, {}
    epochs = tqdm(
        range(settings.num_epochs + 1),
        f"{settings.model} run {run + 1}",
        total=settings.num_epochs,
        leave=False,
        disable=None if progress else True,
    )
    with _seeded(settings.seed + run, task.x.device), epochs:
        training, sharding = _Run(task, settings, train_nodes), task.graph.sharding
        selection = Selection(task.y[val_nodes], training.objective, settings, crossed=report is not None)
        passes: Callable[..., Tensor] = training.passes
        if sharding is not None:
            # The same start, but dropout of its own for each process's rows.
            torch.manual_seed(int(torch.randint(2**62, (sharding.size,))[sharding.rank]))
        elif capture and not isinstance(training.model, Baseline):
            passes = captured(passes, training.model, training.scored)
        for epoch in epochs:  # The model has had `epoch` updates.
            evaluates = epoch % settings.eval_every == 0 or epoch == settings.num_epochs
            training.feed.next_epoch()
            loss = passes(evaluates)
            if not loss.isfinite():
                break
            if evaluates and selection.improves(training.clean[val_nodes]):
                best_epoch, best_outputs = epoch, training.clean.clone()
                best_state = {name: value.clone() for name, value in training.scored.state_dict().items()}
                epochs.set_postfix_str(f"validation {shown(selection.score, settings.metric)}", refresh=False)
            if report is not None:
                report(epoch, selection.crossed)
            if epoch - best_epoch >= settings.patience or epoch == settings.num_epochs:
                break
            training.update(epoch)
    if best_outputs is None or (best_epoch == 0 and not loss.isfinite()):
        raise Diverged("the loss is not finite; normalise the features, or lower the depth or learning rate")
    model = training.finish(best_state)
    return Fit(model, best_outputs, selection.score, selection.crossed, best_epoch, training.objective)
