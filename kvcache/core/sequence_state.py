"""All the bookkeeping of one sequence. It has three lengths:

    published  ≤  committed (`length`)  ≤  reserved (`reserved_to`)

Reserved tokens have cells, which a pass may be writing. Committed ones also have their names and
their rows. Published ones are in the prefix tree too, where other prompts can find them.
"""

import sys
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from kvcache._util.arrays import IntList, Ints
from kvcache.cells.array import CellArray
from kvcache.cells.index import PositionIndex
from kvcache.cells.positions import Positions
from kvcache.cells.table import BlockTable, Span, after_removal
from kvcache.core.bidirectional import CAUSAL, Bidirectional
from kvcache.core.pools import Pool, Visibility
from kvcache.core.resume import ResumeSearch, ResumeSource
from kvcache.errors import InvalidInputError
from kvcache.prefix.chain import HashChain, Media, marks_for, with_bidirectional
from kvcache.prefix.node import PrefixCursor
from kvcache.reuse import Reason, Reuse


class Status(Enum):
    """Each value says why a sequence in that state cannot be changed."""

    IDLE = ""
    STEPPING = "the sequence is in the open step; commit or abort that first"
    RELEASED = "the sequence was released; begin a new one"
    INTERRUPTED = (
        "the sequence was ended, because a call on it was interrupted (by Ctrl-C or a lack of "
        "memory) and its rows can no longer be trusted; begin it again"
    )


IDLE = Status.IDLE


class Prompt(NamedTuple):
    """The checked arguments of `begin` or `peek`."""

    tokens: Ints
    positions: Ints | None = None
    media: tuple[Media, ...] = ()
    bidirectional: Bidirectional = CAUSAL
    scope: bytes = b""
    """The salt and the adapter."""
    reuse_at_most: int = sys.maxsize


class Pin(NamedTuple):
    """A length that a sequence can go back to, and its window cells and state at that length.

    `Sequence.checkpoint()` makes one. It holds live references, so unlike a `Checkpoint`, which
    holds cached ones, it cannot be evicted.
    """

    length: int
    tables: dict[CellArray, BlockTable]


@dataclass(eq=False, slots=True)
class SequenceState:
    """Owns a sequence's index, hash chain, reserved slots and pin.

    The index has the committed tokens and the rest of the prompt. Its table in an attention pool
    has the committed and the reserved cells, and that in the recurrent pool has the last state.
    """

    pools: list[Pool]
    index: PositionIndex
    chain: HashChain
    cursor: PrefixCursor
    """The end of what is published. The prefix tree moves it."""
    prompt_length: int
    reusable_length: int
    """All but the prompt's last token, which is always computed, for its logits.

    That is where a resend of the prompt resumes. If the last token is in a bidirectional span, it
    is the span's start. A truncation to fewer tokens than this sets it to 0.
    """
    reuse_limit: int
    """`reusable_length`, or less if the caller limited the hit."""
    media: tuple[Media, ...] = ()
    bidirectional: Bidirectional = CAUSAL
    length: int = 0
    reserved_to: int = 0
    writable_to: int = -1
    """Where its pages end, so that `try_reserve` need not look at them.

    It is -1 while its last page may be shared, and so may have to be copied first.
    """
    has_copies: bool = False
    """Whether one of its tables may be waiting for a copy of a shared page."""
    slots: tuple[int, ...] = ()
    """The reserved slots of the recurrent pool."""
    due: tuple[int, ...] = ()
    """The lengths at which to take a checkpoint, in order, besides each multiple of `interval`."""
    interval: int | None = None
    reuse: Reuse = field(default=Reuse(0, 0, Reason.COLD))
    private_from: int | None = None
    """The index from which its rows may not be a cold run's, and so are offered to nobody."""
    key_positions: Positions | None = None
    """Once tokens have moved, the positions that they would have had if none ever had.

    The stored keys, old and new, are rotated for these. Rotating one again would round it again,
    so attention makes up for the difference instead.
    """
    pin: Pin | None = None
    status: Status = IDLE
    is_fork: bool = False
    truncations: int = 0
    revision: int = 0
    """Rises with each pass asked for and each jump ahead, which `Sequence.chunks` watches for."""
    name: str = ""
    """A letter, for pictures."""
    handle: weakref.ref[object] | None = None
    """The caller's `Sequence`, while this one is live."""

    @classmethod
    def of(
        cls, prompt: Prompt, pools: list[Pool], block_size: int, root: PrefixCursor
    ) -> "SequenceState":
        """A sequence that knows its prompt, and has no cells yet."""
        index, count, spans = PositionIndex([*pools]), len(prompt.tokens), prompt.bidirectional
        index.record(prompt.tokens, prompt.positions)
        marks = with_bidirectional(marks_for(prompt.media, prompt.positions), spans, prompt.tokens)
        chain = HashChain(index.tokens, block_size, prompt.scope, marks)
        reusable = spans.floor(max(count - 1, 0))
        limit = spans.floor(min(reusable, prompt.reuse_at_most))
        return cls(pools, index, chain, root, count, reusable, limit, prompt.media, spans)

    def fork(self) -> "SequenceState":
        index = self.index.fork(stop=self.length)
        twin = replace(self, index=index, chain=self.chain.fork(index.tokens), is_fork=True)
        twin.cursor, twin.pin, twin.handle = self.cursor.copy(), None, None
        twin.reserved_to, twin.writable_to, twin.slots = self.length, -1, ()
        return twin

    # Questions

    @property
    def prompt_left(self) -> int:
        return max(self.prompt_length - self.length, 0)

    @property
    def public_length(self) -> int:
        """How many of its tokens may be offered for reuse."""
        return self.length if self.private_from is None else min(self.private_from, self.length)

    def digests(self) -> list[bytes]:
        self.require_trusted()
        return self.chain.block_digests(0, self.public_length // self.chain.block_size)

    def require_trusted(self) -> None:
        if self.status is Status.INTERRUPTED:
            raise InvalidInputError(self.status.value)

    def require_live(self) -> None:
        if self.status is not Status.STEPPING:
            self.require_idle()

    def require_idle(self) -> None:
        if self.status is not IDLE:
            raise InvalidInputError(self.status.value)

    def require_next(self, tokens: IntList) -> None:
        """Refuse tokens that depart from what is left of the prompt, or that split a span."""
        if span := self.bidirectional.around(self.length + len(tokens)):
            raise InvalidInputError(
                f"the pass would end inside the bidirectional span {span}, whose tokens must "
                "be computed together; step seq.chunks()"
            )
        known = min(self.prompt_left, len(tokens))
        expected = self.index.tokens.values[self.length : self.length + known]
        if len(wrong := (expected != tokens[:known]).nonzero()[0]):
            at = wrong.item(0)
            raise InvalidInputError(
                f"token {self.length + at:,} of the prompt is {expected[at]}, not {tokens[at]}. "
                f"The sequence has {self.length:,} of its tokens already; step seq.chunks()"
            )

    def tables_in(self, pool: Pool) -> list[tuple[int, BlockTable]]:
        """Its own table in a pool, and its pin's if there is one, each after its length."""
        own = [(self.length, self.index.tables[pool])]
        if self.pin and pool in self.pin.tables:
            own.append((self.pin.length, self.pin.tables[pool]))
        return own

    def pages_in(self, pool: Pool) -> list[IntList]:
        """Each live reference that it has in a pool."""
        pages: list[IntList] = [table.pages for _, table in self.tables_in(pool)]
        if copy := self.index.tables[pool].copy:
            pages.append([copy.page])
        return [*pages, list(self.slots)] if pool.is_state else pages

    def state_slot(self, pool: Pool) -> int:
        """The slot of the last state that was handed over, or -1 for zeros."""
        table = self.index.tables[pool]
        return table.page_of(table.start)

    def sources(self, shared: int) -> list[ResumeSource]:
        """Its cells and its pin's, for a sequence that has its first `shared` tokens."""
        sources = [ResumeSource(min(self.length, shared), self.index.tables)]
        if self.pin:
            sources.append(ResumeSource(min(self.pin.length, shared), self.pin.tables))
        return sources

    def search(self, sources: list[ResumeSource], follows_prompt: bool = False) -> ResumeSearch:
        """A search of `sources` for the lengths from which this sequence could go on."""
        return ResumeSearch(self.index.positions, sources, follows_prompt, self.bidirectional)

    def offsets(self, start: int, stop: int) -> Ints:
        """How far each of the tokens `start .. stop - 1` is from its stored key's position."""
        stored = self.key_positions or self.index.positions
        return self.index.positions.between(start, stop) - stored.between(start, stop)

    def visible_cells(self, pool: Pool, visibility: Visibility) -> Span:
        """The cells of the tokens that the next one will see."""
        positions = self.index.positions
        first = visibility.first(positions, self.length, positions.at(self.length))
        return self.index.tables[pool].between(first, self.length)

    def checkpoint_after(self, length: int) -> int:
        """The next length at which a checkpoint is due; `sys.maxsize` if none ever is."""
        periodic = (length // self.interval + 1) * self.interval if self.interval else sys.maxsize
        while self.interval and (span := self.bidirectional.around(periodic)):
            periodic = -(-span[1] // self.interval) * self.interval
        later = bisect_right(self.due, length)
        return min(periodic, self.due[later]) if later < len(self.due) else periodic

    def chunk_end(self, start: int, size: int, has_state: bool) -> int:
        """Where the piece of the prompt that begins at `start` should end."""
        last = self.prompt_length - 1
        if start == last:
            return self.prompt_length
        stop = min(start + size, self.checkpoint_after(start) if has_state else last, last)
        if begun := bisect_left(self.media, (stop,)):
            item = self.media[begun - 1]
            if stop < item.stop <= item.start + size:
                stop = item.start if item.start > start else min(item.stop, last)
        if span := self.bidirectional.around(stop):
            return span[0] if span[0] > start else span[1]
        return stop

    # Beginning and ending

    def start(self, name: str, interval: int | None) -> None:
        self.name, self.interval = name, interval

    def hand_to(self, handle: object, on_drop: Callable[["SequenceState"], None]) -> None:
        self.handle = weakref.ref(handle, lambda _: on_drop(self))

    def plan_checkpoints(self, lengths: Iterable[int]) -> None:
        self.due = tuple(sorted({*self.due, *map(self.bidirectional.floor, lengths)} - {0}))

    def report(self, reuse: Reuse) -> None:
        self.reuse = reuse

    def resume(self, length: int, tables: Iterable[BlockTable]) -> None:
        """Jump ahead in the prompt, to the cells that others computed."""
        self.unreserve(self.length, slots=0)
        self.index.set_tables(tables)
        self.length = self.reserved_to = length
        self.revision += 1

    def set_pin(self, pin: Pin | None) -> None:
        """Hold `pin` from now on, and release the one before it."""
        for table in self.pin.tables.values() if self.pin else ():
            table.release()
        self.pin = pin

    def release(self) -> None:
        """Give up every cell, and keep the tokens and positions."""
        self.unreserve(self.length, slots=0)
        for table in self.index.tables.values():
            table.release()
        self.end(Status.RELEASED)

    def end(self, status: Status) -> None:
        self.status, self.handle, self.reserved_to = status, None, self.length

    # Reserving and committing

    def reserve(self, stop: int, slots: int = 0) -> None:
        """Take cells up to index `stop`, and that many slots in all. There must be room."""
        if stop > self.reserved_to:
            self.reserved_to = stop
        self.writable_to = sys.maxsize
        for pool in self.pools:
            if pool.is_state:
                while slots > len(self.slots):
                    self.slots += (int(pool.allocate(1)[0]),)
            else:
                (table := self.index.tables[pool]).grow(stop)
                if table.stop < self.writable_to:
                    self.writable_to = table.stop

    def try_reserve(self, count: int, slots: int) -> bool:
        """`reserve`, if that takes no new page or slot, as in most decode steps.

        It changes one number, so an interruption cannot leave it half done.
        """
        stop = self.length + count
        if stop > self.writable_to or slots > len(self.slots) or self.status is not IDLE:
            return False
        if stop > self.reserved_to:
            self.reserved_to = stop
        return True

    def unreserve(self, stop: int, slots: int) -> None:
        """Keep cells only up to index `stop`, and only that many slots."""
        for pool in self.pools:
            if not pool.is_state:
                self.index.tables[pool].shrink(stop)
            elif spare := self.slots[slots:]:
                pool.release(list(spare))
        self.reserved_to, self.writable_to, self.slots = stop, -1, self.slots[:slots]

    def copy_last_page(self, pool: Pool) -> Ints:
        """Reserve a copy of a shared page to go on in. Return the (from, to) cells of its rows."""
        self.has_copies = True
        return self.index.tables[pool].start_copy(self.length)

    def commit(self, tokens: IntList) -> None:
        """The first reserved cells hold these tokens' rows."""
        if self.has_copies and len(tokens):  # a pass has run, so the engine has made them
            self.has_copies = False
            for table in self.index.tables.values():
                table.confirm_copy()
        if (known := self.prompt_length - self.length) > 0:
            self.index.tokens.extend(tokens[known:])
            self.revision += 1
        else:
            self.index.tokens.extend(tokens)
        self.length += len(tokens)

    def take_state(self, pool: Pool, slot: int) -> None:
        """A reserved slot holds the state after the committed tokens."""
        at = self.slots.index(slot)
        self.slots = self.slots[:at] + self.slots[at + 1 :]
        self.index.tables[pool].replace(self.length - 1, slot)

    def slide(self, window: Pool) -> None:
        """Give up the cells that have left a window."""
        first, table = (
            window.first_kept(self.index.positions, self.length),
            self.index.tables[window],
        )
        if first > table.start:
            table.drop_before(first)

    def set_stepping(self, is_stepping: bool) -> None:
        self.status = Status.STEPPING if is_stepping else IDLE
        self.revision += 1

    # Going back, and edits

    def truncate(self, length: int) -> None:
        """Forget all that is past `length`, the rest of the prompt and the reservation included."""
        if self.private_from is not None and length <= self.private_from:
            self.private_from = self.key_positions = None
        if length < self.chain.plain_from:
            # An image or a given position is cut off. If the same tokens are stepped again,
            # only the engine knows whether they stand for that image.
            self.make_private(length)
        if length < self.prompt_length:
            self.prompt_length, self.media, self.due = 0, (), ()
        if length < self.reusable_length:
            self.reusable_length = self.reuse_limit = 0
        if self.key_positions:
            self.key_positions = self.key_positions.truncated(length)
        self.bidirectional = self.bidirectional.without(length, len(self.index))
        self.chain.truncate(length)
        for table in self.index.tables.values():
            table.truncate(length) if length < self.length else table.cancel_copy()
        self.index.keep_tokens(0, length)
        self.unreserve(length, slots=0)
        self.length, self.truncations = length, self.truncations + 1

    def make_private(self, index: int) -> None:
        """Offer nothing for reuse from this token on."""
        self.private_from = index if self.private_from is None else min(index, self.private_from)

    def remove(self, start: int, stop: int, positions: Positions) -> None:
        """Remove the tokens `start .. stop - 1`. Those that are left have these `positions`."""
        self.make_private(start)
        self.chain.truncate(start)
        self.index.edit(start, stop, positions)
        if self.key_positions:
            self.key_positions = self.key_positions.spliced(start, self.key_positions, stop)
        self.bidirectional = self.bidirectional.without(start, stop)
        self.length = self.reserved_to = self.index.stop
        self.writable_to = -1
        self.prompt_length, self.media = min(self.prompt_length, self.length), ()
        if self.pin:
            for table in self.pin.tables.values():
                table.remove(start, stop)
            self.pin = self.pin._replace(length=after_removal(self.pin.length, start, stop))

    def move(self, first: int, positions: Positions) -> None:
        """Give the tokens new `positions`, which differ from the token `first` on."""
        self.make_private(first)
        self.key_positions = self.key_positions or self.index.positions
        self.index.edit(first, first, positions)
