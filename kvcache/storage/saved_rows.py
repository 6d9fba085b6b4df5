"""Saved rows: how they are cut into parts, and how they get cells again.

They are plain arrays, named by layer and not by pool, and they know nothing of pages.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from kvcache._util.arrays import NOTHING, Array
from kvcache.cells.array import CellArray
from kvcache.cells.positions import Positions
from kvcache.cells.table import BlockTable, Span
from kvcache.core.pools import Pool
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.resume import ResumeSearch, ResumeSource
from kvcache.core.sequence_state import SequenceState
from kvcache.tensors.transfer import Mover


class Part(NamedTuple):
    """The rows of the tokens `start .. stop - 1` in the named arrays."""

    start: int
    stop: int
    names: list[str]


class Contents(NamedTuple):
    """The rows that a record has, and a way to get them that need not read all at once."""

    parts: list[Part]
    read: Callable[[list[Part]], Iterable[Mapping[str, Array]]]
    """The arrays of each of some parts. It ends early if one cannot be read."""

    @classmethod
    def of(cls, arrays: Mapping[str, Array], end: int) -> "Contents":
        """Arrays that are in memory, and whose last rows are those of the token `end - 1`."""
        by_length: dict[int, list[str]] = {}
        for name, array in arrays.items():
            if array.ndim:
                by_length.setdefault(len(array), []).append(name)
        parts = [Part(end - length, end, names) for length, names in by_length.items()]
        return cls(parts, lambda wanted: [arrays] * len(wanted))


class Block(NamedTuple):
    """Checked rows of the tokens `start .. stop - 1`, in some whole layers of one pool."""

    start: int
    stop: int
    arrays: dict[str, Array]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def write(self, mover: Mover, table: BlockTable, start: int, stop: int) -> None:
        """Copy those that lie within `start .. stop - 1` into a table's cells."""
        span = table.between(max(start, self.start), min(stop, self.stop))
        own = slice(span.start - self.start, span.stop - self.start)
        mover.write(span.cells, {name: array[own] for name, array in self.arrays.items()})


def in_parts(mover: Mover, tokens: range, most: int) -> Iterator[Part]:
    """A pool's rows of some tokens, as parts of at most `most` bytes.

    Parts end at the same multiples whatever the tokens, so two checkpoints have most in common.
    """
    count = 1 << max((most // mover.cell_bytes).bit_length() - 1, 0)
    # If one cell is too large, as all the layers' states can be, each part has a few arrays.
    names, largest = list(mover.arrays), max(spec.nbytes for spec in mover.arrays.values())
    size = len(names) if mover.cell_bytes <= most else max(most // largest, 1)
    starts = range(tokens.start // count * count, tokens.stop, count) if tokens else ()
    for start, first in itertools.product(starts, range(0, len(names), size)):
        stop = min(start + count, tokens.stop)
        yield Part(max(start, tokens.start), stop, names[first : first + size])


class SavedRows:
    """One pool's saved rows of the tokens `start .. stop - 1`."""

    def __init__(self, pool: Pool, mover: Mover, contents: Contents, end: int) -> None:
        """They begin where every array of the pool has begun. One that is missing is empty."""
        self.pool, self.mover, self.stop, self._contents = pool, mover, end, contents
        starts = dict.fromkeys(mover.arrays, end)
        for part in contents.parts:
            starts |= {n: min(starts[n], part.start) for n in part.names if n in starts}
        self.start = end if min(starts.values()) < 0 else max(starts.values())
        self._read_to: dict[str, int] = {}

    def __len__(self) -> int:
        return max(self.stop - self.start, 0)

    @property
    def cells_needed(self) -> int:
        """In whole pages."""
        size = self.pool.page_size
        return (-(-self.stop // size) - self.start // size) * size if len(self) else 0

    @property
    def complete_to(self) -> int:
        """The index up to which `blocks` has given the rows of every layer."""
        return min(self._read_to.get(name, self.start) for name in self.mover.arrays)

    def narrow(self, start: int, stop: int) -> "SavedRows":
        """Keep only the tokens `start .. stop - 1`."""
        self.start, self.stop = min(max(self.start, start), stop), stop
        return self

    def as_held_at(self, runs: Positions, length: int) -> "SavedRows":
        """Keep no more than a live sequence of `length` tokens would hold."""
        return self.narrow(self.pool.first_kept(runs, length), length)

    def blocks(self) -> Iterator[Block]:
        """Read the rows in order. It ends early at a part that is gone or does not fit."""
        specs = self.mover.arrays
        wanted = [
            part
            for part in self._contents.parts
            if max(part.start, self.start) < min(part.stop, self.stop)
            and not specs.keys().isdisjoint(part.names)
        ]
        waiting: dict[tuple[int, int], dict[str, Array]] = {}  # for the rest of their layers
        for part, arrays in zip(wanted, self._contents.read(wanted), strict=False):
            start, stop = max(part.start, self.start), min(part.stop, self.stop)
            found = waiting.setdefault((start, stop), {})
            for name in filter(specs.__contains__, part.names):
                rows = arrays.get(name)
                if rows is None or not specs[name].fits(rows):
                    return
                if (
                    len(rows) != part.stop - part.start
                    or self._read_to.get(name, self.start) != start
                ):
                    return
                found[name] = rows[start - part.start : stop - part.start]
            layers = [own for own in self.mover.by_layer.values() if all(n in found for n in own)]
            if whole := {name: found.pop(name) for own in layers for name in own}:
                self._read_to |= dict.fromkeys(whole, stop)
                yield Block(start, stop, whole)


def search(sequence: SequenceState, saved: Iterable[SavedRows], shared: int) -> ResumeSearch:
    """Which lengths these rows can serve, asked before they have any cells."""
    spans: dict[CellArray, Span] = {
        each.pool: Span(each.start, np.empty(len(each), np.int64)) for each in saved
    }
    return sequence.search([ResumeSource(shared, spans)], follows_prompt=True)


def allocate(saved: list[SavedRows], prefixes: PrefixCache) -> dict[CellArray, BlockTable]:
    """A table of new cells for each pool; or none, if live sequences hold the room."""
    if any(each.cells_needed > each.pool.available for each in saved):
        return {}
    tables: dict[CellArray, BlockTable] = {}
    for each in saved:
        tables[each.pool] = table = BlockTable(each.pool, Span(each.start, NOTHING))
        if len(each):
            prefixes.make_room(each.pool, each.cells_needed)
            table.grow(each.stop)
    return tables
