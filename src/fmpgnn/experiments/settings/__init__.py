"""Everything that decides an experiment's result. The command line's flags are made from these classes."""

from fmpgnn.experiments.settings.common import Settings
from fmpgnn.experiments.settings.defaults import make_settings
from fmpgnn.experiments.settings.models import MODELS

__all__ = ["MODELS", "Settings", "make_settings"]
