"""When a cache that makes promises may not miss and may not refuse.

Each rule here is cautious: it demands a success only where any cache of the stated sizes has the
means, whatever its layout and whatever it chose to evict.
"""

import collections
import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from kvcache.conformance.adapter import Setup
from kvcache.conformance.reference import (
    Reference,
    Row,
    Sequence,
    before_span,
    reusable,
    splits_span,
)
from kvcache.layers import attention_layers, recurrent_layers


@dataclass
class Standing:
    """What one sequence is owed."""

    floor: int
    """The least length that its windows must still be able to go back to."""
    pin: int | None = None
    edited: bool = False
    reloaded: bool = False
    """Whether weights were reloaded while it was live."""
    may_copy: bool = False
    """Whether its last block may be shared, so that a cache of blocks copies it before a write."""
    cut: tuple[int, ...] = ()
    """The rows that its last block had before a truncation, which a step may write over."""


class Promises:
    def __init__(self, setup: Setup, reference: Reference) -> None:
        self._setup, self._live = setup, reference.sequences
        attention = attention_layers(setup.layers).values()
        self.recurrent = bool(recurrent_layers(setup.layers))
        self.movable = all(layer.rope for layer in attention)
        self._has_full = any(not (layer.window or layer.chunk) for layer in attention)
        windows = setup.exact_recent or any(each.window or each.chunk for each in attention)
        self._bounded = self.recurrent or bool(windows)
        self._by_blocks = self.made("block_reuse") and not self.made("reuse")
        self._unit = setup.block_size if self._by_blocks else 1  # room and hits come in these
        self.standings: dict[int, Standing] = {}
        self.nearest: tuple[int, int] | None = None  # a refusal's offer, good for the next call
        self._taken = 0  # cells ever asked for: while they fit, nothing needs evicting
        self._repeats = False  # whether positions ever repeated, which can overfill a window
        self._released: set[int] = set()
        self._stored: set[int] = set()  # released before a restart
        self._resend: tuple[int, int] | None = None  # a sequence, and the row to resume it from
        self._computed: collections.Counter[int] = collections.Counter()  # how often, by row
        self._just_released: set[int] = set()  # since cells were last asked for

    def made(self, promise: str) -> bool:
        return promise in self._setup.promises

    # What must succeed

    def begin_fits(self, sequence: Sequence) -> bool:
        """A cache of blocks may take those of the whole prompt at once."""
        wanted = self._whole(len(sequence.prompt)) if self._by_blocks else 0
        return not self._live and self.made("room") and self._within_sizes(0, wanted)

    def step_fits(self, new: dict[int, list[Row]]) -> bool:
        return self.made("room") and self._step_within_sizes(new)

    def restore_fits(self, saved: Sequence) -> bool:
        count = len(saved.rows)
        cells = self._whole(count + len(saved.prompt) * self._by_blocks)
        return not self._live and self.made("room") and self._within_sizes(count, cells)

    def edit_fits(self, moved: int) -> bool:
        simple = not self._bounded and not self._by_blocks
        copies = 0 if len(self._live) == 1 else moved
        return simple and self.made("room") and self._within_sizes(copies, copies)

    def pin_fits(self, seq: int) -> bool:
        others = sum(each.pin is not None for name, each in self.standings.items() if name != seq)
        return self.made("rewind") and (not self._bounded or others < self._setup.checkpoints)

    def can_truncate(self, seq: int, length: int) -> bool:
        standing, sequence = self.standings[seq], self._live[seq]
        return (seq, length) == self.nearest or (
            self.made("rewind")
            and not splits_span(sequence.rows, length)
            and (
                not self._bounded
                or length in (0, len(sequence.rows), standing.pin)
                or (not self.recurrent and length >= standing.floor)
            )
        )

    def least_hit(self, sequence: Sequence, possible: list[Row]) -> int:
        """All that matches, until something had to be evicted; with windows or state, a resend."""
        if not (self.made("reuse") or self._by_blocks):
            return 0
        roomy = self._taken <= self._setup.capacity
        if self._bounded:
            length = self._resend_length(len(sequence.prompt))
            row = possible[length - 1] if 0 < length <= len(possible) else None
            is_resend = row and self._resend and row.fingerprint == self._resend[1]
            return length if is_resend and (roomy or not self._by_blocks) else 0

        def reach(available: set[int], unit: int) -> int:
            length = len(reusable(sequence, available))
            return before_span(sequence.prompt, length - length % unit)

        if roomy:
            return max(
                reach(self._released, self._unit), reach(self._stored, self._setup.block_size)
            )
        return reach(self._just_released, self._unit)

    # What has happened

    def began(self, seq: int, like: Standing | None = None) -> None:
        """A sequence was begun, or made `like` another."""
        length = len(self._live[seq].rows)
        if like:
            like.may_copy = True
        self.standings[seq] = replace(like, pin=None) if like else Standing(length)
        self.standings[seq].may_copy |= length % self._unit > 0
        self._note_repeats(self._live[seq].rows)  # a hit may bring repeated positions with it
        if self._by_blocks and (prompt := self._live[seq].prompt):
            self._take(self._whole(len(prompt)))
        self._resend = None

    def restoring(self, rows: list[Row]) -> None:
        self._take(self._whole(len(rows)))
        self._note_repeats(rows)
        self._computed.update(row.fingerprint for row in rows)

    def restored(self, seq: int, saved: Standing) -> None:
        """A pin may come back with its sequence, so it is counted but not demanded."""
        self.began(seq, replace(saved, floor=len(self._live[seq].rows)))
        self.standings[seq].pin = None if saved.pin is None else -1

    def restarted(self) -> None:
        if self.made("store"):
            self._stored |= self._released
        else:
            self._resend = None
        self._released, self._just_released = set(), set()

    def reloaded(self) -> None:
        """A cache may forget all that it has, whichever weights changed."""
        self._released, self._stored, self._just_released = set(), set(), set()
        self._resend = None
        for standing in self.standings.values():
            standing.reloaded = True

    def stepping(self, new: dict[int, list[Row]]) -> None:
        """A step is tried, whatever comes of it."""
        for seq, rows in new.items():
            self._take(self._cells_for(seq, len(rows)))
            self._lose(self.standings[seq].cut)
            self._note_repeats(self._live[seq].rows[-1:] + rows)
            self._computed.update(row.fingerprint for row in rows)
        if not (self._resend and list(new) == [self._resend[0]] and self._step_within_sizes(new)):
            self._resend = None

    def stepped(self, seq: int) -> None:
        sequence, standing = self._live[seq], self.standings[seq]
        length = len(sequence.rows)
        standing.floor = max(standing.floor, length - self._setup.rewind)
        standing.may_copy, standing.cut = False, ()
        self._note_repeats(sequence.rows)
        pins = sum(each.pin is not None for each in self.standings.values())
        due = sequence.prompt and length == self._resend_length(length + len(sequence.prompt))
        if due and pins < self._setup.checkpoints and not standing.reloaded:
            self._resend = seq, sequence.rows[-1].fingerprint

    def pinned(self, seq: int) -> None:
        self.standings[seq].pin, self._resend = len(self._live[seq].rows), None

    def truncating(self, seq: int, length: int) -> None:
        self._may_overwrite(seq, length)
        standing, self._resend = self.standings[seq], None
        standing.floor = min(standing.floor, length)
        # The tokens that follow may stand for an image that was cut off, so none need be reused.
        standing.edited |= not self._live[seq].is_plain_from(length)
        if standing.pin is not None and standing.pin > length:
            standing.pin = None

    def editing(self, seq: int, rows: list[Row], moved: int) -> None:
        """An edit that would leave `rows` is tried, whatever comes of it."""
        self._take(self._whole(len(rows)) if self._by_blocks else moved)
        self._note_repeats(rows)
        self._may_overwrite(seq, 0)

    def edited(self, seq: int) -> None:
        """Where the pin has gone is the cache's affair, so it is counted but not demanded."""
        standing, self._resend = self.standings[seq], None
        standing.floor, standing.edited = len(self._live[seq].rows), True
        standing.pin = None if standing.pin is None else -1

    def releasing(self, seq: int) -> None:
        standing = self.standings.pop(seq)
        if not (standing.edited or standing.reloaded):
            rows = [row.fingerprint for row in self._live[seq].rows]
            self._released.update(rows)
            for stop in range(self._unit, len(rows) + 1, self._unit) if self._by_blocks else ():
                if self._computed[rows[stop - 1]] > 1:
                    break  # of two copies of a block, the listed one may have been evicted
                self._just_released.update(rows[stop - self._unit : stop])
        if self._resend and self._resend[0] != seq:
            self._resend = None
        self._repeats &= bool(self.standings)

    # Counting

    def _whole(self, tokens: int) -> int:
        return math.ceil(tokens / self._unit) * self._unit

    def _resend_length(self, prompt: int) -> int:
        return (prompt - 1) // self._unit * self._unit

    def _cells_for(self, seq: int, count: int) -> int:
        """For `count` more tokens. A block that is partly full may have to be copied first."""
        filled = len(self._live[seq].rows) % self._unit
        own = 0 if self.standings[seq].may_copy else self._whole(filled)
        return self._whole(filled + count) - own

    def _take(self, cells: int) -> None:
        self._taken += cells
        self._just_released = set()

    def _note_repeats(self, rows: list[Row]) -> None:
        self._repeats |= len({row.position for row in rows}) < len(rows)

    def _may_overwrite(self, seq: int, length: int) -> None:
        """A cache of blocks may write over the block that a cut falls in, and those after it."""
        if self._by_blocks:
            lost = [row.fingerprint for row in self._live[seq].rows[length - length % self._unit :]]
            self._lose(lost)
            standing = self.standings[seq]
            standing.may_copy, standing.cut = True, (*standing.cut, *lost[: self._unit])

    def _lose(self, rows: Collection[int]) -> None:
        self._released.difference_update(rows)
        self._just_released.difference_update(rows)

    def _step_within_sizes(self, new: dict[int, list[Row]]) -> bool:
        cells = sum(self._cells_for(seq, len(rows)) for seq, rows in new.items())
        edges = (self._live[seq].rows[-1:] + rows for seq, rows in new.items())
        repeats = any(len({row.position for row in rows}) < len(rows) for rows in edges)
        count = sum(map(len, new.values()))
        return self._within_sizes(count, cells) and not (self._bounded and repeats)

    def _within_sizes(self, tokens: int, cells: int) -> bool:
        setup = self._setup
        modest = len(self._live) <= setup.sequences and tokens <= setup.max_batch
        return (not self._has_full or self._held() + cells <= setup.capacity) and (
            not self._bounded or (modest and not self._repeats)
        )

    def _held(self) -> int:
        """The cells that live sequences need at most: forks share theirs, and hits may."""
        if self._by_blocks:
            return sum(self._whole(len(s.rows) + len(s.prompt)) for s in self._live.values())
        return len({id(row) for sequence in self._live.values() for row in sequence.rows})
