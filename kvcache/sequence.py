"""One sequence of tokens in a cache."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, NoReturn, Self

from kvcache._util import inputs
from kvcache._util.arrays import Floats, Ints, Ints32, read_only
from kvcache.core import edits, tables
from kvcache.core.gate import Gate
from kvcache.core.sequence_state import SequenceState
from kvcache.core.settings import TensorMode
from kvcache.errors import InvalidInputError, KVCacheError, UnsupportedError
from kvcache.layers import require_movable
from kvcache.reuse import Reuse
from kvcache.tensors.kernels.rope import rotated
from kvcache.tensors.pools import Tensors

if TYPE_CHECKING:  # storage is imported when it is first used
    from kvcache.storage.sync import StoreSync

_MOST = inputs.MAX_ID


class Sequence:
    """Made by `Cache.begin` and `fork`. It holds its cells until it is released.

    What it shows is committed: reserved tokens and an open step's are not yet part of it. After
    its release, its tokens, positions and `reuse` can still be read.
    """

    def __init__(
        self, gate: Gate, tensors: Tensors, store: "StoreSync | None", state: SequenceState
    ) -> None:
        self._gate, self._books, self._tensors, self._state = gate, gate.manager, tensors, state
        self._store = store

    def __len__(self) -> int:
        return self._state.length

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a sequence cannot be copied or pickled; fork() or save() it")

    def __repr__(self) -> str:
        released = "" if self._state in self._books.live else ", released"
        return f"<Sequence {self._state.name} of {len(self):,} tokens{released}>"

    @property
    def reuse(self) -> Reuse:
        """How much of the prompt was taken from the cache, and why not more."""
        return self._state.reuse

    @property
    def reserved(self) -> int:
        """The tokens past `len(seq)` that have cells."""
        state = self._state
        return self._gate.read(lambda: state.reserved_to - state.length)

    @property
    def next_checkpoint(self) -> int | None:
        """The next length at which the cache would like a recurrent state handed over, if any."""
        return self._gate.read(self._books.next_checkpoint, self._state)

    @property
    def tokens(self) -> Ints:
        """Every token, those that a window has evicted included, as a new array."""
        return self._gate.read(_tokens, self._state)

    @property
    def positions(self) -> Ints:
        """Every token's position, as a new array."""
        return self._gate.read(_positions, self._state)

    def digests(self) -> list[bytes]:
        """The digest of each whole block that is committed, as events name it.

        They end before any row that is offered to nobody, as after an edit or a `clear`.
        """
        return self._gate.read(self._state.digests)

    def token_at(self, position: int) -> int:
        """The last token written at or below `position`, or -1 if there is none. O(log n)."""
        return self._gate.read(_token_at, self._state, position)

    def read(self, layer: int) -> tuple[Floats, Floats]:
        """The keys and values that the next token will see: float32 [rows, kv_heads, dim]."""
        return self._gate.read(self._read, layer)

    def state(self, layer: int) -> Mapping[str, Floats]:
        """A read-only copy of a recurrent layer's state."""
        return self._gate.read(self._read_state, layer)

    def chunks(self, size: int | None = None) -> Iterator[Ints]:
        """The rest of the prompt, in pieces of at most `size` tokens (`max_batch` by default).

        Pieces end at each `next_checkpoint`, and do not split a media span that fits in one. The
        last token comes alone, as it does when the prompt is resent, so both give the same bits.
        A bidirectional span always comes whole, even if it is longer than `size`.
        """
        self._live()
        most = self._tensors.layout.settings.max_batch
        return self._chunks(most if size is None else inputs.integer("size", size, 1))

    def reserve(self, count: int, *, states: int = 0) -> tuple[Ints32, ...]:
        """Hold cells for `count` tokens past `len(seq)`, and at least `states` recurrent slots.

        It never shrinks; `Cache.commit` names the tokens, and `truncate` or `release` gives back
        the rest. Returns, for each of `stats().pools`, [n, 2] (from, to) cells to copy first.
        """
        if self._tensors.is_own:
            raise self._tensors.present("reserve")
        if not (type(count) is type(states) is int and 0 <= count <= _MOST and states >= 0):
            count, states = (
                inputs.integer("count", count, 0, _MOST),
                inputs.integer("states", states),
            )
        if self._gate.read(self._state.try_reserve, count, states):
            return self._books.no_copies
        try:
            return self._gate.change(self._books.reserve, self._state, count, states)
        except KVCacheError:
            raise
        except BaseException:  # its copies may have been lost on their way to the engine
            self._gate.abandon(self._state)
            raise

    def pages(self, layer: int) -> tuple[int, Ints32]:
        """`(first, pages)`: token `i` is in `pages[i // page_size - first]`, reserved ones too.

        After the first `reserve` it only grows at its end and shrinks at its start, until a
        `truncate` or a `catch_up`.
        """
        self._tensors.require_elsewhere("pages")
        pool = self._tensors.bindings.attention(layer).pool
        return self._gate.read(tables.pages_of, self._state, pool)

    def slots(self) -> tuple[int, Ints32]:
        """The read-only slot of the last state handed over (-1: zeros), and the reserved slots."""
        self._tensors.require_elsewhere("slots")
        if not (pool := self._books.prefixes.state):
            raise InvalidInputError("no layer is recurrent, so the sequence has no slots")
        return self._gate.read(tables.slots_of, self._state, pool)

    def catch_up(self) -> int:
        """Take over what others have committed of the rest of the prompt since this one began.

        Returns the tokens gained, and adds them to `reuse`. A gain gives back what was reserved.
        """
        return self._gate.change(self._books.catch_up, self._state)

    def fork(self) -> "Sequence":
        """A second sequence with the same past and the same prompt left. It copies no tensor."""
        wrap = partial(Sequence, self._gate, self._tensors, self._store)
        return self._gate.create_handle(wrap, self._books.fork, self._state)

    def checkpoint(self) -> None:
        """Pin the present length, so that `truncate` can return to it.

        The pin lasts until the next `checkpoint()`, a truncation below it, or release.
        """
        self._gate.change(self._books.pin, self._state)

    def truncate(self, n: int) -> None:
        """Keep exactly the first `n` tokens and forget any prompt left, or raise `RewindError`."""
        self._gate.change(self._books.truncate, self._state, inputs.integer("the length", n))

    def remove(self, start: int, stop: int | None = None) -> None:
        """Remove the tokens at positions from `start` up to `stop`. The others keep theirs."""
        self._gate.change(edits.remove, self._books, self._state, *_bounds(start, stop))

    def shift(self, start: int, stop: int | None, delta: int) -> None:
        """Add `delta` to the positions from `start` up to `stop`. No key is rounded again."""
        delta = inputs.integer("delta", delta, -inputs.MAX_ID, inputs.MAX_ID)
        self._move(edits.shift, *_bounds(start, stop), delta)

    def divide(self, start: int, stop: int | None, divisor: int) -> None:
        """Floor-divide the positions from `start` up to `stop`. No key is rounded again."""
        divisor = inputs.integer("divisor", divisor, 1, inputs.MAX_ID)
        self._move(edits.divide, *_bounds(start, stop), divisor)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `Cache.load` needs to go on from here. The file appears whole or not."""
        self._tensors.require_transfer("save")
        from kvcache.storage import disk, saved_sequence

        file, to_record = disk.path_from("the file", path), saved_sequence.to_record
        disk.save(file, self._gate.read(to_record, self._books, self._tensors, self._state))

    def release(self, keep: bool = True) -> None:
        """End the sequence. Its prefix stays cached until the room is needed.

        `keep=False` adds no checkpoint and stores nothing, which suits a dead beam. Releasing
        twice is harmless.
        """
        self._release(inputs.flag("keep", keep), abort_step=False)

    def __enter__(self) -> Self:
        self._live()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # A step that `error` left open is aborted, so that a refused release does not hide it.
        self._release(keep=True, abort_step=error is not None)

    def _release(self, keep: bool, abort_step: bool) -> None:
        if self._store:
            self._store.release(self._state, keep, abort_step)
        else:
            self._gate.change(self._books.release, self._state, keep, abort_step)

    def _live(self) -> SequenceState:
        self._gate.read(self._state.require_live)
        return self._state

    def _read(self, layer: int) -> tuple[Floats, Floats]:
        self._state.require_live()
        self._tensors.require_own("read")
        state = self._state
        k, v = self._tensors.read(layer, state.visible_cells, state.index.positions)
        if state.key_positions:
            offsets = state.offsets(state.length - len(k), state.length)
            k = rotated(k, self._tensors.bindings.attention(layer).layer, offsets)
        return k, v

    def _read_state(self, layer: int) -> Mapping[str, Floats]:
        self._state.require_live()
        self._tensors.require_own("state")
        pool = self._tensors.bindings.state(layer)
        arrays = self._tensors.states[pool][layer].read(self._state.state_slot(pool)).items()
        return MappingProxyType({name: read_only(array.copy()) for name, array in arrays})

    def _move(self, edit: Callable[..., None], start: int, stop: int | None, by: int) -> None:
        if self._tensors.mode is TensorMode.EXTERNAL:
            raise self._tensors.absent(edit.__name__)
        self._tensors.require_uncalibrated(edit.__name__)
        require_movable(self._tensors.layout.layers)
        self._gate.change(edit, self._books, self._state, start, stop, by)

    def _chunks(self, size: int) -> Iterator[Ints]:
        state, start, has_state = self._state, len(self), bool(self._books.prefixes.state)
        while start < self._live().prompt_length:
            stop, revision = state.chunk_end(start, size, has_state), state.revision
            yield state.index.tokens.values[start:stop].copy()
            # A caller who only lists the pieces gets the next. One who computes them goes on
            # after what is committed, or is reserved and so in flight.
            if state.revision != revision:
                stop = max(len(self), min(stop, state.reserved_to))
            start = stop


def checked_state(seq: object, gate: Gate) -> SequenceState:
    """What the books know of an argument that must be a sequence of the cache behind `gate`."""
    if not isinstance(seq, Sequence):
        raise InvalidInputError(f"expected a Sequence from cache.begin(), not {seq!r}")
    if seq._gate is not gate:
        raise InvalidInputError("the sequence belongs to another cache")
    return seq._state


def _tokens(state: SequenceState) -> Ints:
    state.require_trusted()
    return state.index.tokens.values[: state.length].copy()


def _positions(state: SequenceState) -> Ints:
    state.require_trusted()
    return state.index.positions.between(0, state.length)


def _token_at(state: SequenceState, position: int) -> int:
    state.require_trusted()
    return state.index.token_at(position, stop=state.length)


def _bounds(start: int, stop: int | None) -> tuple[int, int | None]:
    start = inputs.integer("start", start)
    return start, None if stop is None else inputs.integer("stop", stop, start)
