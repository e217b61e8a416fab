"""Output files, which never take the place of other work."""

import functools
import itertools
import logging
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from fmpgnn.files import atomic_write, cache_folder, check_regular, lock_for, partial_files

_log = logging.getLogger("fmpgnn")


def writable_paths(**paths: str | os.PathLike | None) -> list[Path | None]:
    """The outputs with ``~`` and links resolved. One that cannot be written is refused before the work."""
    found: dict[Path, str] = {}
    resolved = {
        name: None if path is None else Path(path).expanduser().resolve() for name, path in paths.items()
    }
    for name, path in resolved.items():
        if path is None:
            continue
        if found.setdefault(path, name) != name:
            raise ValueError(f"{found[path]} and {name} both name {path}; give each a file of its own")
        check_regular(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
            if path.exists():
                path.open("ab").close()
        except OSError as error:
            raise OSError(f"cannot write {name}={path}: {error.strerror}") from None
    return list(resolved.values())


def in_cache(*parts: str) -> Path | None:
    """A file in the cache folder; ``None`` if there is no such folder that can be written."""
    folder = cache_folder()
    try:
        return writable_paths(FMPGNN_CACHE=folder and folder.joinpath(*parts))[0]
    except OSError as error:
        _warn_of_cache(folder, str(error).rpartition(": ")[2])
        return None


@functools.cache
def _warn_of_cache(folder: Path | None, cause: str) -> None:
    _log.warning(
        "fmpgnn: cannot write FMPGNN_CACHE=%s: %s; an interrupted command will start afresh", folder, cause
    )


def write(path: Path, content: bytes, supersedes: Callable[[bytes], bool] = lambda stored: False) -> None:
    """What the file held is kept as ``FILE.1``, unless ``content`` equals or supersedes it."""
    with lock_for(path):
        # Under the lock, no writer of these is alive.
        for partial in partial_files(path.parent, rf"{re.escape(path.name)}(\.\d+)?"):
            partial.unlink(missing_ok=True)
        stored = path.read_bytes() if path.exists() else b""
        if stored and stored != content and not supersedes(stored):
            _set_aside(path, stored, supersedes)
        with atomic_write(path) as file:
            file.write(content)


def _set_aside(path: Path, stored: bytes, supersedes: Callable[[bytes], bool]) -> None:
    """A copy, so that ``path`` holds a whole file wherever a kill falls."""
    for number in itertools.count(1):
        spare = path.with_name(f"{path.name}.{number}")
        held = spare.read_bytes() if spare.is_file() else None
        # Two commands that share a file take turns in it. Each replaces its own earlier state.
        if not os.path.lexists(spare) or held == stored or (held is not None and supersedes(held)):
            with atomic_write(spare, mode_of=path) as file:
                file.write(stored)
            _log.warning("fmpgnn: %s held other work, which is now %s", path, spare.name)
            return
