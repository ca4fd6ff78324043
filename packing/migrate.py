"""All that is known of what earlier releases stored. Each function takes that, and gives it in today's form.

Nothing here writes to the user's copy, and what is in today's form already passes through unchanged.

| Release | Plans | Token stores | Resume states |
|---|---|---|---|
| cd93c5b | 1 | 1 | 1, without `prefixes` |
| c131875 | 1 or 2 | 2 | 1 |
| Today | 3 | 3 | 1 |
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64_intdigest

from packing.core.cache import cache_folder
from packing.core.digests import digest, digest_of
from packing.core.folders import Json
from packing.core.stamps import file_digests

if TYPE_CHECKING:
    from packing.plan import PackPlan
    from packing.store.token_store import TokenStore
    from packing.store.views import StoreView

Named = Iterable[tuple[str, Any]]  # Datasets, each with the name that its plan gives it.

UPGRADE_STEP = (
    "If only packplan has changed, run `packplan build` with the release that started the run, "
    "and serve that folder in place of the recipe."
)

# Plans


def plan(manifest: Json) -> Json:
    if manifest["version"] > 2:
        return manifest
    totals = {"positions" if name == "room" else name: value for name, value in manifest["totals"].items()}
    metadata = manifest["metadata"]
    if "split" in metadata and isinstance(metadata.get("recipe"), dict):  # Otherwise it is an entry of the user's.
        written = metadata["recipe"]
        by_position = written.get("split_by", "content" if written.get("version") == 2 else "position") == "position"
        metadata = metadata | {"recipe": _recipe(written), "split_by_position": by_position}
    return manifest | {"totals": totals, "metadata": metadata}


def _recipe(written: Json) -> Json:
    """With the defaults of its day written out."""
    defaults: Json = {"oversize_policy": "drop"}
    sources = [{"path": each} if isinstance(each, str) else each for each in written["sources"]]
    if written.get("version", 1) == 1:
        defaults |= {"strategy": "lookahead", "shuffle_by": "position", "ops_on_held_out": True}
        sources = [_name_in_version_1(each) | each for each in sources]
    return _without_retired(defaults | written) | {"sources": list(map(_without_retired, sources))}


def _without_retired(keys: Json) -> Json:
    return {name: value for name, value in keys.items() if name not in ("version", "split_by", "append_stop_token")}


def _name_in_version_1(source: Json) -> Json:
    """Where it is not today's: these three compressions were not known."""
    path = source.get("path") or ""
    name = PurePosixPath(path[0] if isinstance(path, list) else path).name
    return {"name": re.sub(r"\.[a-z]+$", "", name)} if re.fullmatch(r"[^*?[{]+\.(gzip|bz2|xz)", name) else {}


def is_earlier(plan: "PackPlan") -> bool:
    return "split_by_position" in plan.metadata


def view(store: "TokenStore", part: Any) -> tuple[np.ndarray, str] | None:
    """The rows and the fingerprint of a split by position, which was stored as a stretch of a seeded shuffle."""
    if not isinstance(part, list):
        return None
    from samplers.shuffles import fill_independent

    seed, start, stop = part[:3]
    of_store = part[3] if part[3:] else store.fingerprint
    order = np.empty(len(store), np.int32)
    fill_independent(order, len(store), seed, source=-1)
    return np.sort(order[start:stop]), digest([of_store, [seed, start, stop]])


def part(plan: "PackPlan", source: int, store: "TokenStore") -> list[Any] | None:
    """For `view`, where a plan was saved without its stores. Only the source's fingerprint tells the stretch."""
    facts, size = plan.provenance.sources[source], plan.settings.source_sizes[source]
    if not (facts.key and plan.metadata.get("split_by_position") and key_for(facts.key, store) == store.key):
        return None
    seed, of_store, last = plan.metadata["recipe"].get("split_seed", 1234), digest_of(facts.key), len(store) - size
    for start in chain([last], range(last)):
        if digest([of_store, [seed, start, start + size]]) == facts.fingerprint:
            return [seed, start, start + size, of_store]
    return None


def pieces(plan: "PackPlan", view: "StoreView") -> tuple[np.ndarray | None, np.ndarray | None]:
    """The starts and stops that a plan without its stores had: all pieces were full, be an end token left alone."""
    if view.starts is None or view.stops is None or not is_earlier(plan) or view.store.layout == "pack_samples":
        return view.starts, view.stops
    room = plan.settings.max_length - plan.settings.max_length % plan.settings.align
    starts, stops = view.starts.copy(), view.stops.copy()
    moved = np.flatnonzero((starts > 0) & (starts % room == room - 1) & (stops - starts == 2))
    starts[moved] += 1
    stops[moved - 1] += 1
    return starts, stops


# Token stores


_ARRAYS = "arrays.bin"
_PER_IN_FORMAT_1 = {"tokens": "token", "image_data": "image_byte", "image_digests": "image"}
_PER_IN_FORMAT_1 |= dict.fromkeys(("lengths", "supervised", "images", "image_tokens", "lines"), "sample")


def store(manifest: Json) -> Json:
    """Before format 3, one file was both the index and the only part."""
    if manifest["version"] > 2:
        return manifest
    manifest = {"made_from": None} | manifest if manifest["version"] == 2 else _store_in_format_2(manifest)
    whole = {"name": _ARRAYS, "bytes": manifest["files"][_ARRAYS]["bytes"], "digest": None}
    whole["columns"] = manifest["arrays"]
    files = {name: entry for name, entry in manifest["files"].items() if "sha256" in entry}
    return manifest | {"index": whole, "parts": [whole] if "tokens" in whole["columns"] else [], "files": files}


def _store_in_format_2(manifest: Json) -> Json:
    nothing = {"type": "<u8", "offset": 0, "bytes": 0}
    entries = manifest["arrays"] | {"image_digests": nothing, "checksums": nothing}
    tokenizer, serving = manifest["tokenizer"], manifest["serving"]
    if manifest["in_place"]:
        del entries["tokens"]
    if tokenizer["backend"] == "tokenizers" and not manifest["files"]["tokenizer.json"]["bytes"]:
        tokenizer = tokenizer | {"backend": "transformers"}  # Which is loaded by its name.
    name = PurePosixPath(serving["files"][0]).name
    return manifest | {
        "arrays": {
            name: each | {"per": _PER_IN_FORMAT_1.get(name), "first_checksum": 0} for name, each in entries.items()
        },
        "tokenizer": tokenizer,
        "serving": serving | {"name": name, "about": {}, "warnings": [], "check_images": "all"},
        "tokenizer_files": [],
        "unread_columns": [],
        "content_digest": manifest["files"][_ARRAYS]["sha256"],
        "made_from": None,
    }


def is_damaged(folder: Path, side_files: Json) -> bool:
    """Format 1 has one checksum for all its columns. The cache remembers it, so that not every process reads them."""
    if _ARRAYS not in side_files:
        return False
    memo = cache_folder() / "digests" / digest_of([file := str(folder / _ARRAYS)])
    return bool(file_digests([file], memo).tobytes().hex() != side_files[_ARRAYS]["sha256"])


@functools.lru_cache(maxsize=16)
def _content_in_format_2(store: "TokenStore") -> str | None:
    """It was a digest of the checksums that these samples had there, in blocks of 32,768 entries."""
    if not store.manifest.parts:
        return None

    def checksums(
        chunks: Iterable[np.ndarray], entries: int = 32768, form: Callable = np.ascontiguousarray
    ) -> np.ndarray:
        sums, rest = [], None
        for chunk in chunks:
            rest = chunk if rest is None else np.concatenate([rest, chunk])
            while len(rest) >= entries:
                sums.append(xxh3_64_intdigest(form(rest[:entries]).data))
                rest = rest[entries:]
        return np.array(sums + ([xxh3_64_intdigest(form(rest).data)] if rest is not None and len(rest) else []), "<u8")

    kind, samples = np.min_scalar_type(store.max_token_id), range(len(store))
    served = {"tokens": checksums(store.tokens(each)[0].astype(kind) for each in samples)}
    kept = sorted(name for name in store.column_names if name.startswith("keep."))
    served |= {name: checksums([store.column(name)]) for name in kept if name not in store.manifest.index.columns}
    served["loss_bits"] = checksums((store.tokens(each)[1] for each in samples), 8 * 32768, np.packbits)
    for name in (*kept, "lengths", "sequence_lengths"):
        if name in store.manifest.index.columns:
            served[name] = checksums([store.column(name)])
    return digest(list(served), *served.values())


# Keys and fingerprints. A digest cannot be respelt, so today's inputs are digested in the earlier way and compared.

_TOKENIZER_FACTS = ["backend", "backend_digest", "vocab_size", "vocab_digest", "pad_token_id", "special_tokens"]
_TOKENIZER_FACTS += ["named_tokens", "document_start", "document_end", "templates", "fixed_image_ids", "processor"]


def key(recorded: Json, today: Json, made_from: Json, files: list[str]) -> Json:
    """A store's key, in which each part that stands for what today's was `made_from` has today's value."""
    earlier = _earlier_keys(today, made_from, files)
    return {
        part: today[part] if any(recorded[part] == each[part] for each in earlier) else recorded[part] for part in today
    }


def key_for(recorded: Json, store: "TokenStore") -> Json:
    """`key` beside a store that is built."""
    if store.made_from is None:
        return recorded
    parts = key(recorded, store.key, store.made_from, store.files)
    # An image was listed again in each shard that named it, so that digest cannot be compared where one is repeated.
    is_earlier = any(parts[part] != recorded[part] for part in parts)
    return parts | {"images": store.key["images"]} if is_earlier and store.repeats_images() else parts


def _earlier_keys(today: Json, made_from: Json, files: list[str]) -> list[Json]:
    """A stop token was appended only on request, so there are two."""
    tokenizer, options, ops = made_from["tokenizer"], _without_retired(made_from["options"]), made_from["ops"]
    apart = options.pop("loss", "assistant"), options.pop("on_error", "stop"), options.pop("image_tokens")
    facts = {name: tokenizer[name] for name in _TOKENIZER_FACTS}
    endings = [PurePosixPath(re.sub(r"\.(gz|zst|zstd|gzip)$", "", file)).suffix.lower() for file in files]
    parts = today | {
        "data": digest_of([made_from["files"], endings]) if made_from["files"] else today["data"],
        "tokenizer": digest_of([facts, tokenizer["template_args"], tokenizer["processor_args"]]),
        "ops": digest_of(None if ops is None else {"version": 1, "ops": ops}),
    }
    variants = options, options | {"append_stop_token": True}
    return [parts | {"options": digest_of([[1, 1, 1], each, *apart])} for each in variants]


def _source(recorded: Json, dataset: Any) -> Json:
    """What a plan or a state says of a source: its `fingerprint`, and perhaps its store's `parts` and `content`."""
    store = getattr(dataset, "store", dataset)
    if recorded["fingerprint"] is None or not getattr(store, "made_from", None):
        return recorded
    if recorded["fingerprint"] == dataset.fingerprint:
        return recorded
    same = recorded | {"fingerprint": dataset.fingerprint, "parts": recorded["parts"] and store.key}
    if not recorded["parts"]:
        keys = _earlier_keys(store.key, store.made_from, store.files)
        corrected = (each | {"corrected": _content_in_format_2(store)} for each in keys)
        is_same = any(_fingerprint(dataset, each) == recorded["fingerprint"] for each in chain(keys, corrected))
        return same if is_same else recorded
    parts = key_for(recorded["parts"], store)
    may_be_same = parts != store.key and parts["data"] == store.key["data"] and recorded.get("content")
    if may_be_same and recorded["content"] == _content_in_format_2(store):
        parts |= {part: store.key[part] for part in ("tokenizer", "options", "ops")}
    is_same = parts == store.key and _fingerprint(dataset, recorded["parts"]) == recorded["fingerprint"]
    return same if is_same else recorded | {"parts": parts}


def _fingerprint(dataset: Any, key: Json) -> str:
    return dataset.fingerprint_over(digest_of(key)) if hasattr(dataset, "store") else digest_of(key)


def _sources(recorded: list[Json], datasets: Named) -> list[Json]:
    """A name may come with several datasets. The first that is the same counts, or else the very first."""
    given = {each["name"] or f"dataset {number}": each for number, each in enumerate(recorded)}
    found: dict[str, list[Json]] = {name: [] for name in given}
    for name, dataset in datasets:
        if name in given:
            found[name].append(_source(given[name], dataset))
    return [
        max([*found[name], each], key=lambda one: one["fingerprint"] != each["fingerprint"])
        for name, each in given.items()
    ]


def plan_for(plan: "PackPlan", datasets: Named) -> "PackPlan":
    """The plan, in which each source that is one of these datasets has that dataset's key and fingerprint."""
    facts = plan.provenance.sources
    contents = plan.metadata.get("content_digest") or [None] * len(facts)
    recorded = [
        {"name": each.name, "fingerprint": each.fingerprint, "parts": each.key, "content": content}
        for each, content in zip(facts, contents, strict=True)
    ]
    if (sources := _sources(recorded, datasets)) == recorded:
        return plan
    return plan.with_source_facts(fingerprint=[s["fingerprint"] for s in sources], key=[s["parts"] for s in sources])


def plans_alike(*given: tuple["PackPlan", Named]) -> list["PackPlan"]:
    """`plan_for` each. One may be the other's ancestor, so its new fingerprints replace the old there too."""
    plans = [plan_for(*each) for each in given]
    renamed = {
        old.fingerprint: new.fingerprint
        for (before, _), after in zip(given, plans, strict=True)
        for old, new in zip(before.provenance.sources, after.provenance.sources, strict=True)
        if old.fingerprint != new.fingerprint
    }

    def respelt(ancestor: Any) -> Any:
        sources = [s | {"fingerprint": renamed.get(s["fingerprint"], s["fingerprint"])} for s in ancestor.sources]
        return dataclasses.replace(ancestor, sources=sources)

    return [each.with_provenance(ancestors=list(map(respelt, each.provenance.ancestors))) for each in plans]


# Resume states


def identities(saved: Any, datasets: Named, planned_again: Callable[[Json], Json]) -> Iterator[Any]:
    """The data that a checkpoint was trained on: as it names it, and then as today's `datasets` are named.

    `planned_again` gives the identity of the present plan's draws under other settings.
    """
    if isinstance(saved, Mapping) and saved.get("version") == 1:
        saved = {"prefixes": {"step": 0, "marks": []}, **saved, "version": 2}
    yield saved
    if not saved["prefixes"]["marks"]:  # Its plan can be made again from one that has further stages.
        with contextlib.suppress(ValueError):
            if (again := planned_again(saved["settings"]))["fingerprint"] == saved["fingerprint"]:
                saved = {**saved, "prefixes": again["prefixes"]}
    named, names = list(datasets), set[str]()
    yield {**saved, "sources": _sources(saved["sources"], named)}
    for number, (name, _) in enumerate(named):
        if name in names:  # Here begins a plan that the one before continues. It may be the checkpoint's.
            names.clear()
            yield {**saved, "sources": _sources(saved["sources"], named[number:])}
        names.add(name)


def upgrade_step(saved: Json) -> str:
    """For a state that does not resume. A recipe without `version` had other defaults, and some rows other tokens."""
    return f" {UPGRADE_STEP}" if saved["version"] == 1 and any(each["parts"] for each in saved["sources"]) else ""
