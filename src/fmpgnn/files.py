"""Writing files whole, and naming them by content."""

import hashlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock


def cache_folder() -> Path | None:
    folder = os.environ.get("FMPGNN_CACHE")
    return Path(folder).expanduser() if folder else None


def check_regular(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a folder or a device; name a regular file")


@contextmanager
def atomic_write(path: Path, mode_of: Path | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` only once it is complete, and keeps its permissions."""
    check_regular(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(mode_of or path, partial)
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def partial_files(folder: Path, names: str) -> list[Path]:
    """The unfinished files of :func:`atomic_write`, which a kill leaves, for a pattern of ``names``."""
    pattern = re.compile(rf"\.{names}\.[0-9a-f]{{32}}\.partial")
    return [path for path in folder.glob(".*.partial") if pattern.fullmatch(path.name)]


def digest(label: str, *arrays: np.ndarray) -> str:
    """A name for this label and these contents."""
    state = hashlib.sha256(label.encode())
    for array in arrays:
        state.update(f"{array.dtype}{array.shape}".encode())
        state.update(np.ascontiguousarray(array).data)
    return state.hexdigest()


def lock_for(path: Path) -> FileLock:
    # Not beside the file, where it would stay behind.
    return FileLock(Path(tempfile.gettempdir(), f"fmpgnn-{digest(str(path))[:16]}.lock"), mode=0o666)
