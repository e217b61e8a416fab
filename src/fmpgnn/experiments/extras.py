"""Imports of optional dependencies."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{module} is not installed; in a clone of fmpgnn, run: pip install ".[{extra}]"'
        ) from error
