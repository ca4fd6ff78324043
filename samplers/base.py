"""What the three samplers share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from samplers.checks import check_whole


class EndlessSampler(Iterator[int]):
    """An endless stream of numbers below `size`. `data_idx` counts the draws so far."""

    def __init__(self, size: int) -> None:
        self.size = check_whole("size", size)
        self.data_idx = 0

    @abstractmethod
    def get(self) -> int:
        """The next draw, without taking it."""

    def update(self) -> None:
        """Moves on by one draw."""
        self.data_idx += 1

    def __next__(self) -> int:
        draw = self.get()
        self.update()
        return draw

    def state_dict(self) -> dict[str, Any]:
        return {"size": self.size, "data_idx": self.data_idx}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.get("size", self.size) != self.size:
            raise ValueError(
                f"the state was saved by a sampler of size {state_dict['size']}, and this one has size {self.size}; "
                "resume on the same data."
            )
        self.data_idx = check_whole("the state's data_idx", state_dict.get("data_idx"), low=0, high=2**63 - 1)
