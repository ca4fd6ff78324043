"""An earlier plan and today's data in; the packs to keep and what is left to draw out."""

from packing.continuation.earlier_run import EarlierRun
from packing.continuation.served import SLACK, Continuation, Spent, with_served

__all__ = ["SLACK", "Continuation", "EarlierRun", "Spent", "with_served"]
