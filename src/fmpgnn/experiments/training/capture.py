"""Replaying a training step from a CUDA graph, which spares a GPU the wait for Python."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from fmpgnn.experiments.training import cuda_graphs
from fmpgnn.graph.signals import working_dtype
from fmpgnn.nn.fmp_ode_block import FMPODEBlock
from fmpgnn.ode.closed_form import Plan
from fmpgnn.ops.modes import rehearsing_capture


def captured(step: Callable[..., Any], *models: Module) -> Callable[..., Any]:
    """``step`` as a CUDA graph, if its ``models`` are on a GPU and allow it; else ``step`` itself.

    Each call does the work of one call of ``step``. The first few run it as it is, and later ones replay it.
    Gradients may be cleared in the step or outside it, to zero or to ``None``, or left to accumulate. A
    replay runs no Python, so call the optimiser after the step, and change the step's tensors in place. It
    overwrites the last one's results and gradients.

    To be captured, ``step`` must use a prepared graph and dense features, and read nothing from the device.
    Any other step runs eagerly, and one logged line says why.

    The order of an :class:`FMPODEBlock` is checked before each call, and the graph captured again if it no
    longer keeps ``tol``. Blocks with a torchdiffeq method, or with matrices and no fixed ``order`` and
    ``substeps``, allow no capture.

    Args:
        step: A function of plain values such as flags; each combination is captured by itself.
        *models: All modules that ``step`` calls.

    Example:
        >>> import torch
        >>> from fmpgnn import FMPODEBlock, prepare
        >>> from fmpgnn.experiments import captured
        >>> model, x, graph = FMPODEBlock(8), torch.randn(3, 8), prepare(torch.tensor([[0, 1], [1, 2]]))
        >>> def gradients():
        ...     model(x, graph).square().mean().backward()
        >>> step, optimizer = captured(gradients, model), torch.optim.Adam(model.parameters())
        >>> for _ in range(3):
        ...     optimizer.zero_grad()
        ...     step()
        ...     optimizer.step()
    """
    whole = ModuleList(models)
    if {parameter.device.type for parameter in whole.parameters()} != {"cuda"}:
        return step
    blocks = [block for block in whole.modules() if isinstance(block, FMPODEBlock)]
    adaptive = [block for block in blocks if not block._closed_form.is_static]
    if any(block.method != "exact" for block in blocks):
        _say_once("a torchdiffeq method reads the device")
        return step
    if any(block.mixing != "diagonal" for block in adaptive):
        _say_once("an FMPODEBlock with matrices needs a fixed order and substeps")
        return step
    return Replay(step, whole, adaptive)


@functools.cache
def _say_once(reason: str) -> None:
    logging.getLogger("fmpgnn").warning("fmpgnn: the step runs eagerly, as it cannot be captured: %s", reason)


class _Bindings:
    """What a step changes in Python, and a replay does not: the tensor in each ``grad``, and the modes."""

    def __init__(self, parameters: list[Tensor], modules: list[Module]) -> None:
        self.gradients = [(parameter, parameter.grad) for parameter in parameters]
        self.modes = [(module, module.training) for module in modules]

    def restore(self) -> None:
        for parameter, gradient in self.gradients:
            if parameter.grad is not gradient:
                parameter.grad = gradient
        for module, training in self.modes:
            if module.training != training:
                module.training = training


class _Recording:
    def __init__(self, graph: torch.cuda.CUDAGraph, results: Any, before: _Bindings, after: _Bindings):
        self._graph, self._results, self._before, self._after = graph, results, before, after

    def replay(self) -> Any:
        # The graph adds to the tensors that were the gradients at its capture.
        stale, present = [], []
        for parameter, gradient in self._before.gradients:
            if gradient is not None and parameter.grad is not None and parameter.grad is not gradient:
                stale.append(gradient)
                present.append(parameter.grad)
        if stale:
            with torch.no_grad():
                torch._foreach_copy_(stale, present)
        self._graph.replay()
        self._after.restore()
        return self._results


class Replay:
    """A step that is captured at its third call in each situation.

    The two calls before warm up, and are real steps, so there is nothing to undo. The first builds operators.
    The second takes the paths of a capture, and builds what only those need.

    Attributes:
        replays: How many calls a graph has served.
        obstacle: Why the step runs eagerly, once a capture has failed.
    """

    def __init__(self, step: Callable[..., Any], models: Module, blocks: list[FMPODEBlock]) -> None:
        self.replays = 0
        self.obstacle: str | None = None
        self._step, self._blocks = step, blocks
        self._parameters: list[Tensor] = list(models.parameters())
        self._modules = list(models.modules())
        # torch wants the warm-up on the stream of the capture.
        self._stream = torch.cuda.Stream(self._parameters[0].device)
        self._plans: list[Plan] = []
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(self, *flags: Hashable) -> Any:
        if self.obstacle is not None:
            return self._step(*flags)
        self._follow_plans()
        situation = self._situation(flags)
        if situation not in self._recordings:
            if self._calls[situation] < 2:
                return self._warm_up(situation, flags)
            self._record(situation, flags)
            if self.obstacle is not None:
                return self._step(*flags)
        self.replays += 1
        return self._recordings[situation].replay()

    def _situation(self, flags: tuple) -> Hashable:
        """All that we know to decide which kernels a step launches."""
        gradients = tuple((p.requires_grad, p.grad is None) for p in self._parameters)
        return flags, gradients, tuple(module.training for module in self._modules), torch.is_grad_enabled()

    def _follow_plans(self) -> None:
        """Start afresh if the series of an ODE block no longer keeps its tolerance."""
        if not self._blocks or any(block._is_lazy for block in self._blocks):
            return
        with torch.no_grad():
            needed = [_plan_of(block) for block in self._blocks]
        if not self._plans or not all(map(Plan.covers, self._plans, needed)):
            self._plans = needed
            self._recordings.clear()
            self._calls.clear()

    def _warm_up(self, situation: Hashable, flags: tuple) -> Any:
        with cuda_graphs.on_stream(self._stream):
            if self._calls[situation] == 0:
                results = self._step(*flags)
            else:
                with self._pinned(), rehearsing_capture():
                    results = self._step(*flags)
        self._calls[situation] += 1
        return results

    def _record(self, situation: Hashable, flags: tuple) -> None:
        before = _Bindings(self._parameters, self._modules)
        try:
            with self._pinned():
                graph, results = cuda_graphs.record(lambda: self._step(*flags), self._stream)
            after = _Bindings(self._parameters, self._modules)
            self._recordings[situation] = _Recording(graph, results, before, after)
        except Exception as error:  # One that is not the capture's fault comes again in the eager call.
            self.obstacle = str(error).partition("\n")[0] or type(error).__name__
            self._recordings.clear()
            _say_once(self.obstacle)
        finally:
            before.restore()

    @contextmanager
    def _pinned(self) -> Iterator[None]:
        # There are no plans while a block's width is unknown.
        for block, plan in zip(self._blocks, self._plans, strict=False):
            block._closed_form.pinned = plan
        try:
            yield
        finally:
            for block in self._blocks:
                block._closed_form.pinned = None


def _plan_of(block: FMPODEBlock) -> Plan:
    return block._closed_form.plan(*block._scaled(block._final_time()), working_dtype(block.theta))
