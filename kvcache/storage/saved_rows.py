"""Move rows between a pool's cells and plain arrays, which are named by layer and not by pool."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from kvcache._util.arrays import NOTHING, Array, Ints
from kvcache.cells.array import CellArray
from kvcache.cells.positions import Positions
from kvcache.cells.table import BlockTable, Span
from kvcache.core.pools import Pool
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.resume import ResumeSearch, ResumeSource
from kvcache.core.sequence_state import SequenceState
from kvcache.tensors.pools import Tensors

Held: TypeAlias = Mapping[CellArray, Span | BlockTable]
"""Some cells in each of some pools."""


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
        parts = [Part(end - len(each), end, [name]) for name, each in arrays.items() if each.ndim]
        return cls(parts, lambda wanted: [arrays] * len(wanted))


def copy_out(tensors: Tensors, held: Held) -> dict[str, Array]:
    """The rows of the cells, one for each token."""
    return {
        name: rows
        for arrays, span in _spans(tensors, held)
        for name, rows in _copy(arrays, list(arrays), span.cells).items()
    }


def nbytes(tensors: Tensors, held: Held) -> int:
    spans = _spans(tensors, held)
    return sum(
        len(span.cells) * each[:1].nbytes for arrays, span in spans for each in arrays.values()
    )


def in_parts(
    tensors: Tensors, held: Held, most: int
) -> Iterator[tuple[Part, Callable[[], dict[str, Array]]]]:
    """`copy_out`, as parts of at most `most` bytes that are copied only when they are asked for.

    Parts end at the same multiples whatever the cells, so two checkpoints have most in common.
    """
    for arrays, span in _spans(tensors, held):
        cell_bytes = sum(array[:1].nbytes for array in arrays.values())
        tokens = 1 << max((most // cell_bytes).bit_length() - 1, 0)
        # If one cell is too large, as all the layers' states can be, each part has a few arrays.
        names, largest = list(arrays), max(array[:1].nbytes for array in arrays.values())
        size = len(names) if cell_bytes <= most else max(most // largest, 1)
        starts = range(span.start // tokens * tokens, span.stop, tokens) if len(span.cells) else ()
        for start, first in itertools.product(starts, range(0, len(names), size)):
            own, some = span.between(start, start + tokens), names[first : first + size]
            yield Part(own.start, own.stop, some), partial(_copy, arrays, some, own.cells)


class SavedRows:
    """One pool's saved rows of the tokens `start .. stop - 1`."""

    def __init__(self, tensors: Tensors, pool: Pool, contents: Contents, end: int) -> None:
        """They begin where every array of the pool has begun. One that is missing is empty."""
        self.pool, self.stop, self._contents = pool, end, contents
        self._targets = tensors.by_name(pool)
        starts = dict.fromkeys(self._targets, end)
        for part in contents.parts:
            starts |= {n: min(starts[n], part.start) for n in part.names if n in starts}
        self.start = end if min(starts.values()) < 0 else max(starts.values())

    def __len__(self) -> int:
        return max(self.stop - self.start, 0)

    def narrow(self, start: int, stop: int) -> "SavedRows":
        """Keep only the tokens `start .. stop - 1`."""
        self.start, self.stop = min(max(self.start, start), stop), stop
        return self

    def as_held_at(self, runs: Positions, length: int) -> "SavedRows":
        """Keep no more than a live sequence of `length` tokens would hold."""
        return self.narrow(self.pool.first_kept(runs, length), length)

    def append_to(self, table: BlockTable, prefixes: PrefixCache) -> bool:
        """Add the rows, which must fit, to a table. Add none if some cannot be read."""
        prefixes.make_room(table.array, len(self))
        table.grow(self.stop)
        cells, missing = table.between(self.start, self.stop).cells, len(self) * len(self._targets)
        wanted = [
            part
            for part in self._contents.parts
            if part.start < self.stop and self.start < part.stop and part.names[0] in self._targets
        ]
        for part, arrays in zip(wanted, self._contents.read(wanted), strict=False):
            start, stop = max(part.start, self.start), min(part.stop, self.stop)
            for name in part.names:
                target, rows = self._targets.get(name), arrays.get(name)
                if target is None or rows is None or not fits(rows, target):
                    break
                if len(rows) == part.stop - part.start:
                    own = cells[start - self.start : stop - self.start]
                    target[own] = rows[start - part.start : stop - part.start]
                    missing -= len(own)
        if missing:
            table.truncate(self.start)
        return not missing


def search(sequence: SequenceState, saved: Iterable[SavedRows], shared: int) -> ResumeSearch:
    """Which lengths these rows can serve, asked before they have any cells."""
    spans: Held = {each.pool: Span(each.start, np.empty(len(each), np.int64)) for each in saved}
    return sequence.search([ResumeSource(shared, spans)], follows_prompt=True)


def load(saved: list[SavedRows], prefixes: PrefixCache) -> dict[CellArray, BlockTable]:
    """A table for each pool; or none, if live sequences hold the room or a part cannot be read."""
    if any(len(each) > each.pool.available for each in saved):
        return {}
    tables = [BlockTable(each.pool, Span(each.start, NOTHING)) for each in saved]
    if all(each.append_to(table, prefixes) for each, table in zip(saved, tables, strict=True)):
        return {table.array: table for table in tables}
    for table in tables:
        table.release()
    return {}


def fits(rows: Array, target: Array) -> bool:
    """Whether saved rows have the type and the shape of a pool's."""
    alike = (rows.dtype, rows.shape[1:]) == (target.dtype, target.shape[1:])
    return alike and rows.ndim == target.ndim


def _spans(tensors: Tensors, held: Held) -> Iterator[tuple[dict[str, Array], Span]]:
    for pool in tensors.pools:
        if (own := held.get(pool)) is not None:
            yield tensors.by_name(pool), own.between(own.start, own.stop)


def _copy(arrays: Mapping[str, Array], names: list[str], cells: Ints) -> dict[str, Array]:
    return {name: np.ascontiguousarray(arrays[name][cells]) for name in names}
