"""The processes that ``torchrun`` starts, working as one command."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from fmpgnn.ops.sharding import as_current


def were_launched() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """The group of all processes, and this one's device."""
    if device.type == "cuda":
        wanted, present = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if wanted > present:
            raise ValueError(
                f"{wanted} processes need a GPU each, but there are {present}; pass --device cpu"
            )
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield device
    # Not after an error, when a process may be left waiting: exiting ends its wait.
    dist.destroy_process_group()


class Processes:
    """All processes of the default group if ``distributed``, and else this one alone."""

    def __init__(self, distributed: bool, device: torch.device) -> None:
        if distributed and not dist.is_initialized():
            raise RuntimeError(
                "distributed=True needs torch.distributed.init_process_group to be called first"
            )
        self._device = device
        self.size = dist.get_world_size() if distributed else 1
        self.is_first = self.size == 1 or dist.get_rank() == 0

    def on_first[T](self, function: Callable[[], T]) -> T:
        """Call ``function`` on the first process alone. All get its result, or its error."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = function()
            except (ValueError, OSError) as error:
                outcome[1] = error
        with as_current(self._device):
            dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def check_same(self, what: str, value: object) -> None:
        if self.size > 1:
            values: list[Any] = [None] * self.size
            with as_current(self._device):
                dist.all_gather_object(values, value)
            if others := [rank for rank, own in enumerate(values) if own != values[0]]:
                raise ValueError(f"processes 0 and {others[0]} hold different {what}; start all alike")
