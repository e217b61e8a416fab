"""The cache on disk, in the folder that ``FMPGNN_CACHE`` names."""

import hashlib
import os
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

Arrays = dict[str, np.ndarray]


def cache_folder() -> Path | None:
    folder = os.environ.get("FMPGNN_CACHE")
    return Path(folder).expanduser() if folder else None


def check_regular(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a folder or a device; name a regular file")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` only once it is complete."""
    check_regular(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest(label: str, *arrays: np.ndarray) -> str:
    """A name for this label and these contents."""
    state = hashlib.sha256(label.encode())
    for array in arrays:
        state.update(f"{array.dtype}{array.shape}".encode())
        state.update(np.ascontiguousarray(array).data)
    return state.hexdigest()


def load_or_compute(label: str, inputs: list[np.ndarray], compute: Callable[[], Arrays]) -> Arrays:
    """``compute()``, read from the cache folder if there is one. The label should hold a format version."""
    folder = cache_folder()
    if folder is None:
        return compute()
    key = digest(label, *inputs)
    path = folder / f"{key}.npz"
    # The archive checks each array's CRC. Whatever is wrong with a file, the cure is to compute it again.
    with suppress(Exception), path.open("rb") as stored, np.load(stored) as archive:
        arrays = dict(archive)
        if arrays.pop("seal") == _seal(key, arrays):
            return arrays
    arrays = compute()
    try:
        with atomic_write(path) as file:
            np.savez(file, allow_pickle=False, seal=_seal(key, arrays), **arrays)
    except OSError as error:
        warnings.warn(f"cannot write to FMPGNN_CACHE={folder}: {error}", stacklevel=2)
    return arrays


def _seal(key: str, arrays: Arrays) -> str:
    # Catches a renamed file, and damage to the archive's directory, which has no CRC.
    return f"{key} {sorted((name, array.shape) for name, array in arrays.items())}"
