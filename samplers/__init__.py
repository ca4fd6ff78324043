"""Which sample comes next: the samplers, and the schedules that a plan is packed from."""

from samplers.endless import LoopedSequentialSampler, LoopedShuffleSampler, WeightedRandomSampler
from samplers.epochs import epochs_for

__all__ = ["LoopedSequentialSampler", "LoopedShuffleSampler", "WeightedRandomSampler", "epochs_for"]
