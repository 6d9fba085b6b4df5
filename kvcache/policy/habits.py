"""What the traffic so far says about the next request: if it comes, when, and where it diverges.

Everything here is a count that fades, so that new habits take over. It only chooses among
checkpoints, and can never change what a hit gives.
"""

import collections
from enum import IntEnum
from typing import NamedTuple


class FollowUp(IntEnum):
    """Where a conversation's next prompt diverges from its last request, the latest place first."""

    NEXT = 0
    """After the answer, as a chat's next turn does."""
    RESEND = 1
    """At the prompt's end: it asks again, or its history has the answer without the thoughts."""
    TAIL = 2
    """A few tokens before that: its history leaves out the tag that opened the thoughts."""
    FURTHER = 3
    """Further on than the last request matched: retrieved text or a reminder has moved along."""
    EDIT = 4
    """Where the last message began."""
    REWIND = 5
    """Where a loop of tool calls began, since the history drops its thoughts or a reminder."""


class Kind(NamedTuple):
    """Turns of one kind are taken to be followed up equally often. Sizes are coarse logarithms."""

    earlier_turns: int
    new_size: int
    shared_size: int


Tally = tuple[float, ...]
"""How often each `FollowUp` was seen."""
NO_TALLY: Tally = (0.0,) * len(FollowUp)

_PRIOR: Tally = (4, 1.5, 1.5, 0.25, 0.25, 0.5)  # the belief before any traffic, in requests
_MEMORY, _CONVERSATION_MEMORY = 128, 8  # in follow-ups
_PRIOR_RETURNS = 0.4, 0.9  # how often a first turn, and a later one, is believed to be followed up
_PRIOR_TURNS = 6  # a rate of return is trusted after about this many turns
_POOLED_TURNS = 3  # all the other conversations count as this many turns of a conversation's own
_LEAST_HALF_LIFE = 8  # in requests
_HALF_LIFE_PER_WAIT = 0.7


class Habits:
    def __init__(self) -> None:
        self._tally = NO_TALLY
        self._waits = self._squared_waits = 0.0
        # By a kind of turn, and by its `earlier_turns` alone, from which a rare kind borrows:
        self._ended: dict[Kind | int, float] = collections.defaultdict(float)
        self._followed: dict[Kind | int, float] = collections.defaultdict(float)

    @property
    def half_life(self) -> float:
        """In requests. It follows the mean wait for a follow-up; long waits weigh more."""
        wait = self._squared_waits / (self._waits or 1)
        return max(_HALF_LIFE_PER_WAIT * wait, _LEAST_HALF_LIFE)

    def chances(self, kind: Kind, own: Tally) -> list[float]:
        """Of each `FollowUp`, after a `kind` of turn in a conversation with its `own` tally."""
        common = [seen + believed for seen, believed in zip(self._tally, _PRIOR, strict=True)]
        share = _POOLED_TURNS / sum(common)
        returns = _PRIOR_RETURNS[bool(kind.earlier_turns)]
        for group in (kind.earlier_turns, kind):
            followed = self._followed[group] + _PRIOR_TURNS * returns
            returns = followed / (self._ended[group] + _PRIOR_TURNS)
        scale = min(returns, 1) / (sum(own) + _POOLED_TURNS)
        return [(mine + share * all) * scale for mine, all in zip(own, common, strict=True)]

    def note_end(self, kind: Kind) -> None:
        for group in (kind.earlier_turns, kind):
            self._ended[group] += 1
            if self._ended[group] > 2 * _MEMORY:
                self._ended[group] /= 2
                self._followed[group] /= 2

    def note_follow_up(self, kind: Kind, how: FollowUp, wait: float, own: Tally) -> Tally:
        """Returns the conversation's tally with this one in it."""
        for group in (kind.earlier_turns, kind):
            self._followed[group] += 1
        self._waits += (wait - self._waits) / _MEMORY
        self._squared_waits += (wait * wait - self._squared_waits) / _MEMORY
        self._tally = _counted(self._tally, how, _MEMORY)
        return _counted(own, how, _CONVERSATION_MEMORY)


def _counted(tally: Tally, how: FollowUp, memory: int) -> Tally:
    return tuple(count * (1 - 1 / memory) + (each == how) for each, count in enumerate(tally))
