"""The whole cache, slow and obvious. Read this first: the real one is the same ideas, made fast.

A model computes a key and a value, a *row*, for each token in each layer. A row depends only on
the tokens up to its own, so it is computed once and kept in a *cell*. The engine owns the tensors.
The cache keeps the books: it says which cell to write, and which cells to read.

Cells are handed out in *pages*, and three rules make it safe to share those:

1. A page is named by the prefix that ends with its last committed token. Any sequence with the
   same prefix may read it. That is prefix reuse.
2. Only the sequence that took a page writes in it, and never over a committed row. Any other goes
   on in a copy. That is copy-on-write.
3. A page that no live sequence holds keeps its rows until the room is needed. That is eviction.

A pass *reserves* cells, writes rows there, and *commits* the tokens that they turned out to be:

>>> full = Pool(16, page_size=4)
>>> cache = Cache([full])
>>> seq = cache.begin([10, 11, 12, 13, 14, 15])
>>> copies = seq.reserve(6)
>>> seq.pages(full)  # the engine writes six rows in the pages 0 and 1
(0, [0, 1])
>>> cache.commit({seq: [10, 11, 12, 13, 14, 15]})
>>> seq.release()

The next prompt begins with five of those tokens. It shares page 0, and copies one row of page 1:

>>> seq = cache.begin([10, 11, 12, 13, 14, 77, 78])
>>> len(seq), seq.reserve(2), seq.pages(full)
(5, [[(4, 8)]], (0, [0, 2]))

Where this file searches and counts, the real cache keeps a prefix tree and reference counts. It
also has positions, media, tensors and storage, and chooses which checkpoints are worth their room.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

BlockTable = dict[int, int]
"""A sequence's pages in one pool, by number. Token `i` is in `table[i // page_size]`."""


class CacheFullError(Exception):
    """Live sequences hold the room. What is merely cached never causes this."""


class RewindError(Exception):
    """Rows or a state are gone. `nearest` is the greatest shorter length that can be reached."""

    def __init__(self, nearest: int) -> None:
        super().__init__(f"the nearest length that works is {nearest}")
        self.nearest = nearest


class Prefix(NamedTuple):
    """All that a row depends on. The `salt` keeps apart those who must not share."""

    salt: Hashable
    tokens: list[int]


@dataclass(eq=False)
class Pool:
    """`size` cells for the layers that see all tokens, or the last `window`, or their `chunk`.

    Page `p` has the cells from `p * page_size` on, and token `i` lies `i % page_size` into its
    page. A sequence keeps `rewind` more tokens than it sees, so that it can take those back.
    """

    size: int
    page_size: int = 1
    window: int | None = None
    chunk: int | None = None
    rewind: int = 0
    names: dict[int, Prefix] = field(default_factory=dict, init=False)
    """The name of each page that has committed rows, the least recently used first."""

    def first_visible(self, index: int) -> int:
        """The first token that the token at `index` attends to."""
        if self.window:
            return max(index + 1 - self.window, 0)
        return index - index % self.chunk if self.chunk else 0

    def covering(self, start: int, stop: int) -> range:
        """The numbers of the pages that have the tokens from `start` up to `stop`."""
        return range(start // self.page_size, (stop - 1) // self.page_size + 1)

    def needed(self, length: int) -> range:
        """The pages needed to go on from `length`: the last token's, and all that the next sees."""
        if length <= 0:
            return range(0)
        return self.covering(min(self.first_visible(length), length - 1), length)

    def slide(self, table: BlockTable, length: int) -> BlockTable:
        """A table without the pages that have left the window."""
        first = self.needed(length - self.rewind).start
        return {number: page for number, page in table.items() if number >= first}

    def find(self, prefix: Prefix, number: int) -> int | None:
        """A page that can be the prefix's page `number`. It may have further rows too."""
        stop = (number + 1) * self.page_size
        tokens = prefix.tokens[:stop]
        for page, (salt, theirs) in self.names.items():
            has_same_number = len(tokens) <= len(theirs) <= stop
            if has_same_number and salt == prefix.salt and theirs[: len(tokens)] == tokens:
                return page
        return None

    def allocate(self, count: int, used: set[int]) -> list[int]:
        """Take free pages, and then evict cached ones, the least recently used first."""
        free = set(range(self.size // self.page_size)) - used - self.names.keys()
        cached = [page for page in self.names if page not in used]
        taken = [*sorted(free), *cached][:count]
        for page in taken:
            self.names.pop(page, None)
        return taken


class StatePool(Pool):
    """A recurrent layer has no rows, but one *state* that sums up all the tokens so far.

    A token needs only the state after the one before it. So this is a window of two tokens, whose
    cells are called *slots*. The difference is that a pass leaves a state only where it ends.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size, window=2)

    def slide(self, table: BlockTable, length: int) -> BlockTable:
        """Keep the last state that was handed over, however far back that is."""
        return dict(sorted(table.items())[-1:])


class Cache:
    """Owns the `live` sequences, and a pool for each kind of layer: at most one is of states."""

    def __init__(self, pools: Iterable[Pool]) -> None:
        self.pools = list(pools)
        self.state_pool = next((pool for pool in self.pools if isinstance(pool, StatePool)), None)
        self.live: list[Sequence] = []

    def begin(
        self, prompt: Iterable[int] = (), *, salt: Hashable = None, reuse_at_most: int | None = None
    ) -> "Sequence":
        """A sequence at the longest prefix of the prompt from which *every* pool can go on."""
        seq = Sequence(self, salt, list(prompt))
        most = seq.resend if reuse_at_most is None else min(seq.resend, reuse_at_most)
        seq.truncate(seq.nearest(most))
        return seq

    def commit(
        self,
        batch: Mapping["Sequence", list[int]],
        *,
        states: Mapping["Sequence", int] | None = None,
    ) -> None:
        """Each sequence's first reserved cells hold these tokens' rows. The rest stay reserved.

        `states` hands over one of a sequence's reserved slots, as its state after these tokens.
        """
        states = states or {}
        if any(len(tokens) > seq.reserved for seq, tokens in batch.items()):
            raise ValueError("only tokens that have reserved cells can be committed")
        for seq, slot in states.items():
            if seq not in batch or slot not in seq.reserved_slots or not seq.tokens + batch[seq]:
                raise ValueError("a state needs a reserved slot, and tokens to come after")
        for seq, tokens in batch.items():
            seq.append(tokens, states.get(seq))

    def used(self, pool: Pool) -> set[int]:
        """The pages that live sequences hold. Any other is cached if it has a name, or free."""
        pages: set[int] = set()
        for seq in self.live:
            pages.update(seq.tables[pool].values(), seq.pinned.get(pool, {}).values())
            pages.update(seq.reserved_slots if pool is self.state_pool else ())
        return pages


class Sequence:
    """Owns its committed `tokens`, and block tables with their cells and `reserved` more."""

    def __init__(self, cache: Cache, salt: Hashable, tokens: list[int]) -> None:
        self.cache, self.salt, self.tokens = cache, salt, tokens
        self.tables: dict[Pool, BlockTable] = {pool: {} for pool in cache.pools}
        self.reserved = 0
        self.reserved_slots: list[int] = []
        self.is_writer = False  # whether it took its last page itself, and so may go on in it
        self.pin = 0  # the length of its `checkpoint`
        self.pinned: dict[Pool, BlockTable] = {}  # its tables at that length
        # The same prompt, sent again, resumes here: its last token is computed for its logits.
        self.resend = max(len(tokens) - 1, 0)
        cache.live.append(self)

    def __len__(self) -> int:
        return len(self.tokens)

    # Where a pass reads and writes

    def reserve(self, count: int, *, states: int = 0) -> list[list[tuple[int, int]]]:
        """Hold cells for `count` tokens past the length, and at least `states` slots.

        Return each pool's (from, to) cells, which the engine copies before its next call.
        """
        # Plan for every pool before changing any, so that a refusal changes nothing.
        plans = {pool: self._missing(pool, count, states) for pool in self.cache.pools}
        for pool, numbers in plans.items():
            if len(self.cache.used(pool)) + len(numbers) > pool.size // pool.page_size:
                raise CacheFullError("live sequences hold the room; release one, or ask for less")
        self.reserved, self.is_writer = max(self.reserved, count), True
        return [self._take(pool, numbers) for pool, numbers in plans.items()]

    def pages(self, pool: Pool) -> tuple[int, list[int]]:
        """`(first, pages)`: token `i` is in `pages[i // page_size - first]`."""
        table = self.tables[pool]
        return min(table, default=0), [table[number] for number in sorted(table)]

    def slots(self) -> tuple[int, list[int]]:
        """The read-only slot of the last state handed over (-1: zeros), and the reserved slots."""
        table = self.tables[self.cache.state_pool] if self.cache.state_pool else {}
        return next(iter(table.values()), -1), list(self.reserved_slots)

    def append(self, tokens: list[int], slot: int | None) -> None:
        """This sequence's part of a commit. Naming a page is what offers it for reuse."""
        start = len(self)
        self.tokens, self.reserved = self.tokens + tokens, self.reserved - len(tokens)
        for pool, table in self.tables.items():
            if pool is not self.cache.state_pool:
                for number in pool.covering(start, len(self)) if tokens else ():
                    pool.names[table[number]] = self._prefix((number + 1) * pool.page_size)
            elif slot is not None:
                self.reserved_slots.remove(slot)
                table[len(self) - 1], pool.names[slot] = slot, self._prefix(len(self))
            self.tables[pool] = pool.slide(table, len(self))
        self._mark_used()

    # Branching, going back and ending. None of these touches a tensor, or can run out of room.

    def fork(self) -> "Sequence":
        """A second sequence that shares every committed page."""
        self._require_state()
        twin = Sequence(self.cache, self.salt, list(self.tokens))
        twin.tables, twin.resend = self._tables_up_to(len(self)), self.resend
        return twin

    def checkpoint(self) -> None:
        """Pin the present length: hold its pages, so that `truncate` can always come back."""
        self._require_state()
        self.pin, self.pinned = len(self), self._tables_up_to(len(self))

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens, and give back what is reserved.

        A window may have moved on since, and a state cannot be run backwards. So going back is the
        same search as prefix reuse, and works only if the pages for that length still exist.
        """
        if not 0 <= length <= len(self):
            raise ValueError(f"the length must be from 0 to {len(self)}")
        if (nearest := self.nearest(length)) < length:
            raise RewindError(nearest)
        for pool, table in self._tables_up_to(length).items():
            self.tables[pool] = pool.slide(table | self._lookup(pool, length), length)
        self.tokens = self.tokens[:length]
        self.reserved, self.reserved_slots, self.is_writer = 0, [], False
        if length < self.pin:
            self.pin, self.pinned = 0, {}

    def release(self) -> None:
        """End the sequence. Its pages keep their names, and so are now cached."""
        self._mark_used()
        self.cache.live.remove(self)

    def nearest(self, most: int) -> int:
        """The greatest length up to `most` at which no pool lacks a page. 0 always works."""
        for length in range(most, 0, -1):
            pools = self.cache.pools
            if all(len(self._lookup(pool, length)) == len(pool.needed(length)) for pool in pools):
                return length
        return 0

    # The details

    def _prefix(self, length: int) -> Prefix:
        return Prefix(self.salt, self.tokens[:length])

    def _lookup(self, pool: Pool, length: int) -> BlockTable:
        """The pages to go on from `length`, its own or anyone's, from the last back to any gap."""
        prefix, own, found = self._prefix(length), self.tables[pool], {}
        for number in reversed(pool.needed(length)):
            page = own[number] if number in own else pool.find(prefix, number)
            if page is None:
                break
            found[number] = page
        return found

    def _tables_up_to(self, length: int) -> dict[Pool, BlockTable]:
        """New tables, without the pages that have no token before `length`."""
        return {
            pool: {number: table[number] for number in pool.covering(0, length) if number in table}
            for pool, table in self.tables.items()
        }

    def _missing(self, pool: Pool, count: int, states: int) -> range:
        """The numbers of the pages that a reservation must take, or one for each missing slot."""
        if pool is self.cache.state_pool:
            return range(len(self.reserved_slots), states)
        wanted = pool.covering(len(self), len(self) + count)
        if self.is_writer:
            return range(max(self.tables[pool], default=-1) + 1, wanted.stop)
        return wanted  # this includes a last page that is partly filled, which it must copy

    def _take(self, pool: Pool, numbers: range) -> list[tuple[int, int]]:
        """Allocate what is missing, and return the cells to copy."""
        pages = pool.allocate(len(numbers), self.cache.used(pool))
        if pool is self.cache.state_pool:
            self.reserved_slots += pages
            return []
        table, size, copies = self.tables[pool], pool.page_size, []
        for number, page in zip(numbers, pages, strict=True):
            if number in table:
                old, new = table[number] * size, page * size
                copies = [(old + row, new + row) for row in range(len(self) % size)]
                pool.names[page] = self._prefix(len(self))
            table[number] = page
        return copies

    def _mark_used(self) -> None:
        """Move its pages to the end of the queue for eviction, the first token's last of all.

        A prefix thus outlives its tail, which is useless without it. The pages for a resend are
        moved too, or a long answer would push out the window and the state that the prompt left.
        That is a *checkpoint* which is not pinned.
        """
        for length in (len(self), min(self.resend, len(self))):
            for pool in self.cache.pools:
                for page in self._lookup(pool, length).values():
                    pool.names[page] = pool.names.pop(page)

    def _require_state(self) -> None:
        pool = self.cache.state_pool
        if pool and self.tokens and len(self) - 1 not in self.tables[pool]:
            raise ValueError("the sequence has no state at its length; commit one first")
