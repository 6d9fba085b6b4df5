"""When a cache that makes promises may not miss and may not refuse.

Each rule here is cautious: it demands a success only where any cache of the stated sizes has the
means, whatever its layout and whatever it chose to evict.
"""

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


class Promises:
    def __init__(self, setup: Setup, reference: Reference) -> None:
        self._setup, self._live = setup, reference.sequences
        attention = attention_layers(setup.layers).values()
        self.recurrent = bool(recurrent_layers(setup.layers))
        self.movable = all(layer.rope for layer in attention)
        self._has_full = any(not (layer.window or layer.chunk) for layer in attention)
        windows = setup.exact_recent or any(each.window or each.chunk for each in attention)
        self._bounded = self.recurrent or bool(windows)
        self.standings: dict[int, Standing] = {}
        self.nearest: tuple[int, int] | None = None  # a refusal's offer, good for the next call
        self._taken = 0  # cells ever asked for: while they fit, nothing needs evicting
        self._repeats = False  # whether positions ever repeated, which can overfill a window
        self._released: set[int] = set()
        self._stored: set[int] = set()  # released before a restart
        self._resend: tuple[int, int] | None = None  # a sequence, and its prompt's last row but one

    def made(self, promise: str) -> bool:
        return promise in self._setup.promises

    # What must succeed

    def step_fits(self, count: int) -> bool:
        return self.made("room") and self._within_sizes(count)

    def edit_fits(self, moved: int) -> bool:
        alone = len(self._live) == 1
        return not self._bounded and self.step_fits(0 if alone else moved)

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
        if not self.made("reuse"):
            return 0
        if not self._bounded:
            roomy = self._taken <= self._setup.capacity
            stored = len(reusable(sequence, self._stored))
            stored = before_span(sequence.prompt, stored - stored % self._setup.block_size)
            return max(len(reusable(sequence, self._released)), stored) if roomy else 0
        whole = possible and len(possible) == len(sequence.prompt) - 1
        is_resend = whole and self._resend and possible[-1].fingerprint == self._resend[1]
        return len(possible) if is_resend else 0

    # What has happened

    def began(self, seq: int, like: Standing | None = None) -> None:
        """A sequence was begun, or made `like` another."""
        length = len(self._live[seq].rows)
        self.standings[seq] = replace(like, pin=None) if like else Standing(length)
        self.asked_for(self._live[seq].rows, 0)  # a hit may bring repeated positions with it
        self._resend = None

    def restored(self, seq: int, saved: Standing) -> None:
        """A pin may come back with its sequence, so it is counted but not demanded."""
        self.began(seq, replace(saved, floor=len(self._live[seq].rows)))
        self.standings[seq].pin = None if saved.pin is None else -1

    def restarted(self) -> None:
        if self.made("store"):
            self._stored |= self._released
        else:
            self._resend = None
        self._released = set()

    def asked_for(self, rows: list[Row], count: int | None = None) -> None:
        """Cells were wanted for `rows`, or for `count` of them, whatever came of it."""
        self._taken += len(rows) if count is None else count
        self._repeats |= len({row.position for row in rows}) < len(rows)

    def stepping(self, names: list[int], count: int) -> None:
        if not (self._resend and names == [self._resend[0]] and self._within_sizes(count)):
            self._resend = None

    def stepped(self, seq: int) -> None:
        sequence, standing = self._live[seq], self.standings[seq]
        standing.floor = max(standing.floor, len(sequence.rows) - self._setup.rewind)
        self.asked_for(sequence.rows, 0)
        pins = sum(each.pin is not None for each in self.standings.values())
        if len(sequence.prompt) == 1 and pins < self._setup.checkpoints:
            self._resend = seq, sequence.rows[-1].fingerprint

    def pinned(self, seq: int) -> None:
        self.standings[seq].pin, self._resend = len(self._live[seq].rows), None

    def truncated(self, seq: int, length: int) -> None:
        standing, self._resend = self.standings[seq], None
        standing.floor = min(standing.floor, length)
        if standing.pin is not None and standing.pin > length:
            standing.pin = None

    def edited(self, seq: int) -> None:
        """Where the pin has gone is the cache's affair, so it is counted but not demanded."""
        standing, self._resend = self.standings[seq], None
        standing.floor, standing.edited = len(self._live[seq].rows), True
        standing.pin = None if standing.pin is None else -1

    def releasing(self, seq: int) -> None:
        if not self.standings.pop(seq).edited:
            self._released.update(row.fingerprint for row in self._live[seq].rows)
        if self._resend and self._resend[0] != seq:
            self._resend = None
        self._repeats &= bool(self.standings)

    def _within_sizes(self, count: int) -> bool:
        setup = self._setup
        modest = len(self._live) <= setup.sequences and count <= setup.max_batch
        return (not self._has_full or self._held() + count <= setup.capacity) and (
            not self._bounded or (modest and not self._repeats)
        )

    def _held(self) -> int:
        """The cells that live sequences need at most: forks share theirs, and hits may."""
        return len({id(row) for sequence in self._live.values() for row in sequence.rows})
