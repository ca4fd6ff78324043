"""Sequences that begin alike, laid out as a tree: what they share stands once in the row.

Each sequence adds to the row what follows its longest common prefix with an earlier one. Only the model's inputs are
cut down to that row. Labels, weights and all else keep an entry for each token of each sequence.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NoReturn, Self

import numpy as np
import torch
import xxhash

from packing.collate.arrays import Numbers
from packing.collate.joined import Joined
from packing.samples import Batch

CACHE_KEYS = ("cache", "past_key_values")  # The second in older releases of transformers.


class NotUnderstood(ValueError, AttributeError):  # The second, for code that only looks whether it has an attribute.
    pass


class PrefixTree:
    """In a batch it stands as the model's cache, on which any model fails that was not prepared to take it out.

    It is no dataclass, since FSDP would hand each layer a copy of one.
    """

    def __init__(self, lengths: list[int], shared: list[int], places: torch.Tensor | None) -> None:
        self.lengths = lengths  # Of the sequences.
        self.shared = shared  # How many of each one's first tokens stand in the row already.
        self.places = places  # The place in the row of each token of the sequences, if any is shared.
        self.was_attended = False  # Attention says so, as some models never hand it their keyword arguments.

    @classmethod
    def flat(cls, lengths: list[int]) -> Self:
        return cls(lengths, [0] * len(lengths), None)

    @classmethod
    def of(cls, sequences: Sequence[Numbers]) -> Self:
        """Each is `[tokens, columns]`, and tokens are alike if all their columns are."""
        texts: list[bytes] = []  # Sorted, so that the longest common prefix is with a neighbour.
        numbers: list[int] = []
        paths: list[Numbers] = []
        shared, end = [], 0
        for number, tokens in enumerate(sequences):
            at = bisect(texts, text := tokens.tobytes())
            neighbours = numbers[max(at - 1, 0) : at + 1]
            common, other = max(((_common(tokens, sequences[other]), other) for other in neighbours), default=(0, 0))
            own = np.arange(end, end := end + len(tokens) - common)
            paths.append(np.concatenate([paths[other][:common], own]) if common else own)
            shared.append(common)
            texts.insert(at, text)
            numbers.insert(at, number)
        return cls(list(map(len, sequences)), shared, torch.from_numpy(np.concatenate(paths)))

    @property
    def own(self) -> list[int]:
        """How many positions each sequence adds to the row."""
        return [length - shared for length, shared in zip(self.lengths, self.shared, strict=True)]

    def sequences(self, row: torch.Tensor, dim: int) -> Sequence[torch.Tensor]:
        """Each sequence whole, from values that run along the row."""
        flat = row if self.places is None else row.index_select(dim, self.places.to(row.device))
        return flat.split(self.lengths, dim)

    def row(self, sequences: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
        """The other way round."""
        parts = zip(sequences, self.shared, self.own, strict=True)
        return torch.cat([each.narrow(dim, shared, own) for each, shared, own in parts], dim)

    def __getattr__(self, name: str) -> NoReturn:
        raise NotUnderstood(
            "the batch's sequences share their prefixes, and this model would let them see each other; call "
            "use_packed_attention(model) first, on a reference model too."
        )


def tree_in(batch: Batch) -> PrefixTree | None:
    return next((batch[key] for key in CACHE_KEYS if isinstance(batch.get(key), PrefixTree)), None)


@dataclass(frozen=True)
class Sharing:
    """What decides, for one model, whether two tokens are alike."""

    inputs: frozenset[str]  # The keys that it takes.
    placeholders: tuple[int, ...]  # The ids in whose place it puts media.

    def lay_out(self, batch: Batch, joined: Joined) -> Batch:
        """The batch with its model's inputs as a tree. Media of a shared prefix leave `joined`."""
        keys = ["input_ids", *(key for key in joined.extras if key in self.inputs)]
        columns = [joined.ids, *(joined.extras[key].float().numpy(force=True) for key in keys[1:])]
        columns += [] if joined.position_ids is None else [joined.position_ids]
        tokens = np.column_stack([np.zeros_like(joined.ids), *(each.reshape(len(each), -1) for each in columns)])
        sequences = [tokens[start:stop] for start, stop in pairwise([0, *accumulate(joined.lengths)])]
        media_starts = self._mark_media(sequences, joined)
        tree = PrefixTree.of(sequences)
        if not any(tree.shared) or tree.places is None:
            return batch
        for number, start in media_starts.items():
            if tree.shared[number] > start:
                for values in joined.media.values():
                    values.pop(number, None)
        row = {key: tree.row(batch[key].split(tree.lengths, 1), 1) for key in keys}
        row["position_ids"] = tree.row(batch["position_ids"].split(tree.lengths, -1), -1)
        flat = {key: value for key, value in batch.items() if key != "seq_idx"}
        cache = "cache" if "cache" in self.inputs else "past_key_values"
        return flat | row | {"row_places": tree.places[None], cache: tree}

    def _mark_media(self, sequences: list[Numbers], joined: Joined) -> dict[int, int]:
        """Numbers their first column from the first placeholder on, so that they share all their media or none.

        Gives that place, for each sequence with media.
        """
        starts, marks = {}, dict[bytes, int]()
        for number in sorted({number for values in joined.media.values() for number in values}):
            tokens = sequences[number]
            places = np.flatnonzero(np.isin(tokens[:, 1], self.placeholders))
            digest = xxhash.xxh3_128(tokens[: places[-1] + 1].tobytes() if len(places) else str(number).encode())
            for key, values in joined.media.items():
                if number in values:
                    digest.update(f"{key}{values[number].shape}".encode())
                    digest.update(values[number].contiguous().view(torch.uint8).numpy(force=True))
            starts[number] = int(places[0]) if len(places) else 0
            tokens[starts[number] :, 0] = marks.setdefault(digest.digest(), len(marks) + 1)
        return starts


def _common(one: Numbers, other: Numbers) -> int:
    length = min(len(one), len(other))
    differs = (one[:length] != other[:length]).any(axis=1)
    return int(differs.argmax()) if differs.any() else length
