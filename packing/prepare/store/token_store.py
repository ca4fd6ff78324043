"""The token store: one source's samples, memory-mapped."""

import json
import operator
import os
import shutil
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core.cache import cache_folder
from packing.core.digests import digest_of
from packing.core.stamps import file_digests, stamp_of
from packing.prepare.rows import RowError
from packing.prepare.store.image_paths import ImagePaths, with_example_files
from packing.prepare.store.manifest import checksum_problems, map_arrays, new_folder, read_manifest, write_manifest
from packing.prepare.tokenize.tokenizer import BYTES, TOKENIZER_FILE
from packing.samples import NextTokenSample


class TokenStore:
    """An indexable dataset of tokenized samples. It opens without torch or transformers, and pickles as its path.

    A sample is a dict of `input_ids` and `loss_mask` (not shifted), with the model's media keys where it has
    images. `lengths`, `supervised`, `images` and `image_tokens` hold one count for each sample.
    """

    def __init__(self, folder: str | os.PathLike[str], *, trust_remote_code: bool = False) -> None:
        self.folder = Path(folder).absolute()
        self._trust_remote_code = trust_remote_code  # Never read from the folder, which may be a stranger's.
        self._manifest = manifest = read_manifest(self.folder)
        self._arrays = map_arrays(self.folder, manifest)
        self._serve(manifest["serving"])
        self.supervised: NDArray[np.int32] = self._arrays["supervised"]
        self.images: NDArray[np.int32] = self._arrays["images"]
        self.image_tokens: NDArray[np.int32] = self._arrays["image_tokens"]
        self.key: dict[str, str] = manifest["key"]
        self.fingerprint = digest_of(self.key)
        self.rows_read: int = manifest["rows_read"]
        self.skipped: int = manifest["skipped"]
        self.without_loss: int = manifest["without_loss"]
        self.max_token_id: int = manifest["max_token_id"]
        tokenizer = manifest["tokenizer"]
        known = tokenizer["backend"] != BYTES or manifest["tokenized_here"]
        self.vocab_size: int = max(tokenizer["vocab_size"] if known else 0, self.max_token_id + 1)
        self.vocab_digest: str | None = tokenizer["vocab_digest"] if known else None
        self.pad_token_id: int = tokenizer["pad_token_id"] if known else 0
        self.image_token_ids: tuple[int, ...] = tuple(tokenizer["image_token_ids"]) if known else ()

    def _serve(self, serving: dict[str, Any]) -> None:
        """Sets what is no part of the key, and so may differ between the users of one folder."""
        self._serving = serving
        self._place = ImagePaths(serving["files"], serving["image_root"])
        self.files: list[str] = serving["files"]
        self.layout: str = serving["layout"]
        self.tokenizer_name: str = serving["tokenizer"]

    def __reduce__(self) -> tuple[Any, ...]:
        return open_store, (str(self.folder), self._serving, self._trust_remote_code, self.fingerprint)

    def __repr__(self) -> str:
        return f"TokenStore({str(self.folder)!r})"

    def __len__(self) -> int:
        return len(self.supervised)

    def __getitem__(self, index: int) -> dict[str, Any]:
        ids, mask = self.tokens(index)
        if self.layout == "pack_samples":
            paths = [(image, 0) for image in self._images(index)]
            return NextTokenSample(tokens=ids, loss_mask=mask.astype(np.float32), image_paths=paths)
        if self.images[index]:
            return {"input_ids": ids, "loss_mask": mask, **self._media(index, ids)}
        return {"input_ids": ids, "loss_mask": mask}

    def __getitems__(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        wanted = list(indices)
        rows = np.array(wanted)
        is_plain = self.layout == "input_ids" and not self._manifest["in_place"] and rows.dtype == np.int64
        if not (is_plain and 0 <= min(wanted) <= max(wanted) < len(self) and not self.images[rows].any()):
            return [self[index] for index in wanted]
        # Widening and unpacking once for all the samples takes a third of the time.
        offsets, tokens, bits = self._arrays["token_offsets"], self._arrays["tokens"], self._arrays["loss_bits"].data
        spans = list(zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True))
        view = tokens.view(np.uint8).data
        size = tokens.itemsize
        ids = np.frombuffer(b"".join([view[a * size : b * size] for a, b in spans]), tokens.dtype).astype(np.int64)
        mask = np.unpackbits(np.frombuffer(b"".join([bits[a >> 3 : (b + 7) >> 3] for a, b in spans]), np.uint8))
        samples, token, bit, flags = [], 0, 0, mask.view(bool)
        for start, end in spans:
            origin = bit - (start & ~7)
            following = token + end - start
            samples.append({"input_ids": ids[token:following], "loss_mask": flags[origin + start : origin + end]})
            token, bit = following, origin + ((end + 7) & ~7)
        return samples

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        """The positions that each sample takes in a pack."""
        tokens = self._arrays["lengths"]
        return np.maximum(tokens - 1, 0) if self.layout == "pack_samples" else tokens

    @property
    def warnings(self) -> list[dict[str, Any]]:
        """Each with its `message`, the number of `rows` concerned, and the `file` and `line` of the first."""
        return [note | {"file": self.files[note["file"]]} for note in self._manifest["warnings"]]

    @property
    def ops_report(self) -> dict[str, Any] | None:
        """What the operators did, if the source has any."""
        report = self._manifest["ops_report"]
        return report and with_example_files(report, dict(enumerate(self.files)))

    def tokens(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """A sample's ids and loss mask, without opening its images."""
        index, arrays = self._checked(index), self._arrays
        if self._manifest["in_place"]:
            ids = self._megatron[index]["input_ids"]
            return ids, np.ones(len(ids), bool)
        start, end = arrays["token_offsets"][index : index + 2].tolist()
        bits = np.unpackbits(arrays["loss_bits"][start >> 3 : (end + 7) >> 3])
        return arrays["tokens"][start:end].astype(np.int64), bits[start & 7 : end - (start & ~7)].view(bool)

    def origin(self, index: int) -> tuple[str, int]:
        """The file and line that a sample came from."""
        return self.files[self._file(index)], int(self._arrays["lines"][index])

    def skipped_rows(self) -> Iterator[RowError]:
        return (RowError(self.files[file], line, reason) for file, line, reason in self._lines("skipped.jsonl"))

    def decode(self, ids: Sequence[int] | NDArray[Any]) -> str:
        """Text with its special tokens; the numbers themselves where the tokenizer is not known."""
        numbers = np.asarray(ids).tolist()
        return self._tokenizer.decode(numbers) if self.vocab_digest else "".join(f"{number} " for number in numbers)

    def check(self) -> list[str]:
        """Reads the whole store, and names each file that fails its checksum."""
        return checksum_problems(self.folder, self._manifest)

    def copy_to(self, folder: str | os.PathLike[str]) -> "TokenStore":
        """The same store in a new folder, linked where the file system allows, which then opens just like this one."""
        target = Path(folder).absolute()
        if target.exists() and read_manifest(target)["key"] != self.key:
            raise ValueError(f"{target} holds another token store; give a new folder.")
        with new_folder(target, beside=target.parent) as partial:
            for name in self._manifest["files"]:
                try:
                    (partial / name).hardlink_to(self.folder / name)
                except OSError:
                    shutil.copyfile(self.folder / name, partial / name)
            write_manifest(partial, self._manifest | {"serving": self._serving})
        return TokenStore(target, trust_remote_code=self._trust_remote_code)

    def _checked(self, index: int) -> int:
        index, size = operator.index(index), len(self.supervised)
        if not -size <= index < size:
            raise IndexError(f"There is no sample {index:,} in a store of {size:,}.")
        return index + size if index < 0 else index

    def _file(self, index: int) -> int:
        return bisect_right(self._file_ends, self._checked(index))

    def _lines(self, name: str) -> Iterator[Any]:
        with (self.folder / name).open("rb") as file:
            yield from map(json.loads, file)

    def _images(self, index: int) -> list[str | bytes]:
        index, arrays = self._checked(index), self._arrays
        first, last = arrays["first_images"][index : index + 2].tolist()
        spans = pairwise(arrays["image_offsets"][first : last + 1].tolist())
        return [self._place.image(self._file(index), arrays["image_data"][a:b].tobytes()) for a, b in spans]

    def _media(self, index: int, ids: NDArray[np.int64]) -> dict[str, Any]:
        from packing.prepare.images import decode_image
        from packing.prepare.tokenize.vision import fixed_pixels

        processor = self._processor
        try:
            pictures = [decode_image(image) for image in self._images(index)]
            if processor is None:
                return {"pixel_values": fixed_pixels(pictures, self._serving["image_size"])}
            return processor.media(pictures, ids, self.image_token_ids)
        except ValueError as error:
            raise RowError(*self.origin(index), str(error)) from error

    @cached_property
    def _file_ends(self) -> list[int]:
        return list(accumulate(self._manifest["file_samples"]))

    @cached_property
    def _tokenizer(self) -> Any:
        from packing.prepare.tokenize.pretrained import open_tokenizer

        backend = self._manifest["tokenizer"]["backend"]
        return open_tokenizer(backend, self.folder / TOKENIZER_FILE, self.tokenizer_name, self._trust_remote_code)

    @cached_property
    def _processor(self) -> Any:
        planned = self._manifest["tokenizer"]["processor"]
        if planned is None:
            return None
        from packing.prepare.tokenize.pretrained import load_processor
        from packing.prepare.tokenize.vision import Processor

        return Processor(load_processor(self.tokenizer_name, self._trust_remote_code, planned["arguments"]))

    @cached_property
    def _megatron(self) -> Any:
        from packing.prepare.readers import MegatronDataset

        dataset = MegatronDataset(self.files)
        untouched = in_place_stamps(self.files) == self._serving["stamps"]
        if not untouched and in_place_digest(self.files, cache_folder()) != self.key["data"]:
            raise ValueError(f"{self.files[0]} or a file beside it has changed since {self.folder} was built.")
        return dataset


def in_place_stamps(indexes: list[str]) -> list[list[int]]:
    return [list(stamp_of(file)) for file in _with_bins(indexes)]


def in_place_digest(indexes: list[str], cache: Path) -> str:
    return digest_of(file_digests(_with_bins(indexes), cache / "digests" / digest_of(indexes)).tobytes().hex())


def _with_bins(indexes: list[str]) -> list[str]:
    return [str(Path(index).with_suffix(suffix)) for index in indexes for suffix in (".idx", ".bin")]


def open_store(folder: str, serving: dict[str, Any], trust: bool, fingerprint: str | None = None) -> TokenStore:
    """Opens a store with other serving settings than those of its manifest."""
    store = TokenStore(folder, trust_remote_code=trust)
    if fingerprint not in (None, store.fingerprint):
        raise ValueError(f"The token store {folder} was replaced by another while it was in use.")
    store._serve(serving)
    return store


def watched_images(store: TokenStore, place: ImagePaths) -> Iterator[str]:
    """The image files that a store's key covers, for data that lies at `place`."""
    return (place.path(file, os.fsencode(reference)) for file, reference in store._lines("watched.jsonl"))
