"""From a kernel's source to a C function, which Numba keeps on disk."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numba
from numba import types

# A part of a kernel. Inlined, its vectors stay in registers.
helper = functools.partial(numba.njit, _nrt=False, forceinline=True, no_cpython_wrapper=True)


def as_c_function(enter: Callable, name: str) -> Any:
    """``enter``, which takes the address of its job's fields in int64."""
    # Each has a file of its own, or processes that compile at once could swap them.
    enter.__qualname__ = name
    with numba.core.event.install_listener("numba:compile", _Announcer()):
        try:
            return numba.cfunc(types.void(types.voidptr), cache=True, error_model="numpy")(enter)
        except (OSError, RuntimeError):  # No folder can be written.
            return numba.cfunc(types.void(types.voidptr), error_model="numpy")(enter)


class _Announcer(numba.core.event.Listener):
    has_spoken = False

    def on_start(self, event: object) -> None:
        if not _Announcer.has_spoken:
            _Announcer.has_spoken = True
            logging.getLogger("fmpgnn").warning(
                "fmpgnn is compiling its CPU kernel, which takes a few seconds and is kept for later runs"
            )

    def on_end(self, event: object) -> None:
        pass
