"""Whole networks for node-level tasks."""

from fmpgnn.models.fmp import FMPmlp, FMPode

__all__ = ["FMPmlp", "FMPode"]
