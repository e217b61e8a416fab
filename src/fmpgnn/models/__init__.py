"""Whole networks for node-level tasks."""

from fmpgnn.models.flode import FLode
from fmpgnn.models.fmp import FMPmlp, FMPode

__all__ = ["FLode", "FMPmlp", "FMPode"]
