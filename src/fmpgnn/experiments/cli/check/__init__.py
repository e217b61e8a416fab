"""``fmpgnn check``: whether the layers are right on this machine, and how fast they are."""

from fmpgnn.experiments.cli.check.report import check

__all__ = ["check"]
