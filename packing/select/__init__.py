"""Token stores in, the samples of each split out: held out, excluded, counted and cut."""

from packing.select.sides import HELD_OUT, SPLIT_SEED, History, Side, Source
from packing.select.splits import Selection, select

__all__ = ["HELD_OUT", "SPLIT_SEED", "History", "Selection", "Side", "Source", "select"]
