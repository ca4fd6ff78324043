"""The token store: one source's samples, memory-mapped."""

import contextlib
import json
import operator
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core.checks import check_choice
from packing.core.digests import digest_of
from packing.core.errors import RowError
from packing.core.folders import Json
from packing.core.paths import absolute
from packing.media.files import MediaPaths
from packing.media.kinds import COSTS
from packing.media.stored import StoredItem, StoredMedia
from packing.pretrained.loading import PROCESSOR_FILE
from packing.pretrained.tokenizers import BYTES, TOKENIZER_FILE, Reference, open_tokenizer
from packing.samples import NextTokenSample
from packing.store.columns import KEPT, running_sum
from packing.store.folder import SKIPPED, StoreFolder
from packing.store.manifest import Serving
from packing.store.tokens import MegatronTokens, OwnTokens, Tokens, references_hash, token_hashes
from packing.store.writing import copy_store

Sample = dict[str, Any]  # Arrays, numbers, and what a processor gives.

# Every store gives these, and works out those that it does not hold.
_ALWAYS = ["lengths", "supervised", "media", *COSTS, "files", "lines", "is_document", "row_hash"]
_ALWAYS += ["sequences", "sequence_lengths", "contaminated", "group_hash"]


class TokenStore:
    """An indexable dataset of tokenized samples. It opens without torch or transformers, and pickles as its path.

    A sample is a dict of `input_ids` and `loss_mask` (not shifted), with the model's media keys where it has
    images, and any kept columns. One of several sequences has a list of those under `sequences`.
    `image_root` is the folder that the images have moved to.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        trust_remote_code: bool = False,
        image_root: str | os.PathLike[str] | None = None,
    ) -> None:
        self.folder = Path(folder).absolute()
        self.trust_remote_code = trust_remote_code  # Never read from the folder, which may be a stranger's.
        self.stored = StoreFolder(self.folder)
        self.manifest = manifest = self.stored.manifest
        self._serve(replace(manifest.serving, moved_images=absolute(image_root)) if image_root else manifest.serving)
        self._size = self.stored.size("lengths")
        entries = self.stored.entries | self.stored.part_entries
        self._kept = {name: entry.per for name, entry in entries.items() if name.startswith(KEPT)}
        self._has_media = "image_data" in entries and bool(entries["image_data"].size)
        self._holds_tokens = "tokens" in entries
        self.has_groups = "sequence_lengths" in entries
        self.has_row_hashes = "row_hash" in entries
        self.key = manifest.key
        self.fingerprint = digest_of(self.key)
        self.content_digest = manifest.content_digest
        self.made_from = manifest.made_from  # What the parts of the key are digests of.
        self.rows_read = manifest.rows_read
        self.skipped = manifest.skipped
        self.without_loss = manifest.without_loss
        self.unread_columns = manifest.unread_columns
        self.max_token_id = manifest.max_token_id
        tokenizer = manifest.tokenizer
        known = tokenizer.backend != BYTES or manifest.tokenized_here
        self.vocab_size: int = max(tokenizer.vocab_size if known else 0, self.max_token_id + 1)
        self.vocab_digest: str | None = tokenizer.vocab_digest if known else None
        self.pad_token_id: int = tokenizer.pad_token_id if known else 0
        self.image_token_ids: tuple[int, ...] = tuple(tokenizer.image_token_ids) if known else ()

    def _serve(self, serving: Serving) -> None:
        """Sets what is no part of the key, and so may differ between the users of one folder."""
        said = _renamed_in(self.manifest.file_warnings, self.manifest.serving.files, serving.files)
        self.manifest = replace(self.manifest, serving=serving, file_warnings=said)
        self._media = StoredMedia(
            MediaPaths(serving.files, serving.image_root),
            settings=self.manifest.tokenizer.processor,
            image_token_ids=self.manifest.tokenizer.image_token_ids,
            tokenizer=serving.tokenizer,
            trust_remote_code=self.trust_remote_code,
            processor_file=partial(self.side_file, PROCESSOR_FILE),
            image_size=serving.image_size,
            moved_to=serving.moved_images,
        )
        self.files = serving.files
        self.about = serving.about
        self.layout = serving.layout
        self.tokenizer_name = serving.tokenizer
        self.file_warnings: list[str] = [*serving.warnings, *said]

    def __reduce__(self) -> tuple[object, ...]:
        return open_store, (str(self.folder), self.manifest.serving, self.trust_remote_code, self.fingerprint)

    def __repr__(self) -> str:
        return f"TokenStore({str(self.folder)!r})"

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Sample:
        return self.sample(index)

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        wanted = indices.tolist() if isinstance(indices, np.ndarray) else list(map(operator.index, indices))
        is_plain = self._is_text_alone and bool(wanted) and 0 <= min(wanted) <= max(wanted) < self._size
        if is_plain and not (self._has_media and any(map(self._media_of, wanted))):
            return self._tokens.many(wanted)
        return [self.sample(index) for index in wanted]

    def sample(self, index: int, start: int = 0, stop: int | None = None) -> Sample:
        """A sample as it is served; of a document, that stretch of its tokens."""
        index = self._checked(index)
        items = self._items(index) if self._has_media else []
        if self.has_groups and len(spans := self._sequence_spans(index)) > 1:
            counts = accumulate(self._of_sequences(index, "sequence_images"), initial=0)
            own = [items[first:last] for first, last in pairwise(counts)]
            sample = {"sequences": [self._sequence(index, *span, each) for span, each in zip(spans, own, strict=True)]}
        else:
            sample = self._sequence(index, start, stop, items)
        for name, per in self._kept.items():
            if per == "sample":
                sample[name.removeprefix(KEPT)] = self.stored.read(name, index, index + 1).item()
        return sample

    def tokens(self, index: int, start: int = 0, stop: int | None = None) -> Tokens:
        """A sample's ids and loss mask, without opening its images. Several sequences come joined."""
        return self._tokens.one(self._checked(index), start, stop)

    def sequence_tokens(self, index: int) -> list[Tokens]:
        return [self.tokens(index, *span) for span in self._sequence_spans(self._checked(index))]

    @property
    def column_names(self) -> list[str]:
        return [*_ALWAYS, *self._kept]

    def column(self, name: str) -> np.ndarray:
        """One entry a sample; but one a sequence in `sequence_lengths`, and one a token in a kept list."""
        if check_choice("the column", name, self.column_names) in self.stored.entries:
            return self.stored.read(name)
        if name in self._kept:
            return np.concatenate([self.stored.entries_of(name, "token", index) for index in range(self._size)])
        if name in COSTS or (name == "media" and not self._has_media):
            return np.zeros(self._size, np.int32)
        return {
            "media": lambda: np.diff(self.stored.read("first_images")).astype(np.int32),
            "files": lambda: np.repeat(np.arange(len(self.files), dtype=np.int32), self.manifest.file_samples),
            "is_document": lambda: np.full(self._size, not self._holds_tokens),
            "contaminated": lambda: np.zeros(self._size, np.bool_),
            "row_hash": self.token_hashes,
            "group_hash": lambda: self.column("row_hash"),
            "sequences": lambda: np.ones(self._size, np.int32),
            "sequence_lengths": lambda: self.column("lengths"),
        }[name]()

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        """The positions that each sample takes in a pack."""
        return self.aligned_lengths(1)

    @cached_property
    def supervised(self) -> NDArray[np.int32]:
        return self.column("supervised")

    @cached_property
    def images(self) -> NDArray[np.int32]:
        return self.column("images")

    @cached_property
    def image_tokens(self) -> NDArray[np.int32]:
        return self.column("image_tokens")

    def aligned_lengths(self, align: int) -> NDArray[np.int32]:
        """The positions that each sample takes when each of its sequences is rounded up to `align`."""
        lengths = self.column("sequence_lengths")
        if self.layout == "pack_samples":
            lengths = np.maximum(lengths - 1, 0)
        if align > 1:
            lengths = lengths + -lengths % align
        if self.has_groups:
            lengths = np.diff(running_sum(lengths)[self.stored.read("first_sequences")]).astype(np.int32)
        return lengths

    def token_hashes(self) -> NDArray[np.uint64]:
        """Equal for samples with the same ids, mask and image names, in any store."""
        return self._token_hashes

    @cached_property
    def _token_hashes(self) -> NDArray[np.uint64]:
        if "token_hash" in self.stored.entries:
            return self.stored.read("token_hash")
        key = digest_of([self.fingerprint, self.content_digest, self.manifest.files])
        hashes = token_hashes(self._tokens, self.column("lengths"), key).copy()
        for index in np.flatnonzero(self.column("media")).tolist():
            hashes[index] ^= references_hash(self.references(index))
        hashes.flags.writeable = False
        return hashes

    def image_hashes(self) -> NDArray[np.uint64]:
        """For each sample, a hash of its image files' content; 0 where that is not known, or it has none."""
        if not len(digests := self.media_digests()):
            return np.zeros(self._size, np.uint64)
        sums = np.append(np.uint64(0), np.cumsum(digests, dtype=np.uint64))
        return np.diff(sums[self.stored.read("first_images")])

    def media_digests(self) -> NDArray[np.uint64]:
        """A hash of each media file's content, sample by sample. Empty where those are not known."""
        return self.stored.read("image_digests") if self.stored.size("image_digests") else np.zeros(0, np.uint64)

    def repeats_images(self) -> bool:
        """Whether an image is used more than once."""
        return len(np.unique(each := self.media_digests())) < len(each)

    @property
    def warnings(self) -> list[Json]:
        """Each with its `message`, the number of `rows` concerned, and the `file` and `line` of the first."""
        return [{**note, "file": self.files[note["file"]]} for note in self.manifest.warnings]

    @property
    def ops_report(self) -> Json | None:
        """What the operators did, if the source has any."""
        return with_files_renamed(self.manifest.ops_report, dict(enumerate(self.files)))

    def origin(self, index: int) -> tuple[str, int]:
        """The file and line that a sample came from."""
        index = self._checked(index)
        return self.files[self._file(index)], self.stored.read("lines", index, index + 1).item()

    def skipped_rows(self) -> Iterator[RowError]:
        with (self.folder / SKIPPED).open("rb") as listing:
            for file, line, reason in map(json.loads, listing):
                yield RowError(self.files[file], line, reason)

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Text with its special tokens; the numbers themselves where the tokenizer is not known."""
        numbers = np.asarray(ids).tolist()
        return self._tokenizer.decode(numbers) if self._tokenizer else "".join(f"{number} " for number in numbers)

    def side_file(self, name: str) -> Path:
        """Such as the tokenizer's, once it is found sound. For one that the store lacks, a path that does not exist."""
        return self.stored.side_file(name) if name in self.manifest.files else self.folder / name

    def check(self) -> list[str]:
        """Reads the whole store, and names each file that fails its checksum."""
        return self.stored.problems()

    def copy_to(self, folder: str | os.PathLike[str]) -> "TokenStore":
        """The same store in a new folder, linked where the file system allows, which then opens just like this one."""
        copy_store(self.stored, self.manifest, Path(folder).absolute())
        return TokenStore(folder, trust_remote_code=self.trust_remote_code)

    def _checked(self, index: int) -> int:
        index = operator.index(index)
        if not -self._size <= index < self._size:
            raise IndexError(f"There is no sample {index:,} in a store of {self._size:,}.")
        return index + self._size if index < 0 else index

    def _file(self, index: int) -> int:
        return bisect_right(self._file_ends, index)

    def _media_of(self, index: int) -> range:
        return range(*self.stored.index["first_images"].view(index, index + 2))

    def _items(self, index: int) -> list[StoredItem]:
        numbers = self._media_of(index)
        digests = self.stored.read("image_digests", numbers.start, numbers.stop)
        return self._media.items(self._file(index), self.references(index), digests.tolist())

    def references(self, index: int) -> list[bytes]:
        """A sample's images and other media as they are stored: each one's path, or its bytes."""
        numbers = self._media_of(index) if self._has_media else ()
        return [self.stored.entries_of("image_data", "image_byte", number).tobytes() for number in numbers]

    @property
    def _is_text_alone(self) -> bool:
        return self.layout == "input_ids" and not (self.has_groups or self._kept)

    @property
    def is_plain(self) -> bool:
        """Whether each sample is just ids and a loss mask, which lie in the store's own parts."""
        return self._is_text_alone and self._holds_tokens and not self._has_media

    def _of_sequences(self, index: int, name: str) -> list[int]:
        return self.stored.read(name, *self.stored.read("first_sequences", index, index + 2).tolist()).tolist()

    def _sequence_spans(self, index: int) -> Sequence[tuple[int, int | None]]:
        if not self.has_groups:
            return [(0, None)]
        return list(pairwise(accumulate(self._of_sequences(index, "sequence_lengths"), initial=0)))

    def _sequence(self, index: int, start: int, stop: int | None, items: list[StoredItem]) -> Sample:
        ids, mask = self._tokens.one(index, start, stop)
        sample: Sample = {"input_ids": ids, "loss_mask": mask}
        try:
            if self.layout == "pack_samples":
                paths = self._media.paths(items, check=self.manifest.serving.check_images != "none")
                sample = NextTokenSample(tokens=ids, loss_mask=mask.astype(np.float32), image_paths=paths)
            elif items:
                sample |= self._media.inputs(items, ids)
        except ValueError as error:
            raise RowError(*self.origin(index), str(error)) from error
        for name, per in self._kept.items():
            if per == "token":
                sample[name.removeprefix(KEPT)] = self.stored.entries_of(name, per, index)[start:stop].copy()
        return sample

    @cached_property
    def _file_ends(self) -> list[int]:
        return list(accumulate(self.manifest.file_samples))

    @cached_property
    def _tokens(self) -> OwnTokens | MegatronTokens:
        return OwnTokens(self.stored) if self._holds_tokens else MegatronTokens(self.manifest.serving, self.key["data"])

    @cached_property
    def _tokenizer(self) -> Reference | None:
        backend, how = self.manifest.tokenizer.backend, (self.tokenizer_name, self.trust_remote_code)
        if self.vocab_digest is None:
            return None
        if backend == "tokenizers":
            return open_tokenizer(backend, self.stored.side_file(TOKENIZER_FILE), *how)
        # Megatron's files were tokenized elsewhere, and their tokenizer need not be at hand.
        with contextlib.suppress(*() if self._holds_tokens else (ValueError, ModuleNotFoundError)):
            return open_tokenizer(backend, self.folder / TOKENIZER_FILE, *how)
        return None


def open_store(folder: str, serving: Serving, trust: bool, fingerprint: str | None = None) -> TokenStore:
    """Opens a store with other serving settings than those of its manifest."""
    store = TokenStore(folder, trust_remote_code=trust)
    if fingerprint not in (None, store.fingerprint):
        raise ValueError(f"The token store {folder} was replaced by another while it was in use.")
    store._serve(serving)
    return store


def _renamed_in(messages: list[str], before: list[str], now: list[str]) -> list[str]:
    """The messages, naming the files as they are called since the data moved."""
    if not messages or before == now:
        return messages
    names = dict(zip(before, now, strict=True))
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
    return [pattern.sub(lambda match: names[match[0]], message) for message in messages]


def with_files_renamed(report: Any, renamed: dict[Any, Any]) -> Any:
    """A copy of the operators' report in which the files of its examples go by other names."""
    if isinstance(report, list):
        return [with_files_renamed(each, renamed) for each in report]
    if not isinstance(report, dict):
        return report
    copy = {name: with_files_renamed(value, renamed) for name, value in report.items()}
    return copy | {"file": renamed.get(copy["file"], copy["file"])} if {"file", "line"} <= copy.keys() else copy
