"""Which sample comes next: the samplers, and the schedules that a plan is packed from."""

from samplers.epochs import epochs_for
from samplers.looped import LoopedSequentialSampler, LoopedShuffleSampler
from samplers.weighted import WeightedRandomSampler

__all__ = ["LoopedSequentialSampler", "LoopedShuffleSampler", "WeightedRandomSampler", "epochs_for"]
