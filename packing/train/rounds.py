"""A dataset's packs at the places where a Trainer looks for them."""

from dataclasses import dataclass
from typing import Any

import torch

from packing.collate.joined import is_pack
from packing.collate.placement import round_up
from packing.loader.stand_ins import stand_in_for
from packing.samples import Pack


@dataclass(eq=False)
class Rounds(torch.utils.data.Dataset[Any]):
    """Where the ranks cannot share the last packs evenly, Trainer repeats some or drops some. Here it does neither.

    Args:
        packs: The dataset.
        size: The packs that all ranks take in one forward pass. The last round is filled with packs without loss.
        shift: The place of the first pack. After a resume Trainer skips steps times the batch size, and this makes that
            the number of packs that were really served.
    """

    packs: Any
    size: int
    shift: int = 0

    def __len__(self) -> int:
        return round_up(len(self.packs) + self.shift, self.size)

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = index - self.shift
        item = self.packs[min(number, len(self.packs) - 1)]
        pack = item if is_pack(item) else [item]
        if number >= len(self.packs):
            return stand_in_for(pack)
        return pack if hasattr(self.packs, "plan") or isinstance(pack, Pack) else Pack(pack, [-1] * len(pack))
