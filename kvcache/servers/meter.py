"""Measure how much of a prompt a server reused: by its own count, or else by the time it took.

A try is a hit, a miss, or neither if its timing is unclear. It is judged each time that it is
asked about, by all the baselines so far.
"""

from typing import NamedTuple

from kvcache.servers.client import Client
from kvcache.servers.dialects import Reply
from kvcache.servers.discovery import LLAMA_SERVER

COUNT, PREFILL_TIME, CLOCK = "the server's count", "the server's prefill time", "the clock"
# A cache of whole blocks that also gives up its last block reuses a third of a prompt, or nothing.
_HIT = 0.3
_TIMED_MISS = 0.18
_LEAST_SECONDS = {PREFILL_TIME: 0.004, CLOCK: 0.015}  # a scheduler's whim can cost as much
_LEAST_RATE = 5e-6  # seconds a token. Less may be sending and tokenizing, which no cache saves
_EMPTY_SAMPLES = 6


class Try(NamedTuple):
    """A request that could have hit."""

    reply: Reply
    cold: Reply | None = None
    """A new prompt of its size, sent just after it, if it was timed."""
    empty: Reply | None = None
    """A prompt of a few letters, sent after that, if it did not look like a hit."""


class Meter:
    """Owns the baselines. Noise only ever adds time, so each is the least of its samples."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.is_counted = False
        """Some servers always say 0. A count is believed once it has told a hit from a miss."""
        self._head: int | None = None
        """What a new prompt reuses: the start of the template."""
        self._colds: list[Reply] = []
        self._empties: list[Reply] = []

    @property
    def method(self) -> str:
        if self.is_counted:
            return COUNT
        has_own = self._colds and all(each.prefill_seconds for each in self._colds)
        return PREFILL_TIME if has_own else CLOCK

    def note_new_prompt(self, reply: Reply) -> None:
        """Take in the one-token reply to a prompt that cannot have been cached."""
        self._colds.append(reply)
        cached = reply.cached_tokens or 0
        self._head = cached if cached <= self._client.overhead + reply.size / 4 else None
        if self._client.server.name == LLAMA_SERVER and reply.cached_tokens is not None:
            self.is_counted = True

    def observe(self, reply: Reply, raw: bool = False) -> Try:
        """Take the baselines that this reply needs. The machine's load changes, so do it now."""
        if self._head is not None and self._counted_share(reply) >= _HIT:
            self.is_counted = True
        if self.is_counted:
            return Try(reply)
        ask, text = self._client.ask, self._client.text
        cold = ask(text(round(reply.size - self._client.overhead)), tokens=1, raw=raw)
        self._colds.append(cold)
        while len(self._empties) < _EMPTY_SAMPLES:
            self._empties.append(ask(text(0), tokens=1))
        if self.is_hit(Try(reply)):
            return Try(reply, cold)
        self._empties.append(ask(text(0), tokens=1))
        return Try(reply, cold, self._empties[-1])

    def can_measure(self, reply: Reply) -> bool:
        """The clock cannot tell a prompt's time from its answer's."""
        return self.method != CLOCK or reply.tokens_asked == 1

    def share(self, attempt: Try) -> float | None:
        """The part of the prompt that was reused."""
        if self.is_counted:
            return self._counted_share(attempt.reply)
        if not self.can_measure(attempt.reply) or not (whole := self._whole(attempt.reply.size)):
            return None
        return min(max(1 - self._work(attempt.reply) / whole, 0), 1)

    def is_hit(self, attempt: Try) -> bool:
        return (self.share(attempt) or 0) >= _HIT

    def is_miss(self, attempt: Try) -> bool:
        share = self.share(attempt)
        if self.is_counted:
            return not self.is_hit(attempt)
        if share is None or share > _TIMED_MISS or not (attempt.cold and attempt.empty):
            return False
        # A hit looks like a miss if the server was held up, which the requests after it show.
        was_calm = self._work(attempt.empty) < _HIT * (self._whole(attempt.reply.size) or 0)
        return was_calm and 0.6 < self._work(attempt.reply) / self._work(attempt.cold) < 2

    def _counted_share(self, reply: Reply) -> float:
        head = self._head or 0
        return min(max((reply.cached_tokens or 0) - head, 0) / max(reply.size - head, 1), 1)

    def _work(self, reply: Reply) -> float:
        """The seconds that it took beyond what any request takes."""
        return max(self._seconds(reply) - min(map(self._seconds, self._empties)), 1e-9)

    def _seconds(self, reply: Reply) -> float:
        return reply.seconds if self.method == CLOCK else reply.prefill_seconds or reply.seconds

    def _whole(self, size: int) -> float | None:
        """The work of a cold prompt of this size, if it stands well clear of the noise."""
        alike = [each for each in self._colds if 0.7 < each.size / size < 1.5]
        if len(alike) < 2 or not self._empties:
            return None
        least, second, *_ = sorted(self._work(each) * size / each.size for each in alike)
        noise = sorted(map(self._work, self._empties))[len(self._empties) * 3 // 4]
        needed = max(_LEAST_SECONDS[self.method], 5 * noise, 3 * (second - least))
        if self.method == CLOCK:
            needed = max(needed, _LEAST_RATE * size)
        return least if least >= needed else None
