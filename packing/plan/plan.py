"""A plan: which samples make up each pack."""

import copy
import html
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from packing.core.digests import digest
from packing.core.published import local_folder
from packing.plan.balance import balanced_arrays
from packing.plan.cost import HIDDEN_SIZE, StepShape
from packing.plan.options import Settings
from packing.plan.provenance import Balancing, Json, Provenance, source_lists, with_facts
from packing.plan.storage import Arrays, read_plan, write_plan
from packing.plan.views import ALSO_SEEN, PackingResult, PackRanges, Pair, PieceOrder, Samples, position
from packing.plan.walk import chunks

_FINGERPRINTED = ("sources", "indices", "lengths", "offsets", "dropped_before")
_SOURCES_SHOWN = 12
_MORE = "<p>For warnings, steps and drift: <code>from packing.report import summary; print(summary(plan))</code></p>"


@dataclass(frozen=True)
class Totals:
    """Figures that are counted once, when the plan is built."""

    tokens: int
    positions: int  # max_length for every pack, or the sample's length for an extended one that is longer.
    extended: int
    lower_bound: int
    stage_offsets: list[int]  # Stage s is the packs [stage_offsets[s], stage_offsets[s + 1]).


class PackPlan:
    """Which samples make up each pack. Get one from `build_plan`, `PackPlan.load` or `dataset.plan`.

    `plan[i]` is pack i as `[(source, index), ...]`. A plan never changes, and its arrays are read-only.
    """

    def __init__(self, arrays: Arrays, settings: Settings, totals: Totals, metadata: Json) -> None:
        # Sample columns hold the packed samples in serving order and then the dropped ones.
        self._arrays = arrays
        self._packed = arrays.size("sources") - arrays.size("dropped_before")
        self.settings, self.totals = settings, totals
        self.metadata = metadata  # What is known of the data, as JSON. No part of the fingerprint.

    def __len__(self) -> int:
        return self._arrays.size("offsets") - 1

    def __getitem__(self, index: int) -> list[Pair]:
        pack = position(index, len(self), "pack")
        return self.samples(pack, pack + 1)[:]

    def __iter__(self) -> Iterator[list[Pair]]:
        return (self[pack] for pack in range(len(self)))

    def samples(self, start: int = 0, stop: int | None = None) -> Samples:
        """The samples of the packs `[start, stop)`. Of a stored plan it reads no more than those."""
        stop = len(self) if stop is None else stop
        return Samples(self._arrays, self.pack_offsets(start, start).item(), self.pack_offsets(stop, stop).item())

    def pack_offsets(self, start: int, stop: int) -> NDArray[np.int32]:
        """`offsets[start : stop + 1]`, without reading the rest."""
        return self._arrays.read("offsets", start, stop + 1)

    @property
    def sources(self) -> NDArray[np.uint16]:
        return self.samples().sources

    @property
    def indices(self) -> NDArray[np.int32]:
        return self.samples().indices

    @property
    def lengths(self) -> NDArray[np.int32]:
        """The positions that each sample takes in its pack."""
        return self.samples().lengths

    @property
    def tokens(self) -> NDArray[np.int32]:
        """Each sample's own length. Only with share_prefixes can it take fewer positions."""
        return self.samples().tokens

    @property
    def costs(self) -> dict[str, NDArray[np.int32]]:
        """For each name in `limits`, one entry a packed sample."""
        return self.samples().costs

    @property
    def offsets(self) -> NDArray[np.int32]:
        return self._arrays.read("offsets")

    @property
    def dropped(self) -> Samples:
        """The draws that were too large for a pack, as `(source, index)` pairs."""
        return Samples(self._arrays, self._packed, self._arrays.size("sources"))

    @property
    def also_seen(self) -> tuple[np.ndarray, ...]:
        """In a continued plan, the sources and indices of rows that were served in an earlier form, if any were."""
        return tuple(self._arrays.read(name) for name in ALSO_SEEN if name in self._arrays.names())

    @property
    def lower_bound(self) -> int:
        """No packing of these draws, stage by stage, has fewer packs."""
        return self.totals.lower_bound

    @property
    def fill(self) -> float:
        """The share of all positions that hold a token."""
        return self.totals.tokens / self.totals.positions

    @cached_property
    def piece_order(self) -> PieceOrder:
        return PieceOrder(self._arrays)

    @cached_property
    def packing_result(self) -> PackingResult:
        return PackingResult(len(self), len(self.dropped), PackRanges(self._arrays))

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 of the settings and the packs."""
        return self.content_fingerprint()

    def content_fingerprint(self) -> str:
        """Works the fingerprint out afresh, where a stored plan's `fingerprint` is the recorded one."""
        return digest(self.settings.as_json(), *map(self._arrays.read, _FINGERPRINTED))

    @property
    def folder(self) -> Path | None:
        """Where the plan was loaded from."""
        return self._arrays.folder

    def balanced(
        self,
        *,
        global_batch_size: int,
        data_parallel_size: int,
        micro_batch_size: int = 1,
        hidden_size: int = HIDDEN_SIZE,
        image_cost: float = 0,
        by_forward_pass: bool = False,
    ) -> "PackPlan":
        """A new plan in which each global batch has the same packs, ordered so that the ranks have like work.

        A pack's cost is its tokens, plus its samples' squared lengths over `6 * hidden_size`, plus `image_cost`
        for each image. Where a global batch has enough packs with images, every rank gets one.

        `by_forward_pass` is for ranks that wait for each other in every forward pass, as under FSDP. It evens out
        each pass, and leaves at most one in a step with images on some ranks only.
        """
        shape = StepShape.checked(global_batch_size, data_parallel_size, micro_batch_size)
        if (earlier := self.provenance.balanced) and earlier.global_batch_size != shape.global_batch_size:
            raise ValueError(
                f"the plan is already balanced for global_batch_size={earlier.global_batch_size}, so steps of "
                f"{shape.global_batch_size} would hold other packs than those of the plan before balancing; "
                "balance that plan instead."
            )
        arrays = balanced_arrays(self, self._arrays, shape, hidden_size, image_cost, by_forward_pass)
        facts = Balancing(
            **vars(shape),
            hidden_size=int(hidden_size),
            image_cost=float(image_cost),
            by_forward_pass=bool(by_forward_pass),
            fingerprint_before=fingerprint_before_balancing(self),
        )
        return PackPlan(arrays, self.settings, self.totals, self.metadata).with_provenance(balanced=facts)

    @cached_property
    def provenance(self) -> Provenance:
        """`metadata`, typed."""
        return Provenance.from_json(self.metadata, len(self.settings.source_sizes))

    def with_provenance(self, **facts: object) -> "PackPlan":
        """A copy with these fields of `Provenance` set."""
        return self._described_by(with_facts(self.metadata, copy.deepcopy(facts)))

    def with_source_facts(self, **facts: Sequence[object]) -> "PackPlan":
        """A copy with these fields of `SourceFacts` set, each from a list with one value a source."""
        return self.with_metadata(**source_lists(facts, len(self.settings.source_sizes)))

    def with_metadata(self, **entries: object) -> "PackPlan":
        return self._described_by(self.metadata | copy.deepcopy(entries))

    def _described_by(self, metadata: Json) -> "PackPlan":
        other = object.__new__(PackPlan)
        vars(other).update(vars(self), metadata=metadata)
        vars(other).pop("provenance", None)
        return other

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the plan into a folder, in place of any plan there. Other files in it are left alone."""
        facts = {
            "fingerprint": self.fingerprint,
            "settings": self.settings.as_json(),
            "totals": vars(self.totals),
            "metadata": self.metadata,
        }
        write_plan(Path(folder).expanduser(), facts, self._arrays)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "PackPlan":
        """Maps a stored plan. Its arrays are read, and checked against their checksums, as they are used."""
        facts, arrays = read_plan(local_folder(folder).resolve())
        plan = cls(arrays, Settings(**facts["settings"]), Totals(**facts["totals"]), facts["metadata"])
        vars(plan)["fingerprint"] = facts["fingerprint"]
        return plan

    def read_through(self) -> None:
        """Checks all of a stored plan against its checksums now, instead of as it is used."""
        self._arrays.read_all()

    def __reduce__(self) -> tuple[object, ...]:
        if self.folder is None:
            return PackPlan, (self._arrays, self.settings, self.totals, self.metadata)
        return _reopen, (self.folder, self.fingerprint, self.metadata)

    def __deepcopy__(self, memo: dict[int, object]) -> "PackPlan":
        return self.with_metadata(**self.metadata)  # The rest never changes.

    def __eq__(self, other: object) -> bool:
        return self.fingerprint == other.fingerprint if isinstance(other, PackPlan) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def summary(self) -> str:
        dropped = "1 sample dropped" if len(self.dropped) == 1 else f"{len(self.dropped):,} samples dropped"
        return (
            f"{len(self):,} packs of {self.settings.max_length:,} hold {self._packed:,} samples, "
            f"fill {self.fill:.2%}; {dropped}, {self.totals.extended:,} extended"
        )

    def __repr__(self) -> str:
        return f"<PackPlan: {self.summary()}>"

    def _repr_html_(self) -> str:
        return _as_html(self)


def fingerprint_before_balancing(plan: PackPlan) -> str:
    """The same for a plan and for whatever `balanced` made of it, be it for any number of ranks."""
    return balanced.fingerprint_before if (balanced := plan.provenance.balanced) else plan.fingerprint


def _reopen(folder: Path, fingerprint: str, metadata: Json) -> PackPlan:
    plan = PackPlan.load(folder)
    if plan.fingerprint != fingerprint:
        raise ValueError(
            f"the plan in {folder} was replaced while it was in use, so this process would serve other packs. "
            "Save new plans into a folder of their own."
        )
    return plan.with_metadata(**metadata)


def _as_html(plan: PackPlan) -> str:
    """The summary and the largest sources, without a style sheet, which would leak into the notebook."""
    names = plan.provenance.names
    samples, tokens = np.zeros((2, len(names)), np.int64)
    for chunk in chunks(plan):
        samples += chunk.draws.by_source(len(names))
        tokens += chunk.draws.by_source(len(names), chunk.draws.tokens)
    rows = [_row("th", "Source", "Samples", "Tokens", "Share of tokens")]
    for source in sorted(np.argsort(-tokens, kind="stable")[:_SOURCES_SHOWN]):
        share = tokens[source] / max(tokens.sum(), 1)
        rows.append(_row("td", names[source], f"{samples[source]:,}", f"{tokens[source]:,}", f"{share:.1%}"))
    if len(names) > _SOURCES_SHOWN:
        rows.append(_row("td", f"and {len(names) - _SOURCES_SHOWN:,} more"))
    content = f"<p>{plan.summary()}</p><table>{''.join(rows)}</table>{_MORE}"
    # The classes keep Jupyter from reading a name between dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def _row(tag: str, *cells: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(_printable(cell))}</{tag}>" for cell in cells) + "</tr>"


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
