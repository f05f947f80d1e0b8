"""Models out to an export folder, and back in from exports and checkpoints."""

from orthores.exchange.loading import load
from orthores.exchange.saving import save

__all__ = ["load", "save"]
