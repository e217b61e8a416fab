"""A user's own graph, from a file of arrays."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage

from fmpgnn.experiments.data.encoding import Encoding
from fmpgnn.experiments.data.splits import PARTS
from fmpgnn.migrations.pickles import FORMER_ENCODING

_NAMES = ("x", "y", "edge_index", "edge_weight", "edge_attr", *(f"{part}_mask" for part in PARTS))
# The files of Platonov et al. (2023) have other names, and some arrays transposed.
_OTHER_NAMES = {"node_features": "x", "node_labels": "y"}
_TRANSPOSED = {"edges": "edge_index"} | {f"{part}_masks": f"{part}_mask" for part in PARTS}


def read_graph(path: str | os.PathLike) -> Data:
    """A ``Data`` or a dict that ``torch.save`` wrote, or an ``.npz``, with PyG's names. No code in it is run.

    Example:
        >>> import tempfile, torch
        >>> from fmpgnn.experiments import load_dataset, read_graph
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     torch.save(load_dataset("demo"), f"{folder}/graph.pt")
        ...     read_graph(f"{folder}/graph.pt").num_nodes
        1200
    """
    path = Path(path).expanduser()
    with path.open("rb") as file:
        try:
            arrays = _arrays_in(file) if path.suffix.lower() == ".npz" else _tensors_in(file)
        except Exception as error:  # Damage can show as nearly any error.
            raise ValueError(
                f"{path} is damaged, or is neither an .npz of numbers nor one Data of tensors from "
                f"torch.save ({type(error).__name__})"
            ) from error
    content = {}
    for name, array in arrays.items():
        own_name = (_OTHER_NAMES | _TRANSPOSED).get(name, name)
        if own_name in _NAMES and array is not None:
            try:
                tensor = torch.as_tensor(array)
            except (TypeError, ValueError, RuntimeError):
                raise ValueError(f"{name} in {path} must be an array of numbers") from None
            content[own_name] = tensor.transpose(0, -1) if name in _TRANSPOSED else tensor
    for name in ("x", "edge_index"):
        if name not in content:
            raise ValueError(f"{path} has no {name}; it has {', '.join(map(str, arrays)) or 'nothing'}")
    if unread := [
        str(name) for name in arrays if name not in (*content, *_OTHER_NAMES, *_TRANSPOSED, "num_nodes")
    ]:
        logging.getLogger("fmpgnn").warning("fmpgnn: %s in %s will not be used", ", ".join(unread), path)
    return Data(**content)


def _arrays_in(file: Any) -> dict[str, Any]:
    arrays = np.load(file)
    return {name: arrays[name] if name in (*_NAMES, *_OTHER_NAMES, *_TRANSPOSED) else None for name in arrays}


def _tensors_in(file: Any) -> dict[str, Any]:
    classes: list[Any] = [Data, DataEdgeAttr, DataTensorAttr, GlobalStorage, EdgeIndex, Encoding]
    with torch.serialization.safe_globals([*classes, (Encoding, FORMER_ENCODING)]):
        content = torch.load(file, map_location="cpu", weights_only=True)
    return content.to_dict() if isinstance(content, Data) else dict(content.items())
