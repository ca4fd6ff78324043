"""Which draws are the same sample, and how they are traded apart.

Two packs at a time trade samples, until none holds a sample twice or repeats a pack of another pass.

Tight packs can rarely swap one sample for another. So a trade takes a handful of samples from each pack, and looks
among the sums of their subsets for two that are close enough. It is made if it leaves the copies of each sample
more evenly split between the two packs or, failing that, the members of each pack of the pass before.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.algorithms.histogram import fits_table
from packing.algorithms.problem import Counts, Groups, Ints, Problem
from samplers.jit import compiled, inlined, signed

_HANDFUL, _MATCHES_TRIED = 8, 12
# Each round allows a pack more partners. Old neighbours matter less than repeats, and get the first rounds only.
_PARTNERS, _ROUNDS_FOR_NEIGHBOURS = (8, 64, 256, 1024, 4096, 65536, 4096, 0), 3
_WEIGHT_OF_A_REPEAT = 1 << 20


class Repeats(NamedTuple):
    identity: Counts  # For each draw, a number that only the draws of its sample share.
    previous: Counts  # For each draw, the one before of the same sample: the last for the first, -1 for an only one.
    copies: Counts  # For each identity, its number of draws.

    def fair_share(self, packs: int) -> Counts:
        """For each identity, the most copies that one pack need hold: above 1 only with more copies than packs."""
        return -(-self.copies // np.int32(max(packs, 1)))


def spare_packs(packs: int) -> int:
    """How many more packs it is worth to keep the copies of a sample apart."""
    return max(packs // 100, min(packs // 20, 3))


def find_repeats(problem: Problem) -> Repeats | None:
    """None if no sample is drawn twice."""
    sources, indices = problem.sources, problem.indices
    if sources is None or indices is None or not len(indices):
        return None
    spans = np.zeros(int(sources.max()) + 2, np.int64)
    _measure(sources, indices, spans[1:])
    keys = np.cumsum(spans)[sources]
    keys += indices
    span = int(spans.sum())
    if not fits_table(span // 4, len(keys)):
        keys, span = np.unique(keys, return_inverse=True)[1], len(keys)
    repeats = Repeats(*(np.zeros(len(keys), np.int32) for _ in Repeats._fields))
    distinct = _link(keys, np.full(span, -1, np.int32), *repeats)
    return repeats._replace(copies=repeats.copies[:distinct]) if distinct < len(keys) else None


@compiled
def _measure(sources: NDArray[np.uint16], indices: Counts, spans: Ints) -> None:
    for draw in range(len(sources)):
        if indices[draw] >= spans[sources[draw]]:
            spans[sources[draw]] = indices[draw] + 1


@compiled
def _link(keys: Ints, latest: Counts, identity: Counts, previous: Counts, copies: Counts) -> int:
    for draw in range(len(keys)):
        previous[draw] = latest[keys[draw]]
        latest[keys[draw]] = draw
    distinct = 0
    for draw in range(len(keys)):
        if previous[draw] < 0:
            identity[draw] = distinct
            distinct += 1
            if latest[keys[draw]] != draw:
                previous[draw] = latest[keys[draw]]
        else:
            identity[draw] = identity[previous[draw]]
        copies[identity[draw]] += 1
    return distinct


class _Packs(NamedTuple):
    """Each pack is a linked list of draws."""

    sizes: Counts
    capacity: int
    max_samples: int
    identity: Counts
    previous: Counts
    share: Counts
    by_size: Counts
    rank: Counts  # A draw's place in `by_size`.
    pack_of: Counts
    first: Counts
    following: Counts
    suspect: NDArray[np.bool_]  # Not found in order since it last changed.


class _Pair(NamedTuple):
    """The two packs that are trading, as sides 0 and 1."""

    members: Counts  # [side, place]
    held: Ints
    load: Ints
    # Side 0's count less side 1's: of each identity, and of the draws whose previous copy is in each pack.
    of_identity: Counts
    of_pack: Counts
    sums: Ints  # [side, subset], rising. The low bits say which of the side's first members are in the subset.
    random: NDArray[np.uint64]


def exchanged(
    problem: Problem, groups: Groups, repeats: Repeats, by_size: Counts, seed: np.uint64
) -> tuple[Groups, bool]:
    """As many packs as before, and whether all now hold no more than their fair share of each sample."""
    draws, count = len(problem.sizes), len(groups)
    rank, pack_of, following = (np.full(draws, -1, np.int32) for _ in range(3))
    rank[by_size] = np.arange(len(by_size), dtype=np.int32)
    pack_of[groups.order] = np.repeat(np.arange(count, dtype=np.int32), groups.held)
    following[groups.order[:-1]] = groups.order[1:]
    following[groups.order[groups.offsets[1:] - 1]] = -1
    limits = problem.sizes, problem.capacity, problem.max_samples
    copies = repeats.identity, repeats.previous, repeats.fair_share(count)
    first = groups.order[groups.offsets[:-1]]
    packs = _Packs(*limits, *copies, by_size, rank, pack_of, first, following, np.ones(count, np.bool_))
    # Trading stops short of a side's end, which leaves a pack room to double.
    longest = 2 * int(groups.held.max()) + 8 * _HANDFUL
    pair = _Pair(
        np.empty((2, longest), np.int32),
        np.zeros(2, np.int64),
        np.zeros(2, np.int64),
        np.zeros(len(repeats.copies), np.int32),
        np.zeros(count, np.int32),
        np.empty((2, 1 << _HANDFUL), np.int64),
        np.array([seed]),
    )
    base = min(20_000 * draws, 10**8)
    work = 2 * base + 2000 * draws, base // 2 + 20 * draws
    order, offsets = np.empty_like(groups.order), np.zeros_like(groups.offsets)
    settled = _settle(packs, pair, *work, order, offsets)
    return Groups(order, offsets, groups.lower_bound), settled


@compiled
def _settle(packs: _Packs, pair: _Pair, work: int, neighbour_work: int, order: Counts, offsets: Counts) -> bool:
    """Gives up after `work` steps, and on old neighbours after `neighbour_work`. Writes `order` and `offsets`."""
    count, scales = len(packs.first), 1
    while len(packs.by_size) >> scales:
        scales += 1
    for turn in range(len(_PARTNERS)):
        for pack in range(count):
            attempt = 0
            while packs.suspect[pack]:
                draw, repeated = _trouble(packs, pair, pack, turn < _ROUNDS_FOR_NEIGHBOURS and neighbour_work > 0)
                packs.suspect[pack] = draw >= 0
                if draw < 0 or work <= 0 or attempt == min(_PARTNERS[turn], 64 * count):
                    break
                # A partner of nearly the same size is the likeliest to fit, and any other is worth a try.
                reach = 4 + (len(packs.by_size) >> _below(pair, scales))
                partner = packs.by_size[(packs.rank[draw] + _below(pair, 2 * reach) - reach) % len(packs.by_size)]
                steps = 16 + pair.held[0]
                if packs.pack_of[partner] != pack:
                    steps += _meet(packs, pair, draw, partner, min(2 + attempt + 4 * turn, _HANDFUL))
                work, neighbour_work = work - steps * repeated, neighbour_work - steps * (not repeated)
                attempt += 1

    settled = True
    for pack in range(count):
        place, draw = offsets[pack], packs.first[pack]
        while draw >= 0:
            order[place] = draw
            place, draw = place + 1, packs.following[draw]
        offsets[pack + 1] = place
        settled &= not packs.suspect[pack]
    return settled


@inlined
def _trouble(packs: _Packs, pair: _Pair, pack: int, neighbours_matter: bool) -> tuple[int, bool]:
    """One of the draws that should leave the pack, or -1; and whether that is for being a repeat."""
    _load(packs, pair, 0, pack)
    held = pair.held[0]
    # A quarter of a pack may meet again, and more where there are so few packs that chance alone brings them.
    old_neighbours = max(1, held // 4, 4 * held // len(packs.first)) if neighbours_matter else held
    found, repeated, start = -1, False, _below(pair, held)
    for step in range(held):
        draw = pair.members[0, start + step - (held if start + step >= held else 0)]
        if packs.previous[draw] >= 0:
            if pair.of_identity[packs.identity[draw]] > packs.share[packs.identity[draw]]:
                found, repeated = draw, True
                break
            if pair.of_pack[packs.pack_of[packs.previous[draw]]] > old_neighbours:
                found = draw
    _forget(packs, pair, 0)
    return found, repeated


@inlined
def _meet(packs: _Packs, pair: _Pair, draw: int, partner: int, handful: int) -> int:
    """Lets the packs of two draws trade for as long as they gain. Returns the steps taken."""
    both = packs.pack_of[draw], packs.pack_of[partner]
    for side in range(2):
        _load(packs, pair, side, both[side])
    lead = _place_of(pair, 0, draw), _place_of(pair, 1, partner)
    steps, failures, patience = 2 * (pair.held[0] + pair.held[1]), 0, 1 + pair.held[0] // 16
    while failures < patience and lead[0] >= 0:
        subsets = _offer(packs, pair, 0, lead[0], handful), _offer(packs, pair, 1, lead[1], handful)
        steps += 32 + subsets[0] + subsets[1]
        failures += 1
        if _trade(packs, pair, subsets):
            failures, packs.suspect[both[1]] = 0, True
        lead = _uneven(packs, pair), _below(pair, pair.held[1])
    for side in range(2):
        _forget(packs, pair, side)
    for side in range(2):
        packs.first[both[side]] = -1
        for place in range(pair.held[side] - 1, -1, -1):
            member = pair.members[side, place]
            packs.pack_of[member], packs.following[member] = both[side], packs.first[both[side]]
            packs.first[both[side]] = member
    return steps


@inlined
def _place_of(pair: _Pair, side: int, draw: int) -> int:
    place = 0
    while pair.members[side, place] != draw:
        place += 1
    return place


@inlined
def _uneven(packs: _Packs, pair: _Pair) -> int:
    """The place of a draw of side 0 that would be better on side 1, or -1 if a few guesses find none."""
    for _ in range(min(pair.held[0], 16)):
        place = _below(pair, pair.held[0])
        draw = pair.members[0, place]
        change = _move(packs, pair, draw, -2)
        _move(packs, pair, draw, 2)
        if change < 0:
            return place
    return -1


@inlined
def _offer(packs: _Packs, pair: _Pair, side: int, lead: int, handful: int) -> int:
    """Brings the lead and some random members to the front of a side, and lists their subsets. Returns how many.

    Side 0's subsets all hold its lead.
    """
    members, sums, offered, subsets = pair.members, pair.sums, 0, 1
    sums[side, 0] = 0
    for _ in range(2 * handful):
        if offered == min(handful, pair.held[side]):
            break
        place = offered + _below(pair, pair.held[side] - offered) if offered else lead
        draw = members[side, place]
        if offered and packs.previous[draw] >= 0 and pair.of_identity[packs.identity[draw]] * (1 - 2 * side) <= 0:
            continue  # The other side has as many copies already.
        members[side, offered], members[side, place] = draw, members[side, offered]
        term = signed(packs.sizes[draw]) << _HANDFUL | 1 << offered
        offered += 1
        if side == 0 and offered == 1:
            sums[0, 0] = term
            continue
        # Merges the sums without the term and those with it, in place from the top.
        without = with_term = subsets - 1
        subsets *= 2
        for target in range(subsets - 1, -1, -1):
            if with_term < 0:
                break
            plain, raised = sums[side, without] if without >= 0 else -1, sums[side, with_term] + term
            sums[side, target] = max(plain, raised)
            without, with_term = without - (plain > raised), with_term - (plain <= raised)
    return subsets


@inlined
def _trade(packs: _Packs, pair: _Pair, subsets: tuple[int, int]) -> bool:
    """Makes the best of the first few trades that fit, if it is a gain."""
    most = min(packs.max_samples, pair.members.shape[1] - _HANDFUL)
    best, gain, tried, start = (signed(0), signed(0)), 0, 0, 0
    for ours in range(subsets[0]):
        given = pair.sums[0, ours] >> _HANDFUL
        while start < subsets[1] and pair.load[1] + given - (pair.sums[1, start] >> _HANDFUL) > packs.capacity:
            start += 1
        for theirs in range(start, min(start + _MATCHES_TRIED // 2, subsets[1])):
            if tried >= _MATCHES_TRIED or pair.load[0] - given + (pair.sums[1, theirs] >> _HANDFUL) > packs.capacity:
                break
            chosen = pair.sums[0, ours], pair.sums[1, theirs]
            growth = 0
            for place in range(_HANDFUL):
                growth += (chosen[1] >> place & 1) - (chosen[0] >> place & 1)
            if pair.held[0] + growth <= most and pair.held[1] - growth <= most:
                tried += 1
                change = _move_all(packs, pair, chosen, 2)
                _move_all(packs, pair, chosen, -2)
                if change < gain:
                    best, gain = chosen, change
    if gain == 0:
        return False
    _move_all(packs, pair, best, 2)
    for side in range(2):
        for place in range(_HANDFUL):
            if best[side] >> place & 1:
                _add(packs, pair, 1 - side, pair.members[side, place])
    for side in range(2):
        for place in range(_HANDFUL - 1, -1, -1):
            if best[side] >> place & 1:
                pair.held[side] -= 1
                pair.load[side] -= packs.sizes[pair.members[side, place]]
                pair.members[side, place] = pair.members[side, pair.held[side]]
    return True


@inlined
def _move_all(packs: _Packs, pair: _Pair, chosen: tuple[int, int], by: int) -> int:
    change = 0
    for side in range(2):
        for place in range(_HANDFUL):
            if chosen[side] >> place & 1:
                change += _move(packs, pair, pair.members[side, place], by * (2 * side - 1))
    return change


@inlined
def _move(packs: _Packs, pair: _Pair, draw: int, by: int) -> int:
    """Adds to the draw's two counts, and returns the change in the weighted sum of their squares."""
    if packs.previous[draw] < 0:
        return 0
    identity, earlier = packs.identity[draw], packs.pack_of[packs.previous[draw]]
    change = _WEIGHT_OF_A_REPEAT * (2 * pair.of_identity[identity] + by) + 2 * pair.of_pack[earlier] + by
    pair.of_identity[identity] += by
    pair.of_pack[earlier] += by
    return change * by


@inlined
def _add(packs: _Packs, pair: _Pair, side: int, draw: int) -> None:
    pair.members[side, pair.held[side]] = draw
    pair.held[side] += 1
    pair.load[side] += packs.sizes[draw]


@inlined
def _load(packs: _Packs, pair: _Pair, side: int, pack: int) -> None:
    pair.held[side] = pair.load[side] = 0
    draw = packs.first[pack]
    while draw >= 0:
        _add(packs, pair, side, draw)
        _move(packs, pair, draw, 1 - 2 * side)
        draw = packs.following[draw]


@inlined
def _forget(packs: _Packs, pair: _Pair, side: int) -> None:
    for place in range(pair.held[side]):
        _move(packs, pair, pair.members[side, place], 2 * side - 1)


@inlined
def _below(pair: _Pair, count: int) -> int:
    """A random number from the high bits of Knuth's 64-bit congruential generator."""
    pair.random[0] = pair.random[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return signed((pair.random[0] >> np.uint64(32)) * np.uint64(count) >> np.uint64(32))
