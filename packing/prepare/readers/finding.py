"""From the paths that a user gives to the files that hold the rows."""

import glob
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Container, Iterator
from pathlib import Path

from packing.core import paths
from packing.core.checks import nearest, shown
from packing.core.stamps import stamps_of
from packing.media.kinds import kind_of_file
from packing.prepare.readers.file_names import (
    format_of_name,
    looks_like_hub,
    paths_by_split,
    split_ending,
    stem_and_ending,
)

_PAPERWORK = re.compile(
    r"(?i)(?:readme|licen[cs]e|notice|changelog|citation)(?:\.(?:md|txt|rst|cff))?|dataset_infos?\.json"
    r"|_success|_(?:common_)?metadata|thumbs\.db|desktop\.ini|.*\.tar\.idx"  # The last is Energon's, not Megatron's.
)
_MAX_IN_BRACES = 1_000_000

PathLike = str | os.PathLike[str]


class FoundFiles:
    """The data files under each file, folder or glob: in the order given, and by name within each."""

    def __init__(self, given: object) -> None:
        entries = [given] if isinstance(given, str | os.PathLike) else given
        if not isinstance(entries, list | tuple) or not entries or not all(map(is_path, entries)):
            raise ValueError(f"path is {shown(given)}; give a file, a folder, a glob, or a list of them.")
        self.warnings: list[str] = []
        self.refusals: list[str] = []  # Why a recipe must not train on these files, though they can be read.
        self.beside: dict[str, tuple[str, ...]] = {}  # For a caption's file: its image, and any JSON about that.
        # Links stay as they are: in Hugging Face's cache, their targets have lost their names and their neighbours.
        self.given = [paths.absolute(entry) for entry in entries]
        files = [file for path in self.given for file in self._expand(path)]
        self.files = _distinct(files)
        if len(self.files) < len(files):
            twice = list(Counter(files) - Counter(self.files))
            self.warnings.append(
                f"{_some(twice)}: named more than once, and read once. To repeat data, raise `epochs`."
            )

    def _expand(self, path: str) -> list[str]:
        if paths.is_file(path):
            return [_index_of(path)]
        if paths.is_dir(path):
            return self._checked(path, self._data_files(path, list(self._walk(path, frozenset()))))
        if not paths.is_url(path) and Path(path).exists():
            raise ValueError(f"{path} is not a regular file; it is read more than once, so save it to a file first.")
        if paths.is_file(path + ".idx"):
            return [path + ".idx"]
        found = paths.matches(path) if glob.has_magic(path) else []
        if not found and (listed := _in_braces(path)) != [path]:
            return [file for each in listed for file in self._expand(each)]
        if not found:
            raise FileNotFoundError(f"No file or folder matches {path}.{_hint(path)}")
        # `**` matches a folder and also what is in it.
        folders = {match for match, is_folder in found if is_folder}
        tops = [match for match, _ in found if not folders or folders.isdisjoint(_above(match))]
        files = [file for top in tops for file in (self._walk(top, frozenset()) if top in folders else [top])]
        if folders or (path.endswith("*") and any(map(format_of_name, files))):
            return self._checked(path, self._data_files(path, files))
        return self._checked(path, _distinct(list(map(_index_of, files))))

    def _walk(self, folder: str, above: frozenset[str]) -> Iterator[str]:
        if (real := paths.resolved(folder)) in above:
            return
        entries = dict(paths.children(folder))
        if "dataset_dict.json" in entries and (splits := _saved(folder, "dataset_dict.json", "splits")) is not None:
            yield from self._walk(paths.join(folder, self._training_split(folder, splits)), above | {real})
        elif "state.json" in entries and (parts := _saved(folder, "state.json", "_data_files")) is not None:
            yield from (paths.join(folder, part) for part in parts)
        elif ".nv-meta" in entries and paths.is_file(paths.join(folder, ".nv-meta/split.yaml")):
            yield from self._energon_shards(folder)
        else:
            for name, is_folder in entries.items():
                if not name.startswith((".", "~$", "__MACOSX")):
                    entry = paths.join(folder, name)
                    yield from self._walk(entry, above | {real}) if is_folder else [entry]

    def _training_split(self, folder: str, splits: list[str]) -> str:
        if len(splits) == 1:
            return splits[0]
        if "train" not in splits:
            raise ValueError(f"{folder} has the splits {splits} and no 'train'; give the path of the one to read.")
        others = ", ".join(split for split in splits if split != "train")
        self.warnings.append(f"{folder}: only the train split is read, not {others}.")
        return "train"

    def _energon_shards(self, folder: str) -> list[str]:
        import yaml

        file = paths.join(folder, ".nv-meta/split.yaml")
        try:
            listing = yaml.safe_load(paths.read_bytes(file))
            parts = {
                split: [shard for pattern in patterns for shard in _in_braces(pattern)]
                for split, patterns in listing["split_parts"].items()
                if patterns
            }
            excluded = {shard for pattern in listing.get("exclude") or () for shard in _in_braces(pattern)}
        except (yaml.YAMLError, KeyError, TypeError, AttributeError):
            raise ValueError(f"{file} does not list Energon's `split_parts`; give the tar files by a glob.") from None
        if samples := sorted(entry for entry in excluded if not entry.endswith(".tar")):
            self.refusals.append(
                f"{file} excludes {len(samples):,} single sample(s), such as {samples[0]}, which would be trained on. "
                "Give the training shards as `path`, and those samples under `exclude`."
            )
        shards = parts[self._training_split(folder, list(parts))]
        return [paths.join(folder, shard) for shard in shards if shard not in excluded]

    def _data_files(self, source: str, found: list[str]) -> list[str]:
        """Leaves out what is plainly not data, and warns of whatever else it leaves out."""
        images, others, logs = [], [], _download_logs(found)
        for file in found:
            if kind_of_file(name := paths.name(file)):
                images.append(file)
            elif not _PAPERWORK.fullmatch(name) and file not in logs:
                others.append(_index_of(file))
        pictures = {split_ending(file)[0]: file for file in images}
        formats = {file: format_of_name(file) for file in _distinct(others)}
        pairs = {file: pictures[stem] for file in formats if (stem := split_ending(file)[0]) in pictures}
        kinds = set(formats.values())
        # Beside structured data, a text file is more often a note than a corpus, and a tar more often holds its images.
        wanted = kinds - {None, "lines", "tar"} or kinds & {"lines"} or {"tar"}
        captions = [file for file in pairs if formats[file] == "lines"]
        apart = [file for file, kind in formats.items() if kind in wanted - {"lines"} and file not in pairs]
        if captions and (not apart or (len(captions) > len(apart) and _size(list(pairs)) > _size(apart))):
            wanted = {"lines"}  # With facts about each image in a .json that is read along with them.
        files = [file for file, kind in formats.items() if kind in wanted]
        paired = {file: (pairs[file], *_facts(file, pairs)) for file in files if file in pairs and _is_caption(file)}
        read_along = {file for beside in paired.values() for file in beside}
        left = [file for file, kind in formats.items() if kind not in wanted and file not in read_along]
        if not files:
            advice = f" It has {_some(left)}; to read those, give a glob and `format`." if left else ""
            raise ValueError(f"{source} has no JSON, CSV, TSV, Parquet, Arrow, text, tar or Megatron file.{advice}")
        texts = [file for file in left if formats[file] == "lines"]
        if len(texts) > len(files) and _size(texts) > _size(files):
            self.refusals.append(
                f"{source} has more in {len(texts):,} text files than in {_some(files)}, and only the latter would be "
                f"read. Give a glob that chooses, such as `**/*{split_ending(texts[0])[1]}`."
            )
        if left:
            self.warnings.append(
                f"{source}: {len(left):,} file(s) are not read: {_some(left)}. List paths or globs to choose the files."
            )
        if wanted == {"lines"} and paired and (alone := [file for file in files if file not in paired]):
            self.refusals.append(
                f"{source}: unlike the other files, {_some(alone)} have no image or clip of the same name, and "
                "would be learnt as documents. Add those, or move them out of the folder."
            )
        if wanted == {"lines"} and paired and (alone := [file for file in images if file not in read_along]):
            self.warnings.append(
                f"{source}: {len(alone):,} image(s) or clip(s) have no text of their own: {_some(alone)}."
            )
        self.beside |= paired
        return files

    def _checked(self, source: str, files: list[str]) -> list[str]:
        """`files` are what one folder or glob holds. Those that are listed one by one are meant."""
        stems = [(paths.parent(file), stem_and_ending(file)[0]) for file in files if format_of_name(file)]
        counts = Counter(stems)
        if copies := [paths.join(*stem) + ".*" for stem, count in counts.items() if count > 1]:
            self.refusals.append(
                f"{source} has {_some(copies)} in several formats, and their rows would be trained on twice. Give a "
                "glob that chooses one ending; if they hold different rows, list a glob for each."
            )
        if splits := paths_by_split(files):
            keys = ", ".join(
                f"{'path' if split == 'train' else split}: {json.dumps(listed, ensure_ascii=False)}"
                for split, listed in splits.items()
            )
            self.warnings.append(f"{source} holds the files of several splits, and all are read.")
            self.refusals.append(
                f"{source} holds held-out files, which would be trained on. In a recipe, write `{keys}`. To train on "
                "all of them, list those paths together."
            )
        return files


def is_path(entry: object) -> bool:
    return isinstance(entry, str | os.PathLike) and bool(os.fspath(entry))


def _distinct(files: list[str]) -> list[str]:
    """Each file once, by its shortest path where links to folders lead to it by several."""
    real = {folder: paths.resolved(folder) for folder in set(map(paths.parent, files))}
    longest_first = sorted(files, key=lambda file: -file.count("/"))
    kept = set({(real[paths.parent(file)], file.rpartition("/")[2]): file for file in longest_first}.values())
    return [file for file in dict.fromkeys(files) if file in kept]


def _download_logs(files: list[str]) -> set[str]:
    """Beside the tar or the folder `00000`, img2dataset logs its work in `00000_stats.json` and `00000.parquet`."""
    stems = {file.removesuffix("_stats.json") for file in files if file.endswith("_stats.json")}
    shards = stems and stems & {name for file in files for name in (paths.parent(file), file.removesuffix(".tar"))}
    return {stem + end for stem in shards for end in ("_stats.json", ".parquet")}


def _size(files: list[str]) -> int:
    return sum(stamp[0] for stamp in stamps_of(files))


def _is_caption(file: str) -> bool:
    return split_ending(file)[1].lower() in (".txt", ".text", ".json")


def _facts(file: str, found: Container[str]) -> list[str]:
    facts = split_ending(file)[0] + ".json"
    return [facts] if facts in found and facts != file else []


def _above(path: str) -> Iterator[str]:
    return itertools.accumulate(path.split("/")[:-1], lambda folder, name: f"{folder}/{name}")


def _in_braces(pattern: str) -> list[str]:
    """WebDataset's `shard-{000..127}.tar`."""
    if "{" not in pattern:
        return [pattern]
    from braceexpand import braceexpand

    try:
        listed = list(itertools.islice(braceexpand(pattern, escape=False), _MAX_IN_BRACES + 1))
    except ValueError:  # The braces do not pair up.
        return [pattern]
    if len(listed) > _MAX_IN_BRACES:
        raise ValueError(f"{pattern} stands for more than {_MAX_IN_BRACES:,} files, which is the limit.")
    return listed


def _hint(path: str) -> str:
    if paths.is_url(path):
        return ""
    base = next(folder for folder in Path(path).parents if folder.is_dir())
    missing = Path(path).relative_to(base)
    if near := nearest(missing.parts[0], [each.name for each in base.iterdir()]):
        return near
    return f" For a dataset on the Hugging Face hub, write `hub: {missing}`." if looks_like_hub(str(missing)) else ""


def _index_of(file: str) -> str:
    return index if file.endswith(".bin") and paths.is_file(index := file[:-4] + ".idx") else file


def _saved(folder: str, name: str, key: str) -> list[str] | None:
    """The splits or files that `datasets`' save_to_disk listed, or None where the file is something else."""
    try:
        entries = json.loads(paths.read_bytes(paths.join(folder, name)))[key]
        return [entry if isinstance(entry, str) else entry["filename"] for entry in entries]
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        return None


def _some(files: list[str]) -> str:
    names = ", ".join("/".join(file.split("/")[-2:]) for file in files[:5])
    return names + (f" and {len(files) - 5:,} more" if len(files) > 5 else "")
