"""The benchmark graphs, loaded through PyG, and one generated graph that needs no download."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch_geometric import datasets
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from fmpgnn.files import lock_for
from fmpgnn.graph.validation import check_option


class Source(NamedTuple):
    kind: type
    name: str | None
    folder: str = ""
    downloads: bool = True


SOURCES = {
    "cora": Source(datasets.Planetoid, "Cora"),
    "citeseer": Source(datasets.Planetoid, "CiteSeer"),
    "pubmed": Source(datasets.Planetoid, "PubMed"),
    "texas": Source(datasets.WebKB, "Texas"),
    "wisconsin": Source(datasets.WebKB, "Wisconsin"),
    "cornell": Source(datasets.WebKB, "Cornell"),
    # The files from before July 2022. A download would bring the corrected ones.
    "cornell-legacy": Source(datasets.WebKB, "Cornell", "legacy", downloads=False),
    "chameleon": Source(datasets.WikipediaNetwork, "chameleon"),
    "squirrel": Source(datasets.WikipediaNetwork, "squirrel"),
    "film": Source(datasets.Actor, None, "actor"),
    "minesweeper": Source(datasets.HeterophilousGraphDataset, "Minesweeper"),
    "tolokers": Source(datasets.HeterophilousGraphDataset, "Tolokers"),
    "roman-empire": Source(datasets.HeterophilousGraphDataset, "Roman-empire"),
    "amazon-ratings": Source(datasets.HeterophilousGraphDataset, "Amazon-ratings"),
    "questions": Source(datasets.HeterophilousGraphDataset, "Questions"),
}
NAMES = (*SOURCES, "demo")
SCORED_BY_AUC = ("minesweeper", "tolokers", "questions")


def canonical_name(name: str) -> str:
    name = name.lower().replace("_", "-")
    name = "film" if name == "actor" else name
    check_option("dataset", name, NAMES)
    return name


def load_dataset(name: str | None, root: str | os.PathLike | None = None, split: str = "public") -> Data:
    """A benchmark graph with ``x``, ``y`` and masks, downloaded on first use.

    Args:
        name: The graph, as for ``fmpgnn train --dataset``, in any case.
        root: The datasets' folder; by default ``FMPGNN_DATA``, or else ``data``.
        split: ``"public"`` or ``"geom-gcn"``, for Cora, CiteSeer and PubMed. Other graphs have one set.

    Example:
        >>> from fmpgnn.experiments import load_dataset
        >>> load_dataset("demo").num_nodes
        1200
    """
    if name is None:
        raise ValueError(
            f"no graph was given; pass --nodes and --edges, --data, or a --dataset: {', '.join(NAMES)}"
        )
    name = canonical_name(name)
    if name == "demo":
        return demo_graph()
    source = SOURCES[name]

    class Dataset(source.kind):  # type: ignore[name-defined]
        _scratch: str | None = None

        @property
        def raw_dir(self) -> str:
            return self._scratch or super().raw_dir

        def download(self) -> None:
            # Into a folder of its own, so that an interruption leaves no partial file to be read later.
            target = os.path.abspath(self.raw_dir)
            try:
                if not source.downloads:
                    raise FileNotFoundError("it has no download")
                with tempfile.TemporaryDirectory(dir=target) as self._scratch:
                    super().download()
                    for file in list(Path(self.raw_dir).iterdir()):
                        file.replace(Path(target, file.name))
            except Exception as error:
                raise FileNotFoundError(
                    f"cannot download {name} ({type(error).__name__}); "
                    f"put {', '.join(self.raw_file_names)} in {target}"
                ) from error
            finally:
                self._scratch = None

    options: dict[str, Any] = {} if source.name is None else {"name": source.name}
    if source.kind is datasets.Planetoid:
        options["split"] = split
    folder = Path(root or os.environ.get("FMPGNN_DATA") or "data").expanduser() / source.folder
    # PyG writes its files on first use, and other processes may be loading them too.
    with lock_for(folder.resolve() / name):
        return _loaded(lambda **more: Dataset(str(folder), **options, **more)[0], name, folder)


def _loaded(load: Callable[..., Data], name: str, folder: Path) -> Data:
    try:
        return load()
    except FileNotFoundError:
        raise
    except Exception:  # An interrupted first load leaves a processed file that fails in many ways.
        pass
    try:
        return load(force_reload=True)
    except Exception as error:
        raise ValueError(
            f"cannot read {name} from {folder.absolute()} ({type(error).__name__}: {error}); "
            "if its raw files are damaged, delete them"
        ) from error


def demo_graph(num_nodes: int = 1200, num_classes: int = 4, degree: int = 6) -> Data:
    """Noisy class features, on a graph in which 19 edges in 20 join different classes."""
    random = torch.Generator().manual_seed(0)
    y = torch.arange(num_nodes) % num_classes
    x = 0.3 * torch.randn(num_classes, 32, generator=random)[y] + torch.randn(num_nodes, 32, generator=random)
    pairs = torch.randint(num_nodes, (2, num_nodes * degree), generator=random)
    kept = (y[pairs[0]] != y[pairs[1]]) | (torch.rand(pairs.size(1), generator=random) < 0.15)
    place = torch.rand(num_nodes, 10, generator=random)
    masks = {
        "train_mask": place < 0.5,
        "val_mask": (place >= 0.5) & (place < 0.75),
        "test_mask": place >= 0.75,
    }
    return Data(x=x, y=y, edge_index=to_undirected(pairs[:, kept], num_nodes=num_nodes), **masks)
