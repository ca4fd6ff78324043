"""A store's ids and loss masks, be they in its own columns or in Megatron's files."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.prepare.store.manifest import StoreFolder

Tokens = tuple[NDArray[np.int64], NDArray[np.bool_]]


class OwnTokens:
    def __init__(self, folder: StoreFolder) -> None:
        self._folder = folder

    def span(self, index: int, start: int, stop: int | None) -> tuple[int, int]:
        """Where a stretch of a sample lies in the columns that have one entry a token."""
        first, end = self._folder.read("token_offsets", index, index + 2).tolist()
        return min(first + start, end), end if stop is None else min(first + stop, end)

    def one(self, index: int, start: int = 0, stop: int | None = None) -> Tokens:
        return self._between(*self.span(index, start, stop))

    def joined(self, first: int, stop: int) -> Tokens:
        """Of the samples `[first, stop)`."""
        return self._between(*self._folder.read("token_offsets", first, stop + 1)[[0, -1]].tolist())

    def many(self, indices: list[int]) -> list[dict[str, Any]]:
        """Widening and unpacking once for all the samples takes a third of the time."""
        folder, rows = self._folder, np.array(indices)
        offsets = folder.covering("token_offsets", ((index, index + 2) for index in indices))
        spans = list(zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True))
        bit_spans = [(start >> 3, (end + 7) >> 3) for start, end in spans]
        tokens, bits = folder.covering("tokens", spans), folder.covering("loss_bits", bit_spans).data
        view = tokens.data
        ids = np.frombuffer(b"".join([view[a:b] for a, b in spans]), tokens.dtype).astype(np.int64)
        flags = np.unpackbits(np.frombuffer(b"".join([bits[a:b] for a, b in bit_spans]), np.uint8)).view(bool)
        samples, token, bit = [], 0, 0
        for start, end in spans:
            origin = bit - (start & ~7)
            following = token + end - start
            samples.append({"input_ids": ids[token:following], "loss_mask": flags[origin + start : origin + end]})
            token, bit = following, origin + ((end + 7) & ~7)
        return samples

    def _between(self, start: int, end: int) -> Tokens:
        bits = np.unpackbits(self._folder.read("loss_bits", start >> 3, (end + 7) >> 3))
        ids = self._folder.read("tokens", start, end).astype(np.int64)
        return ids, bits[start & 7 : end - (start & ~7)].view(bool)


class MegatronTokens:
    def __init__(self, serving: dict[str, Any], digest: str) -> None:
        from packing.prepare.readers import open_tokens

        self._files = open_tokens(serving, digest)

    def one(self, index: int, start: int = 0, stop: int | None = None) -> Tokens:
        ids = self._files.ids(index, start, stop)
        return ids, np.ones(len(ids), bool)

    def joined(self, first: int, stop: int) -> Tokens:
        ids = np.concatenate([self._files.ids(index) for index in range(first, stop)])
        return ids, np.ones(len(ids), bool)

    def many(self, indices: list[int]) -> list[dict[str, Any]]:
        return [{"input_ids": ids, "loss_mask": mask} for ids, mask in map(self.one, indices)]
