"""All the bookkeeping of one sequence."""

import weakref
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvcache._util.arrays import IntList, Ints
from kvcache.cells.index import PositionIndex, PositionRuns
from kvcache.cells.refs import CellRefs
from kvcache.cells.table import CellTable, after_removal
from kvcache.core.bidirectional import CAUSAL, Bidirectional
from kvcache.core.offsets import UNMOVED, KeyOffsets
from kvcache.core.pools import Visibility
from kvcache.core.resume import ResumeSearch, ResumeSource
from kvcache.errors import InvalidInputError
from kvcache.prefix.chain import HashChain, Media, marks_for, with_bidirectional
from kvcache.prefix.checkpoints import Schedule
from kvcache.prefix.forecast import Turn
from kvcache.prefix.node import PrefixCursor
from kvcache.reuse import Reason, Reuse

_NO_REUSE = Reuse(0, 0, Reason.COLD)


class Prompt(NamedTuple):
    """The checked arguments of `begin` or `peek`."""

    tokens: Ints
    positions: Ints | None
    media: tuple[Media, ...]
    bidirectional: Bidirectional
    scope: bytes
    """The salt and the adapter."""


class Pin(NamedTuple):
    """A length that a sequence can go back to, and its window cells and state at that length.

    `Sequence.checkpoint()` makes one. It holds live references, so unlike a `Checkpoint`, which
    holds cached ones, it cannot be evicted.
    """

    length: int
    tables: dict[CellRefs, CellTable]

    def release(self) -> None:
        for table in self.tables.values():
            table.release()


@dataclass(eq=False, slots=True)
class SequenceState:
    """Owns a sequence's index, hash chain and pin.

    The first `length` tokens are committed, and the index's tables have cells for just those. Its
    tokens and positions go on past them, with the rest of the prompt and with the open step.
    """

    index: PositionIndex
    """Its tokens and positions, and a cell table for each pool, keyed by the pool's `refs`."""
    chain: HashChain
    cursor: PrefixCursor
    """How much of the sequence is in the prefix tree. The prefix cache moves it."""
    prompt_length: int
    reusable_length: int
    """All but the prompt's last token, which is always computed, for its logits.

    That is where a resend of the prompt resumes. If the last token is in a bidirectional span, it
    is the span's start. It is 0 once the sequence was cut below it.
    """
    media: tuple[Media, ...] = ()
    bidirectional: Bidirectional = CAUSAL
    schedule: Schedule = field(default_factory=Schedule)
    turn: Turn = field(default_factory=Turn)
    """Its bets on which checkpoints later prompts will ask for."""
    length: int = 0
    reuse: Reuse = _NO_REUSE
    private_from: int | None = None
    """The index from which its rows may not be a cold run's, and so are offered to nobody."""
    key_offsets: KeyOffsets = UNMOVED
    pin: Pin | None = None
    is_fork: bool = False
    rewinds: int = 0
    handle: weakref.ref[object] | None = None
    """The caller's `Sequence`, while this one is live."""
    interrupted: bool = False
    """Whether it was ended because a call on it did not finish. Nothing here is then trusted."""
    name: str = ""
    """A letter, for pictures."""
    revision: int = 0
    """Rises with each step asked for and each jump ahead, which `Sequence.chunks` watches for."""

    @classmethod
    def of(cls, prompt: Prompt, block_size: int, cursor: PrefixCursor) -> "SequenceState":
        """A sequence that knows its prompt, and has no cells yet."""
        index, count = PositionIndex(), len(prompt.tokens)
        index.record(prompt.tokens, prompt.positions)
        marks = marks_for(prompt.media, prompt.positions)
        marks = with_bidirectional(marks, prompt.bidirectional, prompt.tokens)
        chain = HashChain(index.tokens, block_size, prompt.scope, marks)
        reusable = prompt.bidirectional.floor(max(count - 1, 0))
        return cls(index, chain, cursor, count, reusable, prompt.media, prompt.bidirectional)

    def fork(self) -> "SequenceState":
        index = self.index.fork()
        return replace(
            self,
            index=index,
            chain=self.chain.fork(index.tokens),
            cursor=self.cursor.copy(),
            turn=self.turn.fork(),
            pin=None,
            is_fork=True,
            handle=None,
        )

    @property
    def prompt_left(self) -> int:
        return max(self.prompt_length - self.length, 0)

    def require_trusted(self) -> None:
        if self.interrupted:
            raise InvalidInputError(
                "the sequence was ended, because a call on it was interrupted (by Ctrl-C or a lack "
                "of memory) and its rows can no longer be trusted; begin it again"
            )

    def tables_in(self, refs: CellRefs) -> list[CellTable]:
        """Its own table in a pool, and its pin's if there is one."""
        pinned = self.pin.tables.get(refs) if self.pin else None
        return [self.index.tables[refs], *([pinned] if pinned else [])]

    def search(self, sources: list[ResumeSource], follows_prompt: bool = False) -> ResumeSearch:
        """A search of `sources` for the lengths from which this sequence could go on."""
        return ResumeSearch(self.index.positions, sources, follows_prompt, self.bidirectional)

    def key_positions(self, start: int, stop: int) -> Ints:
        """The positions that the stored keys of the tokens `start .. stop - 1` are rotated for."""
        return self.index.positions.between(start, stop) - self.key_offsets.between(start, stop)

    def first_visible(self, visibility: Visibility) -> int:
        """The index of the first token that the next one will see."""
        runs = self.index.positions
        position = runs.at(self.length) if self.length < runs.stop else runs.last + 1
        return visibility.first(runs, self.length, position)

    def chunk_end(self, start: int, size: int) -> int:
        """Where the piece of the prompt that begins at `start` should end."""
        last = self.prompt_length - 1
        if start == last:
            return self.prompt_length
        stop = min(start + size, self.schedule.next_after(start), last)
        if begun := bisect_left(self.media, (stop,)):
            item = self.media[begun - 1]
            if stop < item.stop <= item.start + size:
                stop = item.start if item.start > start else min(item.stop, last)
        if span := self.bidirectional.around(stop):
            return span[0] if span[0] > start else span[1]
        return stop

    # In a step

    def require_next(self, tokens: IntList) -> None:
        """Refuse tokens that depart from what is left of the prompt, or that split a span."""
        if span := self.bidirectional.around(self.length + len(tokens)):
            raise InvalidInputError(
                f"the step would end inside the bidirectional span {span}, whose tokens must "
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

    def open_step(self, tokens: IntList) -> IntList:
        """Put a step's tokens in the index, unless the prompt has them. Return their positions."""
        index, start, count = self.index, self.length, len(tokens)
        known = self.prompt_length - start
        if known < count:
            index.record(tokens[known:] if known > 0 else tokens)
        if count == 1:
            return [index.positions.at(start)]
        return index.positions.between(start, start + count)

    def abort_step(self) -> None:
        self.index.truncate(max(self.length, self.prompt_length))

    # Going back, and edits

    def cut(self, length: int) -> None:
        """Forget all that is past `length`, the rest of the prompt included."""
        if self.private_from is not None and length <= self.private_from:
            self.private_from = None
        if length < self.chain.plain_from:
            # An image or a given position is cut off. If the same tokens are stepped again,
            # only the engine knows whether they stand for that image.
            self.make_private(length)
        self.chain.truncate(length)
        if self.key_offsets:
            self.key_offsets = self.key_offsets.without(length, self.length, self.length)
        if length < self.prompt_length:
            self.prompt_length, self.media = 0, ()
            self.schedule = Schedule((), self.schedule.interval)
        if length < self.reusable_length:
            self.reusable_length = 0
        if self.bidirectional:
            self.bidirectional = self.bidirectional.without(length, len(self.index))
        self.index.truncate(length)
        self.length = length

    def make_private(self, index: int) -> None:
        """Offer nothing for reuse from this token on."""
        self.private_from = index if self.private_from is None else min(index, self.private_from)

    def remove(self, start: int, stop: int, positions: PositionRuns) -> None:
        """Remove the tokens `start .. stop - 1`. Those that are left have these `positions`."""
        self.make_private(start)
        self.chain.truncate(start)
        self.index.edit(start, stop, positions)
        self.key_offsets = self.key_offsets.without(start, stop, self.length)
        self.bidirectional = self.bidirectional.without(start, stop)
        self.length = self.index.stop
        self.prompt_length, self.media = min(self.prompt_length, self.length), ()
        if self.pin:
            for table in self.pin.tables.values():
                table.remove(start, stop)
            self.pin = self.pin._replace(length=after_removal(self.pin.length, start, stop))

    def move(self, starts: Ints, deltas: Ints, positions: PositionRuns) -> None:
        """Move the tokens from each of `starts` on by its delta, to these `positions`."""
        self.make_private(first := starts.item(0))
        self.index.edit(first, first, positions)
        self.key_offsets = self.key_offsets.moved(starts, deltas, self.length)

    def set_pin(self, pin: Pin | None) -> None:
        """Hold `pin` from now on, and release the one before it."""
        if self.pin:
            self.pin.release()
        self.pin = pin
