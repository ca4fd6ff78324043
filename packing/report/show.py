"""The samples of a step or a pack with their text, and where one sample is served."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from packing.core.checks import check_whole, nearest
from packing.core.progress import printable
from packing.plan import PackPlan, StepShape, chunks, dropped_draws
from packing.report.counts import SUPERVISED
from packing.report.text import counted, media_in_words, quoted
from packing.store.views import Dataset, StoreView, store_of

_GREEN, _BOLD, _RESET = "\x1b[32m", "\x1b[1m", "\x1b[0m"
_PAIR = "chosen", "rejected"
_FEW = 4  # A longer run of image tokens is written once, with its count.


class Marks(NamedTuple):
    open: str
    close: str
    margin: str

    def spelled_out(self, text: str) -> str:
        """Where the text itself has the marks, so that they always mean loss."""
        for mark in self.open, self.close:
            text = text.replace(mark, f"\\u{ord(mark[0]):04x}{mark[1:]}")
        return text


MARKS, ASCII_MARKS = Marks("⟦", "⟧", "│"), Marks("[loss]", "[/loss]", "|")


class Viewer:
    """Gives lines to print. `datasets` are the plan's token stores, if at hand. Without `marks` no text is shown."""

    def __init__(
        self,
        plan: PackPlan,
        datasets: Sequence[Dataset] | None,
        shape: StepShape | None,
        marks: Marks | None,
        colour: bool,
    ) -> None:
        self.plan, self.datasets, self.shape, self.colour = plan, datasets, shape, colour
        self.marks, self.names = None if datasets is None else marks, plan.provenance.names

    def step(self, step: int, rank: int | None) -> Iterator[str]:
        if self.shape is None:
            raise ValueError("--step needs the packs in a step; give --global-batch-size, and --ranks if it is known.")
        batch, ranks = self.shape.global_batch_size, self.shape.data_parallel_size
        first = check_whole("--step", step, low=0) * batch
        if first >= len(self.plan):
            raise ValueError(
                f"--step is {step:,}, and {counted(len(self.plan), 'pack')} at {batch:,} a step end with step "
                f"{(len(self.plan) - 1) // batch:,}. Steps count from 0, and --global-batch-size counts packs."
            )
        if rank and ranks == 1:
            raise ValueError("--rank needs the number of ranks; give --ranks too.")
        if rank is not None:
            check_whole("--rank", rank, low=0, high=ranks - 1)
        packs = range(first, min(first + batch, len(self.plan)))
        yield self._bold(f"Step {step:,}: packs {packs[0]:,} to {packs[-1]:,}")
        yield f"Steps count from 0 here; Megatron and Trainer log this one as {step + 1:,}."
        if packs[0] < (served := self.plan.settings.continued_at):
            yield f"The packs before {served:,} are those of the plan that this one continues."
        if len(packs) < batch:
            yield f"It has only {len(packs):,} of {batch:,} packs, so loaders that drop the remainder skip it."
        if batch > ranks > 1 and not self.plan.provenance.balanced:
            yield "A run that balances its steps as it starts has these packs on other ranks."
        yield from self._legend()
        for pack in packs:
            if rank in (None, self._rank(pack)):
                yield ""
                yield from self._pack(pack)

    def pack(self, pack: int) -> Iterator[str]:
        yield from self._pack(check_whole("--pack", pack, low=0, high=len(self.plan) - 1))
        yield from self._legend()

    def sample(self, given: str) -> Iterator[str]:
        source, index = self._parse(given)
        yield self._bold(self._title(source, index))
        served = 0
        for chunk in chunks(self.plan):
            samples = self.plan.samples(chunk.start, chunk.stop)
            places = np.flatnonzero(samples.indices == index)
            places = places[samples.sources[places] == source]
            for place, pack in zip(places.tolist(), chunk.pack_of(places).tolist(), strict=True):
                number = place - chunk.offsets[pack - chunk.start]
                yield f"  served in pack {pack:,}{self._where(pack)}, place {number}, length {samples.tokens[place]:,}"
            served += len(places)
        lost = [
            length
            for draws in dropped_draws(self.plan)
            for length in draws.tokens[(draws.indices == index) & (draws.sources == source)].tolist()
        ]
        if lost:
            yield f"  never served: drawn {counted(len(lost), 'time')} and dropped as oversize, length {lost[0]:,}"
        elif not served:
            yield "  never served: the run ends before its turn comes"
        yield from self._text(source, index)
        yield from self._legend()

    def _parse(self, given: str) -> tuple[int, int]:
        name, colon, index = given.rpartition(":")
        if not (index.isascii() and index.isdigit() and (colon or len(self.names) == 1)):
            raise ValueError(f"--sample is {quoted(given)}; give a source and an index, such as '{self.names[0]}:0'.")
        if name in self.names or not colon:
            source = self.names.index(name) if colon else 0
        elif name.isascii() and name.isdigit() and int(name) < len(self.names):
            source = int(name)
        else:
            known = ", ".join(map(quoted, self.names[:10])) + ", …" * (len(self.names) > 10)
            raise ValueError(f"there is no source {quoted(name)}; the plan has {known}.{nearest(name, self.names)}")
        last = self.plan.settings.source_sizes[source] - 1
        return source, check_whole(f"the index in {quoted(self.names[source])}", int(index), low=0, high=last)

    def _pack(self, pack: int) -> Iterator[str]:
        samples = self.plan.samples(pack, pack + 1)
        lengths, tokens = samples.lengths.tolist(), samples.tokens.tolist()
        columns = {name: values.tolist() for name, values in samples.costs.items()}
        used = f"{sum(lengths):,} of {self.plan.settings.max_length:,} positions"
        yield self._bold(f"Pack {pack:,}{self._where(pack)}: {counted(len(samples), 'sample')}, {used}")
        for place, (source, index) in enumerate(samples):
            costs, shared = {name: values[place] for name, values in columns.items()}, tokens[place] - lengths[place]
            sizes = [counted(tokens[place], "token"), *[f"{shared:,} shared"] * (shared > 0)]
            if SUPERVISED in costs:
                sizes.append(f"{costs[SUPERVISED]:,} supervised")
            yield f"  {self._title(source, index)}  {', '.join(sizes + media_in_words(costs))}"
            yield from self._text(source, index)

    def _rank(self, pack: int) -> int:
        return 0 if self.shape is None else pack // self.shape.micro_batch_size % self.shape.data_parallel_size

    def _where(self, pack: int) -> str:
        if self.shape is None:
            return ""
        rank = f", rank {self._rank(pack)}" * (self.shape.data_parallel_size > 1)
        return f" (step {pack // self.shape.global_batch_size:,}{rank})"

    def _title(self, source: int, index: int) -> str:
        dataset = None if self.datasets is None else self.datasets[source]
        origin = "" if dataset is None else "  {}:{}".format(*dataset.origin(index))
        if isinstance(dataset, StoreView) and (piece := dataset.piece(index)):
            origin += f"  (tokens {piece[0]:,} to {piece[1] - 1:,} of a document of {piece[2]:,})"
        return printable(f"{self.names[source]}:{index}{origin}")

    def _legend(self) -> Iterator[str]:
        if self.marks:
            yield f"Tokens under loss stand between {self.marks.open} and {self.marks.close}."

    def _bold(self, text: str) -> str:
        return f"{_BOLD}{text}{_RESET}" if self.colour else text

    def _text(self, source: int, index: int) -> Iterator[str]:
        if (marks := self.marks) is None or self.datasets is None:
            return
        dataset = self.datasets[source]
        sequences = dataset.sequence_tokens(index)
        for number, (ids, mask) in enumerate(sequences):
            if len(sequences) > 1:
                name = _PAIR[number] if len(sequences) == len(_PAIR) else f"sequence {number}"
                yield f"    {name}, {counted(len(ids), 'token')}"
            yield from self._marked(_runs(dataset, ids, mask), marks)

    def _marked(self, runs: Iterator[tuple[str, bool]], marks: Marks) -> Iterator[str]:
        lines = [""]
        for piece, supervised in runs:
            safe = ["\t".join(map(printable, line.split("\t"))) for line in marks.spelled_out(piece).split("\n")]
            if supervised:
                safe[0] = marks.open + safe[0]
                safe[-1] += marks.close
                safe = [f"{_GREEN}{line}{_RESET}" for line in safe] if self.colour else safe
            lines[-1:] = [lines[-1] + safe[0], *safe[1:]]
        yield from (f"    {marks.margin} {line}" for line in (lines if lines[-1] else lines[:-1]))


def _runs(dataset: Dataset, ids: np.ndarray, mask: np.ndarray) -> Iterator[tuple[str, bool]]:
    """A sequence's text in pieces, each wholly under loss or wholly not."""
    mask = np.concatenate([[False], mask[1:]])  # Nothing predicts a sample's first token.
    image_ids = store_of(dataset).image_token_ids
    start = 0
    for start_of_next, stop in pairwise([0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(ids)]):
        text = _decoded(dataset, ids[:start][-1:].tolist(), ids[start:stop].tolist(), image_ids)
        # A first token that is only part of a character goes with the rest of it.
        if stop == 1 < len(ids) and text.endswith("\ufffd"):
            continue
        yield text, bool(mask[start_of_next])
        start = stop


def _decoded(dataset: Dataset, before: list[int], ids: list[int], image_ids: Sequence[int]) -> str:
    pieces = []
    for image_id, group in groupby(ids, lambda token: token if token in image_ids else None):
        run = list(group)
        many = image_id is not None and len(run) > _FEW
        pieces.append(f"{dataset.decode(run[:1])}×{len(run)}" if many else _decoded_after(dataset, before, run))
        before = run[-1:]
    return "".join(pieces)


def _decoded_after(dataset: Dataset, before: list[int], ids: list[int]) -> str:
    """With the token before them, since SentencePiece's decoders strip the space that a text starts with."""
    lead, text = dataset.decode(before), dataset.decode(before + ids)
    return text.removeprefix(lead) if text.startswith(lead) else dataset.decode(ids)
