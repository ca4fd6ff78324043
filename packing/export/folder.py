"""Writes an export: a folder for each split, and a file that names the plan."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from packing.collate.hf_rows import rows_of, write_rows
from packing.collate.placement import round_up
from packing.core.digests import digest_of
from packing.core.files import atomic_folder, remove, writing_to
from packing.core.imports import require
from packing.core.paths import is_url
from packing.core.progress import progress_bar
from packing.export.formats import FORMATS, PARQUET_FILE, Columns, Exported, Format
from packing.loader.dataset import MixedPackedDataloader
from packing.media.kinds import KINDS
from packing.select import HELD_OUT
from packing.store.views import Dataset, StoreView, as_view, content_of, store_of

MANIFEST = "packplan.json"
_SPLITS_FILE, _ARROW_FILE = "dataset_dict.json", "packs.arrow"
_HELD = {"input_ids", "labels", "loss_mask", "sequences"}  # The keys of a sample that are no kept column.


def destination(given: str) -> Path:
    """Refuses a place that holds anything but an earlier export."""
    if is_url(given):
        raise ValueError(f"{given} is a URL; export to a folder on this machine, and copy that.")
    folder = Path(given).expanduser().resolve()
    found = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if others := found - ({MANIFEST, _SPLITS_FILE, "train", *HELD_OUT} if MANIFEST in found else set()):
        raise ValueError(f"{folder} holds {min(others)}, which is no part of an export; give a new folder.")
    return folder


def write_export(splits: Mapping[str, MixedPackedDataloader], to: str, folder: Path) -> str:
    """Gives the lines for that trainer's config. The folder appears, or is replaced, only once it is whole."""
    form, options = FORMATS[to], splits["train"].plan.settings
    for packs in splits.values():
        _check_fits(packs, form.reader)
    with writing_to(folder.parent, "the export", "give another folder"), atomic_folder(folder) as staged:
        widest = max(_write_split(packs, form, staged / split) for split, packs in splits.items())
        if form.storage == "saved":
            _write_json(staged / _SPLITS_FILE, {"splits": list(splits)})
        width = round_up(max(widest, options.max_length), options.align)
        sizes = {split: len(packs) for split, packs in splits.items()}
        settings = form.settings(Exported(folder, sizes, width, options.align))
        plans = {split: {"plan": each.plan.fingerprint, "packs": len(each)} for split, each in splits.items()}
        about = {"format": to, "plan": plans["train"]["plan"], "tokenizer": splits["train"].plan.provenance.tokenizer}
        _write_json(staged / MANIFEST, about | {"splits": plans, "settings": settings})
        remove(destination(str(folder)))
    return settings


def _views(packs: MixedPackedDataloader) -> list[StoreView]:
    return [as_view(each) for each in packs.datasets if isinstance(each, Dataset)]


def _check_fits(packs: MixedPackedDataloader, reader: str) -> None:
    """What the stores show at once. Any other fault comes out at its pack."""
    for name, dataset in zip(packs.source_names, _views(packs), strict=True):
        if store_of(dataset).layout != "input_ids":
            raise ValueError("the plan has `layout: pack_samples`, which no export takes; plan without that key.")
        if media := [kind.field for kind in KINDS.values() if dataset.per_row(kind.costs[0]).any()]:
            lost, remedy = media[0], "train with PackTrainer"
        elif dataset.has_groups:
            lost, remedy = "samples of several sequences, such as pairs", "train with PreferenceTrainer"
        elif kept := sorted(dataset[0].keys() - _HELD):
            lost, remedy = f"the column {kept[0]!r}", "to go without it, write `ignore` in place of `keep`"
        else:
            continue
        raise ValueError(f"source {name!r} has {lost}, which {reader}'s packed rows cannot hold; {remedy}.")


def _write_split(packs: MixedPackedDataloader, form: Format, folder: Path) -> int:
    """Gives the positions of the widest pack."""
    options, widest = packs.plan.settings, 0

    def columns() -> Iterator[Columns]:
        nonlocal widest
        with progress_bar(f"Exporting {folder.name}", len(packs)) as advance:
            for row in rows_of(packs, form.reader):
                widest = max(widest, int(round_up(row.seq_lengths, options.align).sum()))
                yield form.columns(row, options)
                advance(1)

    folder.mkdir()
    if form.storage == "parquet":
        write_rows(columns(), partial(require("pyarrow.parquet", "export").ParquetWriter, folder / PARQUET_FILE))
    else:
        write_rows(columns(), partial(require("pyarrow", "export").ipc.new_stream, str(folder / _ARROW_FILE)))
        _describe_saved(folder, digest_of([form.reader, packs.plan.fingerprint, *map(content_of, _views(packs))]))
    return widest


def _describe_saved(folder: Path, fingerprint: str) -> None:
    """As `save_to_disk` would, but without the features, which older releases of datasets could not read."""
    formats: dict[str, object]
    formats = {"_format_columns": None, "_format_kwargs": {}, "_format_type": None, "_output_all_columns": False}
    state = {"_data_files": [{"filename": _ARROW_FILE}], "_fingerprint": fingerprint, "_split": None, **formats}
    _write_json(folder / "state.json", state)
    _write_json(folder / "dataset_info.json", {})


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
