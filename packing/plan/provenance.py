"""What is known about a plan's data: a typed view of `plan.metadata`. None of it is part of the fingerprint.

To record a new fact, add a field here. A fact that was not recorded is None.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from packing.plan.cost import StepShape

Json = dict[str, Any]
BALANCED = "balanced"  # The key in a plan's metadata.


@dataclass(frozen=True)
class SourceFacts:
    """One source's entries in the lists of the metadata."""

    name: str | None
    fingerprint: str | None  # Changes whenever its samples do.
    key: Json | None  # The parts of its token store's key.
    rows: Json | None  # How many were read and skipped, and any warnings.
    ops: Json | None  # What each operator removed.
    store: Json | None  # Where its tokens lie in a built folder.
    measured_by: str | None  # "given", "length_fn" or "len".
    file_warnings: Any
    unread_columns: Any
    content: str | None  # A digest of the samples themselves, whatever options gave them.
    origin: Json | None  # Such as the commit of a hub dataset.
    left_out: dict[str, int] | None  # Rows, by the reason.
    also_trained: int | None  # In a held-out plan, its rows that are trained on too.
    prefixes: dict[str, int] | None  # The positions that its samples take "flat", and "shared" as trees.
    earlier_rows_of: str | None  # Set where it only holds rows that a continued plan served from that source.


_LISTS = {each.name: each.name for each in dataclasses.fields(SourceFacts)}
_LISTS |= {"name": "names", "fingerprint": "fingerprints", "key": "keys", "store": "stores"}


@dataclass(frozen=True)
class Balancing:
    """The arguments of `PackPlan.balanced`."""

    global_batch_size: int
    data_parallel_size: int
    micro_batch_size: int
    hidden_size: int
    image_cost: float
    fingerprint_before: str
    by_forward_pass: bool = False

    @property
    def shape(self) -> StepShape:
        return StepShape(self.global_batch_size, self.data_parallel_size, self.micro_batch_size)

    def arguments(self) -> Json:
        """Those that decide the order."""
        return {name: value for name, value in vars(self).items() if name != "fingerprint_before"}


@dataclass(frozen=True)
class Ancestor:
    """A plan that this one continues, directly or through others."""

    fingerprint: str  # Before any balancing.
    packs: int  # So many of its first packs are also this plan's.
    sources: list[Json]  # The `name`, `samples` and `fingerprint` of each.


@dataclass(frozen=True)
class Provenance:
    """Each field but `sources` is the metadata's entry of that name."""

    sources: tuple[SourceFacts, ...]
    split: str | None = None
    splits: dict[str, str] | None = None  # In a built folder, the identity of each held-out plan.
    recipe: Json | None = None
    tokenizer: str | None = None
    layout: str | None = None
    asked: Json | None = None  # The `shares` that the recipe asked for, and their `unit`.
    trained_held_out: dict[str, int] | None = None  # For each held-out split, its rows that are trained on too.
    absent_held_out: dict[str, str] | None = None  # Hashes of rows that an ancestor held out or skipped, now gone.
    excluded: dict[str, str] | None = None  # Hashes of the rows that it or an ancestor excludes.
    refusal: str | None = None  # Why the recipe cannot be trained on as it stands. Only a plan for a report has one.
    balanced: Balancing | None = None
    ancestors: tuple[Ancestor, ...] = ()  # Oldest first.

    @classmethod
    def from_json(cls, metadata: Mapping[str, Any], sources: int) -> Self:
        """Users may keep entries of their own there, so one that has a fact's name but not its form is passed over."""
        lists = [metadata.get(key) for key in _LISTS.values()]
        lists = [
            each if isinstance(each, list | tuple) and len(each) == sources else [None] * sources for each in lists
        ]
        facts = {each.name: metadata[each.name] for each in dataclasses.fields(cls) if each.name in metadata}
        facts["sources"] = tuple(SourceFacts(*entries) for entries in zip(*lists, strict=True))
        facts["balanced"], facts["ancestors"] = None, ()
        with suppress(KeyError, TypeError):
            facts["balanced"] = Balancing(**metadata[BALANCED])
        with suppress(KeyError, TypeError):
            facts["ancestors"] = tuple(Ancestor(**each) for each in metadata["ancestors"])
        return cls(**facts)

    @property
    def names(self) -> list[str]:
        """What to call each source: its name, or "dataset 0" and so on."""
        return [f"dataset {i}" if source.name is None else str(source.name) for i, source in enumerate(self.sources)]


def with_facts(metadata: Json, facts: Mapping[str, Any]) -> Json:
    """The metadata with these fields of `Provenance` set."""
    Provenance((), **facts)  # Refuses unknown names.
    result = metadata | dict(facts)
    if balanced := facts.get("balanced"):
        result[BALANCED] = dataclasses.asdict(balanced)
    if "ancestors" in facts:
        result["ancestors"] = [dataclasses.asdict(each) for each in facts["ancestors"]]
    return {key: value for key, value in result.items() if value or key not in (BALANCED, "ancestors")}


def source_lists(facts: Mapping[str, Sequence[Any]], sources: int) -> Json:
    """Fields of `SourceFacts`, each with one value a source, as the metadata holds them."""
    if uneven := [name for name, values in facts.items() if len(values) != sources]:
        raise ValueError(f"{uneven[0]} needs one value for each of the plan's {sources} sources.")
    return {_LISTS[name]: list(values) for name, values in facts.items()}
