"""Training, validation and test nodes: from the data's masks, or drawn where it has none."""

import itertools

import torch
from torch import Tensor
from torch_geometric.data import Data

PARTS = ("train", "val", "test")
NUM_DRAWN = 10
# The parts that each five labelled nodes go to, in order of class.
_TURNS = (0, 1, 0, 2, 0)


def masks_of(data: Data, y: Tensor, is_labelled: Tensor) -> list[Tensor]:
    """One mask for each part, ``[N, splits]``."""
    names = [f"{part}_mask" for part in PARTS]
    missing = [name for name in names if getattr(data, name, None) is None]
    if missing == names:
        return _drawn(y, is_labelled)
    if missing:
        raise ValueError(
            f"the data has no {', '.join(missing)}; give all three masks, or none to have them made"
        )
    return [_mask(data, name, len(y)) for name in names]


def held_out(data: Data, split: int) -> Tensor:
    """The nodes that the data's own masks keep from training in one split; none if it has no masks."""
    nodes = torch.zeros(len(data.x), dtype=torch.bool)
    for name in ("val_mask", "test_mask"):
        if getattr(data, name, None) is not None:
            mask = _mask(data, name, len(nodes))
            nodes |= mask[:, split % mask.size(1)]
    return nodes


def _mask(data: Data, name: str, num_nodes: int) -> Tensor:
    mask = data[name].cpu()
    if mask.dim() == 0 or len(mask) != num_nodes:
        raise ValueError(
            f"{name} must have shape [{num_nodes}] or [{num_nodes}, splits], got {list(mask.shape)}"
        )
    return mask.bool().reshape(num_nodes, -1)


def _drawn(y: Tensor, is_labelled: Tensor) -> list[Tensor]:
    """60, 20 and 20 % of the labelled nodes, with each class spread evenly. No setting changes them."""
    labelled, parts = is_labelled.nonzero().squeeze(1), torch.full((NUM_DRAWN, len(y)), -1, dtype=torch.int8)
    if len(labelled) < len(_TURNS):
        raise ValueError(f"only {len(labelled)} nodes have a target; a split needs at least {len(_TURNS)}")
    turns = torch.tensor(_TURNS, dtype=parts.dtype)[torch.arange(len(labelled)) % len(_TURNS)]
    for number, split in enumerate(parts):
        nodes = labelled[torch.randperm(len(labelled), generator=torch.Generator().manual_seed(number))]
        if not y.is_floating_point():
            nodes = nodes[y[nodes].argsort(stable=True)]
        split[nodes] = turns.roll(number)
    return [(parts == part).T for part in range(len(PARTS))]


def check_disjoint(masks: Tensor, split: int) -> None:
    for first, second in itertools.combinations(range(len(PARTS)), 2):
        if shared := int((masks[first] & masks[second]).sum()):
            raise ValueError(
                f"{PARTS[first]}_mask and {PARTS[second]}_mask overlap in {shared} nodes of split {split}, "
                "which would flatter the scores; put each node in one mask at most"
            )
