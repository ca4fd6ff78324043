"""Datasets on the Hugging Face hub: which commit is meant, and which files `datasets` finds for a split."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from packing.core import paths
from packing.core.cache import remember
from packing.core.checks import shown
from packing.core.digests import digest_of
from packing.core.imports import require
from packing.core.stamps import data_digests, stamps_of
from packing.prepare.readers.hub_files import HubFiles, plain_layout
from packing.prepare.readers.in_memory import DatasetSource
from packing.prepare.readers.options import ReadOptions
from packing.prepare.readers.source import Records, Section, Shard, Sizes, SourceShard
from packing.prepare.readers.tables import MAX_COLUMNS

logger = logging.getLogger("packplan")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SECONDS_TO_ANSWER = 10


@dataclass(frozen=True)
class Hub:
    """A dataset as `datasets.load_dataset` names it: on the hub, or in a local folder with the same layout."""

    name: str
    subset: str | None = None
    split: str | None = None  # "train" by default. A slice such as "train[:1000]" works too.
    revision: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.name, os.PathLike):
            object.__setattr__(self, "name", os.fspath(self.name))
        for key, value in {
            "hub": self.name,
            "subset": self.subset,
            "split": self.split,
            "revision": self.revision,
        }.items():
            if not (isinstance(value, str) and value) and (value is not None or key == "hub"):
                raise ValueError(f"{key} is {shown(value)}; give it as text, in quotes if need be.")
        if paths.is_url(self.name):
            raise ValueError(f"hub is the URL {paths.redacted(self.name)}; give the name alone, as in owner/dataset.")


class HubSource(DatasetSource):
    def __init__(self, hub: Hub, options: ReadOptions, cache: Path) -> None:
        self._cache, self._split = cache, hub.split or "train"
        self._splits = sorted({part.partition("[")[0].strip() for part in self._split.split("+")})
        if paths.is_dir(folder := paths.absolute(hub.name)):
            if hub.revision:
                raise ValueError(f"{folder} is a folder, which has no revisions; leave `revision` out.")
            self._hub, self._commit = dataclasses.replace(hub, name=folder), None
        else:
            self._hub, self._commit = hub, _commit_of(hub, cache)
        super().__init__(None, options, f"{self._hub.name} ({', '.join(filter(None, [hub.subset, self._split]))})")
        if self._commit is None and options.image_root is None:
            self.image_root = folder

    @cached_property
    def _content(self) -> str:
        if self._commit:
            return self._commit
        folder = self._hub.name
        files = sorted(str(file) for file in Path(folder).rglob("*") if file.is_file())
        files = [file for file in files if "/." not in file.removeprefix(folder)]
        digests = data_digests(
            dict(zip(files, stamps_of(files), strict=True)), self._cache / "digests" / f"{digest_of(folder)}.json"
        )
        return digest_of({file.removeprefix(folder): digest for file, digest in digests.items()})

    def identity(self) -> str:
        return digest_of(["hub", self._content, self._hub.subset, self._split])

    def about(self) -> dict[str, object]:
        hub = self._hub
        named = {"hub": hub.name, "subset": hub.subset, "split": self._split, "revision": hub.revision}
        return named | {"commit": self._commit}

    def cut(self, section: Section, shard_bytes: int = Sizes().least) -> list[SourceShard]:
        if not self._files:
            return super().cut(section, shard_bytes)
        return self._keyed(self._files.pieces(self.name, self._split, Sizes.growing_from(shard_bytes)))

    def records(self) -> Iterator[tuple[str, Records]]:
        if not self._files:
            return super().records()
        return (
            (self.name, self._records(each)) for each in self._files.pieces(self.name, self._split, Sizes(), raw=True)
        )

    def _records(self, piece: Shard) -> Records:
        return self._files.records(piece) if self._files else super()._records(piece)

    @cached_property
    def _files(self) -> HubFiles | None:
        """None unless the dataset is plain files. `datasets` would give each column one type, and so change values."""
        memo = self._cache / "hub" / f"{self._copy_name}.json"  # Finding them takes the network.
        try:
            layout = json.loads(memo.read_bytes())
        except (OSError, ValueError):
            with _explained(self._hub):
                layout = plain_layout(self._builder(), self._hub.name, self._commit)
            remember(memo, json.dumps(layout).encode())
        return HubFiles(layout, self._local, self._options, self._content) if layout else None

    def _local(self, name: str) -> str:
        """Where one of the dataset's files is on this machine, once it has been downloaded."""
        if self._commit is None:
            return paths.join(self._hub.name, name)
        client = require("huggingface_hub", f"Reading {_called(self._hub)}")
        with _explained(self._hub):
            return client.hf_hub_download(self._hub.name, name, repo_type="dataset", revision=self._commit)

    @property
    def _copy_name(self) -> str:
        return digest_of([self._content, self._hub.subset, self._splits])[:32]

    def _builder(self) -> Any:
        datasets, hub = require("datasets", f"Reading {_called(self._hub)}"), self._hub
        if self._commit is None and any(Path(hub.name).glob("**/state.json")):
            raise ValueError("it was written by save_to_disk; give it as `path`, not as `hub`.")
        # A folder for just this content: `datasets` would take an old copy of a local folder or, without a network,
        # whichever revision it used last.
        copy = Path(datasets.config.HF_DATASETS_CACHE, "packplan", self._copy_name)
        builder = datasets.load_dataset_builder(hub.name, hub.subset, revision=self._commit, cache_dir=str(copy))
        if builder.config.data_files and self._splits != ["all"]:  # A copy that is found without a network has none.
            _narrow(builder, self._splits)
        return builder

    def _load(self) -> Any:
        with _explained(self._hub):
            builder = self._builder()
            if hasattr(builder.config, "na_filter"):  # A table in a layout of its own. Its cells stay text.
                builder.config.na_filter, builder.config.converters = False, dict.fromkeys(range(MAX_COLUMNS), str)
            builder.download_and_prepare()
            return builder.as_dataset(self._split)

    def __getstate__(self) -> dict[str, object]:
        """A worker may be on another machine, so it loads the dataset for itself."""
        return {name: value for name, value in vars(self).items() if name not in ("_dataset", "_digests", "_files")}


def _narrow(builder: Any, splits: list[str]) -> None:
    """Leaves the other splits alone. Passing `data_files` would too, but loses the card's types and row counts."""
    files = builder.config.data_files
    if unknown := [split for split in splits if split not in files]:
        raise ValueError(f"it has no split {unknown[0]!r}; set `split` to one of {', '.join(map(str, files))}.")
    for by_split in files, builder.info.splits or {}:
        for other in set(by_split) - set(splits):
            del by_split[other]
    builder.info.size_in_bytes = None  # The disk need not have room for them all.


def _called(hub: Hub) -> str:
    return f"the dataset {hub.name}" + (f" at {hub.revision}" if hub.revision else "")


@contextlib.contextmanager
def _explained(hub: Hub) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` and the hub's client have many kinds.
        if getattr(error, "errno", None) or isinstance(error, ModuleNotFoundError):
            raise
        cause = f"{error} ({error.__cause__})" if error.__cause__ else str(error)
        raise ValueError(f"Cannot load {_called(hub)}: {paths.redacted(cause)}") from None


def _commit_of(hub: Hub, cache: Path) -> str:
    """The commit that the revision names now or, without a network, the one that it named last."""
    if hub.revision and _COMMIT.fullmatch(hub.revision):
        return hub.revision
    client = require("huggingface_hub", f"Reading {_called(hub)}")

    api, errors = client.HfApi(), require("huggingface_hub.errors", "Reading the hub")
    memo = cache / "hub" / digest_of([api.endpoint, hub.name, hub.revision or "main"])
    try:
        commit = str(api.dataset_info(hub.name, revision=hub.revision, timeout=_SECONDS_TO_ANSWER).sha)
    except errors.HFValidationError:
        raise ValueError(f"hub is {shown(hub.name)}, which is no folder and no name such as owner/dataset.") from None
    except errors.RevisionNotFoundError:
        raise ValueError(
            f"The dataset {hub.name} has no revision {hub.revision!r}; give a branch or a commit."
        ) from None
    except errors.RepositoryNotFoundError:
        raise ValueError(
            f"The hub does not show {_called(hub)}. Check the name; for a private or gated one, run `hf auth login`."
        ) from None
    except Exception as error:
        if paths.http_status(error) in (401, 403):  # With the last commit, nobody would notice that it is stale.
            raise paths.AccessError(f"The hub refuses us {_called(hub)}; {paths.HUB_LOGIN}.") from None
        if not (memo.is_file() and _COMMIT.fullmatch(commit := memo.read_text())):
            raise ConnectionError(
                f"The hub cannot be reached ({paths.redacted(str(error))}), and {_called(hub)} is not in the cache "
                f"{cache}. Start once with a network."
            ) from None
        logger.info("The hub cannot be reached, so %s stays at the commit %s.", _called(hub), commit)
        return commit
    remember(memo, commit.encode())
    return commit
