"""Finding the groups of 0/1 columns in a table that encode one category each.

A wrong group would forbid changes that are possible, and so make a model look more robust than it is.
Columns therefore form a group only if no row has two of them, and if that is unlikely to be chance.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

SEPARATOR = re.compile(r"[_=.:\s\[-]")  # Between a category's name and a level's, as in `colour_red`.
# Independent columns would have to overlap in so many rows. That none does has a chance of e^-5, or 0.7%.
EXPECTED_OVERLAPS = 5
SEARCH_STEPS = 200_000  # Columns tried in all, in the search for groups without a shared name.
LONGEST_SEARCH = 500  # The most columns in a group that this search finds.


@dataclass(frozen=True)
class Group:
    """The places of columns of which each row has one, or with `may_be_empty` at most one."""

    places: list[int]
    may_be_empty: bool


def find_groups(flags: dict[int, np.ndarray], names: Sequence[str]) -> list[Group]:
    """Group the boolean columns `flags`, which are given by their places among the columns `names`.

    Columns whose names begin alike come first, then any that cover every row once, and last runs of
    neighbours that leave some rows empty, as dummies without their first level do.
    """
    if len(flags) < 2:
        return []
    free = _FreeColumns(flags)
    return [*_by_name(free, names), *_by_cover(free), *_by_neighbours(free)]


def group_name(names: Sequence[str]) -> str:
    """Name a group by what its columns' names begin with, or else by its first and last column."""
    shared = os.path.commonprefix(list(names))  # noqa: RUF071
    ends = [match.start() for match in SEPARATOR.finditer(shared) if match.start()]
    if ends and not all(name[ends[-1] + 1 :].isdigit() and name.startswith("column ") for name in names):
        return shared[: ends[-1]]
    return " / ".join(names) if len(names) <= 3 else f"{names[0]} ... {names[-1]}"


class _FreeColumns:
    """The columns that are in no group yet. Each is a Python integer with one bit per row."""

    def __init__(self, flags: dict[int, np.ndarray]) -> None:
        self.rows = len(next(iter(flags.values())))
        self.bits = {
            place: int.from_bytes(np.packbits(flag, bitorder="little").tobytes(), "little")
            for place, flag in flags.items()
        }
        self.counts = {place: bits.bit_count() for place, bits in self.bits.items()}

    def exclusive(self, places: Sequence[int]) -> bool:
        union = 0
        for place in places:
            if union & self.bits[place]:
                return False
            union |= self.bits[place]
        return True

    def complete(self, places: Sequence[int]) -> bool:
        """Tell whether exclusive columns have a 1 in every row."""
        return sum(self.counts[place] for place in places) == self.rows

    def beyond_chance(self, places: Sequence[int]) -> bool:
        """Tell whether independent columns as common as these would have overlapped."""
        counts = [self.counts[place] for place in places]
        pairs = (sum(counts) ** 2 - sum(count**2 for count in counts)) / 2
        return pairs / self.rows >= EXPECTED_OVERLAPS

    def take(self, places: Sequence[int]) -> Group:
        for place in places:
            del self.bits[place]
        return Group(sorted(places), not self.complete(places))


def _by_name(free: _FreeColumns, names: Sequence[str]) -> Iterator[Group]:
    """Try the columns that share each beginning of a name, the shortest beginning first."""
    sharing = defaultdict(list)
    for place in free.bits:
        for match in SEPARATOR.finditer(names[place], 1):
            sharing[names[place][: match.start()]].append(place)
    for prefix in sorted(sharing, key=len):
        places = [place for place in sharing[prefix] if place in free.bits]
        if (
            len(places) > 1
            and free.exclusive(places)
            and (free.complete(places) or free.beyond_chance(places))
        ):
            yield free.take(places)


def _by_cover(free: _FreeColumns) -> Iterator[Group]:
    """Search for columns that cover every row exactly once, trying near columns before far ones."""
    every_row = (1 << free.rows) - 1
    steps = 0

    def extend(chosen: list[int], union: int, candidates: list[int]) -> list[int] | None:
        nonlocal steps
        if union == every_row:
            return chosen
        if steps > SEARCH_STEPS or len(chosen) == LONGEST_SEARCH:
            return None
        steps += len(candidates)
        candidates = [place for place in candidates if not free.bits[place] & union]
        first_empty_row = ~union & (union + 1)
        for place in candidates:
            bits = free.bits[place]
            if bits & first_empty_row and (found := extend([*chosen, place], union | bits, candidates)):
                return found
        return None

    for start in list(free.bits):
        if start in free.bits and steps <= SEARCH_STEPS:
            nearest_first = sorted(free.bits, key=lambda place: abs(place - start))
            places = extend([start], free.bits[start], nearest_first)
            if places and free.beyond_chance(places):
                yield free.take(places)


def _by_neighbours(free: _FreeColumns) -> Iterator[Group]:
    """Join runs of adjacent columns, as long as each next one avoids the run by more than chance."""
    for start in list(free.bits):
        if start not in free.bits:
            continue
        run, union = [start], free.bits[start]
        while (place := run[-1] + 1) in free.bits and not union & free.bits[place]:
            if union.bit_count() * free.counts[place] / free.rows < EXPECTED_OVERLAPS:
                break
            run.append(place)
            union |= free.bits[place]
        if len(run) > 1:
            yield free.take(run)
