"""The choice of a back end."""

import torch
from torch import Tensor

from fmpgnn.ops.compiled import Compiled
from fmpgnn.ops.modes import is_exporting, is_traced
from fmpgnn.ops.native import native, requested
from fmpgnn.ops.plain import Plain

PLAIN, _COMPILED = Plain(), Compiled()


def choose(x: Tensor) -> Plain:
    """The back end for signals like ``x``."""
    name = requested()
    if name == "plain":
        return PLAIN
    if is_traced():
        return _COMPILED if torch.compiler.is_compiling() and not is_exporting() else PLAIN
    return native(x, name)
