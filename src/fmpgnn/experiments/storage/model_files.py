"""Model files, which hold only tensors and plain values."""

import io
import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from fmpgnn.experiments.storage import outputs
from fmpgnn.migrations.formats import FORMAT

_REQUIRED = ("settings", "widths", "state_dict")


def write(path: str | os.PathLike, content: dict[str, Any]) -> None:
    (target,) = outputs.writable_paths(path=path)
    assert target is not None
    torch.save({"format": FORMAT} | content, file := io.BytesIO())
    outputs.write(target, file.getvalue())


def read(path: str | os.PathLike) -> dict[str, Any]:
    file = io.BytesIO(Path(path).expanduser().read_bytes())
    try:
        # torch itself does not check the archive's checksums.
        if (entry := zipfile.ZipFile(file).testzip()) is not None:
            raise zipfile.BadZipFile(entry)
        file.seek(0)
        content = torch.load(file, map_location="cpu", weights_only=True)
        if missing := set(_REQUIRED) - content.keys():
            raise KeyError(missing)
    except Exception as error:  # Damage can show as nearly any error.
        raise ValueError(f"{path} is damaged, or is not a model saved by fmpgnn train --save") from error
    return content
