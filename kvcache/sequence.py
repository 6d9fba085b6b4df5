"""One sequence of tokens in a cache."""

import os
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Self

from kvcache import lookup
from kvcache._util import inputs
from kvcache._util.arrays import Floats, Ints, read_only
from kvcache.core import edits, saving
from kvcache.core.manager import Manager
from kvcache.core.track import Track
from kvcache.errors import InvalidInputError
from kvcache.pools.attention import AttentionPool
from kvcache.pools.reach import Reach
from kvcache.prefix.reuse import Reuse
from kvcache.storage import disk


class Sequence:
    """Made by `Cache.begin` and `fork`. It holds its cells until it is released.

    What it shows is committed: an open step's tokens are not yet part of it. After its release,
    its tokens, positions and `reuse` can still be read.
    """

    def __init__(self, manager: Manager, track: Track, reuse: Reuse) -> None:
        self._manager, self._track, self._reuse = manager, track, reuse

    def __len__(self) -> int:
        return self._track.length

    def __repr__(self) -> str:
        released = "" if self._track in self._manager.live else ", released"
        return f"<Sequence {self._track.name} of {len(self):,} tokens{released}>"

    @property
    def reuse(self) -> Reuse:
        """How much of the prompt was taken from the cache, and why not more."""
        return self._reuse

    @property
    def tokens(self) -> Ints:
        """Every token, those that a window has evicted included, as a new array."""
        return self._track.tokens.values[: len(self)].copy()

    @property
    def positions(self) -> Ints:
        """Every token's position, as a new array."""
        return self._track.runs.positions(0, len(self))

    def token_at(self, position: int) -> int:
        """The last token written at or below `position`, or -1 if there is none. O(log n)."""
        track = self._track
        count = min(track.runs.search(inputs.integer("position", position, None) + 1), track.length)
        return track.tokens.values.item(count - 1) if count else -1

    def read(self, layer: int) -> tuple[Floats, Floats]:
        """The keys and values that the next token will see: float32 [rows, kv_heads, dim]."""
        track = live_track(self, self._manager)
        number, (pool, *exact) = lookup.attention_layer(self._manager, layer)

        def read(pool: AttentionPool, reach: Reach, least: int) -> tuple[Floats, Floats]:
            first = max(reach.first(track.runs, track.length, track.next_position()), least)
            return pool.rows[number].read(track.holdings[pool].span.between(first, len(self)).cells)

        k, v = read(pool, pool.rows[number].layout.reach, 0)
        for recent in exact:
            for rows, newer in zip(
                (k, v), read(recent, recent.layout.reach, len(self) - len(k)), strict=True
            ):
                rows[len(rows) - len(newer) :] = newer
        return k, v

    def state(self, layer: int) -> Mapping[str, Floats]:
        """A read-only copy of a recurrent layer's state."""
        track = live_track(self, self._manager)
        number, holding = lookup.recurrent_layer(self._manager, track, layer)
        arrays = holding.committed(number).items()
        return MappingProxyType({name: read_only(array.copy()) for name, array in arrays})

    def chunks(self, size: int | None = None) -> Iterator[Ints]:
        """The rest of the prompt, in pieces of at most `size` tokens (`max_batch` by default).

        Pieces end where checkpoints are due, and do not split a media span that fits in one. The
        last token comes alone, as it does when the prompt is resent, so both give the same bits.
        """
        live_track(self, self._manager)
        size = self._manager.settings.max_batch if size is None else inputs.integer("size", size, 1)
        return self._chunks(size)

    def fork(self) -> "Sequence":
        """A second sequence with the same past and the same prompt left. It copies no tensor."""
        return Sequence(self._manager, self._manager.fork(self._idle()), self._reuse)

    def checkpoint(self) -> None:
        """Pin the present length, so that `truncate` can return to it.

        The pin lasts until the next `checkpoint()`, a truncation below it, or release.
        """
        self._manager.retention.pin(self._idle())
        self._manager.retention.stay_bounded()

    def truncate(self, n: int) -> None:
        """Keep exactly the first `n` tokens and forget any prompt left, or raise `RewindError`."""
        self._manager.truncate(self._idle(), inputs.integer("the length", n, 0, len(self)))

    def remove(self, start: int, stop: int | None = None) -> None:
        """Remove the tokens at positions from `start` up to `stop`. The others keep theirs."""
        edits.remove(self._manager, self._idle(), *_bounds(start, stop))

    def shift(self, start: int, stop: int | None, delta: int) -> None:
        """Add `delta` to the positions from `start` up to `stop`, and rotate the keys to match."""
        delta = inputs.integer("delta", delta, -inputs.MAX_ID, inputs.MAX_ID)
        edits.move(self._manager, self._idle(), *_bounds(start, stop), lambda old: old + delta)

    def divide(self, start: int, stop: int | None, divisor: int) -> None:
        """Floor-divide the positions from `start` up to `stop`, and rotate the keys to match."""
        divisor = inputs.integer("divisor", divisor, 1, inputs.MAX_ID)
        edits.move(self._manager, self._idle(), *_bounds(start, stop), lambda old: old // divisor)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `Cache.load` needs to go on from here. The file appears whole or not."""
        disk.save(disk.path_from("the file", path), saving.to_record(self._manager, self._idle()))

    def release(self, keep: bool = True) -> None:
        """End the sequence. Its prefix stays cached until the room is needed.

        `keep=False` adds no checkpoint and stores nothing, which suits a dead beam. Releasing
        twice is harmless.
        """
        keep = inputs.flag("keep", keep)
        if self._track in self._manager.live:
            self._manager.release(self._idle(), keep)

    def __enter__(self) -> Self:
        live_track(self, self._manager)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None and self._track in self._manager.stepping:
            self._manager.abort_step()  # so that `error` is not hidden by a refused release
        self.release()

    def _idle(self) -> Track:
        track = live_track(self, self._manager)
        if track in self._manager.stepping:
            raise InvalidInputError("the sequence is in the open step; commit or abort that first")
        return track

    def _chunks(self, size: int) -> Iterator[Ints]:
        track, start = self._track, len(self)
        while start < live_track(self, self._manager).prompt_length:
            stop, attempts = track.chunk_end(start, size), track.attempts
            yield track.tokens.values[start:stop].copy()
            start = stop if track.attempts == attempts else len(self)  # listed, or stepped


def live_track(sequence: object, manager: Manager) -> Track:
    """The track of a live sequence of this cache."""
    if not isinstance(sequence, Sequence):
        raise InvalidInputError(f"expected a Sequence from cache.begin(), not {sequence!r}")
    if sequence._manager is not manager:
        raise InvalidInputError("the sequence belongs to another cache")
    if sequence._track not in manager.live:
        raise InvalidInputError("the sequence was released; begin a new one")
    return sequence._track


def _bounds(start: int, stop: int | None) -> tuple[int, int | None]:
    start = inputs.integer("start", start)
    return start, None if stop is None else inputs.integer("stop", stop, start)
